"""Muse Glimmer's text model."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer
from gpullm.models.rope import NoPe
from gpullm.models.scope import Scope

POST_NORM_EPSILON = 1e-8


class MuseGlimmer(Decoder):
    """A decoder with gated attention, and a norm before and after each half of a block.

    Three layers in four have a sliding window and RoPE. The others see everything, and have no positions (NoPE).
    """

    defaults = {"attention.sliding_window_pattern": 4}
    neox = False

    def embed_tokens(self, front: Scope) -> Tensor:
        """Normalize the embeddings."""
        return ops.rms_norm(super().embed_tokens(front), epsilon=front.epsilon)

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        attended = self.attention(layer.rms_norm(x, "attn_norm"), layer)
        x = x + layer.affine(ops.rms_norm(attended, epsilon=POST_NORM_EPSILON), "post_attention_norm")
        y = layer.gated_ffn(layer.rms_norm(x, "ffn_norm"), ops.swiglu)
        return x + layer.affine(ops.rms_norm(y, epsilon=POST_NORM_EPSILON), "post_ffw_norm")

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply attention with QK-norm and a sigmoid output gate, and then its output projection."""
        q, k, v = layer.qkv(x)
        q, k = layer.rms_norm(q, "attn_q_norm"), layer.rms_norm(k, "attn_k_norm")
        attended = layer.attend(q, k, v, rope=self.rope(layer) if layer.window else NoPe())
        return layer.linear(attended * ops.sigmoid(layer.linear(x, "attn_gate", attended.width)), "attn_output")

    def logits(self, x: Tensor, top: Scope) -> Tensor:
        """Scale the logits before their soft cap."""
        return super().logits(ops.scale(x, self.settings.positive("logit_scale")), top)


MODEL = MuseGlimmer
