"""Programs: graphs that are fused, placed, allocated and bound once, and then only replayed."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from gpullm import quant
from gpullm.backends import Backend, Communicator
from gpullm.graph import Tensor
from gpullm.graph.tensor import NUMPY_TYPES
from gpullm.progress import Progress, no_progress
from gpullm.runtime.bindings import BufferBindings, entries_in_use
from gpullm.runtime.partition import Segment, partition
from gpullm.runtime.persistent_buffers import persistent_leaves_of
from gpullm.runtime.placement import Placement

Inputs = Mapping[Tensor, np.ndarray]

_LENGTHS_KEPT = 4  # for which each exchange stays bound


class Run(NamedTuple):
    """A run of a Program that has started."""

    resume: Callable[[], object]  # queues the rest of it, unless that is queued already
    result: Callable[[], list[np.ndarray]]  # resumes it, and waits for its outputs


class Program:
    """A graph that is bound to its devices and ready to run.

    A step is one upload to each device, one native call for each segment, and the transfers between those. It allocates
    no tensor. The Programs of one Placement share their arenas, so they must take turns.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        placement: Placement,
        progress: Progress = no_progress,
        exchanges: Sequence[Tensor] = (),
        *,
        defers_late_inputs: bool = False,
        slice_kernels: int | None = None,
    ) -> None:
        """Plan the graph, upload its weights and compile its kernels.

        The `exchanges` with other ranks are made in this order, whether or not the outputs need them. With
        `defers_late_inputs`, a run pauses before its late inputs. No other run may start until it is resumed. With
        `slice_kernels`, no segment has more kernels than that, for `run_in_slices`.
        """
        placement.open_expert_caches(progress)
        self.segments, self._communicator = partition(outputs, placement, exchanges), placement.communicator
        if slice_kernels:
            self.segments = [piece for segment in self.segments for piece in _sliced(segment, slice_kernels)]
        self._late_segment = _cut_before_late_inputs(self.segments) if defers_late_inputs else None
        timelines: dict[Backend, list[Tensor]] = defaultdict(list)
        for backend, nodes, sends in self.segments:
            timelines[backend] += [*(node for node in nodes if node.op != "receive"), *(send.node for send in sends)]
            for receiver, arrival in filter(None, (send.destination for send in sends)):
                timelines[receiver].append(arrival)
        wanted = [key for backend, nodes in timelines.items() for key in persistent_leaves_of(nodes, backend)]
        placement.persistent_buffers.admit(wanted, progress)
        self.bindings = {
            backend: BufferBindings(backend, nodes, placement.persistent_buffers)
            for backend, nodes in timelines.items()
        }
        self.calls = [
            [call for node in nodes if node.is_computed for call in self.bindings[backend].calls(node)]
            for backend, nodes, _ in self.segments
        ]
        self._replays = [
            placement.persistent_buffers.guarded(backend.bind(calls, progress), persistent_leaves_of(nodes, backend))
            if calls
            else None
            for (backend, nodes, _), calls in zip(self.segments, self.calls, strict=True)
        ]
        self._exchanges = {
            node: lru_cache(_LENGTHS_KEPT)(partial(_bind_exchange, self._communicator, self.bindings[backend], node))
            for backend, _, sends in self.segments
            for node, _ in sends
            if self._communicator and node.is_exchange
        }
        self.inputs: Inputs = {}  # of the latest run, with which a profile makes the host calls again
        self.host_calls = {
            node: partial(node.options["run"], *self.bindings[backend].calls(node))
            for backend, _, sends in self.segments
            for node, _ in sends
            if node.op == "host_call"
        }

    def run(self, inputs: Inputs, fetched: Sequence[int] | None = None) -> list[np.ndarray]:
        """Run one step, and return its outputs.

        Each input has its tensor's type, and only the entries in use. So have the outputs, as `_as_array` says. With
        `fetched`, only so many of each output's first entries come back. The devices are done when this returns.
        """
        return self.start(inputs, fetched).result()

    def run_in_slices(self, inputs: Inputs) -> Generator[None, None, list[np.ndarray]]:
        """Do what `run` does, and yield between segments. Only Programs of other Placements may run meanwhile."""
        waits = self._queue(slice(1), inputs, inputs, None)
        for at in range(1, len(self.segments)):
            yield
            waits += self._queue(slice(at, at + 1), inputs, {}, None)
        return [wait() for wait in waits]

    def start(self, inputs: Inputs, fetched: Sequence[int] | None = None, late: Callable[[], Inputs] = dict) -> Run:
        """Queue a run up to its `pause`, or all of it. `late` is asked for the late inputs once they are needed."""
        if self.pause is not None:
            self._queue(slice(self.pause), inputs, inputs, None)

        @cache
        def resume() -> list[Callable[[], np.ndarray]]:
            given = {**inputs, **(added := late())}
            # While it waited for another rank, this Program may have been started again, with other inputs.
            return self._queue(slice(self.pause, None), given, added if self._late_segment else given, fetched)

        if self.pause is None:
            resume()
        return Run(resume, lambda: [wait() for wait in resume()])

    @cached_property
    def pause(self) -> int | None:
        """The segment before which a run pauses: the first with deferred inputs, or that waits for another rank.

        In the second case other runs come in between. So the rest must send nothing, and need nothing that they
        overwrite, which is the arena and the KV cache.
        """
        if self._late_segment:
            return self._late_segment
        ends = [sends[-1].node if sends else None for _, _, sends in self.segments]
        if (first := next((at for at, end in enumerate(ends) if end and end.op == "receive"), None)) is None:
            return None
        rest = {node for _, nodes, sends in self.segments[first:] for node in (*nodes, *(one.node for one in sends))}
        read = {source.owner for node in rest for source in node.inputs}
        needs_earlier = any(
            x.layer is not None if x.op == "state" else x not in rest and x.op not in ("input", "constant")
            for x in read
        )
        return None if needs_earlier or any(node.is_exchange and node.inputs for node in rest) else first

    def _queue(
        self, part: slice, inputs: Inputs, uploaded: Inputs, fetched: Sequence[int] | None
    ) -> list[Callable[[], np.ndarray]]:
        """Queue some segments, and return for each of their outputs the function that waits for it."""
        if self._communicator and part.start is None:
            self._communicator.next_run()
        for bindings in self.bindings.values():
            bindings.upload(uploaded)
        self.inputs = inputs if self.host_calls else {}
        outputs: list[Callable[[], np.ndarray]] = []
        for (backend, _, sends), replay in zip(self.segments[part], self._replays[part], strict=True):
            if replay:
                replay()
            for node, destination in sends:
                if host_call := self.host_calls.get(node):
                    host_call(inputs)
                    continue
                entries = entries_in_use(node, inputs)
                if exchange_of := self._exchanges.get(node):
                    exchange_of(entries)()
                    continue
                bindings = self.bindings[backend]
                shape = (fetched[len(outputs)] if fetched and not destination else entries, *node.shape[1:])
                if destination:
                    there, arrival = self.bindings[destination[0]], destination[1]
                    with (
                        bindings.memory.reading(bindings.source(node, shape)) as data,
                        there.memory.writing(there.target(arrival, shape)) as host,
                    ):
                        host[:] = data
                    continue
                # Of the downloads that bring nothing, a segment's last is still made, to wait for the device.
                is_made = shape[0] or node is sends[-1].node
                wait = bindings.memory.download(bindings.source(node, shape)) if is_made else np.empty(0, np.uint8).view
                outputs.append(partial(_as_array, wait, node.dtype, shape))
        return outputs


def _sliced(segment: Segment, kernels: int) -> Iterator[Segment]:
    starts = [at for at, node in enumerate(segment.nodes) if node.is_computed][kernels::kernels]
    for start, stop in zip([0, *starts], [*starts, None], strict=True):
        yield Segment(segment.backend, segment.nodes[start:stop], [] if stop else segment.sends)


def _cut_before_late_inputs(segments: list[Segment]) -> int | None:
    """Move the first nodes that depend on late inputs into a segment of their own. Return its index, if any do."""
    late: set[Tensor | None] = set()
    for at, (backend, nodes, sends) in enumerate(segments):
        for node in nodes:
            if node.is_late_input or not late.isdisjoint((*node.inputs, node.length)):
                late.add(node)
        if late:
            early = Segment(backend, [node for node in nodes if node not in late], [])
            segments[at : at + 1] = early, Segment(backend, [node for node in nodes if node in late], sends)
            return at + 1
    return None


def _bind_exchange(
    communicator: Communicator, bindings: BufferBindings, node: Tensor, entries: int
) -> Callable[[], None]:
    shape = (max(entries, 1), *node.shape[1:])  # an empty message would not tell a rank that the other is done
    if node.op == "send":
        return partial(communicator.send, bindings.source(node, shape), node.options["peer"])
    if node.op == "receive":
        return partial(communicator.receive, bindings.target(node, shape), node.options["peer"])
    return communicator.bind_all_reduce(bindings.source(node, shape), bindings.target(node, shape))


def _as_array(wait: Callable[[], np.ndarray], dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return a download in NumPy's type. BF16 is widened, and any other format stays `[..., bytes per row]`."""
    if dtype in NUMPY_TYPES:
        return wait().view(NUMPY_TYPES[dtype]).reshape(shape)
    rows = wait().reshape(*shape[:-1], quant.storage_bytes(dtype, shape[-1:]))
    return quant.decode(rows, dtype) if dtype == "BF16" else rows
