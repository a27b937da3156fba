"""A per-op profiler for one step, which needs nothing from a back end but `bind`.

One kernel is too short to time alone, so all the calls of one kind are bound together. The kinds take turns, so that
between two reads of a weight the rest of the model passes through the caches, as it does between two steps.

Out of order, a call would find in the arena whatever was there last: NaN, or a wild index. So the step first runs in
order, and the calls are given copies of what they found then.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpullm.backends import Backend, Buffer, Call, Operand
from gpullm.benchmark.ceilings import seconds
from gpullm.progress import no_progress
from gpullm.runtime import Program

_FILLER_CALLS = 16


class OpTime(NamedTuple):
    """The total time of all calls of one op on like operands."""

    device: str
    op: str
    operands: str  # the weights or caches that it reads, or else its result
    calls: int
    seconds: float  # of all those calls


class _Kind(NamedTuple):
    """The key by which calls are grouped for timing."""

    backend: Backend
    op: str
    operands: str


def profile(program: Program, rounds: int) -> list[OpTime]:
    """Time each kind of op in the step that `program` has just run. This corrupts that step's cache entries."""
    kinds: dict[_Kind, list[Call]] = defaultdict(list)
    for kind, call in _detached_calls(program):
        kinds[kind].append(call)
    runs = {kind: blocking_runner(kind.backend, calls) for kind, calls in kinds.items()}
    times = zip(*([seconds(run) for run in runs.values()] for _ in range(rounds)), strict=True)
    overheads = {
        backend: _overhead(backend, [calls[0] for kind, calls in kinds.items() if kind.backend is backend], rounds)
        for backend in {kind.backend for kind in kinds}
    }
    return [
        OpTime(backend.name, op, operands, len(calls), max(0, statistics.median(series) - overheads[backend]))
        for ((backend, op, operands), calls), series in zip(kinds.items(), times, strict=True)
    ]


def blocking_runner(backend: Backend, calls: Sequence[Call]) -> Callable[[], None]:
    """Return a function that runs the calls and waits for them.

    It has already run twice, since a GPU captures its CUDA graph on the second run.
    """
    queue, memory = backend.bind(calls, no_progress), backend.buffer_type.memory

    def run() -> None:
        queue()
        with memory.reading(calls[-1].output.memory[:0]):
            pass

    run()
    run()
    return run


def _overhead(backend: Backend, calls: Sequence[Call], rounds: int) -> float:
    """Return the fixed cost of launching and awaiting calls, which a step pays only once.

    It is the intercept of the line through the times of one call and of many.
    """
    least = min(calls, key=lambda call: sum(len(operand.memory) for operand in (call.output, *call.inputs)))
    runs = (blocking_runner(backend, [least] * count) for count in (1, 1 + _FILLER_CALLS))
    one, many = (statistics.median(seconds(run) for _ in range(rounds)) for run in runs)
    return max(0, one - max(0, many - one) / _FILLER_CALLS)


def _detached_calls(program: Program) -> Iterator[tuple[_Kind, Call]]:
    """Run the step again, and yield each of its calls with inputs that no other call writes."""
    copies: dict[tuple[_Kind, object], Buffer] = {}
    for (backend, _, sends), calls in zip(program.segments, program.calls, strict=True):
        done = 0
        for index, call in enumerate(calls):
            kind, inputs = _Kind(backend, call.output.tensor.op, _operands(call)), list(call.inputs)
            for position, operand in enumerate(inputs):
                if not _is_in_arena(operand):
                    continue
                # Any values cost the same, so a kind shares them. Indexes choose what is read, so each keeps its own.
                tensor = operand.tensor
                key = tensor if tensor.dtype == "I32" else (position, tensor.dtype, tensor.shape, len(operand.memory))
                if (kind, key) not in copies:
                    _run_once(backend, calls[done:index])
                    done, copies[kind, key] = index, backend.buffer_type.memory.allocate(len(operand.memory))
                    _copy(backend, operand.memory, backend, copies[kind, key])
                inputs[position] = operand._replace(memory=copies[kind, key])
            yield kind, call._replace(inputs=tuple(inputs))
        _run_once(backend, calls[done:])
        for node, destination in sends:
            if host_call := program.host_calls.get(node):
                host_call(program.inputs)
            elif destination:
                receiver, arrival = destination
                target = program.bindings[receiver].target(arrival, node.shape)
                _copy(backend, program.bindings[backend].source(node, node.shape), receiver, target)


def _is_in_arena(operand: Operand) -> bool:
    return operand.tensor.owner.op not in ("constant", "state", "input")


def _operands(call: Call) -> str:
    """Describe a call's operands in a way that is the same for every layer."""
    leaves = [operand.tensor.owner for operand in call.inputs if operand.tensor.owner.layer is not None]
    if not leaves:
        return f"{call.output.tensor.dtype}{list(call.output.tensor.shape)}"
    return ", ".join(re.sub(r"blk\.[0-9]+\.|\.weight|\.[0-9]+", "", repr(leaf)) for leaf in leaves)


def _run_once(backend: Backend, calls: Sequence[Call]) -> None:
    if calls:
        backend.bind(calls, no_progress)()


def _copy(sender: Backend, source: Buffer, receiver: Backend, target: Buffer) -> None:
    with sender.buffer_type.memory.reading(source) as data, receiver.buffer_type.memory.writing(target) as host:
        host[:] = data
