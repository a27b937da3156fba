"""Buffer types: a kind of memory, and the layout that constants have in it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil

from gpullm.graph import Tensor
from gpullm.quant import FORMATS, Recipe
from gpullm.quant.tiling import Pieces, tile, tiled_bytes

ALIGNMENT = 128
"""Where tensors start: a GPU's cache line, and two of a CPU's."""

Buffer = Any
"""A run of bytes that can be sliced: a flat uint8 NumPy array or torch tensor."""


class DeviceMemory(Protocol):
    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Buffer:
        """Aligned bytes with undefined contents, freed with their last reference. Raises `MemoryError`."""

    def writing(self, buffer: Buffer) -> AbstractContextManager[np.ndarray]:
        """Host bytes to fill. They are the buffer's contents for all work that is queued afterwards."""

    def read(self, buffer: Buffer) -> np.ndarray:
        """A copy on the host, once the queued work is done."""


@dataclass(frozen=True)
class BufferType:
    name: str
    memory: DeviceMemory
    pieces: Callable[[Recipe], Pieces] | None = None  # for matrices in tiles; without it, bytes lie as in the file

    def size(self, tensor: Tensor) -> int:
        if self.pieces is None:
            return tensor.nbytes
        return tiled_bytes(tensor.rows, tensor.nbytes // tensor.rows, self.pieces(FORMATS[tensor.dtype].recipe))

    def store(self, tensor: Tensor, buffer: Buffer) -> None:
        assert tensor.data is not None
        with self.memory.writing(buffer) as host:
            if self.pieces is None:
                host[:] = tensor.data.reshape(-1)
            else:
                tile(tensor.data, self.pieces(FORMATS[tensor.dtype].recipe), host)


class HostMemory:
    """The process's own memory. A page costs nothing until it is written."""

    def free_bytes(self) -> int:
        available = psutil.virtual_memory().available
        try:
            # A container sees the host's free memory, but may use only what its own limit leaves.
            limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        except (OSError, ValueError):  # no control group, or "max"
            return available
        return min(available, limit - psutil.Process().memory_info().rss)

    def allocate(self, size: int) -> np.ndarray:
        padded = np.empty(size + ALIGNMENT, np.uint8)
        return padded[-padded.ctypes.data % ALIGNMENT :][:size]

    @contextmanager
    def writing(self, buffer: np.ndarray) -> Iterator[np.ndarray]:
        yield buffer

    def read(self, buffer: np.ndarray) -> np.ndarray:
        return buffer.copy()


HOST = BufferType("host", HostMemory())
