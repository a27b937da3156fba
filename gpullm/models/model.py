"""The base class of every model: an embedding, a stack of blocks, and heads. An architecture defines its block."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from gpullm.files import ModelFile, fingerprint
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.graph.selection import select_rows
from gpullm.models.adapters import AdapterSlot
from gpullm.models.dense import read_dense
from gpullm.models.forward_batch import ForwardBatch
from gpullm.models.layers import Layer
from gpullm.models.rope import LONG_FACTORS, Rope, original_context
from gpullm.models.scope import Scope
from gpullm.models.settings import Settings
from gpullm.models.weights import EMBEDDING, Weights

if TYPE_CHECKING:
    from gpullm.models.mtp import DraftHead

_POOLINGS = {-1: None, 0: "none", 1: "mean", 2: "cls", 3: "last", 4: "rank"}
_OTHER_MODELS = "v.", "a.", "mm.", "model.vision_tower.", "mtp."  # media towers and MTP heads, in Ollama's files


class Forward(NamedTuple):
    """The outputs of a forward pass's graph."""

    hidden_states: list[Tensor]  # the residual stream after each block, and then any further ones that a model has
    final: Tensor  # every token's final hidden state, which embeddings are pooled from
    logits: Tensor | None  # of the step's output rows, unless the model is an encoder
    scores: Tensor | None  # of those rows, if the model has a classifier
    writes: Sequence[Tensor] = ()  # for the draft head; nothing in this step reads them


class Model(ABC):
    """Turns metadata and weights into a graph. It knows no device, mask, cache layout or weight format."""

    defaults: ClassVar[Mapping[str, object]] = {}  # for keys that this architecture's files may leave out
    neox = True  # whether RoPE pairs the two halves of a head, rather than adjacent values
    scales_local_rope: ClassVar[bool] = True  # whether RoPE scaling also applies to sliding-window layers
    has_mrope: ClassVar[bool] = False  # whether RoPE turns an image's tokens by their rows and columns

    has_non_causal_images = False  # whether, in any layer, an image's tokens all attend to each other
    streams = 1  # how many residual streams of the hidden size a token has between blocks
    deepstack_layers = 0  # how many of the first blocks add further embeddings of an image
    vision_bytes = 0  # that the loader wants set aside for a vision encoder
    longest_context: int | None = None  # the size of the position table, if positions are learned
    start_token: int | None = None  # the decoder's first token, in an encoder-decoder
    encoder_layers = 0  # of an encoder-decoder, whose `layers` are its decoder's
    head: "DraftHead | None" = None  # if the loader has given it one to draft with
    digest = ""  # a hash of all the weights, if the loader has computed one

    def __init__(self, file: ModelFile) -> None:
        self.file = file  # which is closed once the weights are loaded
        self.metadata = metadata = file.metadata
        self.weights, self.fingerprint = Weights(file), fingerprint(file, file.stored_metadata)
        self.has_inferred_settings = file.has_translated_settings  # ones that the file lacks under their own keys
        self._added_keys = file.new_keys
        self.settings = settings = Settings(metadata, self.defaults)
        self.architecture = settings.architecture
        self.trained_context = settings.integer("context_length")
        self.hidden_size = settings.integer("embedding_length")
        has_tokens = "tokenizer.ggml.tokens" in metadata
        self.vocabulary = len(metadata.token_texts()) if has_tokens else settings.integer("vocab_size")
        self.padded_vocabulary = self.vocabulary  # the rows of the embedding and the LM head, of which more go unused
        self.is_causal = settings.flag("attention.causal", True)
        self.pooling = _POOLINGS[settings.integer("pooling_type", -1, minimum=-1, maximum=4)]
        blocks = settings.integer("block_count", maximum=4096)
        self.layers = self.count_layers(blocks)
        for index in range(self.layers, blocks):
            self.weights.skip(f"blk.{index}.")
        self.weights.skip(*_OTHER_MODELS)
        # With LongRoPE, a sequence that has more positions than this takes the long factors, for all of its tokens.
        self.short_positions = original_context(settings) if LONG_FACTORS in self.weights else math.inf
        self._ropes: dict[tuple[int, bool], Rope] = {}
        self.dense = read_dense(settings, self.weights, self.hidden_size)
        self.prepare()

    def forward(self, batch: ForwardBatch, adapters: Sequence[AdapterSlot] = ()) -> Forward:
        """Build the graph of one forward pass. This checks the tensors that it reads against the metadata."""
        top = Scope(self.settings, self.weights, adapters, self.layers, batch=batch)
        hidden_states = self.stack(embedded := self.embed(replace(top, index=EMBEDDING)), top)
        residual, needs_every_row = hidden_states[-1], self.head and self.head.has_kv_cache
        selected = (stored_rows if needs_every_row else select_rows)(residual, batch.output_rows)
        final, chosen = self.vectors(self.finish(residual, top), top), self.finish(selected, top)
        writes = self.head.follow(embedded, residual if needs_every_row else selected, top) if self.head else ()
        logits, scores = self.logits(chosen, top), self.scores(self.pooled(chosen, final, top), top)
        return Forward(hidden_states, final, logits, scores, writes)

    def encode(self, batch: ForwardBatch, adapters: Sequence[AdapterSlot] = ()) -> Forward:
        """Build the encoder's graph, which stores the cross-attention cache. The model must have a `start_token`."""
        raise NotImplementedError(f"{self.architecture} is no encoder-decoder")

    def refuse_unused(self) -> None:
        """Raise if the file has a key or a tensor that no graph has read. Call it after the graphs are built."""
        self.settings.refuse_unread(self._added_keys)
        self.weights.refuse_unused()

    # Hooks that an architecture may override, in the order that they run.

    def count_layers(self, blocks: int) -> int:
        """Return how many of the file's blocks the model runs. Any after those are for multi-token prediction."""
        return blocks - self.settings.integer("nextn_predict_layers", 0, minimum=0, maximum=blocks - 1)

    def prepare(self) -> None:  # noqa: B027
        """Read and check the settings that all graphs share."""

    def embed(self, front: Scope) -> Tensor:
        """Return the first block's input: each token's embedding, or the vector that it comes with."""
        x, batch = self.embed_tokens(front), front.batch
        return x * batch.is_text + batch.vectors[:, 0] if batch.vectors else x

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        """Run all blocks, and return the residual stream after each. More states may follow; `finish` gets the last."""
        return run_blocks(self.block, x, top, self.layers)

    @abstractmethod
    def block(self, x: Tensor, layer: Layer) -> Tensor:
        """Return the residual stream after one block."""

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        """Apply what comes between the last block and the heads, usually a norm."""
        return x

    def vectors(self, x: Tensor, top: Scope) -> Tensor:
        """Return the vectors that embeddings are pooled from. Pooling comes later, so a projection must be linear."""
        return x

    def logits(self, x: Tensor, top: Scope) -> Tensor | None:
        """Return the next-token logits, or None if the model has no LM head."""
        return None

    def pooled(self, chosen: Tensor, final: Tensor, top: Scope) -> Tensor:
        """Return what the classifier reads, from the final states of the output rows and those of all tokens."""
        return chosen

    def scores(self, x: Tensor, top: Scope) -> Tensor | None:
        """Return the classifier's output, or None if the model has no classifier."""
        return None

    # Building blocks for those hooks.

    def embedding(self) -> Tensor:
        """Return the token embedding matrix."""
        shape, rows = (self.padded_vocabulary, self.hidden_size), range(self.vocabulary)
        return self.weights.matrix("token_embd.weight", *shape, layer=self.embedding_layer(), rows=rows)

    def embedding_layer(self) -> int:
        """Return the layer whose device holds the token embedding."""
        return EMBEDDING

    def embed_tokens(self, front: Scope) -> Tensor:
        """Look up the tokens' embeddings, and apply the adapters to them."""
        x = self.weights.rotation.restored(ops.get_rows(self.embedding(), front.batch.tokens))
        for adapter in front.adapters:
            x = adapter.embedding(x, front.batch.tokens, self.padded_vocabulary)
        return x

    def learned_positions(self, front: Scope) -> Tensor:
        """Look up the learned embeddings of the tokens' positions."""
        assert self.longest_context == self.trained_context, "kernels check no bounds"
        return ops.get_rows(
            front.matrix("position_embd", self.trained_context, self.hidden_size), front.batch.positions
        )

    def rope(self, layer: Layer) -> Rope:
        """Return a layer's RoPE. Layers of one kind share it, so a step computes one table of angles for them."""
        if (kind := (layer.head_size, is_local := bool(layer.window))) not in self._ropes:
            options = {"is_local": is_local, "is_scaled": self.scales_local_rope or not is_local}
            self._ropes[kind] = Rope.read(
                self.settings, self.weights, layer.head_size, neox=self.neox, has_mrope=self.has_mrope, **options
            )
        return self._ropes[kind]


def run_blocks(
    block: Callable[[Tensor, Layer], Tensor], x: Tensor, top: Scope, count: int, stem: str = "blk", *, first: int = 0
) -> list[Tensor]:
    """Run the blocks from `first` up to `count` with any control vectors, and return the residual stream after each."""
    hidden_states = []
    for index in range(first, count):
        x = block(x, Layer.of(top, index, stem))
        for adapter in top.adapters:
            x = adapter.residual(x, index)
        hidden_states.append(x)
    return hidden_states
