"""The base class of models that predict the next token."""

from typing import ClassVar

from gpullm.graph import Tensor, ops
from gpullm.models.model import Model
from gpullm.models.mtp import MtpHead
from gpullm.models.scope import Scope
from gpullm.models.weights import EMBEDDING


class Decoder(Model):
    """A model that ends in an RMS norm and an LM head. A file with no output matrix has tied embeddings."""

    mtp: ClassVar[type[MtpHead] | None] = None  # the multi-token prediction head that its files may have

    @property
    def is_tied(self) -> bool:
        """Whether the LM head is the token embedding."""
        return "output.weight" not in self.weights

    def embedding_layer(self) -> int:
        """Place a tied embedding with the LM head, which reads all of it in every step."""
        return self.layers if self.is_tied else EMBEDDING

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        """Apply the final RMS norm."""
        return top.rms_norm(x, "output_norm")

    def logits(self, x: Tensor, top: Scope) -> Tensor:
        """Apply the LM head, and then the logit soft cap if the model has one."""
        logits, cap = self.lm_head(x, top, self.vocabulary), self.settings.real("final_logit_softcapping", 0)
        return ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap) if cap else logits

    def lm_head(self, x: Tensor, top: Scope, tokens: int) -> Tensor:
        """Project to the vocabulary's first `tokens`."""
        if not self.is_tied:
            return top.linear(x, "output", self.padded_vocabulary, rows=range(tokens))
        matrix = top.matrix("token_embd", self.padded_vocabulary, self.hidden_size, rows=range(tokens))
        logits = ops.mul_mat(matrix, self.weights.rotation.rotated(x, "token_embd.weight"))
        logits = top.adapted(logits, x, "output", self.padded_vocabulary, kept=slice(0, tokens))
        return top.biased(logits, "output") if tokens == self.vocabulary else logits
