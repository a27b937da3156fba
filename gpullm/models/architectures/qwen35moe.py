"""Qwen 3.5 with experts."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.qwen35 import Qwen35
from gpullm.models.layers import Layer


class Qwen35Moe(Qwen35):
    """Beside the chosen experts there is one that all tokens share, with a gate of its own."""

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        size = self.settings.integer("expert_shared_feed_forward_length", 0, minimum=0) or layer.feed_forward
        shared = layer.gated(x, ops.swiglu, "_shexp", size) * ops.sigmoid(layer.linear(x, "ffn_gate_inp_shexp", 1))
        return layer.mixture(x, ops.swiglu) + shared


MODEL = Qwen35Moe
