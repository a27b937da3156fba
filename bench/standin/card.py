"""The stand-in card: its memory, streams, events and graphs, and a clock of its own.

Queued work runs as late as CUDA allows: only when something waits for it. So a program that lacks a wait, on the host
or between two streams, reads stale memory every time. Fresh memory holds NaN.

When work runs has nothing to do with the clock. There, work starts once it has been queued and its stream is free, and
takes a nominal time. All streams share one copy engine for each direction. The host's time passes as it really does,
except that it stands still while the stand-in works, and jumps ahead when the host waits for the card.
"""

import array
import bisect
import ctypes
import itertools
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bench.standin.errors import CudaError, Status
from bench.standin.interpreter import Interpreter, KernelLaunch

Kind = TypeVar("Kind")


class Chip(NamedTuple):
    """The hardware limits of one compute capability."""

    multiprocessors: int
    max_shared_bytes: int  # of a block whose kernel opts in


CHIPS = {
    80: Chip(108, 163 << 10),  # A100
    86: Chip(82, 99 << 10),  # RTX 3090
    89: Chip(128, 99 << 10),  # RTX 4090
    90: Chip(132, 227 << 10),  # H100
    120: Chip(170, 99 << 10),  # RTX 5090
}
DRIVER_VERSION = 13000
POISON = 0xFF  # NaN as any float, and -1 as an index

_LAUNCH_SECONDS = 2e-6  # nominal, for a kernel or a copy
_COPY_BYTES_PER_SECOND = 25e9  # nominal, as over PCIe 4
_ALIGNMENT = 512
_MAX_QUEUED_BYTES = 256 << 20  # of copies, beyond which a stream runs unasked, since each holds its source
_HISTORY = 1 << 16


class Work(NamedTuple):
    """One operation in a stream's queue."""

    kind: str  # "kernel", "replay", "upload", "download", "copy", "wait" or "free"
    run: Callable[[], object]
    seconds: float = 0.0
    size: int = 0  # in bytes
    kernels: tuple[str, ...] = ()


class Record(NamedTuple):
    """Work that was queued, and its start on the card's clock."""

    kind: str
    start: float
    seconds: float
    size: int
    kernels: tuple[str, ...]
    host_seconds: float  # that the host had spent until it queued this, not counting its waits for the card


class Stream:
    """A queue of work. None waits for another unless it is told to, not even for the default stream."""

    def __init__(self) -> None:
        self.queue: deque[Work] = deque()
        self.finished = 0  # how much work has left the queue
        self.queued_bytes = 0
        self.busy_until = 0.0
        self.captured: list[Work] | None = None


class Event(NamedTuple):
    """A point in a stream: the amount of work before it, and the time at which that work ends."""

    stream: Stream
    position: int
    time: float


class Allocations:
    """The memory that kernels may use, in order of address."""

    def __init__(self) -> None:
        self._memory: dict[int, np.ndarray] = {}
        self._starts, self._stops = array.array("Q"), array.array("Q")

    def add(self, memory: np.ndarray) -> int:
        """Keep some bytes, and return their address."""
        self._memory[start := memory.ctypes.data] = memory
        self._starts.insert(at := bisect.bisect(self._starts, start), start)
        self._stops.insert(at, start + len(memory))
        return start

    def remove(self, start: int) -> None:
        """Drop the allocation that starts here."""
        del self._memory[start]
        at = bisect.bisect_left(self._starts, start)
        del self._starts[at], self._stops[at]

    def size_of(self, start: int) -> int:
        """Return the size of the allocation that starts here."""
        return len(self._memory[start])

    def start_of(self, address: int) -> int | None:
        """Return the start of the allocation that has this address, if any has."""
        at = bisect.bisect(self._starts, address) - 1
        return self._starts[at] if at >= 0 and address < self._stops[at] else None

    def extents(self) -> np.ndarray:
        """Return a row with the start and the stop of each."""
        return np.column_stack([self._starts, self._stops])


class Clock:
    """The host's time in seconds, as if the stand-in took none and the card took its nominal times."""

    def __init__(self) -> None:
        self.waited = 0.0  # for the card, in all
        self._offset = -time.perf_counter()
        self._pauses, self._paused_at = 0, 0.0

    def now(self) -> float:
        """Return the current time."""
        return (self._paused_at if self._pauses else time.perf_counter()) + self._offset

    def wait_until(self, moment: float) -> None:
        """Advance to `moment` if it is in the future, and count that as waiting."""
        seconds = max(0.0, moment - self.now())
        self._offset, self.waited = self._offset + seconds, self.waited + seconds

    def pause(self) -> None:
        """Stop the clock. Pauses may nest."""
        self._paused_at = self._paused_at if self._pauses else time.perf_counter()
        self._pauses += 1

    def resume(self) -> None:
        """End one pause."""
        self._pauses -= 1
        self._offset -= 0.0 if self._pauses else time.perf_counter() - self._paused_at


class Card:
    """The state of the stand-in GPU. It is thread-safe. After a kernel fault every call fails, as on a real card."""

    def __init__(self, chip: int, memory_bytes: int, interpreter: Path) -> None:
        self.chip, self.name, self.memory_bytes = chip, f"stand-in sm_{chip}", memory_bytes
        self.clock = Clock()
        self.history: deque[Record] = deque(maxlen=_HISTORY)
        self.fault: CudaError | None = None
        # A program may replace these three, to look at the host's side alone.
        self.execute: Callable[[KernelLaunch], None] = self._interpret
        self.replay_seconds: Callable[[Sequence[str]], float] | None = None  # from the names of its kernels
        self.poisons = True

        self.default_stream = Stream()
        self._interpreter, self._lock = Interpreter(interpreter), threading.RLock()
        self._is_fault_seen = False
        self._streams = [self.default_stream]
        self._capturing_threads: dict[Stream, int] = {}
        self._engines_busy_until = {"upload": 0.0, "download": 0.0}
        self._objects: dict[int, Any] = {0: self.default_stream}
        self._handles = itertools.count(0x1000, 0x10)
        self._allocations = Allocations()
        self._pinned: set[int] = set()
        self._used_bytes = 0
        self._dropped: deque[tuple[int, Stream]] = deque()  # by finalizers, which may run at any point

    # Handles

    def register(self, thing: object) -> int:
        """Return a new handle for an object."""
        self._objects[handle := next(self._handles)] = thing
        return handle

    def find(self, handle: int, kind: type[Kind]) -> Kind:
        """Return a handle's object, or raise `CudaError` if it is not of this kind."""
        if not isinstance(thing := self._objects.get(handle), kind):
            raise CudaError(Status.INVALID_HANDLE, f"{handle:#x} is no {kind.__name__}")
        return thing

    def replace(self, handle: int, thing: object) -> None:
        """Make a handle refer to another object."""
        self._objects[handle] = thing

    def forget(self, handle: int) -> None:
        """Release a handle."""
        self._objects.pop(handle, None)

    # Memory

    @property
    def used_bytes(self) -> int:
        """The device memory in use, not counting pinned host memory."""
        with self._call():
            return self._used_bytes

    def allocate(self, size: int, stream: Stream, *, is_pinned: bool = False) -> np.ndarray:
        """Return bytes that kernels may use. Dropping them frees them in the stream's order, as torch does."""
        with self._call():
            self.refuse_during_capture("an allocation")
            if not is_pinned and self._used_bytes + size > self.memory_bytes:
                raise CudaError(Status.OUT_OF_MEMORY, f"out of memory: {size} bytes are more than is free")
            padded = np.zeros(size + 2 * _ALIGNMENT, np.uint8)
            if self.poisons:
                padded.fill(POISON)
            memory = padded[-padded.ctypes.data % _ALIGNMENT :][:size]
            if size:
                address = self._allocations.add(memory[:])
                self._pinned |= {address} if is_pinned else set()
                self._used_bytes += 0 if is_pinned else size
                weakref.finalize(memory, self._dropped.append, (address, stream)).atexit = False
            return memory

    def pin(self, address: int, size: int) -> None:
        """Count some of the program's own memory as pinned."""
        with self._call():
            if self.has(address) or self.has(address + size - 1):
                raise CudaError(Status.INVALID_VALUE, "this memory is pinned already")
            self._allocations.add(np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)))
            self._pinned.add(address)

    def unpin(self, address: int) -> None:
        """Undo `pin`, even after a fault."""
        with self.off_the_clock():
            self._allocations.remove(address)
            self._pinned.remove(address)

    def is_pinned(self, address: int) -> bool:
        """Return whether an address is in pinned host memory."""
        return self._allocation_at(address) in self._pinned

    def is_on_device(self, address: int) -> bool:
        """Return whether an address is in device memory."""
        return (start := self._allocation_at(address)) is not None and start not in self._pinned

    def has(self, address: int) -> bool:
        """Return whether an address is in device memory or pinned host memory."""
        return self._allocation_at(address) is not None

    def is_within_one_allocation(self, address: int, size: int) -> bool:
        """Return whether so many bytes from an address all belong to the same allocation."""
        return (start := self._allocation_at(address)) is not None and start == self._allocation_at(address + size - 1)

    # Queuing work

    def create_stream(self) -> int:
        """Return the handle of a new stream."""
        self._streams.append(stream := Stream())
        return self.register(stream)

    def launch(self, stream: Stream, launch: KernelLaunch) -> None:
        """Queue a kernel launch."""
        self.submit(stream, Work("kernel", lambda: self.execute(launch), _LAUNCH_SECONDS, kernels=(launch.entry.name,)))

    def copy(
        self, stream: Stream, target: int, source: int, size: int, run: Callable[[], object] | None = None
    ) -> None:
        """Queue a copy, which `run` makes if it is more than moving bytes. It waits unless all memory is the card's."""
        with self._call():
            kind = "download" if not self.is_on_device(target) else "copy" if self.is_on_device(source) else "upload"
            seconds = _LAUNCH_SECONDS + size / _COPY_BYTES_PER_SECOND
            self.submit(stream, Work(kind, run or (lambda: ctypes.memmove(target, source, size)), seconds, size))
            if not (self.has(target) and self.has(source)):
                self.synchronize(stream)

    def submit(self, stream: Stream, work: Work) -> None:
        """Queue work on a stream, or add it to the graph that the stream is capturing."""
        with self._call():
            if stream.captured is not None:
                return stream.captured.append(work)
            self.refuse_during_capture("work for another stream")  # which a card would run, and leave out of the graph
            start = max(stream.busy_until, self.clock.now())
            if work.kind in self._engines_busy_until:
                start = max(start, self._engines_busy_until[work.kind])
                self._engines_busy_until[work.kind] = start + work.seconds
            stream.busy_until = start + work.seconds
            host_seconds = self.clock.now() - self.clock.waited
            self.history.append(Record(work.kind, start, work.seconds, work.size, work.kernels, host_seconds))
            stream.queue.append(work)
            stream.queued_bytes += work.size
            if stream.queued_bytes > _MAX_QUEUED_BYTES:
                self.catch_up(stream)

    # Events and waiting

    def record(self, stream: Stream) -> Event:
        """Return an event at the current end of a stream."""
        with self._call():
            if stream.captured is not None:
                raise CudaError(Status.STREAM_CAPTURE_UNSUPPORTED, "a wait or an event on a stream that is capturing")
            return Event(stream, stream.finished + len(stream.queue), max(stream.busy_until, self.clock.now()))

    def queue_wait(self, stream: Stream, event: Event) -> None:
        """Make a stream's later work wait for an event."""
        with self._call():
            self.record(stream)
            stream.busy_until = max(stream.busy_until, event.time)
            self.submit(stream, Work("wait", lambda: self._run_until(event)))

    def wait(self, event: Event) -> None:
        """Block the host until an event has passed."""
        with self._call():
            self._run_until(event)
            self.clock.wait_until(event.time)

    def has_passed(self, event: Event) -> bool:
        """Return whether an event has passed on the clock. If so, the work before it has run."""
        with self._call():
            if is_over := event.time <= self.clock.now():
                self._run_until(event)
            return is_over

    def seconds_between(self, start: Event, end: Event) -> float:
        """Return the time between two events, which must both have passed."""
        if not (self.has_passed(start) and self.has_passed(end)):
            raise CudaError(Status.NOT_READY, "both events must have passed")
        return end.time - start.time

    def synchronize(self, stream: Stream | None = None) -> None:
        """Wait for one stream, or for all."""
        for one in [stream] if stream else self._streams:
            self.wait(self.record(one))

    def catch_up(self, stream: Stream) -> None:
        """Run all that a stream has queued, with no effect on the clock."""
        with self._call():
            self._run_until(self.record(stream))

    def finish(self) -> bool:
        """Run all that is queued, and return whether there was a fault that no call has reported."""
        was_seen = self._is_fault_seen
        for stream in [stream for stream in self._streams if stream.queue]:
            with suppress(CudaError):
                self.catch_up(stream)
        return self.fault is not None and not was_seen

    def reset(self) -> None:
        """Drop all queued work and forget any fault, which on a real card takes a new process."""
        with self.off_the_clock():
            for stream in self._streams:
                frees = [work for work in stream.queue if work.kind == "free"]
                stream.finished, stream.queued_bytes = stream.finished + len(stream.queue), 0
                stream.queue.clear()
                for work in frees:
                    work.run()
            self.fault, self._is_fault_seen = None, False

    # Graphs

    def begin_capture(self, stream: Stream) -> None:
        """Start capturing a stream's work into a graph."""
        with self._call():
            if stream is self.default_stream or stream.captured is not None:
                raise CudaError(Status.STREAM_CAPTURE_UNSUPPORTED, "this stream cannot begin a capture")
            stream.captured, self._capturing_threads[stream] = [], threading.get_ident()

    def end_capture(self, stream: Stream) -> list[Work]:
        """Stop capturing, and return the graph."""
        with self._lock:
            graph, stream.captured = stream.captured, None
            self._capturing_threads.pop(stream, None)
        with self._call():
            if graph is None:
                raise CudaError(Status.INVALID_VALUE, "this stream is not capturing")
            return graph

    def replay(self, stream: Stream, graph: Sequence[Work]) -> None:
        """Queue a captured graph as one piece of work."""

        def run() -> None:
            for work in graph:
                work.run()

        with self._call():
            kernels = tuple(name for work in graph for name in work.kernels)
            seconds = self.replay_seconds(kernels) if self.replay_seconds else sum(work.seconds for work in graph)
            self.submit(stream, Work("replay", run, seconds, kernels=kernels))

    def refuse_during_capture(self, what: str) -> None:
        """Raise `CudaError` if this thread is capturing a graph."""
        if threading.get_ident() in self._capturing_threads.values():
            raise CudaError(Status.STREAM_CAPTURE_UNSUPPORTED, f"{what} during graph capture")

    def require_no_fault(self) -> None:
        """Raise the error of an earlier kernel fault, if there was one."""
        if self.fault:
            self._is_fault_seen = True
            raise CudaError(self.fault.status, str(self.fault))

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Pause the clock and hold the lock during the stand-in's own work."""
        with self._lock:
            self.clock.pause()
            try:
                yield
            finally:
                self.clock.resume()

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self.off_the_clock():
            self.require_no_fault()
            self._free_dropped()
            yield
            self.require_no_fault()

    def _run_until(self, event: Event) -> None:
        stream = event.stream
        while stream.finished < event.position and not self.fault:
            work = stream.queue.popleft()
            stream.finished, stream.queued_bytes = stream.finished + 1, stream.queued_bytes - work.size
            try:
                work.run()
            except CudaError as error:
                self.fault = error
                print(f"stand-in: {error}", file=sys.stderr, flush=True)

    def _interpret(self, launch: KernelLaunch) -> None:
        self._interpreter.run(launch, self._allocations.extents())

    def _allocation_at(self, address: int) -> int | None:
        with self._lock:
            return self._allocations.start_of(address)

    def _free_dropped(self) -> None:
        while self._dropped:
            address, stream = self._dropped.popleft()
            self._used_bytes -= 0 if address in self._pinned else self._allocations.size_of(address)

            def free(address: int = address) -> None:
                self._allocations.remove(address)
                self._pinned.discard(address)

            if stream.queue:
                stream.queue.append(Work("free", free))
            else:
                free()
