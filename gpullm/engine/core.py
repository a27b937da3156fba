"""One step of the engine: schedule a batch, launch it, and update the requests of the oldest batch in flight.

With overlap, the GPU has the next forward pass queued while the host reads a step, so it never waits for Python:

    GPU    | forward n | sample n | forward n+1                       | sample n+1 | forward n+2
    host     launch n+1           | update n, masks, queue sample n+1, launch n+2  | update n+1

With pipeline parallelism there is a batch in flight for each stage.
"""

import time
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gpullm.engine.batch import ItemOutput, StepStats
from gpullm.engine.image_encoding import ImageEncoder
from gpullm.engine.model_runner import LaunchedStep, ModelRunner
from gpullm.engine.offloading import Offloader
from gpullm.engine.request import Request
from gpullm.engine.scheduler import ScheduledBatch, Scheduler
from gpullm.engine.speculative import Drafter
from gpullm.engine.vision_runner import VisionRunner

_BACKGROUND_POLL_SECONDS = 0.002  # how long a new call may wait, while all requests wait for other threads
_MIN_TRANSFER_SECONDS = 0.002  # that copying prefixes may take between two steps, or else half as long as a step
_MIN_ENCODING_SECONDS = 0.03  # that encoding images may take between two steps, or else as long as a step
_BACKGROUND_THREADS = 4  # so that one slow check of a schema does not hold up the others, or the masks


class _InFlight(NamedTuple):
    step: LaunchedStep
    stats: StepStats  # without the time that it has run
    launched: float


class EngineCore:
    """Drives a scheduler and a model runner. Not thread-safe."""

    def __init__(self, runner: ModelRunner, drafter: Drafter | None, offloader: Offloader) -> None:
        self._runner, self._drafter, self._offloader = runner, drafter, offloader
        # A cache group keeps the slots that a wrong draft goes back to only until the next step.
        stages = 1 if drafter and runner.kv.groups else runner.pipeline_stages
        self._max_in_flight = 2 if runner.overlaps else stages
        forget: Callable[[Request], None] = drafter.forget if drafter else lambda request: None
        self.scheduler = Scheduler(runner.kv, runner.batch_tokens, stages, forget, offloader)
        self.steps = 0
        self._in_flight: dict[ScheduledBatch, _InFlight] = {}
        self._collected = self._updated = 0.0  # when the last batch's outputs arrived, and when its requests had them
        self._worker = ThreadPoolExecutor(_BACKGROUND_THREADS, "gpullm-worker")
        self._background: WeakKeyDictionary[Request, Future[object]] = WeakKeyDictionary()
        self._images: ImageEncoder | None = None
        self._is_serving = False
        self._step_seconds = 0.0  # of the last step that was collected

    @property
    def is_idle(self) -> bool:
        """Whether it has no request, and no block that waits for the disk."""
        return self.scheduler.is_idle and self._offloader.is_idle

    @property
    def is_abandoned(self) -> bool:
        """Whether the work under way is for requests that have all been cancelled."""
        return self._is_serving and all(request.is_cancelled for request in self.scheduler.running)

    def step(self) -> None:
        """Launch a batch if there is one, and collect the oldest if no other could be launched next."""
        self.scheduler.retry_claims()
        self._is_serving = True
        try:
            self._serve()
        finally:
            self._is_serving = False

    def add_vision(self, runner: VisionRunner) -> None:
        """Encode images with this runner from now on."""
        self._images = ImageEncoder(runner, self.scheduler.fail)

    def fail_all(self, error: Exception) -> None:
        """Fail every request and every claim."""
        self.scheduler.fail_all(error)
        self._in_flight.clear()
        self._background.clear()

    def close(self) -> None:
        """Write the rest of the prompt cache, and stop the worker threads."""
        self._offloader.close()
        self._worker.shutdown(cancel_futures=True)
        if self._images:
            self._images.close()

    def _serve(self) -> None:
        scheduler, started = self.scheduler, time.perf_counter()
        self._resume_from_background()
        if self._runner.overlaps and scheduler.in_flight and self._must_wait_for(scheduler.in_flight[0]):
            self._collect()
        scheduler.make_room(lambda request: request.edit_cache(self._runner))
        self._offloader.transfer(max(_MIN_TRANSFER_SECONDS, self._step_seconds / 2))
        if self._images:
            encoding = time.perf_counter()
            self._images.advance(scheduler.running, max(_MIN_ENCODING_SECONDS, self._step_seconds))
            started += time.perf_counter() - encoding
        batch = scheduler.schedule(runs_ahead=self._runner.overlaps)
        launched = self._launch(batch, started) if batch else None
        if len(scheduler.in_flight) >= self._max_in_flight or (scheduler.in_flight and not launched):
            self._collect()
        elif not batch and (awaited := self._awaited()):
            wait(awaited, _BACKGROUND_POLL_SECONDS, FIRST_COMPLETED)
        if launched and self._runner.overlaps:
            launched.sample()

    def _must_wait_for(self, batch: ScheduledBatch) -> bool:
        """Return whether the next step needs this one's tokens on the host: to sample, to draft, or to drop drafts."""
        items = [item for request, item in batch.awaited.items() if request.generates]
        is_drafting = self._drafter and self._drafter.may_draft(self.scheduler.running)
        return bool(is_drafting) or any(item.wants_logits or item.chunk.outputs > 1 for item in items)

    def _awaited(self) -> list[Future[Any]]:
        """Return the other threads' work that requests wait for, or none if an image can be encoded meanwhile."""
        if (images := self._images.awaited() if self._images else []) is None:
            return []
        return [*self._background.values(), *self._offloader.awaited(), *images]

    def _launch(self, batch: ScheduledBatch, started: float) -> LaunchedStep | None:
        runner, scheduler = self._runner, self.scheduler
        self.steps += 1
        try:
            scheduled, planned = time.perf_counter(), runner.planning_seconds
            drafts = self._drafts(batch)
            draft_planning = runner.planning_seconds - planned
            drafted, (hits, misses) = time.perf_counter(), runner.expert_lookups
            for request, chunk in batch.chunks.items():
                item = request.item(chunk, drafts.get(request, ()))
                batch.awaited[request] = item._replace(adapters=request.adapters, vectors=request.vectors(chunk))
            step = runner.launch(batch.key, list(batch.awaited.values()))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            scheduler.recover(batch, error)
            return None
        drafted -= draft_planning
        planning, drafting = runner.planning_seconds - planned, drafted - scheduled if drafts else 0.0
        stats = StepStats(self.steps, len(batch.chunks), started, drafting, planning, 0, is_alone=scheduler.is_alone)
        all_hits, all_misses = runner.expert_lookups
        stats = stats._replace(expert_hits=all_hits - hits, expert_misses=all_misses - misses)
        scheduler.in_flight.append(batch)
        self._in_flight[batch] = _InFlight(step, stats, drafted + planning)
        if self._max_in_flight > 1:
            stats = stats._replace(running=time.perf_counter() - drafted - planning, is_over=False)
            for request in [request for request, item in batch.awaited.items() if not request.awaits(item)]:
                self._update(batch, request, ItemOutput(), stats)
        return step

    def _collect(self) -> None:
        """Wait for the oldest batch, and update its requests."""
        batch = self.scheduler.in_flight[0]
        step, stats, launched = self._in_flight.pop(batch)
        try:
            outputs, now = step.collect(), time.perf_counter()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self.scheduler.fail_in_flight(error)
            self._in_flight.clear()
            return
        load = batch.load if batch.decodes else 0
        batch.is_collected, self._step_seconds = True, now - max(launched, self._collected)
        self.scheduler.pacer.record(self._step_seconds, load, batch.prefilled, batch.depth)
        if self._runner.overlaps and launched < self._updated:  # the time until then is in the previous step's
            stats, launched = stats._replace(started=self._updated), self._updated
        stats = stats._replace(running=now - launched)
        for request in list(batch.awaited):
            self._update(batch, request, outputs[request.sequence], stats)
        self.scheduler.retire()
        self._collected, self._updated = now, time.perf_counter()

    def _update(self, batch: ScheduledBatch, request: Request, output: ItemOutput, stats: StepStats) -> None:
        self.scheduler.update(request, partial(request.update, batch.awaited.pop(request), output, stats))
        request.last_step = stats.number
        self._start_background(request)

    def _start_background(self, request: Request) -> None:
        if request.background_work and request not in self._background:
            self._background[request] = self._worker.submit(request.background_work)

    def _resume_from_background(self) -> None:
        def resume(request: Request, work: Future[object]) -> Any:
            length, result = len(request.tokens), request.resume(work.result())
            if self._drafter and len(request.tokens) < length:
                self._drafter.forget(request)
            return result

        # A request that has run ahead of its final check waits for that step.
        done = [request for request, work in self._background.items() if work.done()]
        for request in [one for one in done if not any(one in batch.awaited for batch in self.scheduler.in_flight)]:
            request.background_work, work = None, self._background.pop(request)
            if request in self.scheduler:
                self.scheduler.update(request, partial(resume, request, work))
                self._start_background(request)

    def _drafts(self, batch: ScheduledBatch) -> dict[Request, list[int]]:
        """Return each request's draft tokens. They use only what the step has left, and share that evenly."""
        if not self._drafter or (self._runner.overlaps and self.scheduler.in_flight):
            return {}
        wanted = {request: count for request in batch.chunks if (count := request.draft_room())}
        room = min(self.scheduler.spare_slots, self._runner.kv.room_for_drafts(len(batch.chunks)))
        spare = min(batch.tokens_left, batch.outputs_left, room)
        if not wanted or (each := spare // len(wanted)) < 1:
            return {}
        return self._drafter.propose(
            {request: min(count, each) for request, count in wanted.items()}, len(batch.chunks)
        )
