"""How callers use a model: from any thread or task, they queue work into its `StepLoop`, and wait for reports."""

import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from gpullm.backends import Devices
from gpullm.engine.drafting import Drafter
from gpullm.engine.jobs import Job, Report
from gpullm.engine.loop import StepLoop
from gpullm.engine.runner import Runner
from gpullm.engine.scheduler import Claim, Scheduler
from gpullm.errors import ContextOverflowError, DeviceError
from gpullm.progress import Progress

if TYPE_CHECKING:
    from gpullm.ranks.group import Group

Result = TypeVar("Result")


class Engine:
    """The callers' side of a `StepLoop`, which ends when this is closed or dropped."""

    def __init__(
        self,
        runners: Sequence[Runner],
        drafter: Drafter | None,
        devices: Devices,
        progress: Progress,
        group: "Group | None",
    ) -> None:
        """The first runner has the main model. They all report to `progress`, which this keeps alive for them."""
        self._progress, self.group = progress, group
        self.runner, self.devices, self.has_drafter = runners[0], devices, drafter is not None
        self.scheduler = Scheduler(self.runner, drafter)
        self.loop = StepLoop(self.scheduler, runners, devices, group)
        weakref.finalize(self, self.loop.stop)
        self.loop.start()

    def require_usable(self) -> None:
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

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        """Their results, in order. The first failure cancels the others."""
        reports: SimpleQueue[Report] = SimpleQueue()
        results: dict[Job, Any] = {}
        try:
            self._start(jobs, reports.put)
            while len(results) < len(jobs):
                report = reports.get()
                results[report.job] = _content(report, jobs)
            return [results[job] for job in jobs]
        except BaseException:
            self._cancel(jobs)
            if any(job.is_borrowed for job in jobs):
                self.settle()  # the caller may look at its sequence next
            raise

    async def arun(self, jobs: Sequence[Job]) -> list[Any]:
        """As `run`, for jobs with sequences of their own. Cancelling the task cancels them."""
        results: dict[Job, Any] = {}
        try:
            next_report = self._start_for_task(jobs)
            while len(results) < len(jobs):
                report = await next_report()
                results[report.job] = _content(report, jobs)
        except BaseException:
            self._cancel(jobs)
            raise
        return [results[job] for job in jobs]

    def stream(self, job: Job) -> Generator[Any, None, None]:
        reports: SimpleQueue[Report] = SimpleQueue()
        try:
            self._start([job], reports.put)
            while not (report := reports.get()).is_last:
                yield report.content
        except BaseException:
            self._cancel([job])
            raise
        yield _content(report)

    async def astream(self, job: Job) -> AsyncGenerator[Any, None]:
        try:
            next_report = self._start_for_task([job])
            while not (report := await next_report()).is_last:
                yield report.content
        except BaseException:
            self._cancel([job])
            raise
        yield _content(report)

    def settle(self) -> None:
        """Wait until all that was posted is done, or never will be."""
        with suppress(ValueError, RuntimeError, DeviceError):
            self.call(lambda: None)

    def close(self) -> None:
        """From a callback, this takes effect when the step ends."""
        self.loop.stop()
        if threading.current_thread() is not self.loop:
            self.loop.await_end()

    def _start(self, jobs: Sequence[Job], listener: Callable[[Report], object]) -> None:
        for job in jobs:
            job.submit(listener)
        self._submit(partial(self.scheduler.add, jobs))

    def _start_for_task(self, jobs: Sequence[Job]) -> Callable[[], Awaitable[Report]]:
        import asyncio  # which a program without an event loop need not wait for

        reports: asyncio.Queue[Report] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()
        self._start(jobs, lambda report: event_loop.call_soon_threadsafe(reports.put_nowait, report))
        return reports.get

    def _cancel(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.is_cancelled = True
        self.loop.post(partial(self.scheduler.cancel, jobs))

    def _submit(self, action: Callable[[], object]) -> None:
        self.require_usable()
        self.loop.post(action)
        # If it is still open now, the action is in the queue before the signal to stop.
        self.require_usable()


def _content(report: Report, batch: Sequence[Job] = ()) -> Any:
    if isinstance(report.content, BaseException):
        if len(batch) > 1:
            report.content.add_note(f"This was request {batch.index(report.job)} of the batch.")
        raise report.content
    return report.content
