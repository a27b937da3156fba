"""The model architectures, and the layers that they share."""

import importlib
import pkgutil

from gpullm.errors import ModelError
from gpullm.files import ModelFile
from gpullm.models import architectures
from gpullm.models.adapters import Adapter, AdapterSlot, AdapterStack, AdapterWeights, ScaledAdapter
from gpullm.models.decoder import Decoder
from gpullm.models.model import Forward, Model
from gpullm.models.mtp import DraftHead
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
    "own_head",
    "separate_head",
]

_ASSISTANT = "gemma4-assistant"
# An underscore in a file's name stands for a hyphen, except in these.
_UNDERSCORED = ("inkling2_loop", "nemotron_h", "nemotron_h_moe")


def architecture_modules() -> dict[str, str]:
    """Return the name of the module for each `general.architecture`, without importing any."""
    stems = (module.name for module in pkgutil.iter_modules(architectures.__path__))
    return {x if x in _UNDERSCORED else x.replace("_", "-"): f"{architectures.__name__}.{x}" for x in stems}


def own_head(model: Model) -> DraftHead | None:
    """Return the multi-token prediction head in a model's own file, if it has one that gpullm can run."""
    if isinstance(model, Decoder) and model.mtp and model.mtp.is_in(model) and not model.pooling:
        return model.mtp(model, model)
    return None


def separate_head(model: Model, file: ModelFile) -> DraftHead | None:
    """Return the draft head that a file holds for a model, or None if the file is a whole model."""
    if file.metadata.text("general.architecture") == _ASSISTANT:
        from gpullm.models.gemma4_assistant import Gemma4Assistant

        return Gemma4Assistant(model, file)
    source = load_model(file)
    if any(name.startswith("blk.0.") for name in file.tensors) or not (head := own_head(source)):
        return None
    mine, theirs = (f"{x.architecture} with {x.layers} layers of size {x.hidden_size}" for x in (model, source))
    if mine != theirs or not isinstance(model, Decoder):
        raise ModelError(f"the MTP head is for a {theirs}, and this is a {mine}")
    return type(head)(model, head.source)


def load_model(file: ModelFile) -> Model:
    """Return the model for a file's `general.architecture`. A file that holds no language model is refused."""
    metadata = file.metadata
    if (kind := metadata.text("general.type", "model")) == "state":
        raise ModelError("this file is a saved sequence; give the language model that it belongs to")
    name = metadata.text("general.architecture")
    if name == "clip" or kind == "mmproj":
        raise ModelError("this file is a vision projector; give the language model that it belongs to")
    if name == _ASSISTANT:
        raise ModelError("this file is Gemma 4's assistant; give it as the draft of the model that it belongs to")
    if name == "controlvector" or kind == "adapter":
        raise ModelError("this file is an adapter; give the language model that it belongs to")
    if name not in (known := architecture_modules()):
        raise ModelError(f"unknown architecture {name!r}; gpullm runs {', '.join(known)}")
    if not file.tensors:
        raise ModelError("this file holds no weights; Tokenizer.from_file opens a vocabulary alone")
    model: type[Model] = importlib.import_module(known[name]).MODEL
    return model(file)
