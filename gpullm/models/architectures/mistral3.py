"""The text models of Ministral 3, Devstral 2 and Mistral Small 3."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.llama import Llama
from gpullm.models.layers import Layer
from gpullm.models.rope import original_context


class Mistral3(Llama):
    """A Llama whose queries are scaled with the logarithm of their position, counted in original context lengths."""

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(x)
        if growth := self.settings.real("attention.temperature_scale", 0):
            positions, context = ops.cpy(layer.batch.positions, "F32"), original_context(self.settings)
            # Half a token keeps the quotient clear of whole numbers, where rounding would decide.
            contexts = ops.floor(ops.scale(positions, 1 / context, 1 + 0.5 / context))
            q *= ops.scale(ops.log(contexts), growth, 1)[:, None, None]
        return layer.attend(q, k, v, rope=self.rope(layer))


MODEL = Mistral3
