"""The cache as a graph sees it: the states that it lives in, and the graph that edits them."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gpullm import quant
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, placeholder, state
from gpullm.graph.ops.indexing import get_rows, stored_rows, write_rows
from gpullm.memory.state import Move

Turn = Callable[[Tensor, Tensor, bool], Tensor]
"""The K-shift: from keys, a distance for each, and their sequence's `is_long`, to the keys at the later positions."""

_TWO_KINDS = "a model cannot have both a window and a recurrent state"


class Shelf:
    """The tensors that have a row for each slot of one pool, and the table of each sequence's slots in that pool."""

    def __init__(self, slots: int, table_size: int, name: str) -> None:
        self.slots, self.table = slots, state("I32", (table_size,), name=f"{name} table")
        self.tensors: dict[str, Tensor] = {}  # by the names that state files use

    def tensor(self, kind: str, layer: int, dtype: str, row: Sequence[int]) -> Tensor:
        name = f"{kind}.{layer}"
        return self.tensors.setdefault(name, state(dtype, (self.slots, *row), name=name, layer=layer))


class Cache:
    """Learns what a model keeps from the first graph that is built on it. All later graphs share those tensors."""

    def __init__(self, dtype: str, slots: int, annex_slots: int = 1, row_length: int = 1, sequences: int = 1) -> None:
        self.dtype, self.row_length, self.sequences = dtype, row_length, sequences
        self.tokens = Shelf(slots, row_length * sequences, "slot")
        self.annex = Shelf(annex_slots, row_length * sequences, "window")
        self.window: int | None = None
        self.turns: dict[Tensor, Turn | None] = {}  # of each tensor of keys

    @property
    def is_recurrent(self) -> bool:
        return bool(self.annex.tensors) and not self.window

    @property
    def can_turn(self) -> bool:
        """Whether a token can be given another position."""
        return all(self.turns.values()) and not self.is_recurrent

    def attention(self, kind: str, layer: int, rows: Tensor, window: int | None) -> Tensor:
        """The state that keeps a layer's keys or values, which are rows like these."""
        if rows.width % (block := quant.block_values(self.dtype)):
            raise UnsupportedError(f"a {self.dtype} cache needs heads that are a multiple of {block}, not {rows.width}")
        if window:
            assert self.window in (None, window), "an annex is of one kind"
            if self.is_recurrent:
                raise UnsupportedError(_TWO_KINDS)
            self.window = window
        return (self.annex if window else self.tokens).tensor(kind, layer, self.dtype, rows.shape[1:])

    def recurrent(self, kind: str, layer: int, shape: Sequence[int]) -> Tensor:
        if self.window:
            raise UnsupportedError(_TWO_KINDS)
        return self.annex.tensor(kind, layer, "F32", shape)


class CacheMoves:
    """The graph that makes up to so many moves in some tensors. Its `outputs` are there only for their effect."""

    def __init__(self, cache: Cache, tensors: Iterable[Tensor], capacity: int, *, is_long: bool = False) -> None:
        self._count = placeholder("I32", (1,), name="move count")
        self._fields = [placeholder("I32", (capacity,), length=self._count, name=name) for name in Move._fields]
        sources, targets, distances = self._fields

        def moved(tensor: Tensor) -> Tensor:
            turn = cache.turns.get(tensor)
            return turn(get_rows(tensor, sources), distances, is_long) if turn else stored_rows(tensor, sources)

        self.outputs = [write_rows(tensor, moved(tensor), targets) for tensor in tensors]

    def inputs(self, moves: Sequence[Move]) -> dict[Tensor, np.ndarray]:
        columns = np.array(moves, np.int32).T.copy()
        return {self._count: np.array([len(moves)], np.int32), **dict(zip(self._fields, columns, strict=True))}


class CacheRows:
    """The graph that reads up to so many rows of one tensor as they are stored, or that writes rows of some type."""

    def __init__(self, tensor: Tensor, capacity: int, written_type: str | None = None) -> None:
        self._count = placeholder("I32", (1,))
        self._slots = placeholder("I32", (capacity,), length=self._count)
        self._rows = placeholder(written_type or tensor.dtype, (capacity, *tensor.shape[1:]), length=self._count)
        self.outputs = [
            write_rows(tensor, self._rows, self._slots) if written_type else stored_rows(tensor, self._slots)
        ]

    def inputs(self, slots: np.ndarray, rows: np.ndarray | None = None) -> dict[Tensor, np.ndarray]:
        inputs = {self._count: np.array([len(slots)], np.int32), self._slots: slots}
        return inputs if rows is None else inputs | {self._rows: rows}
