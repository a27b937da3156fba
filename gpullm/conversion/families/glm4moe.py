"""The converter for GLM-4.5 and its successors."""

from gpullm.conversion.family import Family, Keys
from gpullm.models.experts import SIGMOID

_DEFAULTS = {
    **{"num_key_value_heads": 8, "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "n_shared_experts": 1},
    **{"routed_scaling_factor": 1.0, "norm_topk_prob": True, "n_group": 1, "topk_group": 1},
}


class Glm4Moe(Family):
    """The converter for GLM's MoE models, with their MTP layer."""

    architecture = "glm4moe"
    model_types = {"glm4_moe": _DEFAULTS}
    aliases = {"n_routed_experts": "num_local_experts"}
    keeps_mtp = True

    def settings(self) -> Keys:
        integer = self.config.integer
        return super().settings() | {
            **self.experts(),
            "rope.dimension_count": self.rope.rotary_dim(self.head_size),
            "leading_dense_block_count": integer("first_k_dense_replace", minimum=0),
            "expert_feed_forward_length": integer("moe_intermediate_size"),
            "expert_shared_count": integer("n_shared_experts"),
            "expert_gating_func": SIGMOID,
            "expert_group_count": integer("n_group"),
            "expert_group_used_count": integer("topk_group"),
            "expert_weights_norm": self.config.flag("norm_topk_prob", True),
            "expert_weights_scale": self.config.positive("routed_scaling_factor"),
        }
