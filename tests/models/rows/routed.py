"""The MoE models with sigmoid routing."""

from bench.shapes import Shape, biased
from tests.models.rows import EXPERTS, Row, narrow


class Routed(Shape):
    def keys(self):
        return super().keys() | {"expert_feed_forward_length": self.feed_forward}

    def selection_bias(self):
        return {"exp_probs_b.bias": (self.experts,)}


class Glm4Moe(Routed):
    architecture = "glm4moe"

    def keys(self):
        return super().keys() | {"leading_dense_block_count": 1, "expert_shared_count": 1, "rope.dimension_count": 16}

    def block(self, index):
        sparse = self.ffn() | self.selection_bias() | self.gated(self.feed_forward, "_shexp")
        biases = biased({name: self.attention()[name] for name in ("attn_q", "attn_k", "attn_v")})
        attention = self.vectors("attn_norm", "post_attention_norm") | self.attention() | biases | self.head_norms()
        return attention | (sparse if index else self.gated(self.feed_forward))


class MiniMaxM2(Routed):
    architecture = "minimax-m2"

    def block(self, index):
        norms = {f"attn_{kind}_norm": self.attention()[f"attn_{kind}"][:1] for kind in "qk"}
        return super().block(index) | norms | self.selection_bias()


class Llama4(Routed):
    architecture = "llama4"

    def keys(self):
        return super().keys() | {"interleave_moe_layer_step": 2, "rope.dimension_count": self.head_size}

    def block(self, index):
        ffn = self.ffn() | self.gated(self.feed_forward, "_shexp") if index % 2 else self.gated(self.feed_forward)
        return self.vectors("attn_norm", "ffn_norm") | self.attention() | ffn


ROWS = {
    "glm4moe": Row(
        narrow(Glm4Moe, experts=9, used_experts=2),
        {
            "expert_group_count": 3,
            "expert_group_used_count": 1,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
        },
    ),
    "minimax-m2": Row(narrow(MiniMaxM2, **EXPERTS), {"expert_gating_func": 2, "rope.dimension_count": 16}),
    "llama4": Row(narrow(Llama4, 4, **EXPERTS)),
}
