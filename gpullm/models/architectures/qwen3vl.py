"""Qwen3-VL's text model."""

from gpullm.graph import Tensor
from gpullm.models.architectures.qwen3 import Qwen3
from gpullm.models.layers import Layer


class Qwen3Vl(Qwen3):
    """A Qwen 3 with M-RoPE and deepstack: each of its first blocks adds another of an image's embeddings."""

    has_mrope = True

    def prepare(self) -> None:
        """Read the number of deepstack layers."""
        self.deepstack_layers = self.settings.integer("n_deepstack_layers", 0, minimum=0, maximum=self.layers)

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        x, vectors = super().block(x, layer), layer.batch.vectors
        return x + vectors[:, 1 + layer.index] if vectors and layer.index < self.deepstack_layers else x


MODEL = Qwen3Vl
