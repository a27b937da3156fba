"""LFM2 and LFM2.5."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer
from gpullm.models.scope import Scope
from gpullm.models.state_space import has_attention


class Lfm2(Decoder):
    """A hybrid in which most layers mix tokens by a gated short convolution, and the rest by attention with QK-norm."""

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        mix = self.attention if has_attention(layer) else self.short_convolution
        x = x + mix(layer.rms_norm(x, "attn_norm"), layer)
        return x + layer.dense_or_mixture(layer.rms_norm(x, "ffn_norm"), ops.swiglu)

    def short_convolution(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply a causal convolution over a few tokens, with a linear gate before it (`b`) and one after it (`c`)."""
        b, c, x = layer.split_linear(x, "shortconv.in_proj", x.width, x.width, x.width)
        kernel_size = self.settings.integer("shortconv.l_cache", minimum=2)
        return layer.linear(c * layer.convolve(b * x, "shortconv.conv", kernel_size), "shortconv.out_proj")

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply attention with QK-norm, and then its output projection."""
        q, k, v = layer.qkv(x)
        q, k = layer.rms_norm(q, "attn_q_norm"), layer.rms_norm(k, "attn_k_norm")
        return layer.linear(layer.attend(q, k, v, rope=self.rope(layer)), "attn_output")

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        """Apply the final RMS norm, which LFM2 names after the embedding."""
        return top.rms_norm(x, "token_embd_norm")


MODEL = Lfm2
