"""The ends of a model that predicts the next token."""

from gpullm.graph import Tensor, ops
from gpullm.models.model import Model
from gpullm.models.scope import Scope
from gpullm.models.weights import EMBEDDING


class Decoder(Model):
    """An RMS norm after the last block, then the output matrix. A file without one uses its embedding again."""

    @property
    def is_tied(self) -> bool:
        return "output.weight" not in self.weights

    def embedding_layer(self) -> int:
        return self.layers if self.is_tied else EMBEDDING

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        return top.rms_norm(x, "output_norm")

    def logits(self, x: Tensor, top: Scope) -> Tensor:
        if self.is_tied:
            logits = top.biased(ops.mul_mat(self.embedding(), x), "output")
        else:
            logits = top.linear(x, "output", self.vocabulary)
        cap = self.settings.real("final_logit_softcapping", 0)
        return ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap) if cap else logits
