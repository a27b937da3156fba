"""The model architectures, and the layers that they share."""

import importlib
import pkgutil

from gpullm.errors import ModelError
from gpullm.files import ModelFile
from gpullm.models import architectures
from gpullm.models.adapters import Adapter, AdapterSlot, AdapterStack, AdapterWeights, ScaledAdapter
from gpullm.models.model import Forward, Model
from gpullm.models.weights import EMBEDDING

__all__ = [
    "EMBEDDING",
    "Adapter",
    "AdapterSlot",
    "AdapterStack",
    "AdapterWeights",
    "Forward",
    "Model",
    "ScaledAdapter",
    "architecture_modules",
    "load_model",
]

# An underscore in a file's name stands for a hyphen, except in these.
_UNDERSCORED = ("inkling2_loop", "nemotron_h", "nemotron_h_moe")


def architecture_modules() -> dict[str, str]:
    """Return the name of the module for each `general.architecture`, without importing any."""
    stems = (module.name for module in pkgutil.iter_modules(architectures.__path__))
    return {x if x in _UNDERSCORED else x.replace("_", "-"): f"{architectures.__name__}.{x}" for x in stems}


def load_model(file: ModelFile) -> Model:
    """Return the model for a file's `general.architecture`. A file that holds no language model is refused."""
    metadata = file.metadata
    if (kind := metadata.text("general.type", "model")) == "state":
        raise ModelError("this file is a saved sequence; give the language model that it belongs to")
    name = metadata.text("general.architecture")
    if name == "clip" or kind == "mmproj":
        raise ModelError("this file is a vision projector; give the language model that it belongs to")
    if name == "controlvector" or kind == "adapter":
        raise ModelError("this file is an adapter; give the language model that it belongs to")
    if name not in (known := architecture_modules()):
        raise ModelError(f"unknown architecture {name!r}; gpullm runs {', '.join(known)}")
    if not file.tensors:
        raise ModelError("this file holds no weights; Tokenizer.from_file opens a vocabulary alone")
    model: type[Model] = importlib.import_module(known[name]).MODEL
    return model(file)
