"""Converters for Gemma 2, Gemma 3 and EmbeddingGemma."""

from typing import ClassVar

from gpullm.conversion.family import Family, Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import UnsupportedError
from gpullm.files.checkpoint import ModelFolder

_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class Gemma2(Family):
    """The converter for Gemma 2. It folds the `1 +` of Gemma's RMSNorm into the weights."""

    architecture = "gemma2"
    model_types = {"gemma2": _DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}}
    fixed = {"hidden_activation": ["gelu_pytorch_tanh"], "use_bidirectional_attention": [False]}
    period: ClassVar[int] = 2
    layers_at_27b: ClassVar[int] = 46

    def settings(self) -> Keys:
        # The attention scale has no GGUF key. Readers derive it from the head size, except in the 27B model.
        hidden_size, heads, scalar = map(
            self.config.integer, ("hidden_size", "num_attention_heads", "query_pre_attn_scalar")
        )
        if scalar != (implied := hidden_size // heads if self.layers == self.layers_at_27b else self.head_size):
            raise UnsupportedError(f"cannot convert a query_pre_attn_scalar of {scalar}, where GGUF implies {implied}")
        sliding = self.layers_of_type("sliding_attention", self.config.integer("sliding_window_pattern", self.period))
        is_usual = sliding == [(index + 1) % self.period > 0 for index in range(self.layers)]
        return super().settings() | {
            "attention.sliding_window": self.config.integer("sliding_window"),
            "attention.sliding_window_pattern": None if is_usual else sliding,
            **self.extra_settings(),
        }

    def extra_settings(self) -> Keys:
        """Return the keys in which Gemma 2 and Gemma 3 differ."""
        return {key: self.config.positive(key) for key in ("attn_logit_softcapping", "final_logit_softcapping")}

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        return {name: tensor.mapped(lambda weight: weight + 1) if name.endswith("norm.weight") else tensor}


class Gemma3(Gemma2):
    """The converter for Gemma 3 and EmbeddingGemma, whose sliding-window layers have their own RoPE base."""

    architecture = "gemma3"
    model_types = dict.fromkeys(
        ("gemma3", "gemma3_text"),
        _DEFAULTS | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6},
    )
    fixed = {"hidden_activation": ["gelu_pytorch_tanh"], "attn_logit_softcapping": []}
    period = 6
    layers_at_27b = 62

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        if self.config.flag("use_bidirectional_attention", False):
            self.architecture = "gemma-embedding"

    def extra_settings(self) -> Keys:
        local_base = self.config.positive("rope_local_base_freq", 10000)
        return {
            "rope.freq_base_swa": self.rope.sliding.positive("rope_theta", local_base),
            "final_logit_softcapping": self.config.real("final_logit_softcapping", 0) or None,
        }
