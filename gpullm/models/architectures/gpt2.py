"""GPT-2."""

from gpullm.graph import Tensor, ops
from gpullm.models.decoder import Decoder
from gpullm.models.layers import Layer
from gpullm.models.scope import Scope


class Gpt2(Decoder):
    """A decoder with learned positions, layer norms, and a feed-forward with no gate."""

    def prepare(self) -> None:
        """Limit the context to the position table."""
        self.longest_context = self.trained_context

    def embed(self, front: Scope) -> Tensor:
        return super().embed(front) + self.learned_positions(front)

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        q, k, v = layer.qkv(layer.layer_norm(x, "attn_norm"))
        x = x + layer.linear(layer.attend(q, k, v, rope=None), "attn_output")
        return x + layer.ffn(layer.layer_norm(x, "ffn_norm"), ops.gelu)

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        return top.layer_norm(x, "output_norm")


MODEL = Gpt2
