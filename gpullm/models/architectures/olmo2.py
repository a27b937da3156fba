"""OLMo 2 and OLMo 3."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer


class Olmo2(Decoder):
    """A decoder with a norm after each half of a block and none before, and one QK-norm across all heads.

    In OLMo 3, three layers in four have a sliding window, and their RoPE is never scaled.
    """

    defaults = {"attention.sliding_window_pattern": 4}
    scales_local_rope = False

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        q, k = layer.rms_norm_across_heads(q, "attn_q_norm"), layer.rms_norm_across_heads(k, "attn_k_norm")
        attended = layer.linear(layer.attend(q, k, v, rope=self.rope(layer)), "attn_output")
        x = x + layer.rms_norm(attended, "post_attention_norm")
        return x + layer.rms_norm(layer.gated_ffn(x, ops.swiglu), "post_ffw_norm")


MODEL = Olmo2
