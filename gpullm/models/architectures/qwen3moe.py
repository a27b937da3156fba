"""Qwen 3's MoE models, such as Qwen3-30B-A3B and Qwen3-Coder."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.qwen3 import Qwen3
from gpullm.models.layers import Layer


class Qwen3Moe(Qwen3):
    """A Qwen 3 in which every feed-forward is a mixture of many small experts."""

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.mixture(x, ops.swiglu)


MODEL = Qwen3Moe
