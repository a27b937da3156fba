"""The converter for the vision tower of Qwen3-VL and Qwen 3.5."""

import math

import numpy as np

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.tower import Tower
from gpullm.errors import UnsupportedError

_MODULES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
_DEEPSTACK_MODULES = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}


class Qwen3Vl(Tower):
    """The converter for `qwen3vl_merger`. GGUF numbers a deepstack merger by the layer whose output it takes."""

    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp")
    defaults = {
        **{"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16},
        **{"patch_size": 16, "spatial_merge_size": 2, "num_position_embeddings": 2304, "layer_norm_eps": 1e-6},
    }
    processor_defaults = {
        **{"resample": 3, "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}},
        **{"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]},
    }
    fixed = {**Tower.fixed, "in_channels": [3], "temporal_patch_size": [2], "spatial_merge_size": [2]}
    aliases = {"depth": "num_hidden_layers", "num_heads": "num_attention_heads"}
    layer_modules = {
        **{"norm1": "ln1", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"},
        **{"norm2": "ln2", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"},
    }

    def __init__(self, text: Family) -> None:
        super().__init__(text)
        self.deepstack = list(getattr(text, "deepstack", ()))
        if self.deepstack != [index for index in range(self.layers) if index in self.deepstack]:
            raise UnsupportedError(f"deepstack_visual_indexes must be ascending layers, and is {self.deepstack}")
        self.modules = _MODULES | {
            f"deepstack_merger_list.{index}.{module}": f"v.deepstack.{layer}.{name}"
            for index, layer in enumerate(self.deepstack)
            for module, name in _DEEPSTACK_MODULES.items()
        }

    @property
    def image_size(self) -> int:
        return math.isqrt(self.config.integer("num_position_embeddings")) * self.patch_size

    def settings(self) -> Keys:
        processor, merge_size = self.processor, self.config.integer("spatial_merge_size")
        self.require(processor, "patch_size", self.patch_size)
        self.require(processor, "merge_size", merge_size)
        areas = {
            f"vision.image_{key}": processor.integer(key) if key in processor else self.size("size", edge)
            for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        }
        return super().settings() | {
            "projector_type": "qwen3vl_merger",
            "rope.freq_base": self.rope_base(10000),
            "vision.spatial_merge_size": merge_size,
            "vision.is_deepstack_layers": [index in self.deepstack for index in range(self.layers)],
            **areas,
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name != "v.patch_embd.weight":
            return {name: tensor}
        # The convolution spans two frames, and GGUF has a kernel for each.
        tensor.require(tensor.shape[1:] == (3, 2, self.patch_size, self.patch_size), "a kernel for two RGB patches")
        rows = np.arange(tensor.rows).reshape(tensor.shape[:-1])
        return {name: tensor.gather(rows[:, :, 0]), f"{name}.1": tensor.gather(rows[:, :, 1])}
