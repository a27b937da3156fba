"""Lazy views of a checkpoint's tensors. Each transform only says where a row of its result comes from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.checkpoint import Checkpoint


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose rows are read on demand.

    Rows are numbered through all axes but the last, so a vector is one row.
    """

    origin: str  # what to call it in an error
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[np.ndarray], np.ndarray]  # from row indexes to [rows, columns]
    is_rotated: bool = False  # by a Hadamard transform of each row, after which its columns cannot be told apart

    @classmethod
    def stored(cls, checkpoint: Checkpoint, name: str, *, transposed: bool = False) -> "LazyTensor":
        """Return a checkpoint's tensor, optionally with its last two axes swapped."""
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
    def vector(cls, values: Sequence[float] | np.ndarray) -> "LazyTensor":
        """Return an F32 vector of values that come from config.json."""
        row = np.array(values, np.float32).reshape(1, -1)
        return cls("config.json", "F32", row.shape[1:], lambda rows: row)

    @property
    def rows(self) -> int:
        """The number of rows, over all leading axes."""
        return math.prod(self.shape[:-1])

    @property
    def outputs(self) -> int:
        """The number of output features: the rows of a matrix, or the entries of its bias."""
        return self.shape[-2:][0]

    def require(self, holds: bool, wanted: str) -> None:
        """Raise a shape mismatch unless `holds`. `wanted` describes what config.json implies."""
        if not holds:
            raise ModelError(f"{self.origin} has the shape {list(self.shape)}, but config.json implies {wanted}")

    def take(self, indexes: np.ndarray) -> "LazyTensor":
        """Select these output features, from every matrix in a stack."""
        if len(self.shape) == 1:
            return self.take_columns(indexes)
        self.require(indexes.max() < self.outputs, f"at least {indexes.max() + 1} rows")

        def read(rows: np.ndarray) -> np.ndarray:
            matrices, within = np.divmod(rows, len(indexes))
            return self.read(matrices * self.outputs + indexes[within])

        return replace(self, shape=(*self.shape[:-2], len(indexes), self.shape[-1]), read=read)

    def take_columns(self, indexes: np.ndarray) -> "LazyTensor":
        """Select these indexes of the last axis."""
        if self.is_rotated:
            raise UnsupportedError(f"cannot convert {self.origin} Hadamard-rotated, since GGUF reorders its columns")
        self.require(indexes.max() < self.shape[-1], f"at least {indexes.max() + 1} columns")
        return replace(self, shape=(*self.shape[:-1], len(indexes)), read=lambda rows: self.read(rows).take(indexes, 1))

    def gather(self, indexes: np.ndarray) -> "LazyTensor":
        """Select these rows. The result's leading axes are those of `indexes`."""
        self.require(indexes.max() < self.rows, f"at least {indexes.max() + 1} rows")
        flat = indexes.ravel()
        return replace(self, shape=(*indexes.shape, self.shape[-1]), read=lambda rows: self.read(flat[rows]))

    def transposed(self) -> "LazyTensor":
        """Swap the last two axes. A row of the result takes a whole matrix to read, so this suits small ones."""
        *stack, height, width = self.shape

        def read(rows: np.ndarray) -> np.ndarray:
            matrices, places = np.unique(rows // width, return_inverse=True)
            values = self.read((matrices[:, None] * height + np.arange(height)).ravel())
            return np.ascontiguousarray(values.reshape(-1, height, width)[places, :, rows % width])

        return replace(self, shape=(*stack, width, height), read=read)

    def unflattened(self, *sizes: int) -> "LazyTensor":
        """Split the last axis into axes of these sizes."""
        parts = math.prod(sizes[:-1])

        def read(rows: np.ndarray) -> np.ndarray:
            sources, places = np.unique(rows // parts, return_inverse=True)
            return self.read(sources).reshape(-1, parts, sizes[-1])[places, rows % parts]

        return replace(self, shape=(*self.shape[:-1], *sizes), read=read)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "LazyTensor":
        """Apply an element-wise function, in float32."""
        return replace(self, dtype="F32", read=lambda rows: function(self.read(rows).astype(np.float32)))

    def squeezed(self) -> "LazyTensor":
        """Drop the leading axes of size 1."""
        return replace(self, shape=(*(size for size in self.shape[:-1] if size > 1), self.shape[-1]))


def joined(tensors: Sequence[LazyTensor], *, stacked: bool = False) -> LazyTensor:
    """Concatenate matrices by rows, or stack them on a new axis."""
    first, ends = tensors[0], np.cumsum([tensor.rows for tensor in tensors])
    shared = slice(0 if stacked else 1, None)
    for tensor in tensors:
        tensor.require(
            len(tensor.shape) == 2 and tensor.shape[shared] == first.shape[shared], f"one like {first.origin}"
        )
        if tensor.is_rotated != first.is_rotated:
            raise UnsupportedError(f"{first.origin} and {tensor.origin} must both be Hadamard-rotated, or neither")
    if len({tensor.dtype for tensor in tensors}) > 1:
        tensors = [tensor.mapped(np.asarray) for tensor in tensors]

    def read(rows: np.ndarray) -> np.ndarray:
        owners = np.searchsorted(ends, rows, "right")
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        runs = zip(owners[starts], np.split(rows, starts[1:]), strict=True)
        return np.concatenate([tensors[owner].read(run - ends[owner] + tensors[owner].rows) for owner, run in runs])

    shape = (len(tensors), *first.shape) if stacked else (int(ends[-1]), first.shape[-1])
    return replace(tensors[0], shape=shape, read=read)


def beside(left: LazyTensor, right: LazyTensor) -> LazyTensor:
    """Concatenate two matrices of one shape and type by columns."""
    right.require((right.shape, right.dtype) == (left.shape, left.dtype), f"one like {left.origin}")
    shape = (*left.shape[:-1], 2 * left.shape[-1])
    return replace(left, shape=shape, read=lambda rows: np.hstack([left.read(rows), right.read(rows)]))
