"""MiniMax-M2 and its successors with the same block."""

from gpullm.graph import Tensor
from gpullm.models.architectures.llama import Llama
from gpullm.models.experts import SIGMOID
from gpullm.models.layers import Layer, join_heads, split_heads


class MiniMaxM2(Llama):
    """An MoE Llama with sigmoid routing, and one QK-norm across all heads."""

    defaults = {"expert_gating_func": SIGMOID}
    neox = True

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        q = split_heads(layer.rms_norm(join_heads(q), "attn_q_norm"), layer.head_size)
        k = split_heads(layer.rms_norm(join_heads(k), "attn_k_norm"), layer.head_size)
        return layer.attend(q, k, v, rope=self.rope(layer))


MODEL = MiniMaxM2
