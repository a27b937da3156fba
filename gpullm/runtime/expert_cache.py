"""The expert cache: a GPU's share of the experts that live in host memory, and the uploads that bring it others.

Each offloaded layer has some slots on the GPU, with LRU eviction. Every upload runs on the copy stream into one upload
buffer, in the host's layout. A kernel then repacks it, in order with the model's own kernels:

                                              +--> slots of a layer --+      for a small step
    pinned host memory --> upload buffer -----+                       |
                                              +--> staging buffer <---+      a whole layer, for a large step

So a large step is double-buffered: the next layer is uploaded while the staged one is multiplied. A small step's layers
never wait for an upload. `expert_offload.py` makes the graphs that use this.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpullm.backends import ALIGNMENT, Backend, Buffer, BufferType
from gpullm.backends.protocol import ExpertMoves, GpuBackend, Upload
from gpullm.graph import Tensor
from gpullm.graph.tensor import state
from gpullm.progress import Progress
from gpullm.runtime.allocator import pack
from gpullm.runtime.persistent_buffers import PersistentBuffers, allocate_together

logger = logging.getLogger(__name__)

# With fewer tokens than this for each expert in a bucket, the CPU multiplies sooner than the experts are uploaded.
# It is calculated for 4-bit weights, 25 GB/s and a CPU of 1 int8 TOPS, and has not been timed.
STREAMING_TOKENS_PER_EXPERT = 16


class ExpertCacheSize(NamedTuple):
    """What the memory plan gives the expert cache of one GPU."""

    slots: int  # in each layer
    max_admitted: int  # the experts in one upload of a small step
    streams: bool  # whether it has the buffers for large steps
    misses_per_upload: int = 1  # how many a small step must have seen since the last upload, to start another

    def uploaded(self, experts: int) -> int:
        """Return how many of a layer's experts the upload buffer holds."""
        return max(self.max_admitted, (experts - self.slots) * self.streams)

    def nbytes(self, experts: int, layer_bytes: Sequence[int]) -> int:
        """Return the memory that it takes, for layers of these sizes with so many experts each."""
        in_buffers = self.uploaded(experts) + experts * self.streams
        return (self.slots * sum(layer_bytes) + in_buffers * max(layer_bytes)) // experts


class OffloadedLayer:
    """The experts of one layer: which of them the slots hold, and the leaves that stand for them on the GPU."""

    def __init__(self, matrices: Sequence[Tensor], slots: int, cache: "ExpertCache") -> None:
        self.matrices, self.experts = matrices, matrices[0].shape[0]
        self.slot_of = np.full(self.experts, -1)
        self.expert_in = np.full(slots, -1)
        self.last_used = np.zeros(self.experts, np.int64)

        def stack(matrix: Tensor, count: int, role: str, fill: Callable[[OffloadedLayer], None]) -> Tensor:
            leaf = state(matrix.dtype, (count, *matrix.shape[1:]), name=f"{role} {matrix.name}", layer=matrix.layer)
            return replace(leaf, options={"fill": partial(fill, self)})  # for the card's self-check

        self.cached = {matrix: stack(matrix, slots, "cached", cache.fill) for matrix in matrices}
        self.staged = {matrix: stack(matrix, self.experts, "staged", cache.stage) for matrix in matrices}
        # The GPU's copy of `slot_of`. A miss has any slot there, and its result is replaced by the CPU's.
        self.table = state("I32", (self.experts, 1), name="expert slots", layer=matrices[0].layer)


class Reply(NamedTuple):
    """The CPU's results for a layer's misses, in pinned host memory that the GPU reads in place.

    As a copy, they would wait for the GPU's copy engine, which takes an upload of experts to its end first.
    """

    leaves: tuple[Tensor, Tensor]  # which stand for these two on the GPU
    places: np.ndarray  # each pair's row, or -1 for a hit
    rows: np.ndarray  # as flat bytes


class _Bound(NamedTuple):
    """The memory of a layer, and the kernels that move its experts."""

    sources: list[np.ndarray]  # for each matrix, `[experts, bytes]` on the host
    arrivals: list[Buffer]  # and its part of the upload buffer
    numbers: Buffer  # the table, and then the moves
    into_slots: list[Callable[[], None]]
    into_staging: list[Callable[[], None]]


class _Arriving(NamedTuple):
    layer: OffloadedLayer
    experts: np.ndarray
    upload: Upload
    is_for_staging: bool


class ExpertCache:
    """The cached experts of one GPU's offloaded layers. Its Programs must take turns. It survives any failed step."""

    def __init__(self, gpu: GpuBackend, matrices: Mapping[int, Sequence[Tensor]], size: ExpertCacheSize) -> None:
        self.gpu, self.size = gpu, size
        self.layers = {index: OffloadedLayer(stacks, size.slots, self) for index, stacks in matrices.items()}
        self.hits = self.misses = 0  # pairs of a token and an expert
        self.uploaded_bytes = 0
        self._bound: dict[OffloadedLayer, _Bound] = {}
        self._persistent: PersistentBuffers  # once it is open
        self._replies: dict[tuple[int, ...], Reply] = {}  # by the shape of a layer's results
        self._misses_at_upload = 0
        self._unpinned: list[np.ndarray] = []  # until the first upload, since loading chooses their NUMA nodes
        self._check_files: Callable[[], None] = lambda: None  # raises if a mapped file has changed
        self._arriving: _Arriving | None = None  # what the upload buffer holds, or soon will

    def open(self, persistent: PersistentBuffers, cpu: Backend, progress: Progress) -> None:
        """Load the experts into host memory, and allocate the GPU's. Later calls do nothing."""
        if self._bound:
            return
        self._persistent, layers, tiled = persistent, self.layers.values(), self.gpu.matrix_buffer_type
        keys = [(matrix, cpu.matrix_buffer_type) for layer in layers for matrix in layer.matrices]
        persistent.admit(keys, progress)
        self._check_files = persistent.guarded(lambda: None, keys)
        # What is not repacked lies in the mapped file, and may be more than RAM holds.
        bases = (persistent[key].base for key in keys if persistent.is_tiled(key))
        self._unpinned = list({id(base): base for base in bases}.values())

        def packed(layer: OffloadedLayer, experts: int) -> int:
            return pack([tiled.size(x) // layer.experts * experts for x in layer.matrices], ALIGNMENT)[1]

        upload_bytes = max(packed(layer, self.size.uploaded(layer.experts)) for layer in layers)
        staging_bytes = max(packed(layer, layer.experts * self.size.streams) for layer in layers)
        own_bytes = (packed(layer, self.size.slots) + ALIGNMENT + 4 * (1 + 3 * layer.experts) for layer in layers)
        upload_buffer, staging_buffer, *own = allocate_together(tiled, [upload_bytes, staging_bytes, *own_bytes])
        self._bound = {
            layer: self._bind(layer, cpu, upload_buffer, staging_buffer, buffer)
            for layer, buffer in zip(layers, own, strict=True)
        }

    def streams(self, layer: OffloadedLayer, pairs: int) -> bool:
        """Return whether a step with room for so many pairs of a token and an expert stages this whole layer."""
        return self.size.streams and pairs >= STREAMING_TOKENS_PER_EXPERT * layer.experts

    def reply(self, shape: tuple[int, ...]) -> Reply:
        """Return the reply for results of `[tokens, used, width]`, which all layers share.

        The host may fill it once it has a layer's ids, since the GPU is then done with the layers before.
        """
        if shape not in self._replies:
            leaves = state("I32", shape[:2], name="miss places"), state("F32", shape, name="miss results")
            (places, host_places), (rows, host_rows) = (self.gpu.allocate_pinned(leaf.nbytes) for leaf in leaves)
            for leaf, buffer in zip(leaves, (places, rows), strict=True):
                self._persistent.adopt(leaf, self.gpu.buffer_type, buffer)
            self._replies[shape] = Reply(leaves, host_places.view(np.int32), host_rows)
        return self._replies[shape]

    def look_up(self, layer: OffloadedLayer, ids: np.ndarray) -> np.ndarray:
        """Return the indexes of the misses among a step's flat expert ids, and start to upload the latest of them.

        Nothing is admitted while the last upload is under way, so a slow link only makes the cache adapt slowly.
        """
        misses = np.flatnonzero(layer.slot_of[ids] < 0)
        self.hits, self.misses = self.hits + len(ids) - len(misses), self.misses + len(misses)
        layer.last_used[ids] = np.arange(self.hits + self.misses - len(ids), self.hits + self.misses) + 1
        if len(misses) and not self._arriving and self.misses - self._misses_at_upload >= self.size.misses_per_upload:
            self._misses_at_upload = self.misses
            latest = list(dict.fromkeys(ids[misses][::-1].tolist()))[: self.size.max_admitted]
            self._upload(layer, np.sort(latest), is_for_staging=False)
        return misses

    def admit_arrivals(self) -> None:
        """Give slots to the experts of the last upload, if it has ended."""
        if self._arriving and self._arriving.is_for_staging:  # which a failed step has left
            self._arriving = None
        if self._arriving and self._arriving.upload.is_done():
            self._admit()

    def fill(self, layer: OffloadedLayer) -> None:
        """Put experts in a layer's empty slots, which it has at first and after a failure."""
        while empty := np.count_nonzero(layer.expert_in < 0):
            experts = np.flatnonzero(layer.slot_of < 0)[: min(empty, self.size.max_admitted)]
            self._upload(layer, experts, is_for_staging=False)
            self._admit()

    def stage(self, layer: OffloadedLayer, following: OffloadedLayer | None = None) -> None:
        """Queue the staging of all of a layer's experts, and then start to upload those of the following layer."""
        if not (self._arriving and self._arriving.layer is layer and self._arriving.is_for_staging):
            self._upload_uncached(layer)
        sources = ~layer.slot_of
        arrived = self._joined().experts if self._arriving else np.empty(0, int)
        sources[arrived] = np.arange(len(arrived))
        self._move(layer, layer.slot_of, np.arange(layer.experts), sources, self._bound[layer].into_staging)
        if following:
            self._upload_uncached(following)

    def close(self) -> None:
        """Free its memory on both devices. The GPU stays open, and a load that has failed may try it again."""
        self.gpu.end_uploads()
        self._replies.clear()
        self._bound, self._unpinned, self._arriving, self._check_files = {}, [], None, lambda: None

    def _upload_uncached(self, layer: OffloadedLayer) -> None:
        self.fill(layer)
        self._arriving = None
        if len(uncached := np.flatnonzero(layer.slot_of < 0)):
            self._upload(layer, uncached, is_for_staging=True)

    def _upload(self, layer: OffloadedLayer, experts: np.ndarray, *, is_for_staging: bool) -> None:
        """Start to upload experts, given in ascending order, over whatever the upload buffer holds."""
        self._arriving, bound = None, self._bound[layer]
        self._check_files()
        unpinned, self._unpinned = self._unpinned, []
        if not all(map(self.gpu.pin, unpinned)):
            logger.warning("the experts' memory cannot be pinned, so their uploads to %s are slower", self.gpu.name)
        copies = [
            (arrived, at * source.shape[1], source[first : first + count].reshape(-1))
            for source, arrived in zip(bound.sources, bound.arrivals, strict=True)
            for at, first, count in _runs(experts.tolist(), may_join=source.flags.c_contiguous)
        ]
        self._arriving = _Arriving(layer, experts, self.gpu.upload_beside(copies), is_for_staging)
        self.uploaded_bytes += sum(len(source) for *_, source in copies)

    def _joined(self) -> _Arriving:
        """Take what is arriving, and make the GPU's later work wait for it."""
        arriving, self._arriving = self._arriving, None
        assert arriving
        arriving.upload.join()
        self._check_files()
        return arriving

    def _admit(self) -> None:
        """Put the arriving experts in the empty or least recently used slots of their layer."""
        layer, experts, *_ = self._joined()
        ages = np.where(layer.expert_in < 0, -1, layer.last_used[layer.expert_in])
        slots = np.argsort(ages, kind="stable")[: len(experts)]
        # Until the kernels are queued, those slots count as empty. So if that fails, the CPU computes their experts.
        evicted = layer.expert_in[slots]
        layer.slot_of[evicted[evicted >= 0]], layer.expert_in[slots] = -1, -1
        slot_of = layer.slot_of.copy()
        slot_of[experts] = slots
        self._move(layer, slot_of, slots, np.arange(len(experts)), self._bound[layer].into_slots)
        layer.slot_of, layer.expert_in[slots] = slot_of, experts

    def _move(
        self,
        layer: OffloadedLayer,
        slot_of: np.ndarray,
        places: np.ndarray,
        sources: np.ndarray,
        kernels: Sequence[Callable[[], None]],
    ) -> None:
        """Upload the layer's table and some moves in one piece, and queue the kernels that make them."""
        numbers = np.concatenate([slot_of.clip(0), [len(places)], np.column_stack([places, sources]).reshape(-1)])
        with self.gpu.buffer_type.memory.writing(self._bound[layer].numbers[: 4 * len(numbers)]) as host:
            host.view(np.int32)[:] = numbers
        for queue in kernels:
            queue()

    def _bind(
        self, layer: OffloadedLayer, cpu: Backend, upload_buffer: Buffer, staging_buffer: Buffer, own: Buffer
    ) -> _Bound:
        """Give a layer's leaves their memory, and prepare its kernels. `own` has room for its slots and its numbers."""
        gpu, size, persistent = self.gpu, self.size, self._persistent
        tiled, repacked = gpu.matrix_buffer_type, cpu.matrix_buffer_type
        hosts = [repacked if persistent.is_tiled((x, repacked)) else cpu.buffer_type for x in layer.matrices]
        sources = [_by_expert(persistent[x, repacked], x, host) for x, host in zip(layer.matrices, hosts, strict=True)]
        arrivals = _cut(upload_buffer, [source.shape[1] * size.uploaded(layer.experts) for source in sources])
        staged = _cut(staging_buffer, [tiled.size(matrix) * size.streams for matrix in layer.matrices])
        *slots, numbers = _cut(own, [*map(tiled.size, layer.cached.values()), 4 * (1 + 3 * layer.experts)])
        table, moves = numbers[: layer.table.nbytes], numbers[layer.table.nbytes :]
        persistent.adopt(layer.table, gpu.buffer_type, table)
        with gpu.buffer_type.memory.writing(table) as zeros:
            zeros[:] = 0
        bound = _Bound(sources, arrivals, numbers, [], [])
        for matrix, host, arrived, cached, whole in zip(layer.matrices, hosts, arrivals, slots, staged, strict=True):
            persistent.adopt(layer.cached[matrix], tiled, cached)
            admitting = ExpertMoves(cached, arrived, cached, moves[: 4 * (1 + 2 * size.max_admitted)])
            bound.into_slots.append(gpu.expert_mover(matrix, host, admitting))
            if size.streams:
                persistent.adopt(layer.staged[matrix], tiled, whole)
                bound.into_staging.append(gpu.expert_mover(matrix, host, ExpertMoves(whole, arrived, cached, moves)))
        return bound


def _by_expert(memory: np.ndarray, matrix: Tensor, layout: BufferType) -> np.ndarray:
    """Return a stack's bytes as a row for each expert. In a file that fuses gate and up, the rows have gaps between."""
    experts, size = matrix.shape[0], layout.size(matrix) // matrix.shape[0]
    return np.ndarray((experts, size), np.uint8, memory, strides=((len(memory) - size) // max(1, experts - 1), 1))


def _cut(buffer: Buffer, sizes: Sequence[int]) -> list[Buffer]:
    return [buffer[offset : offset + size] for offset, size in zip(pack(sizes, ALIGNMENT)[0], sizes, strict=True)]


def _runs(numbers: Sequence[int], *, may_join: bool) -> Iterator[tuple[int, int, int]]:
    """Yield each run of consecutive numbers as its index, its first number and its length."""
    starts = [at for at, number in enumerate(numbers) if not (at and may_join and number == numbers[at - 1] + 1)]
    for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=True):
        yield start, numbers[start], stop - start
