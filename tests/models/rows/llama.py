"""Llama, and the models with nearly its block."""

from bench.shapes import Shape
from tests.models.rows import (
    CONTEXT,
    EXPERTS,
    WINDOW,
    YARN,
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


class Granite(Shape):
    architecture = "granite"


class GraniteMoe(Shape):
    architecture = "granitemoe"


class SmolLm3(Shape):
    architecture = "smollm3"


class Olmo2(Shape):
    architecture = "olmo2"

    def block(self, index):
        norms = self.vectors("attn_q_norm", "post_attention_norm", "post_ffw_norm")
        return norms | {"attn_k_norm": (self.width // self.heads * self.kv_heads,)} | self.attention() | self.ffn()


class Glm4(Shape):
    architecture = "glm4"

    def block(self, index):
        norms = self.vectors("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        return norms | self.attention() | ungated_ffn(self) | {"ffn_up": (2 * self.feed_forward, self.width)}


_SCALES = {"embedding_scale": 3.0, "attention.scale": 0.1, "residual_scale": 0.6, "logit_scale": 4.0}
_LONG_ROPE = dict.fromkeys(("rope_factors_long.weight", "rope_factors_short.weight"), (12,))
_PHI = {"rope.dimension_count": 24, "rope.scaling.attn_factor": 1.19, "attention.sliding_window": 4 * CONTEXT}

ROWS = {
    "granite": Row(sized(Granite, tied=True), _SCALES | {"rope.scaling.finetuned": False}),
    "granitemoe": Row(sized(GraniteMoe, **EXPERTS), _SCALES),
    "smollm3": Row(sized(SmolLm3, 4)),
    "olmo2": Row(sized(Olmo2, window=WINDOW), YARN | {"attention.sliding_window_pattern": [True, False]}),
    "glm4": Row(sized(Glm4), {"rope.dimension_count": 24}),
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
