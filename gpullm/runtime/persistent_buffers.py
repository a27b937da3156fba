"""The persistent buffers, which outlast Programs: weights, caches, and the arena that they share on each device."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpullm.backends import ALIGNMENT, HOST, Backend, Buffer, BufferType
from gpullm.backends.buffers import DeviceMemory, lock_in_memory
from gpullm.errors import DeviceError
from gpullm.files.input_file import InputFile
from gpullm.graph import Tensor
from gpullm.progress import Progress, track
from gpullm.runtime.allocator import pack

logger = logging.getLogger(__name__)

_LOADING_THREADS = 4  # enough to keep up with a fast disk
_HUGE_PAGE = 2 << 20

PersistentLeaf = tuple[Tensor, BufferType]
"""A constant or a state, in one kind of memory."""


class MappedMatrix(NamedTuple):
    """A matrix that the CPU reads from its mapped file, row by row."""

    data: np.ndarray
    file: InputFile


class _Uploads(NamedTuple):
    pool: ThreadPoolExecutor
    admitted: list[PersistentLeaf]
    jobs: list[Future[None]]


class PersistentBuffers:
    """The device memory of a model's constants and states, and its arenas.

    A leaf keeps its memory for as long as it lives itself.
    """

    def __init__(self, locks_weights: bool, mapped: Mapping[Tensor, MappedMatrix]) -> None:
        self._locks_weights, self._mapped = locks_weights, dict(mapped)
        self._buffers: WeakKeyDictionary[Tensor, dict[BufferType, Buffer]] = WeakKeyDictionary()
        self._arenas: dict[BufferType, Buffer] = {}
        self._uploads: _Uploads | None = None

    def __getitem__(self, key: PersistentLeaf) -> Buffer:
        return self._buffers[key[0]][key[1]]

    @property
    def arena_bytes(self) -> int:
        """The size of all devices' arenas together."""
        return sum(map(len, self._arenas.values()))

    def is_tiled(self, key: PersistentLeaf) -> bool:
        """Return whether a leaf's buffer is repacked."""
        return key[1].pieces is not None and not self._is_mapped(key)

    def guarded(self, replay: Callable[[], None], leaves: Iterable[PersistentLeaf]) -> Callable[[], None]:
        """Return a function that runs kernels which read these leaves, and raises if a mapped file has changed."""
        files = {self._mapped[key[0]].file for key in leaves if self._is_mapped(key)}

        def run() -> None:
            with ExitStack() as guards:
                for file in files:
                    guards.enter_context(file.guarding())
                replay()

        return run if files else replay

    def write(self, leaf: Tensor, start: int, values: np.ndarray) -> None:
        """Write values into a state, from a flat index, on each device that has it."""
        for buffer_type, buffer in self._buffers.get(leaf, {}).items():
            with buffer_type.memory.writing(buffer[start * values.itemsize :][: values.nbytes]) as host:
                host[:] = values.reshape(-1).view(np.uint8)

    def location(self, leaf: Tensor) -> tuple[DeviceMemory, Buffer]:
        """Return the memory and the buffer of a state that only one device has."""
        ((buffer_type, buffer),) = self._buffers[leaf].items()
        return buffer_type.memory, buffer

    def adopt(self, leaf: Tensor, buffer_type: BufferType, buffer: Buffer) -> None:
        """Give a state memory that its owner has allocated, and may share between several."""
        self._buffers.setdefault(leaf, {})[buffer_type] = buffer

    def arena(self, buffer_type: BufferType, size: int) -> Buffer:
        """Return a device's arena, of at least this size.

        A Program keeps nothing here from step to step. If a larger one is asked for, older Programs keep theirs.
        """
        if buffer_type not in self._arenas or len(self._arenas[buffer_type]) < size:
            (self._arenas[buffer_type],) = allocate_together(buffer_type, [size])
        return self._arenas[buffer_type]

    def release_arenas(self) -> None:
        """Let each arena be freed with the last Program that has it."""
        self._arenas.clear()

    def admit(self, wanted: Iterable[PersistentLeaf], progress: Progress) -> None:
        """Give memory to all that have none yet, and only then upload the constants."""
        groups: dict[tuple[BufferType, str], list[PersistentLeaf]] = {}
        for leaf, buffer_type in dict.fromkeys(wanted):
            if buffer_type in self._buffers.get(leaf, ()):
                continue
            if self._is_mapped((leaf, buffer_type)):
                self._buffers.setdefault(leaf, {})[buffer_type] = self._mapped[leaf].data
                if self._locks_weights and not leaf.options.get("is_on_demand"):
                    self._lock(self._mapped[leaf].data)
            else:
                groups.setdefault((buffer_type, leaf.op), []).append((leaf, buffer_type))
        buffers: dict[PersistentLeaf, Buffer] = {}
        for (buffer_type, op), group in groups.items():
            sizes = [buffer_type.size(leaf) for leaf, _ in group]
            # Without a gap, every layer's KV cache would reach a new huge page in the same step, and stall it.
            is_staggered = op == "state" and buffer_type.memory is HOST.memory and max(sizes) > _HUGE_PAGE
            gap = _HUGE_PAGE // len(sizes) if is_staggered else 0
            buffers.update(zip(group, allocate_together(buffer_type, sizes, gap), strict=True))
            if self._locks_weights and op == "constant" and buffer_type.memory is HOST.memory:
                self._lock(buffers[group[0]].base)

        with nullcontext() if self._uploads else self.uploading(progress):
            assert self._uploads
            for (leaf, buffer_type), buffer in buffers.items():
                self._uploads.admitted.append((leaf, buffer_type))
                self._buffers.setdefault(leaf, {})[buffer_type] = buffer
                if leaf.op == "constant":
                    self._uploads.jobs.append(self._uploads.pool.submit(buffer_type.store, leaf, buffer))

    @contextmanager
    def uploading(self, progress: Progress) -> Iterator[None]:
        """Upload admitted weights in the background until this block ends. If it fails, they are all dropped."""
        uploads = self._uploads = _Uploads(ThreadPoolExecutor(_LOADING_THREADS), [], [])
        try:
            yield
            for job in track(uploads.jobs, "Loading weights", progress):
                job.result()
        except BaseException:
            for leaf, buffer_type in uploads.admitted:
                self._buffers[leaf].pop(buffer_type, None)
            raise
        finally:
            self._uploads = None
            uploads.pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        self._buffers.clear()
        self._arenas.clear()
        self._mapped.clear()

    def _is_mapped(self, key: PersistentLeaf) -> bool:
        return key[0] in self._mapped and key[1].pieces is not None and key[1].memory is HOST.memory

    def _lock(self, allocation: Buffer) -> None:
        try:
            lock_in_memory(allocation)
        except OSError as error:
            self._locks_weights = False
            logger.warning("mlock failed (%s), so the weights may be swapped out; raise ulimit -l", error.strerror)


def persistent_leaf_of(node: Tensor, position: int, backend: Backend) -> PersistentLeaf | None:
    """Return the constant or state that one input of a node reads, or None if the Program itself holds that input."""
    if not (leaf := node.inputs[position].owner).definition.is_persistent:
        return None
    is_repacked = (repacked := node.definition.repacked) and node.input_names[position] == repacked
    return leaf, backend.matrix_buffer_type if is_repacked else backend.buffer_type


def persistent_leaves_of(nodes: Iterable[Tensor], backend: Backend) -> list[PersistentLeaf]:
    """Return the distinct constants and states that these nodes read, each with its buffer type."""
    found = (persistent_leaf_of(node, position, backend) for node in nodes for position in range(len(node.inputs)))
    return list(dict.fromkeys(filter(None, found)))


def allocate_together(buffer_type: BufferType, sizes: Sequence[int], gap: int = 0) -> list[Buffer]:
    """Return buffers that are parts of one allocation. One is quicker than many, and lets the host use huge pages."""
    offsets, total = pack([size + gap for size in sizes], ALIGNMENT)
    try:
        whole = buffer_type.memory.allocate(total)
    except MemoryError:
        free = buffer_type.memory.free_bytes()
        raise DeviceError(f"{buffer_type.name} has {free >> 20} MiB free, and {total >> 20} MiB are needed") from None
    return [whole[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]
