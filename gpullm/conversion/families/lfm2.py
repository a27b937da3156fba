"""Converters for LFM2, in which most layers are gated short convolutions."""

import gguf

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor

_DEFAULTS = {
    **{"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6},
    **{"norm_eps": 1e-5, "conv_L_cache": 3, "tie_word_embeddings": True},
}


class Lfm2Base(Family):
    """The conversion that the dense and MoE models share."""

    fixed = {"conv_bias": [False]}
    aliases = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}

    def settings(self) -> Keys:
        integer = self.config.integer
        if "layer_types" in self.config:
            has_attention = [not is_convolution for is_convolution in self.layers_of_type("conv", 1)]
        else:
            has_attention = [at in self.config.get("full_attn_idxs", [at]) for at in range(self.layers)]
        return self.sizes() | {
            **self.rope.keys(),
            "vocab_size": integer("vocab_size"),
            "attention.head_count_kv": [integer("num_key_value_heads") * flag for flag in has_attention],
            "attention.layer_norm_rms_epsilon": self.config.positive("norm_eps"),
            "shortconv.l_cache": integer("conv_L_cache", minimum=2),
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        return super().adapt(name, tensor.squeezed() if name == "shortconv.conv.weight" else tensor)


class Lfm2(Lfm2Base):
    """The converter for the dense models."""

    architecture = "lfm2"
    model_types = {"lfm2": _DEFAULTS}

    @property
    def intermediate_size(self) -> int:
        """The feed-forward's size. config.json may give that of an ungated one with as many weights."""
        size = self.config.integer("intermediate_size")
        if not self.config.flag("block_auto_adjust_ff_dim", True):
            return size
        multiple = self.config.integer("block_multiple_of", 256)
        return -(-int(2 * size // 3 * self.config.positive("block_ffn_dim_multiplier", 1)) // multiple) * multiple


class Lfm2Moe(Lfm2Base):
    """The converter for the mixture-of-experts models, whose first layers are dense."""

    architecture = "lfm2moe"
    model_types = {"lfm2_moe": _DEFAULTS | {"num_dense_layers": 2}}
    fixed = {**Lfm2Base.fixed, "use_expert_bias": [True], "norm_topk_prob": [True], "routed_scaling_factor": [1]}
    renames = {r"\.expert_bias$": ".expert_bias.bias", r"^model\.(.*\.experts\.w[123])": r"\1"}

    def settings(self) -> Keys:
        return super().settings() | {
            **self.experts(),
            "expert_feed_forward_length": self.config.integer("moe_intermediate_size"),
            "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value,
            "leading_dense_block_count": self.config.integer("num_dense_layers", minimum=0),
        }
