"""Granite 4.0 H, dense and MoE."""

from gpullm.graph import Tensor
from gpullm.models.architectures.granite import Granite
from gpullm.models.layers import Layer
from gpullm.models.state_space import has_attention, mamba2


class GraniteHybrid(Granite):
    """A Granite in which most layers have Mamba-2 in place of attention."""

    def mixer(self, x: Tensor, layer: Layer) -> Tensor:
        return super().mixer(x, layer) if has_attention(layer) else mamba2(x, layer)


MODEL = GraniteHybrid
