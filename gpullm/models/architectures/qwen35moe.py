"""Qwen 3.5's MoE models."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.qwen35 import Qwen35
from gpullm.models.layers import Layer


class Qwen35Moe(Qwen35):
    """A Qwen 3.5 with routed experts, and one shared expert that has its own sigmoid gate."""

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        shared = layer.shared_expert(x, ops.swiglu) * ops.sigmoid(layer.linear(x, "ffn_gate_inp_shexp", 1))
        return layer.mixture(x, ops.swiglu) + shared


MODEL = Qwen35Moe
