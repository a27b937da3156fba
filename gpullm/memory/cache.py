"""The KV cache as a graph sees it: the state that it lives in, and the inputs that a step or a move fills."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpullm import quant
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, placeholder, state
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import get_rows, stored_rows, write_rows
from gpullm.memory.batch import Batch
from gpullm.memory.sequences import Move

Turn = Callable[[Tensor, Tensor], Tensor]
"""From keys, and a distance for each, to the keys of the same tokens at positions that much later."""


class KeyValueCache:
    """Learns its shapes from the first graph that is built on it. All later graphs share those tensors."""

    def __init__(self, dtype: str, slots: int, table_size: int) -> None:
        self._dtype, self._slots = dtype, slots
        self.tensors: dict[str, Tensor] = {}  # by the names that state files use
        self.turns: dict[Tensor, Turn] = {}  # of the tensors that depend on positions
        self.window: int | None = None
        self.table = state("I32", (table_size,), name="slot table")

    def tensor(self, kind: str, layer: int, rows: Tensor) -> Tensor:
        """The state that keeps a layer's keys or values, which are rows like these."""
        if rows.width % (block := quant.block_values(self._dtype)):
            raise UnsupportedError(
                f"a {self._dtype} cache needs heads that are a multiple of {block}, not {rows.width}"
            )
        name = f"{kind}.{layer}"
        return self.tensors.setdefault(name, state(self._dtype, (self._slots, *rows.shape[1:]), name=name, layer=layer))


class CachedStep:
    """A model's `Step`, for batches of up to so many tokens and outputs."""

    def __init__(
        self,
        cache: KeyValueCache,
        tokens: int,
        outputs: int,
        vector_width: int | None = None,
        *,
        is_scattered: bool = False,
    ) -> None:
        """With a `vector_width`, the step takes embeddings in place of tokens. `is_scattered` is as for `attend`."""
        self._cache, self._is_scattered = cache, is_scattered
        self._token_count = placeholder("I32", (1,), name="token count")
        self._output_count = placeholder("I32", (1,), name="output count")
        self.tokens, self.positions, self._slots, self._table_indexes = (
            placeholder("I32", (tokens,), length=self._token_count, name=name) for name in Batch._fields[:4]
        )
        self.vectors = placeholder("F32", (tokens, vector_width), length=self._token_count) if vector_width else None
        self._spans = placeholder("I32", (tokens, 2), length=self._token_count, name="spans")
        self.output_rows = placeholder("I32", (outputs,), length=self._output_count, name="output_rows")
        # The table stays on each device, and each step writes only its own entries.
        self._table = write_rows(cache.table, self._slots, self._table_indexes)

    def attend(
        self, cache: int, q: Tensor, k: Tensor, v: Tensor, *, turn: Turn, window: int | None, **options: Any
    ) -> Tensor:
        self._cache.window = window
        keys, values = self._cache.tensor("keys", cache, k), self._cache.tensor("values", cache, v)
        self._cache.turns[keys] = turn
        keys, values = write_rows(keys, k, self._slots), write_rows(values, v, self._slots)
        return attend(q, keys, values, self._table, self._spans, is_scattered=self._is_scattered, **options)

    def inputs(self, batch: Batch) -> dict[Tensor, np.ndarray]:
        """All but `vectors`."""
        return {
            self._token_count: np.array([len(batch.tokens)], np.int32),
            self._output_count: np.array([len(batch.output_rows)], np.int32),
            self.tokens: batch.tokens,
            self.positions: batch.positions,
            self._slots: batch.slots,
            self._table_indexes: batch.table_indexes,
            self._spans: batch.spans,
            self.output_rows: batch.output_rows,
        }


class CacheMoves:
    """The graph that makes up to so many moves in every layer. Its `writes` are there only for their effect."""

    def __init__(self, cache: KeyValueCache, capacity: int) -> None:
        self._count = placeholder("I32", (1,), name="move count")
        self._fields = [placeholder("I32", (capacity,), length=self._count, name=name) for name in Move._fields]
        sources, targets, distances = self._fields

        def moved(tensor: Tensor) -> Tensor:
            turn = cache.turns.get(tensor)
            return turn(get_rows(tensor, sources), distances) if turn else stored_rows(tensor, sources)

        self.writes = [write_rows(tensor, moved(tensor), targets) for tensor in cache.tensors.values()]

    def inputs(self, moves: Sequence[Move]) -> dict[Tensor, np.ndarray]:
        columns = np.array(moves, np.int32).T.copy()
        return {self._count: np.array([len(moves)], np.int32), **dict(zip(self._fields, columns, strict=True))}
