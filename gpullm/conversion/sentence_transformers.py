"""What sentence-transformers adds to a checkpoint: its pooling, its `Dense` modules and its prompts."""

from pathlib import PurePosixPath
from typing import Any

import gguf

from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.checkpoint import Checkpoint, ModelFolder, read_json
from gpullm.models.dense import ACTIVATIONS, FIRST_NUMBER

_POOLING_FLAG = "pooling_mode_"  # older files have one for each mode
_POOLING_MODES = {
    **dict.fromkeys(("mean", "mean_tokens"), gguf.PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), gguf.PoolingType.CLS),
    "lasttoken": gguf.PoolingType.LAST,
}
_PLAIN_DENSE = {
    "use_residual": False,
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}


class SentenceModules:
    """The modules that a checkpoint's modules.json lists after its model. Without that file, there are none."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder, self._include_prompt = folder, True
        self.pooling: gguf.PoolingType | None = None
        self._dense: dict[str, tuple[PurePosixPath, Metadata]] = {}  # by the name of its tensors
        listing, is_normalized = folder.path / "modules.json", False
        for module in read_json(listing, list) if listing.exists() else ():
            kind, place = module["type"].rpartition(".")[2], PurePosixPath(module["path"])
            if place.is_absolute() or ".." in place.parts:
                raise ModelError(f"modules.json names {place}, which is outside the model's folder")
            if kind == "Pooling":
                self._read_pooling(folder.json(f"{place}/config.json"))
            elif kind == "Dense":
                if not self.pooling or is_normalized:
                    raise UnsupportedError("cannot convert a Dense module before Pooling, or after Normalize")
                given = {key: value for key, value in folder.json(f"{place}/config.json").items() if value is not None}
                self._dense[f"dense_{FIRST_NUMBER + len(self._dense)}"] = place, Metadata(given)
            elif kind == "Normalize":  # to normalize is the caller's choice
                is_normalized = True
            elif kind not in ("Transformer", "Dropout"):
                raise UnsupportedError(f"cannot convert the {kind} module in modules.json")

    def settings(self) -> dict[str, Any]:
        """Return the `Dense` modules' keys, without the architecture's name."""
        keys: dict[str, Any] = {}
        for name, (place, config) in self._dense.items():
            for entry, plain in _PLAIN_DENSE.items():
                if config.get(entry, plain) != plain:
                    raise UnsupportedError(f"cannot convert the module {place}, whose {entry} is {config[entry]!r}")
            function = config.text("activation_function", "torch.nn.Tanh")
            if not function.startswith("torch.") or (activation := function.split(".")[-1].lower()) not in ACTIVATIONS:
                raise UnsupportedError(f"cannot convert the activation {function} of the module {place}")
            keys[f"{name}_feat_in"], keys[f"{name}_feat_out"] = map(config.integer, ("in_features", "out_features"))
            keys[f"{name}_activation"] = None if activation == "identity" else activation
            keys["embedding_length_out"] = keys[f"{name}_feat_out"]
        return keys

    def prompts(self) -> dict[str, Any]:
        """Return the keys that begin with `gpullm.embedding.`, without that prefix."""
        if not self.pooling:
            return {}
        config = self._folder.json("config_sentence_transformers.json", required=False)
        prompts = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
        default = config.get("default_prompt_name")
        if not all(isinstance(text, str) for text in prompts.values()) or default not in (None, *prompts):
            raise ModelError("in config_sentence_transformers.json, prompts must be texts, and have the default one")
        return {
            "prompt_names": list(prompts) or None,
            "prompts": list(prompts.values()) or None,
            "default_prompt_name": default,
            "include_prompt": None if self._include_prompt else False,
        }

    def tensors(self, size: int) -> dict[str, LazyTensor]:
        """Return the `Dense` modules' tensors, for pooled vectors of this size."""
        tensors = {}
        for name, (place, config) in self._dense.items():
            module, outputs = Checkpoint(self._folder.path / place), config.integer("out_features")
            shapes = {"weight": (outputs, size)} | ({"bias": (outputs,)} if config.flag("bias", True) else {})
            if module.shapes != {f"linear.{part}": shape for part, shape in shapes.items()}:
                raise ModelError(f"{place} has the tensors {module.shapes}, but its settings imply {shapes}")
            for part in shapes:
                module.require(f"linear.{part}", "F32", "F16", "BF16")
                tensors[f"{name}.{part}"] = LazyTensor.stored(module, f"linear.{part}")
            size = outputs
        return tensors

    def _read_pooling(self, settings: dict[str, Any]) -> None:
        flags = [
            key.removeprefix(_POOLING_FLAG) for key, on in settings.items() if on and key.startswith(_POOLING_FLAG)
        ]
        modes = settings.get("pooling_mode") or flags
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        if mode not in _POOLING_MODES:
            raise UnsupportedError(f"cannot convert pooling by {mode!r}; the choices are mean, cls and lasttoken")
        self.pooling, self._include_prompt = _POOLING_MODES[mode], Metadata(settings).flag("include_prompt", True)
