"""A graph that was fused, placed, allocated and bound once, and is then only replayed."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np

from gpullm import quant
from gpullm.backends import Backend, Wire
from gpullm.graph import Tensor
from gpullm.graph.ops.exchanges import is_exchange
from gpullm.graph.tensor import NUMPY_TYPES
from gpullm.progress import Progress, no_progress
from gpullm.runtime.frame import Frame, entries_in_use
from gpullm.runtime.partition import partition
from gpullm.runtime.placement import Placement
from gpullm.runtime.residents import residents_of

Inputs = Mapping[Tensor, np.ndarray]
Finish = Callable[[], list[np.ndarray]]

_LENGTHS_KEPT = 4  # for which each exchange stays bound


class Program:
    """A step is one upload to each device, one native call for each segment, and the transfers between those.

    It allocates no tensor. The Programs of one Placement share their arenas, so they must take turns.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        placement: Placement,
        progress: Progress = no_progress,
        exchanges: Sequence[Tensor] = (),
    ) -> None:
        """The `exchanges` with other ranks are made in this order, whether or not the outputs need them."""
        self.segments, self._wire = partition(outputs, placement, exchanges), placement.wire
        timelines: dict[Backend, list[Tensor]] = defaultdict(list)
        for backend, nodes, sends in self.segments:
            timelines[backend] += [*(node for node in nodes if node.op != "receive"), *(send.node for send in sends)]
            for receiver, arrival in filter(None, (send.destination for send in sends)):
                timelines[receiver].append(arrival)
        wanted = [resident for backend, nodes in timelines.items() for resident in residents_of(nodes, backend)]
        placement.residents.admit(wanted, progress)
        self.frames = {backend: Frame(backend, nodes, placement.residents) for backend, nodes in timelines.items()}
        self.calls = [
            [call for node in nodes if node.is_computed for call in self.frames[backend].calls(node)]
            for backend, nodes, _ in self.segments
        ]
        self._replays = [
            segment.backend.bind(calls, progress) if calls else None
            for segment, calls in zip(self.segments, self.calls, strict=True)
        ]
        self._exchanges = {
            node: lru_cache(_LENGTHS_KEPT)(partial(_bind_exchange, self._wire, self.frames[backend], node))
            for backend, _, sends in self.segments
            for node, _ in sends
            if self._wire and is_exchange(node)
        }

    def run(self, inputs: Inputs, fetched: Sequence[int] | None = None) -> list[np.ndarray]:
        """Each input has its tensor's type, and only the entries in use. So have the outputs, as `_as_array` says.

        With `fetched`, only so many of each output's first entries come back. The devices are done when this returns.
        """
        return self._run(slice(None), inputs, fetched)

    def start(self, inputs: Inputs, fetched: Sequence[int] | None = None) -> Finish:
        """As `run`, up to the `pause` if there is one. Gives the function that finishes it, and gives the outputs."""
        if self.pause is None:
            return self._run(slice(None), inputs, fetched).copy
        self._run(slice(self.pause), inputs, None)
        return partial(self._run, slice(self.pause, None), inputs, fetched)

    @cached_property
    def pause(self) -> int | None:
        """The first segment that waits for another rank, if other runs may come between the earlier ones and it.

        They may if the rest needs nothing that they overwrite, which is the arena and the cache, and sends nothing.
        """
        ends = [sends[-1].node if sends else None for _, _, sends in self.segments]
        if (first := next((at for at, end in enumerate(ends) if end and end.op == "receive"), None)) is None:
            return None
        rest = {node for _, nodes, sends in self.segments[first:] for node in (*nodes, *(one.node for one in sends))}
        read = {source.owner for node in rest for source in node.inputs}
        needs_earlier = any(x.op == "state" or (x not in rest and x.op not in ("input", "constant")) for x in read)
        return None if needs_earlier or any(is_exchange(node) and node.inputs for node in rest) else first

    def _run(self, part: slice, inputs: Inputs, fetched: Sequence[int] | None) -> list[np.ndarray]:
        if self._wire and part.start is None:
            self._wire.next_run()
        for frame in self.frames.values():
            frame.upload(inputs)
        outputs: list[np.ndarray] = []
        for (backend, _, sends), replay in zip(self.segments[part], self._replays[part], strict=True):
            if replay:
                replay()
            for node, destination in sends:
                entries = entries_in_use(node, inputs)
                if exchange_of := self._exchanges.get(node):
                    exchange_of(entries)()
                    continue
                frame = self.frames[backend]
                shape = (fetched[len(outputs)] if fetched and not destination else entries, *node.shape[1:])
                # Each read waits for the device, so of those that bring nothing, only a segment's last is made.
                if not (shape[0] or destination or node is sends[-1].node):
                    outputs.append(_as_array(np.empty(0, np.uint8), node.dtype, shape))
                    continue
                with frame.memory.reading(frame.source(node, shape)) as data:
                    if destination:
                        there, arrival = self.frames[destination[0]], destination[1]
                        with there.memory.writing(there.target(arrival, shape)) as host:
                            host[:] = data
                    else:
                        outputs.append(_as_array(data, node.dtype, shape))
        return outputs


def _bind_exchange(wire: Wire, frame: Frame, node: Tensor, entries: int) -> Callable[[], None]:
    shape = (max(entries, 1), *node.shape[1:])  # an empty message would not tell a rank that the other is done
    if node.op == "send":
        return partial(wire.send, frame.source(node, shape), node.options["peer"])
    if node.op == "receive":
        return partial(wire.receive, frame.target(node, shape), node.options["peer"])
    return wire.bind_all_reduce(frame.source(node, shape), frame.target(node, shape))


def _as_array(data: np.ndarray, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """In NumPy's type if there is one. BF16 is widened, and any other format stays `[..., bytes per row]`."""
    if dtype in NUMPY_TYPES:
        return data.view(NUMPY_TYPES[dtype]).reshape(shape).copy()
    rows = data.reshape(*shape[:-1], quant.storage_bytes(dtype, shape[-1:]))
    return quant.decode(rows, dtype) if dtype == "BF16" else rows.copy()
