"""Converters for Gemma 4's vision tower, and for the patch embedder that takes its place in the unified models."""

import numpy as np

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.tower import Tower
from gpullm.errors import UnsupportedError
from gpullm.files.checkpoint import Checkpoint

_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "layer_norm_eps": 1e-6, "image_size": 224}
_LARGEST = np.finfo(np.float32).max


class Gemma4Base(Tower):
    """The conversion that both kinds share. Readers require `image_size`, and do not use it."""

    processor_defaults = {"resample": 3, "do_normalize": False, "image_mean": 0, "image_std": 1, "max_soft_tokens": 280}
    aliases = {"rms_norm_eps": "layer_norm_eps", "mm_embed_dim": "hidden_size"}

    def settings(self) -> Keys:
        # GGUF has no key for the mask. Readers make an image non-causal unless the model has per-layer embeddings.
        is_small = bool(self.text.config.get("hidden_size_per_layer_input"))
        if (given := self.text.config.get("use_bidirectional_attention")) != (None if is_small else "vision"):
            raise UnsupportedError(
                f"cannot convert the vision tower of a model {'with' if is_small else 'without'} per-layer embeddings "
                f"whose use_bidirectional_attention is {given!r}"
            )
        pooling = self.config.integer("pooling_kernel_size")
        self.require(self.processor, "patch_size", self.patch_size)
        self.require(self.processor, "pooling_kernel_size", pooling)
        return super().settings() | {
            "vision.projector.scale_factor": pooling,
            "vision.max_soft_tokens": self.processor.integer("max_soft_tokens"),
        }


class Gemma4(Gemma4Base):
    """The converter for `gemma4v`. The small models clamp the input and the output of each matmul."""

    model_types = ("gemma4",)
    defaults = _DEFAULTS | {
        **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16},
        **{"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64},
    }
    fixed = {"hidden_activation": ["gelu_pytorch_tanh"]}
    layer_modules = {
        "input_layernorm": "ln1",
        **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
        **{f"self_attn.{role}_norm": f"attn_{role}_norm" for role in "qk"},
        "self_attn.o_proj": "attn_out",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
        "post_feedforward_layernorm": "ffn_post_norm",
    }
    renames = {r"\.linear\.": ".", r"_table$": "_table.weight"}

    def __init__(self, text: Family) -> None:
        super().__init__(text)
        self.modules = {
            "patch_embedder.input_proj": "v.patch_embd",
            "patch_embedder.position_embedding_table": "v.position_embd",
            "embedding_projection": "mm.input_projection",
            **{name: f"v.{name}" for name in ("std_bias", "std_scale") if self.config.flag("standardize", False)},
        }

    def settings(self) -> Keys:
        heads = self.config.integer("num_attention_heads")
        self.require(self.config, "num_key_value_heads", heads)
        self.require(self.config, "head_dim", self.config.integer("hidden_size") // heads)
        return super().settings() | {"vision.projector_type": "gemma4v", "rope.freq_base": self.rope_base(100)}

    def stored(self, checkpoint: Checkpoint, name: str) -> LazyTensor:
        if checkpoint.shapes[name]:
            return super().stored(checkpoint, name)
        checkpoint.require(name, "F32", "F16", "BF16")
        with checkpoint.reading(name, 0, 1) as bound:  # which is infinite where nothing is clamped
            return LazyTensor.vector(bound.astype(np.float32).clip(-_LARGEST, _LARGEST))

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name == "v.patch_embd.weight":
            tensor = _channels_first(tensor, self.patch_size).unflattened(3, self.patch_size, self.patch_size)
        return {name: tensor}


class Gemma4Unified(Gemma4Base):
    """The converter for `gemma4uv`, which has no layers."""

    model_types = ("gemma4_unified",)
    defaults = _DEFAULTS | {
        "hidden_size": 3840,
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "intermediate_size"), 0),
    }
    modules = {
        **{"patch_ln1": "v.patch_norm.1", "patch_dense": "v.patch_embd", "patch_ln2": "v.patch_norm.2"},
        **{"pos_embedding": "v.position_embd", "pos_norm": "v.patch_norm.3"},
        "embedding_projection": "mm.input_projection",
    }
    renames = {r"^multimodal_embedder\.": "", r"^pos_embedding$": "pos_embedding.weight"}

    def settings(self) -> Keys:
        return super().settings() | {"vision.projector_type": "gemma4uv"}

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name == "v.position_embd.weight":
            tensor.require(tensor.shape[1:-1] == (2,), "two embeddings for each position")
            tensor = tensor.gather(np.arange(tensor.rows).reshape(-1, 2).T)
        elif name.startswith(("v.patch_embd.weight", "v.patch_norm.1.")):
            tensor = _channels_first(tensor, self.patch_size * self.config.integer("pooling_kernel_size"))
        return {name: tensor}


def _channels_first(tensor: LazyTensor, side: int) -> LazyTensor:
    """Reorder a last axis that runs over a patch's pixels and then their colours, so that the colours come first."""
    tensor.require(tensor.shape[-1] == 3 * side**2, f"RGB patches of {side} by {side} pixels")
    return tensor.take_columns(np.arange(3 * side**2).reshape(-1, 3).T.ravel())
