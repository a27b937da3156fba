"""Converters for DeepSeek V2 and V3, and for Kimi K2 and GLM-4.7-Flash, which have V3's architecture."""

from functools import cached_property

import numpy as np

from gpullm.conversion import tiktoken
from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.vocabulary import TokenizerConverter
from gpullm.errors import UnsupportedError
from gpullm.graph.ops.rotary import yarn_magnitude
from gpullm.models.experts import SIGMOID, SOFTMAX

_HEADS = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = _HEADS | {"n_shared_experts": 2, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0}
_V3 = _HEADS | {
    **{"n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
    **{"n_group": 8, "topk_group": 4},
}
_GLM = _V3 | {
    **{"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
    **{"first_k_dense_replace": 1, "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1},
}


class DeepSeekV3(Family):
    """The converter for GGUF's `deepseek2`. It splits the latent's up-projection into a stack each for K and V."""

    architecture = "deepseek2"
    model_types = {"deepseek_v3": _V3, "kimi_k2": _V3, "glm4_moe_lite": _GLM}
    fixed = {**Family.fixed, "rope_interleave": [True], "moe_layer_freq": [1], "scoring_func": ["sigmoid"]}
    renames = {r"e_score_correction_bias$": "e_score_correction.bias"}
    keeps_mtp = True
    gating = SIGMOID

    @cached_property
    def vocabulary(self) -> TokenizerConverter:
        """The converter of the tokenizer, which Kimi has only in tiktoken's form."""
        if (self.folder.path / "tokenizer.json").exists() or not (self.folder.path / tiktoken.FILE).exists():
            return TokenizerConverter(self.folder, self.config)
        return TokenizerConverter(self.folder, self.config, tiktoken.definition(self.folder, "kimi-k2"))

    @property
    def dense_layers(self) -> int:
        """The number of layers before the first with experts."""
        if "mlp_layer_types" not in self.config:
            return self.config.integer("first_k_dense_replace", minimum=0)
        types = list(self.config.texts("mlp_layer_types"))
        if types != ["dense"] * (count := types.count("dense")) + ["sparse"] * (self.layers - count):
            raise UnsupportedError("cannot convert mlp_layer_types other than dense layers and then sparse ones")
        return count

    def settings(self) -> Keys:
        integer = self.config.integer
        latent_size, rotated = integer("kv_lora_rank"), integer("qk_rope_head_dim")
        # To llama.cpp, the cache has one KV head of the latent's size.
        attention = {
            "head_count_kv": 1,
            "key_length": latent_size + rotated,
            "value_length": latent_size,
            "key_length_mla": integer("qk_nope_head_dim") + rotated,
            "value_length_mla": integer("v_head_dim"),
            "kv_lora_rank": latent_size,
            "q_lora_rank": integer("q_lora_rank", 0, minimum=0),  # which llama.cpp needs even if it is 0
        }
        keys = super().settings() | {f"attention.{key}": value for key, value in attention.items()}
        return (
            keys
            | self.experts()
            | self._mscale()
            | {"vocab_size": integer("vocab_size"), "rope.dimension_count": rotated}
        )

    def experts(self) -> Keys:
        integer = self.config.integer
        return {
            "leading_dense_block_count": self.dense_layers,
            "expert_count": integer("n_routed_experts"),
            "expert_used_count": integer("num_experts_per_tok"),
            "expert_shared_count": integer("n_shared_experts", 0, minimum=0),
            "expert_feed_forward_length": integer("moe_intermediate_size"),
            "expert_gating_func": self.gating,
            "expert_weights_scale": self.config.positive("routed_scaling_factor"),
            "expert_weights_norm": self.config.flag("norm_topk_prob", False) or None,
            "expert_group_count": self.optional("n_group"),
            "expert_group_used_count": self.optional("topk_group"),
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if name != "attn_kv_b.weight":
            return super().adapt(name, tensor)
        heads, key_size, value_size = map(
            self.config.integer, ("num_attention_heads", "qk_nope_head_dim", "v_head_dim")
        )
        tensor.require(tensor.rows == heads * (key_size + value_size), f"{heads} heads of {key_size} + {value_size}")
        keys, values = map(tensor.gather, np.split(np.arange(tensor.rows).reshape(heads, -1), [key_size], axis=1))
        return {"attn_k_b.weight": keys.transposed(), "attn_v_b.weight": values}

    def _mscale(self) -> Keys:
        """Return the keys for YaRN's correction of whole scores. With them, a reader leaves RoPE's magnitude at 1."""
        given = self.rope.given
        if self.rope.scaling == "default" or not (weight := given.real("mscale_all_dim", 0)):
            return {}
        keys: Keys = {"rope.scaling.yarn_log_multiplier": 0.1 * weight}
        if self.rope.scaling == "yarn":
            key = "rope.scaling.yarn_attn_factor"
            magnitude = self.rope.keys().get(key, yarn_magnitude(given.positive("factor")))
            keys[key] = None if magnitude == 1 else magnitude
        return keys


class DeepSeekV2(DeepSeekV3):
    """The converter for DeepSeek V2, whose router has a softmax, and uses its groups only if config.json says so."""

    model_types = {"deepseek_v2": _V2}
    fixed = {
        **DeepSeekV3.fixed,
        **{"scoring_func": ["softmax"], "norm_topk_prob": [False], "topk_method": ["greedy", "group_limited_greedy"]},
    }
    gating = SOFTMAX

    def experts(self) -> Keys:
        has_groups = self.config.text("topk_method", "greedy") != "greedy"
        return {key: value for key, value in super().experts().items() if has_groups or "_group_" not in key}
