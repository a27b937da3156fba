"""A file's tensors, as a model asks for them: by GGUF name and expected shape."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import GgufFile
from gpullm.files.input_file import Extent
from gpullm.files.mapping import SLACK_BYTES
from gpullm.graph import Tensor, constant
from gpullm.graph.tensor import Reader
from gpullm.models.rotation import Rotation
from gpullm.quant import FLOAT_TYPES, FORMATS, block_values, decode, encode, storage_bytes

EMBEDDING = -1
"""The layer of the token embedding. Blocks count from zero, and the output's layer comes after the last."""


@dataclass(frozen=True)
class _MappableReader:
    """The reader of a matrix that also knows its place in the file. A part or a copy of the leaf has another reader."""

    read: Reader
    extent: Callable[[], Extent | None]

    def __call__(self, start: int, stop: int) -> AbstractContextManager[np.ndarray]:
        return self.read(start, stop)


def extent_of(leaf: Tensor) -> Extent | None:
    """Return the mapped bytes from a matrix's first row to its last, if it can run from there. Its file must be open.

    The matrices of a stack are evenly spaced in them.
    """
    # Kernels read whole tiles, and so up to 16 rows too many.
    has_slack = 16 * leaf.nbytes // leaf.rows <= SLACK_BYTES
    return leaf.reader.extent() if isinstance(leaf.reader, _MappableReader) and has_slack else None


class Weights:
    """Turns a file's tensors into graph leaves. Leaves are cached, so all of a model's graphs share their weights."""

    def __init__(self, file: GgufFile, implied_by: str = "the metadata") -> None:
        self._file, self._implied_by = file, implied_by
        self.home: int | None = None  # the layer of another model that all of them go with, for a draft head's file
        self._leaves: dict[tuple[str, str], Tensor] = {}
        self._used: set[str] = set()
        self._skipped: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors

    @cached_property
    def rotation(self) -> Rotation:
        """The transforms that the file's Hadamard-rotated matrices need."""
        return Rotation(self._file.metadata, self._file.tensors)

    def rows(self, name: str) -> int:
        """Return a tensor's number of rows, for a table whose length the metadata need not give."""
        if name not in self:
            raise ModelError(f"the tensor {name} is missing")
        return int(np.prod(self._file.tensors[name].shape[:-1]))

    def matrix(self, name: str, *shape: int, layer: int, rows: range | None = None) -> Tensor:
        """Return a matrix or a stack of matrices. It keeps its format, and stays in the file unless it is uploaded.

        With `rows`, only those rows of each matrix form the leaf, so that a fused tensor runs as its parts would.
        """
        *stack, height, width = shape
        rows = rows or range(height)
        if (key := (name, str(rows))) not in self._leaves:
            count = stack[0] if stack else 1
            if stack and name not in self and _expert_name(name, 0) in self:
                dtypes = {self._check(_expert_name(name, at), height, width) for at in range(count)}
                places = [(_expert_name(name, at), rows.start) for at in range(count)]
            else:
                dtypes = {self._check(name, *shape)}
                places = [(name, at * height + rows.start) for at in range(count)]
            if len(dtypes) > 1:
                raise UnsupportedError(f"the experts of {name} differ in format")
            row_bytes = storage_bytes(dtype := dtypes.pop(), [width])
            runs, size = [(source, row * row_bytes) for source, row in places], len(rows) * row_bytes
            is_whole = name in self and len(rows) == height
            reader: Reader = partial(self._file.reading, name) if is_whole else partial(self._reading_runs, runs, size)
            if name in self:
                reader = _MappableReader(reader, partial(self._file.extent, name, runs[0][1], runs[-1][1] + size))
            sizes = (*stack, len(rows), width)
            self._leaves[key] = Tensor("constant", dtype, sizes, name=name, reader=reader, layer=self.home or layer)
        return self._leaves[key]

    def unflattened(self, name: str, *shape: int, layer: int, rows: range, transposed: bool = False) -> Tensor:
        """Return these rows of each matrix of a stack that the file stores as one tall matrix.

        Blocks cannot be `transposed`, so a quantized matrix then becomes F16 as it is read.
        """
        count, height, width = shape
        stored = self._check(name, count * height, width)
        dtype = "F16" if transposed and stored not in FLOAT_TYPES else stored
        sizes = (width, len(rows)) if transposed else (len(rows), width)
        row_bytes, size = storage_bytes(stored, [width]), storage_bytes(dtype, sizes)

        def part(index: int) -> np.ndarray:
            first = (index * height + rows.start) * row_bytes
            with self._file.reading(name, first, first + len(rows) * row_bytes) as data:
                kept = data.reshape(len(rows), -1).copy()
            return encode(np.ascontiguousarray(decode(kept, stored).T), dtype) if transposed else kept

        def reader(start: int, stop: int) -> AbstractContextManager[np.ndarray]:
            parts = np.concatenate([part(index) for index in range(start // size, -(-stop // size))], axis=None)
            return nullcontext(parts[start % size :][: stop - start])

        leaf = Tensor("constant", dtype, (count, *sizes), name=name, reader=reader, layer=layer)
        return self._leaves.setdefault((name, str(rows)), leaf)

    def table(self, name: str, *shape: int, layer: int, index: Any = ..., transposed: bool = False) -> Tensor:
        """Return a small tensor in F32. It is indexed and transposed once, on the host."""
        if (key := (name, str(index))) not in self._leaves:
            values = self.values(name, *shape)[index]
            self._leaves[key] = constant(values.T if transposed else values, name=name, layer=self.home or layer)
        return self._leaves[key]

    def derived(self, name: str, compute: Callable[[], np.ndarray], *, layer: int) -> Tensor:
        """Return a small tensor in F32, whose values are computed on the host when it is first asked for."""
        if (key := (name, "derived")) not in self._leaves:
            self._leaves[key] = constant(compute().astype(np.float32), name=name, layer=layer)
        return self._leaves[key]

    def values(self, name: str, *shape: int) -> np.ndarray:
        """Return a tensor's dequantized values as an array on the host."""
        dtype = self._check(name, *shape)
        return decode(self._file.data(name), dtype).reshape(shape)

    def some_rows(self, name: str, *shape: int, rows: range) -> np.ndarray:
        """Return the values of a few rows of a matrix, without reading the rest."""
        row_bytes = storage_bytes(dtype := self._check(name, *shape), shape[-1:])
        with self._file.reading(name, rows.start * row_bytes, rows.stop * row_bytes) as data:
            return decode(data.reshape(len(rows), -1).copy(), dtype)

    def skip(self, *prefixes: str) -> None:
        """Mark the tensors whose names have these prefixes as having no effect, so that they may go unused."""
        self._skipped.update(prefixes)

    def unused(self) -> list[str]:
        """Return the names of the tensors that were neither read nor skipped."""
        skipped = tuple(self._skipped)
        return [name for name in self._file.tensors if name not in self._used and not name.startswith(skipped)]

    def refuse_unused(self) -> None:
        """Raise if a tensor is unused, since the file then computes something that this model does not."""
        self.rotation.refuse_unapplied(self._used)
        for name in self.unused():
            # An input scale is for hardware that rounds activations to the weights' format, which nothing here does.
            if re.sub(r"\.input_scale$", ".weight", name) not in self._used:
                raise UnsupportedError(f"the tensor {name!r} is not a part of this architecture as gpullm knows it")

    def _check(self, name: str, *shape: int) -> str:
        """Check a tensor's shape, mark it as used, and return its format.

        Axes of size one are ignored, since converters differ in which they keep.
        """
        if name not in self:
            raise ModelError(f"the tensor {name} is missing")
        entry = self._file.tensors[name]
        if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
            raise ModelError(f"the tensor {name} is {list(entry.shape)}, but {self._implied_by} implies {list(shape)}")
        if entry.dtype not in FORMATS:
            raise UnsupportedError(f"the tensor {name} is {entry.dtype}; the formats are {', '.join(FORMATS)}")
        if entry.shape[-1] != shape[-1] and block_values(entry.dtype) > 1:
            raise ModelError(f"the tensor {name} has rows of {entry.shape[-1]}, not {shape[-1]}")
        self._used.add(name)
        return entry.dtype

    @contextmanager
    def _reading_runs(self, runs: Sequence[tuple[str, int]], size: int, start: int, stop: int) -> Iterator[np.ndarray]:
        """Lend a byte range of the concatenation of `runs`. Each is `size` bytes at an offset in a tensor."""
        with ExitStack() as lent:
            parts = []
            for at in range(start // size, -(-stop // size)):
                name, offset = runs[at]
                first, last = max(start - at * size, 0), min(stop - at * size, size)
                parts.append(lent.enter_context(self._file.reading(name, offset + first, offset + last)))
            yield parts[0] if len(parts) == 1 else np.concatenate(parts)


def _expert_name(stack: str, expert: int) -> str:
    """Return the name of one expert's matrix in the first Mixtral files, which do not stack them."""
    return stack.replace("_exps.", f".{expert}.")
