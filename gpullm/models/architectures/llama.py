"""Llama, and the many models with its block: Mistral, Mixtral, SmolLM, TinyLlama and others."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer


class Llama(Decoder):
    """Attention with rotary positions, then a SwiGLU feed-forward or a mixture of them, each behind an RMS norm."""

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(layer.rms_norm(x, "attn_norm"))
        x = x + layer.linear(layer.attend(q, k, v, rope=self.rope), "attn_output")
        feed_forward = layer.mixture if layer.experts else layer.gated_ffn
        return x + feed_forward(layer.rms_norm(x, "ffn_norm"), ops.swiglu)


MODEL = Llama
