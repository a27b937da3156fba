"""The converters, one file for each model family. Every `Family` in this folder is found by its `model_types`."""

import importlib
import pkgutil

from gpullm.conversion.family import Family
from gpullm.errors import UnsupportedError
from gpullm.files.checkpoint import ModelFolder


def families() -> dict[str, type[Family]]:
    """Return the converter class for each supported `model_type`."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    found = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {kind: family for family in found for kind in vars(family).get("model_types", ())}


def family_of(folder: ModelFolder) -> Family:
    """Return the converter for a checkpoint, or raise `UnsupportedError`."""
    known, kind = families(), folder.config.get("model_type")
    if kind not in known:
        raise UnsupportedError(f"cannot convert the model type {kind!r}; the choices are {', '.join(sorted(known))}")
    return known[kind](folder)
