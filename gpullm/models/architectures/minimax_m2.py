"""MiniMax-M2, M2.1 and M2.5."""

from gpullm.graph import Tensor
from gpullm.models.architectures.llama import Llama
from gpullm.models.experts import SIGMOID
from gpullm.models.layers import Layer


class MiniMaxM2(Llama):
    """An MoE Llama with sigmoid routing, and one QK-norm across all heads."""

    defaults = {"expert_gating_func": SIGMOID}
    neox = True

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        q, k = layer.rms_norm_across_heads(q, "attn_q_norm"), layer.rms_norm_across_heads(k, "attn_k_norm")
        return layer.attend(q, k, v, rope=self.rope(layer))


MODEL = MiniMaxM2
