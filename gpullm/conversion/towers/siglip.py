"""Converters for the towers whose encoder is SigLIP: those of Idefics3, SmolVLM and Gemma 3."""

import math

from gpullm.conversion.family import Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.tower import Tower
from gpullm.errors import ModelError
from gpullm.files import Metadata

_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224, "layer_norm_eps": 1e-6}
_NORMALIZATION = {"image_mean": 0.5, "image_std": 0.5}
_MODULES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
}
_LAYER_MODULES = {
    "layer_norm1": "ln1",
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in ("q", "k", "v", "out")},
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


class Idefics3(Tower):
    """The converter for Idefics3 and SmolVLM, which cut an image into tiles of the encoder's size."""

    model_types = ("idefics3", "smolvlm")
    defaults = _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    processor_defaults = {
        **_NORMALIZATION,
        **{"resample": 1, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}},
    }
    modules = _MODULES | {"modality_projection.proj": "mm.model.fc"}
    layer_modules = _LAYER_MODULES

    def settings(self) -> Keys:
        self.require(self.processor, "max_image_size", {"longest_edge": self.image_size})
        return super().settings() | {
            "projector_type": "idefics3",
            "vision.projector.scale_factor": Metadata(self.folder.config).integer("scale_factor", 2),
            "vision.preproc_image_size": self.size("size", "longest_edge"),
            "vision.image_splitting": self.processor.flag("do_image_splitting", True),
        }


class Gemma3(Tower):
    """The converter for Gemma 3. It folds the `1 +` of the projector's RMSNorm into the weights."""

    model_types = ("gemma3",)
    defaults = _DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    processor_defaults = {**_NORMALIZATION, "resample": 2, "size": {"height": 224, "width": 224}}
    modules = _MODULES | {"mm_soft_emb_norm": "mm.soft_emb_norm", "mm_input_projection": "mm.input_projection"}
    layer_modules = _LAYER_MODULES
    renames = {r"_weight$": ".weight", r"^head\..*": ""}  # nothing reads SigLIP's pooling head

    def settings(self) -> Keys:
        self.require(self.processor, "size", {"height": self.image_size, "width": self.image_size})
        self.require(self.processor, "do_pan_and_scan", False)
        tokens = Metadata(self.folder.config).integer("mm_tokens_per_image", 256)
        side = self.image_size // self.patch_size
        pooling = max(1, side // math.isqrt(tokens))
        if side**2 != tokens * pooling**2:
            raise ModelError(f"{side} by {side} patches do not pool evenly to the {tokens} tokens of config.json")
        return super().settings() | {"projector_type": "gemma3", "vision.projector.scale_factor": pooling}

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        return {name: tensor.mapped(lambda weight: weight + 1) if name == "mm.soft_emb_norm.weight" else tensor}
