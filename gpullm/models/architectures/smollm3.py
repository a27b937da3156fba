"""SmolLM3."""

from gpullm.graph import Tensor
from gpullm.models.architectures.llama import Llama
from gpullm.models.layers import Layer
from gpullm.models.rope import NoPe


class SmolLm3(Llama):
    """A Llama in which every fourth layer has no positional encoding (NoPE)."""

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        pattern = self.settings.flags("attention.rope_pattern")  # which older files lack
        has_rope = pattern[layer.index] if pattern else (layer.index + 1) % 4
        return layer.attend(*layer.qkv(x), rope=self.rope(layer) if has_rope else NoPe())


MODEL = SmolLm3
