"""Llama, and the many models with its block: Mistral, SmolLM, TinyLlama and others."""

from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer


class Llama(Decoder):
    """Attention with rotary positions, then a SwiGLU feed-forward, each behind an RMS norm."""

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        if self.metadata.integer("llama.expert_count", 0, minimum=0):
            raise UnsupportedError("this Llama is a mixture of experts, which is not supported")
        q, k, v = layer.qkv(layer.rms_norm(x, "attn_norm"))
        x = x + layer.linear(layer.attend(q, k, v, rope=self.rope), "attn_output")
        return x + layer.gated_ffn(layer.rms_norm(x, "ffn_norm"), ops.swiglu)


MODEL = Llama
