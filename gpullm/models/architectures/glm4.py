"""GLM-4-0414, GLM-Z1, and the text model of GLM-4.1V."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer
from gpullm.models.rope import MROPE_SECTIONS


class Glm4(Decoder):
    """A decoder with a norm before and after each half of a block, RoPE on half of each head, and a fused SwiGLU."""

    def prepare(self) -> None:
        """Choose the RoPE's pairs. For the models with M-RoPE, llama.cpp's converter permutes Q and K into halves."""
        self.neox = any(self.settings.integers(MROPE_SECTIONS))

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        attended = layer.attend(*layer.qkv(layer.rms_norm(x, "attn_norm")), rope=self.rope(layer))
        x = x + layer.rms_norm(layer.linear(attended, "attn_output"), "post_attention_norm")
        return x + layer.rms_norm(layer.fused_ffn(layer.rms_norm(x, "ffn_norm"), ops.swiglu), "post_ffw_norm")


MODEL = Glm4
