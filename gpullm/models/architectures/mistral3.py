"""The text models of Ministral 3, Devstral 2 and Mistral Small 3."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.llama import Llama
from gpullm.models.layers import Layer
from gpullm.models.rope import original_context


class Mistral3(Llama):
    """A Llama whose queries are scaled with the logarithm of their position, counted in original context lengths."""

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        q = with_temperature(
            q, layer, self.settings.real("attention.temperature_scale", 0), original_context(self.settings)
        )
        return layer.attend(q, k, v, rope=self.rope(layer))


def with_temperature(q: Tensor, layer: Layer, growth: float, length: int, first: int = 0) -> Tensor:
    """Return `q` times `1 + growth * log(1 + position // length)`, with positions counted from `first`."""
    if not growth:
        return q
    # Half a token keeps the quotient clear of whole numbers, where rounding would decide.
    lengths = ops.floor(ops.scale(ops.cpy(layer.batch.positions, "F32"), 1 / length, 1 + (first + 0.5) / length))
    return q * ops.scale(ops.log(lengths), growth, 1)[:, None, None]


MODEL = Mistral3
