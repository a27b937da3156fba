"""Qwen 3, and its embedders and rerankers."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.qwen2 import Qwen2
from gpullm.models.layers import Layer
from gpullm.models.scope import Scope


class Qwen3(Qwen2):
    """A Llama with QK-norm: Q and K are RMS-normalized per head."""

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        q, k = layer.rms_norm(q, "attn_q_norm"), layer.rms_norm(k, "attn_k_norm")
        return layer.attend(q, k, v, rope=self.rope(layer))

    def scores(self, x: Tensor, top: Scope) -> Tensor | None:
        """Return a reranker's probabilities of "yes" and "no". Its head is those two rows of the LM head."""
        answers = top.head(x, "cls.output")
        return answers and ops.soft_max(answers)


MODEL = Qwen3
