"""Gemma 4's assistant: a draft head of a few narrow blocks, in a file of its own."""

from dataclasses import replace

from gpullm.errors import ModelError
from gpullm.files import ModelFile
from gpullm.graph import Tensor, ops
from gpullm.models.architectures.gemma4 import Gemma4
from gpullm.models.forward_batch import ForwardBatch
from gpullm.models.layers import Layer
from gpullm.models.model import Model
from gpullm.models.mtp import DraftHead
from gpullm.models.scope import Scope
from gpullm.models.weights import EMBEDDING


class _Blocks(Gemma4):
    """Gemma 4 blocks that have only queries, and attend to the KV cache of the `main` model's last layers."""

    main: Gemma4

    def count_layers(self, blocks: int) -> int:
        """Return all blocks, which the file calls MTP layers."""
        return blocks

    def prepare(self) -> None:
        """Read nothing, since no layer has a KV cache or embeddings of its own."""

    def attention(self, x: Tensor, layer: Layer) -> Tensor:
        main = self.main
        top = Scope(main.settings, main.weights, (), 0, batch=layer.batch)
        alike = (Layer.of(top, index) for index in reversed(range(main.kv_layers)))
        kind = layer.window, layer.kv_heads, layer.head_size
        if not (source := next((one for one in alike if (one.window, one.kv_heads, one.head_size) == kind), None)):
            raise ModelError(f"the assistant is for another model: no KV cache suits its layer {layer.index}")
        layer.batch.open_cache(source.index, source.kv_heads, source.head_size, window=source.window)
        q = layer.rms_norm(layer.project(x, "attn_q", layer.heads), "attn_q_norm")
        return layer.attend_again(source.index, q, rope=self.rope(layer))


class Gemma4Assistant(DraftHead):
    """Projects a token and the hidden state before it down to its own width, and its result back up."""

    has_kv_cache = False

    def __init__(self, model: Model, file: ModelFile) -> None:
        blocks = _Blocks(file)
        size = blocks.settings.integer("embedding_length_out")
        if not isinstance(model, Gemma4) or size != model.hidden_size:
            raise ModelError(
                f"the assistant is for a gemma4 with a hidden size of {size}, and this is a {model.architecture} with "
                f"{model.hidden_size}"
            )
        super().__init__(model, blocks)
        blocks.main = model

    def follow(self, embedded: Tensor, residual: Tensor, top: Scope) -> list[Tensor]:
        """Store the outputs' hidden states, and zeros for other tokens, whose slots may have another request's."""
        top.batch.store_hidden(top.index, ops.scale(embedded, 0))
        return [top.batch.store_hidden(top.index, self.model.finish(residual, top), only_outputs=True)]

    def guess(self, batch: ForwardBatch, vocabulary: int) -> tuple[Tensor, Tensor]:
        model, blocks = self.model, self.source
        own = Scope(blocks.settings, blocks.weights, (), model.layers, batch=batch)
        embedded = model.embed(replace(self._top(batch), index=EMBEDDING))
        x = ops.concat([embedded, batch.previous_hidden(model.layers, model.hidden_size)], axis=1)
        x = own.linear(x, "nextn.pre_projection")
        for index in range(blocks.layers):
            x = blocks.block(x, Layer.of(own, index))
        x = blocks.finish(x, own)
        hidden = own.linear(x, "nextn.post_projection", model.hidden_size)
        return blocks.lm_head(x, own, vocabulary), batch.store_hidden(model.layers, hidden)
