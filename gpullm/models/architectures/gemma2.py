"""Gemma 2. The later Gemmas share its block."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer
from gpullm.models.scope import Scope


class Gemma2(Decoder):
    """A decoder with a norm before and after each half of a block, and a sliding window in every other layer.

    Gemma's norms multiply by one plus their weight. The converter has added that one already.
    """

    defaults = {
        "attention.sliding_window": 4096,
        "attention.sliding_window_pattern": 2,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }
    layers_at_27b = 46

    def prepare(self) -> None:
        """Set the attention scale of the 27B model."""
        # The largest model scales attention scores by a size other than its head size, and no key says so.
        if self.layers == self.layers_at_27b:
            heads = self.settings.integer("attention.head_count", maximum=self.hidden_size, at=0)
            self.settings.defaults["attention.scale"] = (self.hidden_size // heads) ** -0.5

    def embed_tokens(self, front: Scope) -> Tensor:
        """Scale the embeddings by the square root of the hidden size."""
        return ops.scale(super().embed_tokens(front), self.hidden_size**0.5)

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        attended = layer.linear(self.attention(layer.rms_norm(x, "attn_norm"), layer), "attn_output")
        x = x + layer.rms_norm(attended, "post_attention_norm")
        return x + layer.rms_norm(self.feed_forward(x, layer), "post_ffw_norm")

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        """Return the self-attention's result before its output projection."""
        return layer.attend(*layer.qkv(x), rope=self.rope(layer))

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply the pre-norm and the GeGLU feed-forward."""
        return layer.gated_ffn(layer.rms_norm(x, "ffn_norm"), ops.geglu)


MODEL = Gemma2
