"""Gemma 3's text model."""

from gpullm.graph import Tensor
from gpullm.models.architectures.gemma2 import Gemma2
from gpullm.models.layers import Layer


class Gemma3(Gemma2):
    """A Gemma 2 with QK-norm in place of the soft cap on attention scores.

    Five layers in six have a sliding window, and their RoPE is never scaled.
    """

    defaults = {"attention.sliding_window_pattern": 6, "rope.freq_base_swa": 10000}
    scales_local_rope = False
    has_non_causal_images = True
    layers_at_27b = 62

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        q, k = layer.rms_norm(q, "attn_q_norm"), layer.rms_norm(k, "attn_k_norm")
        return layer.attend(q, k, v, rope=self.rope(layer), sees_whole_images=True)


MODEL = Gemma3
