"""The base class of models that predict the next token."""

from gpullm.graph import Tensor, ops
from gpullm.models.model import Model
from gpullm.models.scope import Scope
from gpullm.models.weights import EMBEDDING


class Decoder(Model):
    """A model that ends in an RMS norm and an LM head. A file with no output matrix has tied embeddings."""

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
        if self.is_tied:
            logits = top.biased(ops.mul_mat(self.embedding(), x), "output")
        else:
            logits = top.linear(x, "output", self.vocabulary)
        cap = self.settings.real("final_logit_softcapping", 0)
        return ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap) if cap else logits
