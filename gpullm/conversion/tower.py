"""The base class of the converters of vision towers, which become llama.cpp's mmproj files."""

import math
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.checkpoint import Checkpoint

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_MAX_LAYERS = 4096
_PREFIX = re.compile(
    r"(model\.)?((vision_tower\.)?vision_model|vision_tower|visual|vision_embedder|embed_vision|connector"
    r"|multi_modal_projector)\."
)
_LAYER = re.compile(r"(?:encoder\.layers|transformer\.layers|blocks)\.([0-9]+)\.(.*)")


class Tower:
    """A converter from a checkpoint's vision encoder, projector and image processor to one projector type."""

    model_types: ClassVar[Collection[str]]
    """The values of `model_type` at the top of config.json."""
    defaults: ClassVar[Mapping[str, Any]]
    """What transformers assumes for the entries that `vision_config` leaves out."""
    processor_defaults: ClassVar[Mapping[str, Any]]
    """The same for the image processor."""
    fixed: ClassVar[Mapping[str, Collection[Any]]] = {"hidden_act": ["gelu_pytorch_tanh"]}
    """Entries of `vision_config` for which GGUF has no key, with the values that the projector type implies."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other names of those entries, mapped to the usual ones."""

    modules: Mapping[str, str]
    """GGUF's names for the modules outside the layers, which are named here as if the tower stood alone."""
    layer_modules: ClassVar[Mapping[str, str]] = {}
    """The same within a layer."""
    renames: ClassVar[Mapping[str, str]] = {}
    """Substitutions that give a tensor the name `MODULE.PARAMETER`, or no name if it is not converted."""

    def __init__(self, text: Family) -> None:
        self.text, self.folder = text, text.folder
        given = self.folder.config["vision_config"]
        given = given | {usual: given[other] for other, usual in self.aliases.items() if other in given}
        self.config = _over(self.defaults, given)
        for key, accepted in {"num_channels": [3], **self.fixed}.items():
            self.require(self.config, key, *accepted)
        self.layers = self.config.integer("num_hidden_layers", minimum=0, maximum=_MAX_LAYERS)
        self.patch_size = self.config.integer("patch_size")

    @cached_property
    def processor(self) -> Metadata:
        """The image processor's settings, from the file that transformers prefers."""
        given = self.folder.json("processor_config.json", required=False).get("image_processor")
        if not (given := given or self.folder.json("preprocessor_config.json", required=False)):
            raise ModelError("there is no preprocessor_config.json; transformers saves one with the processor")
        processor = _over(self.processor_defaults, given)
        for key in ("do_resize", "do_rescale"):
            self.require(processor, key, True)
        self.require(processor, "resample", *_FILTERS)
        if not math.isclose(factor := processor.positive("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
            raise UnsupportedError(f"cannot convert a vision tower whose rescale_factor is {factor}")
        return processor

    @property
    def image_size(self) -> int:
        """The side of the square for which the position embeddings were trained."""
        return self.config.integer("image_size")

    def settings(self) -> Keys:
        """Return the keys that begin with `clip.`, without that prefix."""
        is_normalized = self.processor.flag("do_normalize", True)
        return {
            "has_vision_encoder": True,
            "vision.projection_dim": self.text.config.integer("hidden_size"),
            "vision.image_size": self.image_size,
            "vision.patch_size": self.patch_size,
            "vision.embedding_length": self.config.integer("hidden_size"),
            "vision.feed_forward_length": self.config.integer("intermediate_size", minimum=0),
            "vision.block_count": self.layers,
            "vision.attention.head_count": self.config.integer("num_attention_heads", minimum=0),
            "vision.attention.layer_norm_epsilon": self.config.positive("layer_norm_eps"),
            "vision.image_mean": self._per_channel("image_mean") if is_normalized else [0.0] * 3,
            "vision.image_std": self._per_channel("image_std") if is_normalized else [1.0] * 3,
            "vision.image_resize_algo": _FILTERS[self.processor["resample"]],
            "use_gelu": True,
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        """Return the tensors that one tensor becomes. `name` and the result's names are GGUF's."""
        return {name: tensor}

    def tensors(self, checkpoint: Checkpoint) -> dict[str, LazyTensor]:
        """Return the converted tensors by their GGUF names. Their data is read later."""
        tensors = dict[str, LazyTensor]()
        for stored in checkpoint.shapes:
            if name := self._gguf_name(stored):
                for new_name, tensor in self.adapt(name, self.stored(checkpoint, stored)).items():
                    if (first := tensors.setdefault(new_name, tensor)) is not tensor:
                        raise ModelError(f"{first.origin} and {stored} are both {new_name}")
        in_layers = [f"v.blk.{index}.{name}" for index in range(self.layers) for name in self.layer_modules.values()]
        found = {name.removesuffix(".weight") for name in tensors}
        if missing := [name for name in (*self.modules.values(), *in_layers) if name not in found]:
            raise ModelError(f"no tensor gives {missing[0]} of the vision tower")
        return tensors

    def stored(self, checkpoint: Checkpoint, name: str) -> LazyTensor:
        """Return one tensor of the checkpoint."""
        checkpoint.require(name, "F32", "F16", "BF16")
        return LazyTensor.stored(checkpoint, name)

    def rope_base(self, default: float) -> float:
        """Return the base of the encoder's two-dimensional RoPE."""
        given = _over({"rope_theta": self.config.get("rope_theta", default)}, self.config.get("rope_parameters", {}))
        self.require(given, "rope_type", "axial", "default")
        return given.positive("rope_theta")

    def size(self, key: str, part: str) -> int:
        """Return one number of a processor's entry such as `size`."""
        return Metadata(self.processor[key]).integer(part)

    @staticmethod
    def require(settings: Mapping[str, Any], key: str, *accepted: object) -> None:
        """Refuse an entry that is present and has none of these values."""
        if settings.get(key) is not None and settings[key] not in accepted:
            wanted = " or ".join(map(repr, accepted))
            raise UnsupportedError(f"cannot convert a vision tower whose {key} is {settings[key]!r} and not {wanted}")

    def _per_channel(self, key: str) -> list[float]:
        given = self.processor[key]
        red, green, blue = given if isinstance(given, list) else [given] * 3
        return [Metadata({key: value}).real(key) for value in (red, green, blue)]

    def _gguf_name(self, stored: str) -> str:
        """Return a tensor's GGUF name, or "" for one that does not belong in the file."""
        if not (prefix := _PREFIX.match(stored)) or stored.endswith("inv_freq"):
            return ""
        name = stored[prefix.end() :]
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        if not name or name in self.modules:
            return self.modules.get(name, "")
        module, _, parameter = name.rpartition(".")
        if (layer := _LAYER.fullmatch(module)) and int(layer[1]) < self.layers and layer[2] in self.layer_modules:
            return f"v.blk.{int(layer[1])}.{self.layer_modules[layer[2]]}.{parameter}"
        if module not in self.modules:
            raise ModelError(f"the vision tower that config.json describes has no tensor like {stored}")
        return f"{self.modules[module]}.{parameter}"


def _over(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Metadata:
    return Metadata({**defaults, **{key: value for key, value in given.items() if value is not None}})
