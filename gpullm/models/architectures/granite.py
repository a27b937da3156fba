"""IBM's Granite 3, and the Granite 4 models that have only attention."""

from gpullm.graph import Tensor, ops
from gpullm.models.architectures.llama import Llama
from gpullm.models.layers import Layer
from gpullm.models.rope import NoPe
from gpullm.models.scope import Scope


class Granite(Llama):
    """A Llama with μP's four scales: of the embeddings, the attention scores, each residual branch and the logits."""

    def prepare(self) -> None:
        """Read the scales, for which zero means none. `Layer` reads that of attention."""
        self.embedding_scale, self.residual_scale, self.logit_divisor = (
            self.settings.real(f"{part}_scale", 0) or 1.0 for part in ("embedding", "residual", "logit")
        )
        self.has_rope = self.settings.flag("rope.scaling.finetuned", True)  # which is what Granite's files mean by it
        # Granite 4 keeps these even with no Mamba layer, and Granite Vision's is for images.
        for key in ("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank", "deepstack_mapping"):
            self.settings.ignore(key)

    def embed(self, front: Scope) -> Tensor:
        """Scale the embeddings, including those that a caller gives."""
        return _scaled(super().embed(front), self.embedding_scale)

    def block(self, x: Tensor, layer: Layer) -> Tensor:
        x = x + _scaled(self.mixer(layer.rms_norm(x, "attn_norm"), layer), self.residual_scale)
        return x + _scaled(self.feed_forward(layer.rms_norm(x, "ffn_norm"), layer), self.residual_scale)

    def mixer(self, x: Tensor, layer: Layer) -> Tensor:
        """Apply the half of a block that mixes tokens, with its output projection."""
        return layer.linear(self.attention(x, layer), "attn_output")

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.attend(*layer.qkv(x), rope=self.rope(layer) if self.has_rope else NoPe())

    def logits(self, x: Tensor, top: Scope) -> Tensor:
        return _scaled(super().logits(x, top), 1 / self.logit_divisor)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)


MODEL = Granite
