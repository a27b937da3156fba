"""Converters for the language models of Qwen3-VL, dense and MoE."""

import re
from functools import cached_property

from gpullm.conversion.families.qwen import Qwen2, Qwen3Moe
from gpullm.conversion.family import Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.files.checkpoint import Checkpoint

_DEFAULTS = {"rope_theta": 5e5}


class Qwen3Vl(Qwen2):
    """The converter for Qwen 3 with M-RoPE, and with deepstack features that are added after the first layers."""

    architecture = "qwen3vl"
    model_types = dict.fromkeys(("qwen3_vl", "qwen3_vl_text"), _DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128})

    @cached_property
    def deepstack(self) -> list[int]:
        """The layers of the vision encoder that give deepstack features."""
        if not self.folder.has_vision_tower:
            return []
        return list(self.folder.config["vision_config"].get("deepstack_visual_indexes", (8, 16, 24)))

    def settings(self) -> Keys:
        sections = self.rope.sections((24, 20, 20))
        return super().settings() | {"rope.dimension_sections": sections, "n_deepstack_layers": len(self.deepstack)}


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    """The converter for the mixture-of-experts models, whose experts were published transposed."""

    architecture = "qwen3vlmoe"
    model_types = dict.fromkeys(("qwen3_vl_moe", "qwen3_vl_moe_text"), _DEFAULTS | {"num_key_value_heads": 16})

    def stored(self, checkpoint: Checkpoint, name: str) -> LazyTensor:
        tensor = super().stored(checkpoint, name)
        if not (stack := re.search(r"\.experts\.(gate_up|down)_proj$", name)):
            return tensor
        # transformers also loads the other layout, and tells the two apart by the shape.
        inputs = self.config.integer("hidden_size" if stack[1] == "gate_up" else "moe_intermediate_size")
        return tensor if tensor.shape[-1] == inputs else LazyTensor.stored(checkpoint, name, transposed=True)
