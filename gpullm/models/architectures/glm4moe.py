"""GLM-4.5, 4.6 and 4.7, and GLM-4.5-Air."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.experts import SIGMOID
from gpullm.models.layers import Layer
from gpullm.models.mtp import MtpHead


class Glm4Moe(Decoder):
    """An MoE decoder with sigmoid routing, a shared expert and leading dense layers. The large models have QK-norm."""

    defaults = {"expert_gating_func": SIGMOID, "expert_weights_norm": False}
    mtp = MtpHead

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(layer.rms_norm(x, "attn_norm"))
        if layer.has("attn_q_norm"):
            q, k = layer.rms_norm(q, "attn_q_norm"), layer.rms_norm(k, "attn_k_norm")
        x = x + layer.linear(layer.attend(q, k, v, rope=self.rope(layer)), "attn_output")
        return x + layer.dense_or_mixture(layer.rms_norm(x, "post_attention_norm"), ops.swiglu)


MODEL = Glm4Moe
