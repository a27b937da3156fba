"""A checkpoint's tensors, rearranged without being read: each step only says where a row of its result comes from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpullm.errors import ModelError
from gpullm.files.checkpoint import Checkpoint


@dataclass(frozen=True)
class Part:
    """Rows are numbered through all axes but the last, so a vector is one row."""

    origin: str  # what to call it in an error
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[np.ndarray], np.ndarray]  # from the numbers of rows to [rows, columns]

    @classmethod
    def stored(cls, checkpoint: Checkpoint, name: str, *, transposed: bool = False) -> "Part":
        shape = checkpoint.shapes[name]
        if len(shape) < 1 + transposed or not all(shape):
            raise ModelError(f"{name} has the shape {list(shape)}, which no weight has")
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape

        def read(rows: np.ndarray) -> np.ndarray:
            # A unit is a stored row, or else a stored matrix whose columns are the rows.
            height = shape[-2] if transposed else 1
            (units, within), size = np.divmod(rows, height), height * shape[-1]
            first = int(units.min())
            with checkpoint.reading(name, first * size, (int(units.max()) + 1) * size) as values:
                return np.ascontiguousarray(values.reshape(-1, shape[-1], height)[units - first, :, within])

        return cls(name, checkpoint.dtypes[name], shape, read)

    @classmethod
    def vector(cls, values: Sequence[float] | np.ndarray) -> "Part":
        row = np.array(values, np.float32).reshape(1, -1)
        return cls("config.json", "F32", row.shape[1:], lambda rows: row)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def outputs(self) -> int:
        """The rows of a matrix, or the entries of its bias."""
        return self.shape[-2:][0]

    def require(self, holds: bool, wanted: str) -> None:
        if not holds:
            raise ModelError(f"{self.origin} has the shape {list(self.shape)}, but config.json implies {wanted}")

    def take(self, indexes: np.ndarray) -> "Part":
        """These outputs, of every matrix in a stack."""
        if len(self.shape) == 1:
            return self.take_columns(indexes)
        self.require(indexes.max() < self.outputs, f"at least {indexes.max() + 1} rows")

        def read(rows: np.ndarray) -> np.ndarray:
            matrices, within = np.divmod(rows, len(indexes))
            return self.read(matrices * self.outputs + indexes[within])

        return replace(self, shape=(*self.shape[:-2], len(indexes), self.shape[-1]), read=read)

    def take_columns(self, indexes: np.ndarray) -> "Part":
        self.require(indexes.max() < self.shape[-1], f"at least {indexes.max() + 1} columns")
        return replace(self, shape=(*self.shape[:-1], len(indexes)), read=lambda rows: self.read(rows).take(indexes, 1))

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Part":
        """Value by value, in float32."""
        return replace(self, dtype="F32", read=lambda rows: function(self.read(rows).astype(np.float32)))

    def squeezed(self) -> "Part":
        return replace(self, shape=(*(size for size in self.shape[:-1] if size > 1), self.shape[-1]))


def joined(parts: Sequence[Part], *, stacked: bool = False) -> Part:
    """Matrices one below the other, or on a new axis."""
    first, ends = parts[0], np.cumsum([part.rows for part in parts])
    shared = slice(0 if stacked else 1, None)
    for part in parts:
        part.require(len(part.shape) == 2 and part.shape[shared] == first.shape[shared], f"one like {first.origin}")
    if len({part.dtype for part in parts}) > 1:
        parts = [part.mapped(np.asarray) for part in parts]

    def read(rows: np.ndarray) -> np.ndarray:
        owners = np.searchsorted(ends, rows, "right")
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        runs = zip(owners[starts], np.split(rows, starts[1:]), strict=True)
        return np.concatenate([parts[owner].read(run - ends[owner] + parts[owner].rows) for owner, run in runs])

    shape = (len(parts), *first.shape) if stacked else (int(ends[-1]), first.shape[-1])
    return Part(first.origin, parts[0].dtype, shape, read)
