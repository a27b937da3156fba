"""Tables of test models, to which each module of a package adds its own."""

import importlib
import pkgutil


def collected(package, name):
    """Return the union of the dicts called `name` in a package's modules."""
    modules = (
        importlib.import_module(f"{package.__name__}.{one.name}") for one in pkgutil.iter_modules(package.__path__)
    )
    return {key: value for module in modules for key, value in getattr(module, name, {}).items()}
