"""Nemotron-H, Nemotron Nano 2 and the dense Nemotron 3 Nano."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer
from gpullm.models.state_space import has_attention, mamba2


class NemotronH(Decoder):
    """A hybrid in which a block is only one of Mamba-2, attention without positions, or a squared-ReLU feed-forward."""

    def prepare(self) -> None:
        """Let the RMS norms' epsilon go by the layer norms' key, which is all that some files have."""
        if epsilon := self.settings.real("attention.layer_norm_epsilon", 0):
            self.settings.defaults["attention.layer_norm_rms_epsilon"] = epsilon

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        if self.settings.integer("feed_forward_length", minimum=0, at=layer.index):
            mix = self.feed_forward
        else:
            mix = self.attention if has_attention(layer) else mamba2
        return x + mix(layer.rms_norm(x, "attn_norm"), layer)

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply attention and its output projection. Only the recurrent layers tell it the order of the tokens."""
        return layer.linear(layer.attend(*layer.qkv(x), rope=None), "attn_output")

    def feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply a feed-forward layer, which has no gate."""
        return layer.ffn(x, squared_relu)


def squared_relu(x: Tensor) -> Tensor:
    """Return `max(x, 0) ** 2`, in one kernel."""
    return ops.reglu(x, x)


MODEL = NemotronH
