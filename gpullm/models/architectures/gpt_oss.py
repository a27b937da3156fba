"""OpenAI's gpt-oss."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer


class GptOss(Decoder):
    """An MoE decoder with a clamped SwiGLU, learned attention sinks, and a sliding window in every other layer."""

    defaults = {"attention.sliding_window_pattern": 2}

    def prepare(self) -> None:
        """Infer YaRN's truncation setting where the file leaves it out."""
        # OpenAI's models do not round the ends of YaRN's ramp, which most of their files leave unsaid.
        yarn = (
            self.settings.real(f"rope.{key}", 0)
            for key in ("freq_base", "scaling.factor", "scaling.original_context_length")
        )
        if (
            tuple(yarn) == (150000, 32, 4096)
            and self.settings.name(key := "rope.scaling.yarn_truncate") not in self.metadata
        ):
            self.settings.defaults[key], self.has_inferred_settings = False, True

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(layer.rms_norm(x, "attn_norm"))
        sinks = layer.table("attn_sinks.weight", layer.heads)
        x = x + layer.linear(layer.attend(q, k, v, rope=self.rope(layer), sinks=sinks), "attn_output")
        return x + layer.mixture(layer.rms_norm(x, "post_attention_norm"), ops.swiglu_oai)


MODEL = GptOss
