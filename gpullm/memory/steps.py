"""A model's `Step`: the inputs that a `Batch` fills, and what attention and recurrence make of them."""

from collections.abc import Callable
from functools import cached_property, partial
from operator import attrgetter

import numpy as np

from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, constant, placeholder
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.recurrence import Recurrence
from gpullm.memory.batch import Batch
from gpullm.memory.cache import Cache, Turn

Fill = Callable[[Batch], np.ndarray]


class CachedStep:
    """For batches of up to so many tokens and outputs. An input exists only once the model has a use for it."""

    def __init__(
        self,
        cache: Cache,
        tokens: int,
        outputs: int,
        vector_width: int | None = None,
        *,
        is_scattered: bool = False,
        is_long: bool = False,
    ) -> None:
        """With a `vector_width`, the step takes embeddings in place of tokens. `is_scattered` is as for `attend`."""
        self._cache, self._capacity, self.is_long = cache, tokens, is_long
        self._attend = partial(attend, is_scattered=is_scattered, row_length=cache.row_length)
        self._most_keys = cache.row_length
        self._fills: dict[Tensor, Fill] = {}
        self._count = self._length("tokens")
        self.tokens, self.positions, self._slots, self._table_indexes = map(self._per_token, Batch._fields[:4])
        self.vectors = placeholder("F32", (tokens, vector_width), length=self._count) if vector_width else None
        self.output_rows = self._input("output_rows", (outputs,), self._length("output_rows"))
        self._spans = self._per_token("spans", 2)
        self._stored: dict[int, tuple[Tensor, Tensor, Tensor, Tensor]] = {}  # a layer's keys, values, table and spans
        self.writes: list[Tensor] = []  # that nothing in this step reads, so a Program must be asked for them

    @cached_property
    def segments(self) -> Tensor:
        return self._per_token("segments", fill=lambda batch: np.zeros_like(batch.tokens))

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        turn: Turn | None,
        window: int | None = None,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        stored = self._stored[layer] = self._store(layer, k, v, turn, window)
        return self._attend(q, *stored, scale=scale, softcap=softcap, sinks=sinks, bias=bias)

    def attend_again(self, layer: int, q: Tensor, *, scale: float, softcap: float = 0.0) -> Tensor:
        return self._attend(q, *self._stored[layer], scale=scale, softcap=softcap)

    def store_source(self, layer: int, k: Tensor, v: Tensor) -> None:
        """An encoder's tokens are the first of their sequence, and have their slots in the decoder's own cache."""
        self.writes += self._write(layer, k, v, None, self._slots)

    def attend_source(self, layer: int, q: Tensor, *, scale: float) -> Tensor:
        return self._attend(q, *self._stored[layer][:3], self._source_spans, scale=scale)

    def distances(self, most: int) -> Tensor:
        def fill(batch: Batch) -> np.ndarray:
            # Such a model's positions cannot be edited, so they are as far apart as the entries.
            own = batch.table_indexes - batch.spans[:, 0]
            return np.clip(np.arange(most, most + self._most_keys, dtype=np.int32) - own[:, None], 0, 2 * most)

        return self._per_token("distances", self._most_keys, fill=fill)

    def recurrence(self, layer: int, name: str, *shape: int) -> Recurrence:
        return Recurrence(self._cache.recurrent(name, layer, shape), self._runs, self._annex_slots)

    def inputs(self, batch: Batch) -> dict[Tensor, np.ndarray]:
        """All but `vectors`."""
        return {tensor: fill(batch) for tensor, fill in self._fills.items()}

    def _store(
        self, layer: int, k: Tensor, v: Tensor, turn: Turn | None, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        keys, values = self._write(layer, k, v, window, self._annex_slots if window else self._slots)
        self._cache.turns[keys.owner] = turn
        return (keys, values, *self._in_windows) if window else (keys, values, self._table, self._spans)

    def _write(self, layer: int, k: Tensor, v: Tensor, window: int | None, slots: Tensor) -> tuple[Tensor, Tensor]:
        kept = partial(self._cache.attention, layer=layer, window=window)
        return write_rows(kept("keys", rows=k), k, slots), write_rows(kept("values", rows=v), v, slots)

    @cached_property
    def _table(self) -> Tensor:
        # A table stays on each device, and each step writes only its own entries.
        return write_rows(self._cache.tokens.table, self._slots, self._table_indexes)

    @cached_property
    def _in_windows(self) -> tuple[Tensor, Tensor]:
        table = write_rows(self._cache.annex.table, self._annex_slots, self._table_indexes)
        return table, self._per_token("window_spans", 2)

    @cached_property
    def _annex_slots(self) -> Tensor:
        return self._per_token("annex_slots")

    @cached_property
    def _runs(self) -> Tensor:
        return self._input("runs", (min(self._capacity, self._cache.sequences), 3), self._length("runs"))

    @cached_property
    def _source_spans(self) -> Tensor:
        def fill(batch: Batch) -> np.ndarray:
            stops = batch.spans[:, 0]
            return np.column_stack([stops - stops % self._cache.row_length, stops])

        return self._per_token("source spans", 2, fill=fill)

    def _length(self, field: str) -> Tensor:
        of = attrgetter(field)
        return self._input(f"count of {field}", (1,), None, lambda batch: np.array([len(of(batch))], np.int32))

    def _per_token(self, name: str, *shape: int, fill: Fill | None = None) -> Tensor:
        return self._input(name, (self._capacity, *shape), self._count, fill)

    def _input(self, name: str, shape: tuple[int, ...], length: Tensor | None, fill: Fill | None = None) -> Tensor:
        """By default it is filled with the batch's field of that name."""
        tensor = placeholder("I32", shape, length=length, name=name)
        self._fills[tensor] = fill or attrgetter(name)
        return tensor


class WholeStep(CachedStep):
    """For a `whole_batch`. Keys and values are needed in this step alone, and so stay out of the cache."""

    def __init__(self, cache: Cache, tokens: int, outputs: int) -> None:
        super().__init__(cache, tokens, outputs)
        self._most_keys = min(tokens, cache.row_length)
        self._table = constant(np.arange(tokens, dtype=np.int32), name="rows")
        self._attend = partial(attend, row_length=0)  # texts of any length lie side by side

    @cached_property
    def segments(self) -> Tensor:
        return self._per_token("segments")

    def recurrence(self, layer: int, name: str, *shape: int) -> Recurrence:
        raise UnsupportedError("a recurrent model is always causal")

    def _store(
        self, layer: int, k: Tensor, v: Tensor, turn: Turn | None, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if window:
            raise UnsupportedError("a model that is not causal cannot have a sliding window")
        return k, v, self._table, self._spans
