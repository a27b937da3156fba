"""The converter for Gemma 4, dense or MoE."""

from functools import cached_property

import numpy as np
from gguf import TokenType

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import UnsupportedError

_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
# The output parser has to see these, so they are not control tokens.
_VISIBLE_TOKENS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)
_NO_ROTATION = 1e30  # a RoPE frequency divisor that stops a pair from rotating


class Gemma4(Family):
    """The converter for a model whose full-attention layers have their own head size and number of KV heads."""

    architecture = "gemma4"
    model_types = {
        **dict.fromkeys(("gemma4", "gemma4_text"), _DEFAULTS | {"hidden_size_per_layer_input": 256}),
        **dict.fromkeys(
            ("gemma4_unified", "gemma4_unified_text"), _DEFAULTS | {"use_bidirectional_attention": "vision"}
        ),
    }
    fixed = {"hidden_activation": ["gelu_pytorch_tanh"], "use_bidirectional_attention": ["vision"]}
    aliases = {"top_k_experts": "num_experts_per_tok", "expert_intermediate_size": "moe_intermediate_size"}
    rope_scalings = ("proportional",)
    renames = {
        r"layer_scalar$": "layer_scalar.weight",
        r"router\.scale$": "router.proj.scale",
        r"router\.per_expert_scale$": "experts.down_proj.scale",
    }

    @cached_property
    def sliding(self) -> list[bool]:
        """Whether each layer has sliding-window attention. The last never has."""
        return [*self.layers_of_type("sliding_attention", 6)[:-1], False]

    @property
    def shared_layers(self) -> int:
        """How many of the last layers have no KV cache of their own."""
        return self.config.integer("num_kv_shared_layers", 0, minimum=0, maximum=self.layers - 1)

    @cached_property
    def global_kv_heads(self) -> tuple[int, int]:
        """The head size and the number of KV heads in full-attention layers."""
        config, usual = self.config, (self.head_size, self.config.integer("num_key_value_heads"))
        if "per_layer_config" not in config:
            count = config.get("attention_k_eq_v") and self.optional("num_global_key_value_heads")
            return config.integer("global_head_dim", 512), count or usual[1]
        changes = {int(index): change for index, change in config["per_layer_config"].items() if change}
        last = changes.get(self.layers - 1, {})
        expected = {index: last for index, is_sliding in enumerate(self.sliding) if last and not is_sliding}
        if changes != expected or not set(last) <= {"head_dim", "num_key_value_heads"}:
            raise UnsupportedError("cannot convert a per_layer_config that sets more than the heads of full attention")
        return int(last.get("head_dim", usual[0])), int(last.get("num_key_value_heads", usual[1]))

    def settings(self) -> Keys:
        config, (size, count) = self.config, self.global_kv_heads
        shared = self.shared_layers
        keys = super().settings() | {
            **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size),
            **dict.fromkeys(
                ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), self.head_size
            ),
            "attention.sliding_window": config.integer("sliding_window"),
            "attention.sliding_window_pattern": self.sliding,
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 0, minimum=0),
            "final_logit_softcapping": config.real("final_logit_softcapping", 0) or None,
            "rope.freq_base_swa": self.rope.sliding.positive("rope_theta"),
        }
        if count != (usual := config.integer("num_key_value_heads")):
            keys["attention.head_count_kv"] = [usual if is_sliding else count for is_sliding in self.sliding]
        if config.flag("use_double_wide_mlp", False):
            intermediate_size = config.integer("intermediate_size")
            keys["feed_forward_length"] = [intermediate_size] * (self.layers - shared) + [
                2 * intermediate_size
            ] * shared
        if config.flag("enable_moe_block", False):
            keys |= self.experts() | {"expert_feed_forward_length": config.integer("moe_intermediate_size")}
        return keys

    def tokenizer(self) -> Keys:
        vocabulary, generation = self.vocabulary, self.folder.json("generation_config.json", required=False)
        vocabulary.allow_steps("Replace", "Split")
        shown = {vocabulary.ids.get(text) for text in _VISIBLE_TOKENS}
        own = {
            "model": "gemma4",
            "merges": [" ".join(merge) for merge in vocabulary.merges()],
            "token_type": [TokenType.USER_DEFINED if i in shown else kind for i, kind in enumerate(vocabulary.types)],
            "add_space_prefix": False,
            "suppress_tokens": generation.get("suppress_tokens") or None,
        }
        return vocabulary.keys(own) | {"ggml.add_bos_token": True}

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        return {name: tensor}  # the experts' gate and up projections stay fused

    def finish(self, tensors: dict[str, LazyTensor]) -> None:
        super().finish(tensors)
        size = self.global_kv_heads[0]
        is_rotated = np.arange(size // 2) < self.rope.rotary_dim(size) // 2
        tensors["rope_freqs.weight"] = LazyTensor.vector(
            np.where(is_rotated, self.rope.given.positive("factor", 1), _NO_ROTATION)
        )


class Gemma4Assistant(Gemma4):
    """The converter for Gemma 4's draft head, all of whose layers attend to the main model's KV cache."""

    architecture = "gemma4-assistant"
    model_types = {kind: {} for kind in ("gemma4_assistant", "gemma4_unified_assistant")}
    wraps = Gemma4.model_types
    own_names = {
        "pre_projection": "nextn.pre_projection",
        "post_projection": "nextn.post_projection",
        "self_attn.q_norm": "attn_q_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "layer_scalar": "layer_output_scale",
    }
    redundant = rf"{Gemma4.redundant}|masked_embedding"  # an index for approximate logits

    @property
    def shared_layers(self) -> int:
        return self.layers

    def settings(self) -> Keys:
        sizes = {
            "embedding_length_out": self.config.integer("backbone_hidden_size"),
            "nextn_predict_layers": self.layers,
        }
        return super().settings() | sizes
