"""The models with multi-head latent attention."""

from bench.shapes import DeepSeek2
from tests.models.rows import Row, scaling, sized

LATENT = {"kv_heads": 1, "latent_size": 64, "rotated_size": 32, "head_size": 32, "value_size": 64}
ROUTING = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5}

ROWS = {
    "deepseek2": Row(
        sized(DeepSeek2, **LATENT, query_rank=96, experts=5, used_experts=2, dense_size=160),
        ROUTING | scaling("yarn", factor=8.0, original_context_length=64, yarn_log_multiplier=0.0707),
        {"blk.1.exp_probs_b.bias": (5,)},
    ),
}
