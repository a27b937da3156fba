"""Gemma 2, and the block that the later Gemmas share."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer
from gpullm.models.scope import Scope


class Gemma2(Decoder):
    """Each half of a block has a norm before it and a norm after it. Every other layer sees only a window.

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
        # The largest model scales its scores by another size than that of its heads, and no key says so.
        if self.layers == self.layers_at_27b:
            heads = self.settings.integer("attention.head_count", maximum=self.hidden_size, at=0)
            self.settings.defaults["attention.scale"] = (self.hidden_size // heads) ** -0.5

    def look_up(self, front: Scope) -> Tensor:
        return ops.scale(super().look_up(front), self.hidden_size**0.5)

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        attended = layer.linear(self.attention(layer.rms_norm(x, "attn_norm"), layer), "attn_output")
        x = x + layer.rms_norm(attended, "post_attention_norm")
        return x + layer.rms_norm(self.feed_forward(x, layer), "post_ffw_norm")

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.attend(*layer.qkv(x), rope=self.rope(layer))

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.gated_ffn(layer.rms_norm(x, "ffn_norm"), ops.geglu)


MODEL = Gemma2
