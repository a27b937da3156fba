"""Rank 0's model runner. It tells the others of each Program that it plans, and of each run, in a single message."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gpullm.backends import Devices
from gpullm.config import EngineConfig
from gpullm.engine.distributed.member import Member, describe_key, inputs_of
from gpullm.engine.graphs import GraphKey
from gpullm.graph import Tensor
from gpullm.kv_cache import CacheSpec
from gpullm.models import AdapterWeights, Model
from gpullm.progress import Progress
from gpullm.ranks.reasons import rebuild_error
from gpullm.runtime import Placement, Program
from gpullm.runtime.program import Inputs, Run
from gpullm.runtime.splits import Share

if TYPE_CHECKING:
    from gpullm.ranks.group import Group

# A GPU loads kernels in a Program's first run and captures them in its second, and either waits for pending sends.
_RUNS_THAT_MUST_BE_ALONE = 2

Finish = Callable[[], list[np.ndarray]]


class Leader(Member):
    """Does all that a lone model runner does, and has the other ranks follow."""

    def __init__(
        self, group: "Group", model: Model, devices: Devices, config: EngineConfig, progress: Progress
    ) -> None:
        self._orders, self._numbers = _Orders(group), itertools.count()
        super().__init__(group, model, devices, config, progress)
        self.pipeline_stages = group.size if group.split_mode == "layer" else 1
        # The order in which a ring adds up three or more terms depends on the tensor's size.
        self.is_batch_invariant &= group.split_mode == "layer" or group.size <= 2

    def program(self, outputs: Sequence[Tensor], key: GraphKey | None = None) -> Program:
        assert key, "the other ranks could not build this graph"
        number, orders = next(self._numbers), self._orders
        orders.ask("plan", number, describe_key(key))
        try:
            try:
                share = self._split.share(outputs)
                with self._planning():
                    program = _LeadingProgram(share, self._placement, self.report, orders, number, inputs_of(outputs))
            finally:
                has_grown = any(orders.answers())
        except BaseException:
            orders.note("drop", number)
            raise
        weakref.finalize(program, orders.note, "drop", number)
        if has_grown:
            self._drop_programs()
        return program

    def add_adapter(self, adapter: AdapterWeights) -> None:
        if (file := adapter.file).paths:
            self._orders.ask("add adapter", adapter.number, str(file.paths[0]), adapter.fingerprint)
        else:
            shapes = {name: entry.shape for name, entry in file.tensors.items()}
            self._orders.ask("add arrays", adapter.number, dict(file.metadata), shapes, arrays=map(file.data, shapes))
        try:
            self._orders.answers()
            super().add_adapter(adapter)
        except BaseException:
            self._orders.note("remove adapter", adapter.number)
            raise

    def remove_adapter(self, adapter: AdapterWeights) -> None:
        super().remove_adapter(adapter)
        self._orders.note("remove adapter", adapter.number)

    def close(self) -> None:
        # Links that broke in the middle of a transfer would leave the others waiting. Any error is in the verdict.
        with suppress(Exception), self._orders.together():
            self._orders.finish()
        self._orders.unfinished.clear()
        super().close()

    def _warm_up(self) -> None:
        super()._warm_up()
        self._orders.ask("ready")
        self._orders.answers()  # or it could close the model while they still load it

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self._orders.note("begin loading")
        try:
            with super()._loading():
                yield
        except BaseException:
            self._orders.note("abandon loading")
            raise
        self._orders.ask("end loading")
        self._orders.answers()

    def _patch_table(self, spec: CacheSpec, start: int, slots: np.ndarray) -> None:
        super()._patch_table(spec, start, slots)
        self._orders.note("patch", spec, start, slots.tolist())


class _Orders:
    """The commands that rank 0 gives to each `Follower`. All ranks carry them out in the order that they are given."""

    def __init__(self, group: "Group") -> None:
        self.together, self._group = group.together, group
        self.unfinished: deque[Finish] = deque()  # runs, whose results arrive in this order
        self._notes: deque[Sequence[Any]] = deque()

    def note(self, *order: Any) -> None:
        """Queue a command for the next message. This is safe in a finalizer."""
        self._notes.append(order)

    def ask(self, *order: Any, arrays: Iterable[np.ndarray] = ()) -> None:
        with self.together():
            self.finish()
            self.tell(order, arrays)

    def answers(self) -> list[Any]:
        """Return the other ranks' answers. An error in one is raised here, and all ranks go on."""
        with self.together():
            answers = self._group.messages.answers()
        if reason := next((reason for reason, _ in answers if reason), None):
            raise rebuild_error(reason)
        return [value for _, value in answers]

    def tell(self, order: Sequence[Any], arrays: Iterable[np.ndarray] = ()) -> None:
        self._group.messages.tell([*(self._notes.popleft() for _ in range(len(self._notes))), order], arrays)

    def finish(self, last: Finish | None = None) -> None:
        """Wait for all runs, or for those up to one of them."""
        while self.unfinished and (last is None or last in self.unfinished):
            self.unfinished.popleft()()


class _LeadingProgram(Program):
    """Rank 0's share of a graph. It takes the inputs of the whole graph, and gives its outputs."""

    def __init__(
        self, share: Share, placement: Placement, progress: Progress, orders: _Orders, number: int, inputs: list[Tensor]
    ) -> None:
        super().__init__(share.results, placement, progress, share.exchanges)
        self._share, self._orders, self._number, self._inputs = share, orders, number, inputs
        self._runs = 0

    def start(self, inputs: Inputs, fetched: Sequence[int] | None = None, late: Callable[[], Inputs] = dict) -> Run:
        orders, outputs = self._orders, self._share.outputs
        if fetched:
            fetched = [count for count, pieces in zip(fetched, outputs, strict=True) for _ in pieces]
            fetched += [0] * len(self._share.writes)
        self._runs += 1
        with orders.together():
            if self.pause is None or self._runs <= _RUNS_THAT_MUST_BE_ALONE:
                orders.finish()
            orders.tell(["run", self._number], (inputs[tensor] for tensor in self._inputs))
            orders.unfinished.append(rest := cache(super().start(inputs, fetched, late).result))

        def finish() -> list[np.ndarray]:
            with orders.together():
                orders.finish(rest)
                arrays = iter(rest())
            return [_joined([next(arrays) for _ in pieces]) for pieces in outputs]

        return Run(lambda: None, finish)


def _joined(pieces: Sequence[np.ndarray]) -> np.ndarray:
    """Join the pieces of an output. A write to the cache has none."""
    return np.concatenate(pieces, 1) if len(pieces) > 1 else next(iter(pieces), np.empty(0))
