"""Buffer types: a kind of memory, and the layout that constants have in it."""

import ctypes
import os
import re
import resource
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil

from gpullm.backends.control_groups import memory_limits
from gpullm.graph import Tensor
from gpullm.quant import FORMATS, Recipe
from gpullm.quant.tiling import TILE_ROWS, Pieces, tile, tiled_bytes

ALIGNMENT = 128
"""Where tensors start: a GPU's cache line, and two of a CPU's."""

Buffer = Any
"""A run of bytes that can be sliced: a flat uint8 NumPy array or torch tensor."""

_MLOCK_ONFAULT = 1  # locks each page when it is first used, which leaves its NUMA node to whoever does that
_UPLOAD_BYTES = 16 << 20  # at a time, which bounds both the pinned memory and the file's pages in flight
_RESERVED_ADDRESS_SPACE = 512 << 20  # for the stacks and heaps of threads that start later, and for the compiler


class DeviceMemory(Protocol):
    """The allocator of one device, and the copies between its memory and the host's."""

    def total_bytes(self) -> int: ...

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Buffer:
        """Return aligned bytes with undefined contents, freed with their last reference. Raises `MemoryError`."""

    def writing(self, buffer: Buffer) -> AbstractContextManager[np.ndarray]:
        """Lend host bytes to fill. They are the buffer's contents for all work that is queued afterwards."""

    def reading(self, buffer: Buffer) -> AbstractContextManager[np.ndarray]:
        """Wait for the queued work, and lend the buffer's contents as host bytes."""

    def download(self, buffer: Buffer) -> Callable[[], np.ndarray]:
        """Queue a copy of the buffer, and return the function that waits for it and not for any later work."""


@dataclass(frozen=True)
class BufferType:
    """A kind of device memory, with the layout that constants have in it."""

    name: str
    memory: DeviceMemory
    pieces: Callable[[Recipe], Pieces] | None = None  # for matrices in tiles; without it, bytes lie as in the file
    place: Callable[[Buffer, int, int], None] | None = (
        None  # called before so many matrices of so many tiles are stored
    )

    def size(self, tensor: Tensor) -> int:
        """Return the bytes that a leaf takes in this layout, with the padding of its tiles."""
        if self.pieces is None:
            return tensor.nbytes
        rows, pieces = tensor.shape[-2], self.pieces(FORMATS[tensor.dtype].recipe)
        return tensor.rows // rows * tiled_bytes(rows, tensor.nbytes // tensor.rows, pieces)

    def store(self, tensor: Tensor, buffer: Buffer) -> None:
        """Upload a constant in chunks, repacking it if this layout has tiles."""
        assert tensor.reader
        if self.pieces is None:
            for start in range(0, tensor.nbytes, _UPLOAD_BYTES):
                stop = min(tensor.nbytes, start + _UPLOAD_BYTES)
                with tensor.reader(start, stop) as data, self.memory.writing(buffer[start:stop]) as host:
                    host[:] = data
            return
        pieces, row_bytes = self.pieces(FORMATS[tensor.dtype].recipe), tensor.nbytes // tensor.rows
        rows, at_once = tensor.shape[-2], max(1, _UPLOAD_BYTES // row_bytes // TILE_ROWS) * TILE_ROWS
        if self.place:
            self.place(buffer, tensor.rows // rows, -(-rows // TILE_ROWS))
        place = 0
        for matrix in range(0, tensor.rows, rows):  # each expert starts a tile of its own
            for first in range(matrix, matrix + rows, at_once):
                count = min(at_once, matrix + rows - first)
                target = buffer[place : place + tiled_bytes(count, row_bytes, pieces)]
                with (
                    tensor.reader(first * row_bytes, (first + count) * row_bytes) as data,
                    self.memory.writing(target) as host,
                ):
                    tile(data.reshape(count, row_bytes), pieces, host)
                place += len(target)


class HostMemory:
    """The process's own memory. A page costs nothing until it is written."""

    def total_bytes(self) -> int:
        return min(psutil.virtual_memory().total, _container_limit())

    def free_bytes(self) -> int:
        # A container sees the host's free memory, but may use only what its own limit leaves.
        used = psutil.Process().memory_info()
        rooms = [psutil.virtual_memory().available, _container_limit() - resident_bytes()]
        # `ulimit -v` and `ulimit -d` count pages that were never touched too.
        for kind, counted in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                rooms.append(limit - counted - _RESERVED_ADDRESS_SPACE)
        return max(0, min(rooms))

    def allocate(self, size: int) -> np.ndarray:
        padded = np.empty(size + ALIGNMENT, np.uint8)
        return padded[-padded.ctypes.data % ALIGNMENT :][:size]

    def writing(self, buffer: np.ndarray) -> AbstractContextManager[np.ndarray]:
        return nullcontext(buffer)

    reading = writing

    def download(self, buffer: np.ndarray) -> Callable[[], np.ndarray]:
        return buffer.copy().view


def lock_in_memory(buffer: np.ndarray) -> None:
    """Keep the system from swapping out a host allocation, for as long as that lives. Raises `OSError`."""
    library = ctypes.CDLL(None, use_errno=True)
    extent = ctypes.c_void_p(buffer.ctypes.data), ctypes.c_size_t(buffer.nbytes)
    if library.mlock2(*extent, _MLOCK_ONFAULT):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    weakref.finalize(buffer, library.munlock, *extent)


def resident_bytes() -> int:
    """Return the memory that the process holds, without the pages of mapped files, which the system can take back."""
    mapped = re.search(rb"RssFile:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return int(psutil.Process().memory_info().rss) - (int(mapped[1]) << 10 if mapped else 0)


def _container_limit() -> int:
    return min(memory_limits(Path("/")), default=sys.maxsize)


HOST = BufferType("host", HostMemory())
