"""The KV cache's tensors on the devices, and the graphs that edit, read and write them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gpullm import quant
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor, placeholder, state
from gpullm.graph.ops.indexing import get_rows, stored_rows, write_rows
from gpullm.kv_cache.sequence import Move
from gpullm.kv_cache.spec import FULL, RECURRENT, CacheSpec, CacheTypes

KShift = Callable[[Tensor, Tensor, bool], Tensor]
"""A K-shift: the function that rotates cached keys to new positions, given each one's distance and `is_long`."""


class GroupStorage:
    """The tensors of one cache group, each with a row for each slot, and its slot table (or block table)."""

    def __init__(self, slots: int, table_size: int, name: str) -> None:
        self.slots, self.table = slots, state("I32", (table_size,), name=f"{name} table")
        self.tensors: dict[str, Tensor] = {}  # by the names that state files use


class KVCache:
    """The tensors of a model's KV cache.

    It learns what the model keeps from the first graph that is built on it, and all later graphs share those tensors.
    """

    def __init__(
        self, types: CacheTypes, sizes: Mapping[CacheSpec, int], row_length: int = 1, sequences: int = 1
    ) -> None:
        """Make a cache with no tensors yet. A group that `sizes` lacks has one slot, which is enough for tracing."""
        self.types, self._sizes, self.row_length, self.sequences = types, sizes, row_length, sequences
        self.groups: dict[CacheSpec, GroupStorage] = {}
        self.k_shifts: dict[Tensor, KShift | None] = {}  # of each tensor of keys
        self.has_blocks = False  # of sparse attention, which count from a sequence's start
        self.group(FULL)

    @property
    def is_recurrent(self) -> bool:
        return RECURRENT in self.groups

    @property
    def can_shift(self) -> bool:
        """Whether a token can be given another position."""
        return all(self.k_shifts.values()) and not self.is_recurrent

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors of all groups, by name."""
        return {name: tensor for group in self.groups.values() for name, tensor in group.tensors.items()}

    def group(self, spec: CacheSpec) -> GroupStorage:
        """Return a cache group's storage, which is made the first time that it is asked for."""
        if spec not in self.groups:
            name = f"window {spec.window}" if spec.window else "slot"
            self.groups[spec] = GroupStorage(self._sizes.get(spec, 1), self.row_length * self.sequences, name)
        return self.groups[spec]

    def attention(self, spec: CacheSpec, kind: str, layer: int, heads: int, head_size: int) -> Tensor:
        """Return the tensor that keeps a layer's keys or values."""
        dtype = self.types.keys if kind.endswith("keys") else self.types.values
        if head_size % (block := quant.block_values(dtype)):
            raise UnsupportedError(f"a {dtype} cache needs heads that are a multiple of {block}, not {head_size}")
        return self._tensor(spec, kind, layer, dtype, (heads, head_size))

    def hidden(self, layer: int, size: int) -> Tensor:
        """Return the tensor that keeps each token's hidden state, for a draft head. It is never quantized."""
        return self._tensor(FULL, "hidden", layer, "F32" if self.types.values == "F32" else "F16", (size,))

    def latents(self, layer: int, size: int, latent_size: int) -> Tensor:
        """Return the one tensor of a layer with MLA. Its rows are the keys, and their first columns the values."""
        if (dtype := self.types.keys) != self.types.values:
            raise UnsupportedError(f"this model's keys and values are one latent, with one type, and not {self.types}")
        if size % (block := quant.block_values(dtype)) or latent_size % block:
            parts = f"{latent_size} and {size - latent_size}"
            raise UnsupportedError(
                f"a {dtype} cache needs a latent in parts that are multiples of {block}, not {parts}"
            )
        return self._tensor(FULL, "latents", layer, dtype, (1, size))

    def indexer(self, kind: str, layer: int, size: int) -> Tensor:
        """Return a tensor of a sparse attention's indexer. It is never quantized, and its rows cannot be moved."""
        tensor = self._tensor(FULL, kind, layer, "F32" if self.types.keys == "F32" else "F16", (1, size))
        self.k_shifts[tensor], self.has_blocks = None, True
        return tensor

    def recurrent(self, kind: str, layer: int, shape: Sequence[int]) -> Tensor:
        """Return the tensor that keeps one of a layer's recurrent states."""
        return self._tensor(RECURRENT, kind, layer, "F32", shape)

    def _tensor(self, spec: CacheSpec, kind: str, layer: int, dtype: str, row: Sequence[int]) -> Tensor:
        name, group = f"{kind}.{layer}", self.group(spec)
        return group.tensors.setdefault(name, state(dtype, (group.slots, *row), name=name, layer=layer))


class CacheMoves:
    """The graph that makes up to so many moves in one group. Its `outputs` are there only for their effect."""

    def __init__(self, cache: KVCache, spec: CacheSpec, capacity: int, *, is_long: bool = False) -> None:
        self._count = placeholder("I32", (1,), name="move count")
        self._fields = [placeholder("I32", (capacity,), length=self._count, name=name) for name in Move._fields]
        sources, targets, distances = self._fields

        def moved(tensor: Tensor) -> Tensor:
            shift = cache.k_shifts.get(tensor)
            return shift(get_rows(tensor, sources), distances, is_long) if shift else stored_rows(tensor, sources)

        self.outputs = [write_rows(tensor, moved(tensor), targets) for tensor in cache.groups[spec].tensors.values()]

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
