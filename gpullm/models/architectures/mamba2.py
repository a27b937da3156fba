"""Mamba-2 and Codestral Mamba."""

from gpullm.graph import Tensor
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer
from gpullm.models.state_space import mamba2


class Mamba2(Decoder):
    """A stack of Mamba-2 layers, with no attention or feed-forward."""

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        return x + mamba2(layer.rms_norm(x, "attn_norm"), layer)


MODEL = Mamba2
