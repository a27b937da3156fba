"""OLMo 2 and OLMo 3."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer, join_heads, split_heads


class Olmo2(Decoder):
    """A decoder with a norm after each half of a block and none before, and one QK-norm across all heads.

    In OLMo 3, three layers in four have a sliding window, and their RoPE is never scaled.
    """

    defaults = {"attention.sliding_window_pattern": 4}
    scales_local_rope = False

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        q, k = (
            split_heads(layer.rms_norm(join_heads(heads), name), layer.head_size)
            for heads, name in ((q, "attn_q_norm"), (k, "attn_k_norm"))
        )
        attended = layer.linear(layer.attend(q, k, v, rope=self.rope(layer)), "attn_output")
        x = x + layer.rms_norm(attended, "post_attention_norm")
        return x + layer.rms_norm(layer.gated_ffn(x, ops.swiglu), "post_ffw_norm")


MODEL = Olmo2
