"""Phi-3, Phi-3.5 and Phi-4."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.llama import Llama
from gpullm.models.layers import Layer


class Phi3(Llama):
    """A Llama with a fused QKV matrix and a fused gate-up matrix. The long-context models use LongRoPE."""

    neox = True

    def prepare(self) -> None:
        """Turn off a sliding window that covers the whole context."""
        # The long models name a window beyond their context, which is no reason for a sliding-window cache.
        if self.settings.integer("attention.sliding_window", 0, minimum=0) >= self.trained_context:
            self.settings.defaults["attention.sliding_window_pattern"] = 1

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.fused_ffn(x, ops.swiglu)


MODEL = Phi3
