"""nomic-embed-text 1 and 1.5."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.bert import Bert
from gpullm.models.layers import Layer
from gpullm.models.scope import Scope


class NomicBert(Bert):
    """A BERT with RoPE and SwiGLU."""

    def prepare(self) -> None:
        """Leave the context length unlimited, since there is no position table."""

    def with_positions(self, x: Tensor, front: Scope) -> Tensor:
        return x

    def attention(self, x: Tensor, layer: Layer, bias: Tensor | None) -> Tensor:
        return layer.attend(*layer.qkv(x), rope=self.rope(layer), bias=bias)

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.gated_ffn(x, ops.swiglu)


MODEL = NomicBert
