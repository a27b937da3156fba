"""The callers' side of the engine. From any thread or task they queue work for its loop, and wait for outputs."""

import threading
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from gpullm.backends import Devices
from gpullm.engine.core import EngineCore
from gpullm.engine.loop import EngineLoop
from gpullm.engine.model_runner import ModelRunner
from gpullm.engine.offloading import Offloader
from gpullm.engine.request import Request, RequestOutput
from gpullm.engine.results import Activity
from gpullm.engine.scheduler import Claim
from gpullm.engine.speculative import Drafter
from gpullm.engine.vision_runner import VisionRunner, device_with_room, vision_bytes
from gpullm.errors import ContextOverflowError, DeviceError
from gpullm.kv_cache import SequenceState
from gpullm.progress import Progress
from gpullm.vision import Projector

if TYPE_CHECKING:
    from gpullm.ranks.group import Group

Result = TypeVar("Result")
Listener = Callable[[RequestOutput], object]


class Engine:
    """The thread-safe client of an `EngineLoop`, which ends when this is closed or dropped."""

    def __init__(
        self,
        runners: Sequence[ModelRunner],
        drafter: Drafter | None,
        offloader: Offloader,
        devices: Devices,
        progress: Progress,
        group: "Group | None",
    ) -> None:
        """Start the loop. The first runner has the main model, and all report to `progress`, which this keeps alive."""
        self.progress, self._runners, self.group = progress, runners, group
        self.runner, self.devices, self.has_drafter = runners[0], devices, drafter is not None
        self.cache_identity = offloader.identity  # returns a hash of all that the KV cache's bits depend on
        self.projector: Projector | None = None
        self.core = EngineCore(self.runner, drafter, offloader)
        self.scheduler = self.core.scheduler
        self.loop = EngineLoop(self.core, runners, devices, group)
        weakref.finalize(self, self.loop.stop)
        self.loop.start()

    @property
    def activity(self) -> Activity:
        """What it is doing now. This never waits for a step."""
        scheduler = self.scheduler
        counts = {"running": len(scheduler.running), "waiting": scheduler.num_waiting}
        counts["expert_hits"], counts["expert_misses"] = self.runner.expert_lookups
        return Activity(**counts, steps=self.core.steps, preemptions=scheduler.preemptions)

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that are set aside on each device, for the model, its adapters, its encoder and any draft."""
        totals: Counter[str] = Counter()
        for share in (share for runner in self._runners for share in runner.placement):
            totals[f"{share.device} of rank {share.rank}" if share.rank else share.device] += share.total_bytes
        return dict(totals)

    def load_projector(self, projector: Projector, *, locks: bool) -> None:
        """Put a vision encoder on the main device, or if no memory was set aside for it, where it fits."""

        def load() -> None:
            backend = next(backend for backend, share in runner.shares.items() if share.has_output)
            if is_unplanned := not runner.model.vision_bytes:
                backend = device_with_room(projector, backend, self.devices, runner.batch_tokens)
            self.core.add_vision(VisionRunner(projector, backend, self.devices.cpu, runner.report, locks=locks))
            if is_unplanned:
                runner.add_vision_bytes(backend, vision_bytes(projector, backend, runner.batch_tokens))
            self.projector = projector

        runner = self.runner
        self.call(load)

    def require_usable(self) -> None:
        """Raise unless this thread and process may make calls."""
        if self.group and self.group.rank:
            raise RuntimeError(f"only rank 0 makes calls, and this is rank {self.group.rank}; call follow()")
        if self.loop.is_closed:
            raise self.loop.refusal()
        if threading.current_thread() is self.loop:
            raise RuntimeError("a model cannot be used from its own callbacks or logits processors")
        if not self.loop.is_alive() and not self.loop.is_closed:
            raise RuntimeError("a model cannot be used in a forked process; load it there")

    def call(self, action: Callable[[], Result]) -> Result:
        """Run an action between two steps, once there is room for it. After Ctrl-C it is done, or never will be."""
        future: Future[Result] = Future()
        acting, is_wanted = threading.Lock(), True

        def attempt() -> None:
            try:
                with acting:
                    if is_wanted:
                        future.set_result(action())
            except ContextOverflowError:
                raise
            except BaseException as error:
                future.set_exception(error)

        try:
            self.loop.calls.add(future)
            self._submit(partial(self.scheduler.claim, Claim(attempt, future.set_exception)))
            return future.result()
        finally:
            if not self.loop.is_stuck:
                with acting:
                    is_wanted = False
            self.loop.calls.discard(future)

    def run(
        self,
        requests: Sequence[Request],
        *,
        return_exceptions: bool = False,
        finished: dict[Request, Any] | None = None,
        report: Callable[[int], object] = lambda done: None,
    ) -> list[Any]:
        """Run requests, and return their results in order. The first failure cancels the others, or is a result.

        The engine's thread puts each result in `finished`, so that no Ctrl-C can lose one. `report` gets their count.
        """
        outputs: SimpleQueue[RequestOutput] = SimpleQueue()
        results = {} if finished is None else finished
        try:
            self.start(requests, _recording(results, outputs.put))
            for done in range(1, len(requests) + 1):
                _content(outputs.get(), requests, return_exceptions)
                report(done)
            return [results[request] for request in requests]
        except BaseException:
            self.cancel(requests)
            if any(request.is_borrowed for request in requests):
                self.settle()  # the caller may look at its sequence next
            raise

    async def arun(
        self,
        requests: Sequence[Request],
        *,
        return_exceptions: bool,
        finished: dict[Request, Any],
        report: Callable[[int], object],
    ) -> list[Any]:
        """Await what `run` returns, for requests with sequences of their own. Cancelling the task cancels them."""
        try:
            listener, next_output = _task_queue()
            self.start(requests, _recording(finished, listener))
            for done in range(1, len(requests) + 1):
                _content(await next_output(), requests, return_exceptions)
                report(done)
        except BaseException:
            self.cancel(requests)
            raise
        return [finished[request] for request in requests]

    def stream(self, request: Request) -> Generator[Any, None, None]:
        """Run a request, and yield its outputs. Closing the generator cancels it."""
        outputs: SimpleQueue[RequestOutput] = SimpleQueue()
        try:
            self.start([request], outputs.put)
            while not (output := outputs.get()).is_last:
                yield output.content
        except BaseException:
            self.cancel([request])
            raise
        yield _content(output)

    async def astream(self, request: Request) -> AsyncGenerator[Any, None]:
        """Yield what `stream` does, for `async for`."""
        try:
            listener, next_output = _task_queue()
            self.start([request], listener)
            while not (output := await next_output()).is_last:
                yield output.content
        except BaseException:
            self.cancel([request])
            raise
        yield _content(output)

    def settle(self) -> None:
        """Wait until all that was posted is done, or never will be."""
        with suppress(ValueError, RuntimeError, DeviceError):
            self.call(lambda: None)

    def release_when_dropped(self, owner: object, sequence: SequenceState) -> "weakref.finalize[Any, Any]":
        """Return the finalizer that closes a caller's sequence."""
        return weakref.finalize(owner, self.loop.post, partial(self.scheduler.close_sequence, sequence))

    def close(self) -> None:
        """Stop the loop, and wait for it. From a callback, this takes effect when the step ends."""
        self.loop.stop()
        if threading.current_thread() is not self.loop:
            self.loop.await_end()

    def start(self, requests: Sequence[Request], listener: Listener, caller: object = None) -> None:
        """Queue the requests of one call, or more of an earlier `caller`'s. The engine's thread calls the listener."""
        caller = caller or object()
        for request in requests:
            request.submit(listener, caller)
        self._submit(partial(self.scheduler.add, requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        """Cancel requests, without waiting for that. This is safe even in a finalizer."""
        for request in requests:
            request.is_cancelled = True
        self.loop.post(partial(self.scheduler.cancel, requests))

    def _submit(self, action: Callable[[], object]) -> None:
        self.require_usable()
        self.loop.post(action)
        # If it is still open now, the action is in the queue before the signal to stop.
        self.require_usable()


def _task_queue() -> tuple[Listener, Callable[[], Awaitable[RequestOutput]]]:
    """Return both ends of a queue from the engine's thread to the running task."""
    import asyncio  # which a program without an event loop need not wait for

    outputs: asyncio.Queue[RequestOutput] = asyncio.Queue()
    event_loop = asyncio.get_running_loop()
    return lambda output: event_loop.call_soon_threadsafe(outputs.put_nowait, output), outputs.get


def _recording(results: dict[Request, Any], listener: Listener) -> Listener:
    def record(output: RequestOutput) -> None:
        results[output.request] = output.content
        output.request.listener = listener  # or a cycle would keep its result and its adapters until a collection
        listener(output)

    return record


def _content(output: RequestOutput, batch: Sequence[Request] = (), return_exceptions: bool = False) -> Any:
    if isinstance(output.content, BaseException) and not (return_exceptions and isinstance(output.content, Exception)):
        if len(batch) > 1:
            output.content.add_note(f"This was request {batch.index(output.request)} of the batch.")
        raise output.content
    return output.content
