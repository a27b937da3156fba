"""Llama, and the models with nearly its block."""

from bench.shapes import Shape
from tests.models.rows import (
    CONTEXT,
    EXPERTS,
    Row,
    narrow,
    scaling,
    sized,
    ungated_ffn,
)


class Mistral3(Shape):
    architecture = "mistral3"


class Phi3(Shape):
    architecture = "phi3"

    def block(self, index):
        rows = self.width + 2 * self.width // self.heads * self.kv_heads
        fused = {"attn_qkv": (rows, self.width), "ffn_up": (2 * self.feed_forward, self.width)}
        return (
            self.vectors("attn_norm", "ffn_norm")
            | ungated_ffn(self)
            | fused
            | {"attn_output": (self.width, self.width)}
        )


_LONG_ROPE = dict.fromkeys(("rope_factors_long.weight", "rope_factors_short.weight"), (12,))
_PHI = {"rope.dimension_count": 24, "rope.scaling.attn_factor": 1.19, "attention.sliding_window": 4 * CONTEXT}

ROWS = {
    "llama": Row(sized(Shape), {"rope.freq_base": 5e5}, {"rope_freqs.weight": (16,)}),
    "mixtral": Row(sized(Shape, **EXPERTS)),
    "mistral3": Row(
        narrow(Mistral3),
        scaling("yarn", factor=16.0, original_context_length=7, yarn_log_multiplier=1.0)
        | {"attention.temperature_scale": 0.3},
    ),
    "phi3": Row(sized(Phi3), _PHI | {"rope.scaling.original_context_length": CONTEXT}, _LONG_ROPE),
    "phi3-long": Row(sized(Phi3), _PHI | {"rope.scaling.original_context_length": 4}, _LONG_ROPE),
}
