"""A model's `ForwardBatch`: the graph inputs that a batch's metadata fills, and attention and recurrence over them."""

from collections.abc import Callable
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np

from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, constant, placeholder
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import get_rows, stored_rows, write_rows
from gpullm.graph.ops.recurrence import Recurrence
from gpullm.graph.ops.sparse import Selection, Sparsity, select_blocks
from gpullm.graph.ops.views import cpy
from gpullm.kv_cache.metadata import BatchMetadata, VectorMetadata, block_positions, integers
from gpullm.kv_cache.spec import FULL, RECURRENT, CacheSpec, chunked, sliding_window
from gpullm.kv_cache.storage import KShift, KVCache

Fill = Callable[[BatchMetadata], np.ndarray]


class CausalBatch:
    """A decoder's batch of up to so many tokens and outputs. An input exists only once the model has a use for it."""

    def __init__(
        self,
        cache: KVCache,
        tokens: int,
        outputs: int,
        vector_shape: tuple[int, int] | None = None,
        *,
        is_decode: bool = False,
        is_long: bool = False,
    ) -> None:
        """Declare the batch's graph inputs.

        With a `vector_shape`, any of its tokens may come with embeddings. `is_decode` asks for decode attention.
        """
        self._cache, self._capacity, self.is_long = cache, tokens, is_long
        self._attend: Callable[..., Tensor] = partial(attend, is_decode_batch=is_decode, row_length=cache.row_length)
        self._max_keys = cache.row_length
        self._inputs: dict[str, tuple[Tensor, Fill]] = {}
        self._count = self._length("tokens", attrgetter("tokens"))
        self.tokens, self.positions, self._table_indexes = (
            self._per_token(name, attrgetter(name)) for name in ("tokens", "positions", "table_indexes")
        )
        self.vectors = placeholder("F32", (tokens, *vector_shape), length=self._count) if vector_shape else None
        output_rows = attrgetter("output_rows")
        self.output_rows = self._input("output_rows", (outputs,), self._length("outputs", output_rows), output_rows)
        self._tables: dict[CacheSpec, Tensor] = {}
        # Each layer's keys and values, their group, and whether it sees whole images.
        self._stored: dict[int, tuple[Tensor, Tensor, CacheSpec, bool]] = {}
        self._hidden: dict[int, Tensor] = {}  # after this step's write
        self.writes: list[Tensor] = []  # that nothing in this step reads, so a Program must be asked for them

    @cached_property
    def token_types(self) -> Tensor:
        return self._per_token(
            "token_types", lambda batch: np.zeros_like(batch.tokens) if batch.token_types is None else batch.token_types
        )

    @cached_property
    def is_text(self) -> Tensor:
        return cpy(self._per_token("is text", lambda batch: 1 - integers(_vectors(batch).is_vector), 1), "F32")

    def rope_positions(self, axes: tuple[int, ...]) -> Tensor:
        def fill(batch: BatchMetadata) -> np.ndarray:
            return batch.positions[:, None] + _vectors(batch).mrope_offsets.take(axes, axis=1)

        return self._per_token(f"positions by {axes}", fill, len(axes)) if axes and self.vectors else self.positions

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        k_shift: KShift | None,
        window: int | None = None,
        is_chunked: bool = False,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        sees_whole_images: bool = False,
        cache: str = "",
        selection: Selection | None = None,
    ) -> Tensor:
        if selection and (window or bias):
            raise UnsupportedError("a layer with sparse attention cannot have a sliding window or a bias by distance")
        spec = (chunked if is_chunked else sliding_window)(window) if window else FULL
        keys, values = self._store(spec, layer, k, v, k_shift, cache)
        self._stored[layer] = keys, values, spec, sees_whole_images and bool(self.vectors)
        if selection:  # no two tokens share a span, as in a decode batch
            return attend(q, keys, values, *selection, scale=scale, softcap=softcap, sinks=sinks, is_decode_batch=True)
        return self._attend(q, *self._cached(layer), scale=scale, softcap=softcap, sinks=sinks, bias=bias)

    def attend_latent(
        self, layer: int, q: Tensor, k: Tensor, latent_size: int, *, scale: float, k_shift: KShift
    ) -> Tensor:
        latents = self._store_latents(layer, k, latent_size, k_shift)
        self._stored[layer] = latents, latents, FULL, False
        return self._attend(q, *self._cached(layer), scale=scale, latent_size=latent_size)

    def attend_again(self, layer: int, q: Tensor, *, scale: float, softcap: float = 0.0) -> Tensor:
        return self._attend(q, *self._cached(layer), scale=scale, softcap=softcap)

    def open_cache(self, layer: int, kv_heads: int, head_size: int, *, window: int | None) -> None:
        spec = sliding_window(window) if window else FULL
        keys, values = (self._cache.attention(spec, kind, layer, kv_heads, head_size) for kind in ("keys", "values"))
        self._stored[layer] = keys, values, spec, False

    def store_hidden(self, layer: int, x: Tensor, *, only_outputs: bool = False) -> Tensor:
        def of_outputs(batch: BatchMetadata) -> np.ndarray:
            return batch.groups[FULL].slots[batch.output_rows]

        if only_outputs:
            slots = self._input("output slots", self.output_rows.shape, self.output_rows.length, of_outputs)
        else:  # reading the slot table keeps it up to date on the head's device, even if no layer there attends
            slots = stored_rows(self._table(FULL), self._table_indexes)
        self._hidden[layer] = write_rows(self._hidden.get(layer) or self._cache.hidden(layer, x.width), x, slots)
        return self._hidden[layer]

    def previous_hidden(self, layer: int, size: int) -> Tensor:
        def slots(batch: BatchMetadata) -> np.ndarray:
            # A first token reads its own slot, which is sure to hold numbers.
            return np.where(batch.previous_slots < 0, batch.groups[FULL].slots, batch.previous_slots)

        has_previous = self._per_token("has previous", lambda batch: integers(batch.previous_slots >= 0), 1)
        kept = self._hidden.get(layer) or self._cache.hidden(layer, size)
        return get_rows(kept, self._per_token("previous slots", slots)) * cpy(has_previous, "F32")

    def block_members(self, layer: int, k: Tensor, block_size: int) -> Tensor:
        def fill(batch: BatchMetadata) -> np.ndarray:
            own, starts = batch.table_indexes[:, None], batch.groups[FULL].spans[:, :1]
            return np.minimum(own - (own - starts) % block_size + integers(range(block_size)), own)

        slots = stored_rows(self._table(FULL), self._per_token(f"blocks of {block_size}", fill, block_size))
        return cpy(stored_rows(self._write_indexer("indexer_keys", layer, k), slots), "F32")

    def block_positions(self, block_size: int, axes: tuple[int, ...]) -> Tensor:
        name, shape = f"positions of blocks of {block_size} by {axes}", [len(axes)] * bool(axes)
        return self._per_token(name, lambda batch: block_positions(batch.chunks, block_size, axes), *shape)

    def select_blocks(self, layer: int, q: Tensor, k: Tensor, sparsity: Sparsity) -> Selection:
        sparsity, keys = sparsity.within(self._max_keys), self._write_indexer("block_keys", layer, k)
        whole = self._per_token(f"spans {FULL}", lambda batch: batch.groups[FULL].spans, 2)
        spans = self._per_token(f"spans {sparsity}", lambda batch: sparsity.spans(batch.groups[FULL].spans), 2)
        return Selection(select_blocks(q, keys, self._table(FULL), whole, sparsity, self._max_keys), spans)

    def store_cross(self, layer: int, k: Tensor, v: Tensor, *, has_window: bool) -> None:
        self.writes += self._write(FULL, layer, k, v, _cross_prefix(has_window))

    def attend_cross(self, layer: int, q: Tensor, kv_heads: int, *, scale: float, has_window: bool) -> Tensor:
        def spans(batch: BatchMetadata) -> np.ndarray:
            stops = batch.groups[FULL].spans[:, 0]
            return np.column_stack([stops - stops % self._cache.row_length, stops])

        kinds = (_cross_prefix(has_window) + kind for kind in ("keys", "values"))
        keys, values = (self._cache.attention(FULL, kind, layer, kv_heads, q.width) for kind in kinds)
        return self._attend(q, keys, values, self._table(FULL), self._per_token("cross spans", spans, 2), scale=scale)

    def text_means(self, x: Tensor) -> Tensor:
        raise UnsupportedError("a classifier of the mean of a text needs a model that is not causal")

    def distances(self, max_distance: int) -> Tensor:
        def fill(batch: BatchMetadata) -> np.ndarray:
            # Such a model's positions cannot be edited, so they are as far apart as the entries.
            own = batch.table_indexes - batch.groups[FULL].spans[:, 0]
            keys = np.arange(max_distance, max_distance + self._max_keys, dtype=np.int32)
            return np.clip(keys - own[:, None], 0, 2 * max_distance)

        return self._per_token(f"distances to {max_distance}", fill, self._max_keys)

    def recurrence(self, layer: int, name: str, *shape: int) -> Recurrence:
        def fill(batch: BatchMetadata) -> np.ndarray:
            return batch.groups[RECURRENT].spans

        runs = self._input("runs", (min(self._capacity, self._cache.sequences), 3), self._length("runs", fill), fill)
        return Recurrence(self._cache.recurrent(name, layer, shape), runs, self._slots(RECURRENT))

    def inputs(self, batch: BatchMetadata) -> dict[Tensor, np.ndarray]:
        """Return the values of all inputs but `vectors`."""
        return {tensor: fill(batch) for tensor, fill in self._inputs.values()}

    def _cached(self, layer: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a layer's keys, values, slot table and spans."""
        keys, values, spec, looks_ahead = self._stored[layer]

        def fill(batch: BatchMetadata) -> np.ndarray:
            spans = batch.groups[spec].spans
            return np.column_stack([spans[:, 0], spans[:, 1] + _vectors(batch).lookahead]) if looks_ahead else spans

        spans = self._per_token(f"spans {spec}" + " over images" * looks_ahead, fill, 2)
        return keys, values, self._table(spec), spans

    def _store(
        self, spec: CacheSpec, layer: int, k: Tensor, v: Tensor, k_shift: KShift | None, prefix: str
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._write(spec, layer, k, v, prefix)
        self._cache.k_shifts[keys.owner] = k_shift
        return keys, values

    def _store_latents(self, layer: int, k: Tensor, latent_size: int, k_shift: KShift) -> Tensor:
        latents = self._cache.latents(layer, k.width, latent_size)
        self._cache.k_shifts[latents] = k_shift
        return write_rows(latents, k, self._slots(FULL))

    def _write(self, spec: CacheSpec, layer: int, k: Tensor, v: Tensor, prefix: str = "") -> tuple[Tensor, Tensor]:
        def written(kind: str, rows: Tensor) -> Tensor:
            return write_rows(
                self._cache.attention(spec, prefix + kind, layer, *rows.shape[1:]), rows, self._slots(spec)
            )

        return written("keys", k), written("values", v)

    def _write_indexer(self, kind: str, layer: int, k: Tensor) -> Tensor:
        return write_rows(self._cache.indexer(kind, layer, k.width), k, self._slots(FULL))

    def _table(self, spec: CacheSpec) -> Tensor:
        # A slot table stays on each device, and each step writes only its own entries.
        if spec not in self._tables:
            self._tables[spec] = write_rows(self._cache.group(spec).table, self._slots(spec), self._table_indexes)
        return self._tables[spec]

    def _slots(self, spec: CacheSpec) -> Tensor:
        return self._per_token(f"slots {spec}", lambda batch: batch.groups[spec].slots)

    def _length(self, name: str, of: Fill) -> Tensor:
        return self._input(f"count of {name}", (1,), None, lambda batch: np.array([len(of(batch))], np.int32))

    def _per_token(self, name: str, fill: Fill, *shape: int) -> Tensor:
        return self._input(name, (self._capacity, *shape), self._count, fill)

    def _input(self, name: str, shape: tuple[int, ...], length: Tensor | None, fill: Fill) -> Tensor:
        """Return the input of this name, which is made the first time that it is asked for."""
        if name not in self._inputs:
            self._inputs[name] = placeholder("I32", shape, length=length, name=name), fill
        return self._inputs[name][0]


class EncoderBatch(CausalBatch):
    """A non-causal batch of whole texts. Keys and values are needed in this step alone, and stay out of the cache."""

    def __init__(self, cache: KVCache, tokens: int, outputs: int) -> None:
        super().__init__(cache, tokens, outputs)
        self._max_keys = min(tokens, cache.row_length)
        self._tables[FULL] = constant(np.arange(tokens, dtype=np.int32), name="rows")
        self._attend = self._attend_in_step

    def text_means(self, x: Tensor) -> Tensor:
        def spans(batch: BatchMetadata) -> np.ndarray:
            return batch.groups[FULL].spans[batch.output_rows]

        # A mean is attention with equal scores.
        texts = self._input("spans of outputs", (self.output_rows.size, 2), self.output_rows.length, spans)
        zeros = stored_rows(x, self.output_rows) * 0.0
        return self._attend(zeros, x, x, self._tables[FULL], texts, scale=x.width**-0.5)

    def recurrence(self, layer: int, name: str, *shape: int) -> Recurrence:
        raise UnsupportedError("a recurrent model is always causal")

    def _store(
        self, spec: CacheSpec, layer: int, k: Tensor, v: Tensor, k_shift: KShift | None, prefix: str
    ) -> tuple[Tensor, Tensor]:
        if spec.kind == "chunked":
            raise UnsupportedError("a model that is not causal cannot have chunked attention")
        return k, v

    def _store_latents(self, layer: int, k: Tensor, latent_size: int, k_shift: KShift) -> Tensor:
        return k

    def _attend_in_step(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor, spans: Tensor, **options: Any) -> Tensor:
        row_length = 0 if table is self._tables[FULL] else self._cache.row_length  # there, texts lie side by side
        if row_length and options.get("bias"):
            raise UnsupportedError("an encoder's layer with a bias by distance cannot have a sliding window")
        return attend(q, k, v, table, spans, row_length=row_length, **options)

    def _cached(self, layer: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        keys, values, spec, _ = self._stored[layer]
        if spec == FULL:
            return super()._cached(layer)

        def spans(batch: BatchMetadata) -> np.ndarray:
            texts, own = batch.groups[FULL].spans, batch.table_indexes[:, None]
            window = np.array([-(spec.window // 2), spec.window // 2 + 1], np.int32)
            return self._places(batch)[:, None] + np.clip(window, texts[:, :1] - own, texts[:, 1:] - own)

        return keys, values, self._table_by_text, self._per_token(f"spans {spec}", spans, 2)

    @cached_property
    def _table_by_text(self) -> Tensor:
        """The slot table, with a row for each text's tokens. Windows need that, to round alike in any batch."""
        return write_rows(self._cache.group(FULL).table, self._table_indexes, self._per_token("places", self._places))

    def _places(self, batch: BatchMetadata) -> np.ndarray:
        return (np.cumsum(batch.positions == 0, dtype=np.int32) - 1) * self._cache.row_length + batch.positions


def _vectors(batch: BatchMetadata) -> VectorMetadata:
    assert batch.vectors, "only a step with embeddings runs the graph for them"
    return batch.vectors


def _cross_prefix(has_window: bool) -> str:
    """Return how the names of a layer's cross-attention tensors start.

    Full self-attention leaves the encoder's slots of its own tensors unused, so cross-attention takes those.
    """
    return "cross_" if has_window else ""
