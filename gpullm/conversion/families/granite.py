"""Converters for Granite 3, dense and MoE."""

import numpy as np

from gpullm.conversion.families.llama import Llama
from gpullm.conversion.family import Keys
from gpullm.conversion.lazy_tensor import LazyTensor

_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class Granite(Llama):
    """The converter for a Llama with four scales."""

    architecture = "granite"
    model_types = {"granite": {"max_position_embeddings": 2048}}

    def settings(self) -> Keys:
        return super().settings() | {key: self.config.positive(entry, 1.0) for key, entry in _SCALES.items()}


class GraniteMoe(Granite):
    """The converter for Granite's MoE models, whose checkpoints fuse each gate with its up projection."""

    architecture = "granitemoe"
    model_types = dict.fromkeys(("granitemoe", "granitemoeshared"), Granite.model_types["granite"])
    renames = {
        r"moe\.input_linear\.weight": "moe.experts.gate_up_proj",
        r"moe\.output_linear\.weight": "moe.experts.down_proj",
        r"router\.weight": "router.layer.weight",
        r"shared_mlp\.input_linear": "mlp.shared_expert.up_proj",
    }

    def settings(self) -> Keys:
        shared_size = self.config.integer("shared_intermediate_size", 0, minimum=0)
        return super().settings() | self.experts() | {"expert_shared_feed_forward_length": shared_size or None}

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name != "ffn_up_shexp.weight":
            return super().adapt(name, tensor)
        size = self.config.integer("shared_intermediate_size")
        tensor.require(tensor.outputs == 2 * size, f"{2 * size} rows")
        gate, up = np.arange(2 * size).reshape(2, -1)
        return {"ffn_gate_shexp.weight": tensor.take(gate), name: tensor.take(up)}
