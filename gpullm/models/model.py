"""The frame of every model: an embedding, a stack of blocks, and heads. An architecture fills in its block."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from gpullm.files import ModelFile, fingerprint
from gpullm.graph import Tensor, ops
from gpullm.graph.selection import select_rows
from gpullm.models.adapters import AdapterSlot
from gpullm.models.forward_batch import ForwardBatch
from gpullm.models.layers import Layer
from gpullm.models.rope import LONG_FACTORS, Rope, original_context
from gpullm.models.scope import Scope
from gpullm.models.settings import Settings
from gpullm.models.weights import EMBEDDING, Weights

_POOLINGS = {-1: None, 0: "none", 1: "mean", 2: "cls", 3: "last", 4: "rank"}
_OTHER_MODELS = "v.", "a.", "mm.", "model.vision_tower.", "mtp."  # towers and drafting heads, in a file of Ollama's


class Forward(NamedTuple):
    hidden_states: list[Tensor]  # the residual stream after each block
    final: Tensor  # every token's vector, which embeddings are pooled from
    logits: Tensor | None  # of the step's output rows, unless the model is an encoder
    scores: Tensor | None  # of those rows, if the model has a classifier


class Model(ABC):
    """Turns metadata and weights into a graph. It knows no device, mask, cache layout or weight format."""

    defaults: ClassVar[Mapping[str, object]] = {}  # for keys that this architecture's files may leave out
    neox: ClassVar[bool] = True  # whether rope pairs the halves of a head, and not neighbours
    scales_local_rope: ClassVar[bool] = True  # whether rope scaling reaches the layers that have a window

    longest_context: int | None = None  # where positions are learned
    start_token: int | None = None  # of the decoder, where there is an encoder too
    digest = ""  # of all its weights, if whoever loads it has computed that

    def __init__(self, file: ModelFile) -> None:
        self.metadata = metadata = file.metadata
        self.weights, self.fingerprint = Weights(file), fingerprint(file, file.stored_metadata)
        self.has_inferred_settings = file.has_translated_settings  # which the file does not have under their own keys
        self._added_keys = file.new_keys
        self.settings = settings = Settings(metadata, self.defaults)
        self.architecture = settings.architecture
        self.trained_context = settings.integer("context_length")
        self.hidden_size = settings.integer("embedding_length")
        has_tokens = "tokenizer.ggml.tokens" in metadata
        self.vocabulary = len(metadata.token_texts()) if has_tokens else settings.integer("vocab_size")
        self.is_causal = settings.flag("attention.causal", True)
        self.pooling = _POOLINGS[settings.integer("pooling_type", -1, minimum=-1, maximum=4)]
        # The last blocks may be heads for predicting further tokens, which plain decoding does not run.
        blocks = settings.integer("block_count", maximum=4096)
        self.layers = blocks - settings.integer("nextn_predict_layers", 0, minimum=0, maximum=blocks - 1)
        for index in range(self.layers, blocks):
            self.weights.skip(f"blk.{index}.")
        self.weights.skip(*_OTHER_MODELS)
        # With LongRoPE, a sequence that has more positions than this takes the long factors, for all of its tokens.
        self.short_positions = original_context(settings) if LONG_FACTORS in self.weights else math.inf
        self._ropes: dict[tuple[int, bool], Rope] = {}
        self.prepare()

    def forward(self, batch: ForwardBatch, adapters: Sequence[AdapterSlot] = ()) -> Forward:
        """The graph of one step. Building it checks the tensors that it reads against the metadata."""
        top = Scope(self.settings, self.weights, batch, adapters, self.layers)
        hidden_states = self.stack(self.embed(replace(top, index=EMBEDDING)), top)
        final = self.vectors(self.finish(hidden_states[-1], top), top)
        chosen = self.finish(select_rows(hidden_states[-1], batch.output_rows), top)
        return Forward(hidden_states, final, self.logits(chosen, top), self.scores(chosen, top))

    def encode(self, batch: ForwardBatch, adapters: Sequence[AdapterSlot] = ()) -> Forward:
        """For a model with a `start_token`: the encoder's graph, which stores what the decoder attends to."""
        raise NotImplementedError(f"{self.architecture} is no encoder-decoder")

    def refuse_unused(self) -> None:
        """After its graphs were built, refuse a file with a key or a tensor that they should have read."""
        self.settings.refuse_unread(self._added_keys)
        self.weights.refuse_unused()

    # What an architecture may replace, in the order that it runs.

    def prepare(self) -> None:  # noqa: B027
        """Read what all graphs share."""

    def embed(self, front: Scope) -> Tensor:
        return front.batch.vectors or self.look_up(front)

    def stack(self, x: Tensor, top: Scope) -> list[Tensor]:
        return run_blocks(self.block, x, top, self.layers)

    @abstractmethod
    def block(self, x: Tensor, layer: Layer) -> Tensor:
        """The residual stream after one layer."""

    def finish(self, x: Tensor, top: Scope) -> Tensor:
        return x

    def vectors(self, x: Tensor, top: Scope) -> Tensor:
        """A projection here comes before pooling, so it must be linear."""
        return x

    def logits(self, x: Tensor, top: Scope) -> Tensor | None:
        return None

    def scores(self, x: Tensor, top: Scope) -> Tensor | None:
        return None

    # What those are made of.

    def embedding(self) -> Tensor:
        return self.weights.matrix("token_embd.weight", self.vocabulary, self.hidden_size, layer=self.embedding_layer())

    def embedding_layer(self) -> int:
        return EMBEDDING

    def look_up(self, front: Scope) -> Tensor:
        x = ops.get_rows(self.embedding(), front.batch.tokens)
        for adapter in front.adapters:
            x = adapter.embedding(x, front.batch.tokens, self.vocabulary)
        return x

    def learned_positions(self, front: Scope) -> Tensor:
        assert self.longest_context == self.trained_context, "kernels check no bounds"
        return ops.get_rows(
            front.matrix("position_embd", self.trained_context, self.hidden_size), front.batch.positions
        )

    def rope(self, layer: Layer) -> Rope:
        """Layers of one kind share theirs, and so one table of angles in a step."""
        if (kind := (layer.head_size, is_local := bool(layer.window))) not in self._ropes:
            options = {"is_local": is_local, "is_scaled": self.scales_local_rope or not is_local}
            self._ropes[kind] = Rope.read(self.settings, self.weights, layer.head_size, neox=self.neox, **options)
        return self._ropes[kind]


def run_blocks(
    block: Callable[[Tensor, Layer], Tensor], x: Tensor, top: Scope, count: int, stem: str = "blk"
) -> list[Tensor]:
    """The residual stream after each."""
    hidden_states = []
    for index in range(count):
        x = block(x, Layer.of(top, index, stem))
        for adapter in top.adapters:
            x = adapter.residual(x, index)
        hidden_states.append(x)
    return hidden_states
