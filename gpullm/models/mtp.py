"""Draft heads, which guess further tokens from a model's own hidden states: multi-token prediction (MTP)."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from gpullm.graph import Tensor, ops, ordered
from gpullm.models.forward_batch import ForwardBatch
from gpullm.models.layers import Layer
from gpullm.models.scope import Scope
from gpullm.models.weights import EMBEDDING

if TYPE_CHECKING:
    from gpullm.models.decoder import Decoder


class DraftHead(ABC):
    """Predicts the token after the next, from the next token and the hidden state that it was sampled from.

    The KV cache keeps those hidden states in their tokens' slots. A guess leaves the head's own there, for the guess
    after it, until the model's step overwrites that. All of a head is on the device of the model's output.
    """

    has_kv_cache: ClassVar[bool]  # if not, it attends to the model's, and makes all guesses from one position

    def __init__(self, model: "Decoder", source: "Decoder") -> None:
        """Make a head for `model` from the weights of `source`, which is the same model or a file of its own."""
        self.model, self.source = model, source
        source.weights.home = None if source is model else model.layers

    @abstractmethod
    def follow(self, embedded: Tensor, residual: Tensor, top: Scope) -> list[Tensor]:
        """Return the cache writes that keep up with a step of the model, from its stack's input and output.

        A head with no KV cache is given only the output rows of `residual`.
        """

    @abstractmethod
    def guess(self, batch: ForwardBatch, vocabulary: int) -> tuple[Tensor, Tensor]:
        """Return the logits of the vocabulary's first tokens, and the write of the hidden state for the next guess."""

    def _top(self, batch: ForwardBatch, index: int | None = None) -> Scope:
        model = self.model
        return Scope(model.settings, model.weights, (), model.layers if index is None else index, batch=batch)


class MtpHead(DraftHead):
    """One more block behind two norms and a projection, as DeepSeek V3 has it. Of several, only the first is used."""

    has_kv_cache = True

    @staticmethod
    def is_in(model: "Decoder") -> bool:
        """Return whether a file has the head's weights, which fine-tunes often drop while their metadata stays."""
        return f"blk.{model.layers}.nextn.eh_proj.weight" in model.weights

    def follow(self, embedded: Tensor, residual: Tensor, top: Scope) -> list[Tensor]:
        """Store the hidden states, and the block's keys and values. The rest of the block is not computed."""
        layer = self._layer(top.batch)
        hidden = self.normalized(self.hidden_state(residual, top), layer)
        top.batch.store_hidden(layer.index, hidden)
        nodes = ordered([self._block(embedded, layer)])
        return [node for node in nodes if node.op == "set_rows" and node.owner.layer == layer.index]

    def guess(self, batch: ForwardBatch, vocabulary: int) -> tuple[Tensor, Tensor]:
        layer, top = self._layer(batch), self._top(batch)
        hidden, final = self.finish(self._block(self.model.embed(replace(top, index=EMBEDDING)), layer), layer)
        if layer.has(name := "nextn.shared_head_head"):
            logits = layer.linear(final, name, self.model.vocabulary, rows=range(vocabulary))
        else:
            logits = self.model.lm_head(final, top, vocabulary)
        return logits, batch.store_hidden(layer.index, self.normalized(hidden, layer))

    # Hooks that an architecture's head may override, in the order that they run.

    @property
    def hidden_size(self) -> int:
        """The size of the hidden state that the head takes."""
        return self.model.hidden_size

    def hidden_state(self, residual: Tensor, top: Scope) -> Tensor:
        """Return what the head takes of the model's last residual stream."""
        return self.model.finish(residual, top)

    def normalized(self, hidden: Tensor, layer: Layer) -> Tensor:
        """Apply the hidden state's norm, after which float16 can hold it."""
        return layer.rms_norm(hidden, "nextn.hnorm")

    def block(self, embedded: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        """Join each token's embedding with the normalized hidden state before it, and run the head's block."""
        joined = ops.concat([layer.rms_norm(embedded, "nextn.enorm"), hidden], axis=1)
        return self.source.block(layer.linear(joined, "nextn.eh_proj"), layer)

    def finish(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """Return the hidden state for the next guess, and the input of the LM head."""
        has_norm = layer.has(name := "nextn.shared_head_norm")
        final = layer.rms_norm(x, name) if has_norm else self.model.finish(x, self._top(layer.batch))
        return final, final

    def _layer(self, batch: ForwardBatch) -> Layer:
        return Layer.of(Scope(self.source.settings, self.source.weights, (), 0, batch=batch), self.model.layers)

    def _block(self, embedded: Tensor, layer: Layer) -> Tensor:
        batch = layer.batch
        if layer.has(name := "nextn.embed_tokens") and not batch.vectors:
            embedded = ops.get_rows(layer.matrix(name, self.model.vocabulary, self.model.hidden_size), batch.tokens)
        return self.block(embedded, batch.previous_hidden(layer.index, self.hidden_size), layer)
