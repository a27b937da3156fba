"""Llama, and the many models with its block: Mistral, Mixtral, SmolLM, TinyLlama and others."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer


class Llama(Decoder):
    """Attention with rotary positions, then a SwiGLU feed-forward or a mixture of them, each behind an RMS norm."""

    neox = False  # the converter has made neighbours of each pair of rows in Q and K

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        x = x + layer.linear(self.attention(layer.rms_norm(x, "attn_norm"), layer), "attn_output")
        return x + self.feed_forward(layer.rms_norm(x, "ffn_norm"), layer)

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        """Return the self-attention's result before its output projection."""
        return layer.attend(*layer.qkv(x), rope=self.rope(layer))

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply the dense or MoE feed-forward."""
        return layer.dense_or_mixture(x, ops.swiglu)


MODEL = Llama
