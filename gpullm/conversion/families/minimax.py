"""The converter for MiniMax-M2."""

from gpullm.conversion.family import Family, Keys
from gpullm.models.experts import SIGMOID


class MiniMaxM2(Family):
    """The converter for MiniMax-M2, whose config.json counts MTP layers that were not published."""

    architecture = "minimax-m2"
    model_types = {"minimax_m2": {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}}
    fixed = {**Family.fixed, "scoring_func": ["sigmoid"], "qk_norm_type": ["per_layer"], "sliding_window": []}

    def settings(self) -> Keys:
        return super().settings() | {
            **self.experts(),
            "rope.dimension_count": self.optional("rotary_dim") or self.rope.rotary_dim(self.head_size),
            "expert_feed_forward_length": self.intermediate_size,
            "expert_gating_func": SIGMOID,
        }
