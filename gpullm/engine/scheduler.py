"""Continuous batching: which jobs share the next step, and which give way when the cache is full."""

import copy
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from gpullm.engine.drafting import Drafter
from gpullm.engine.footprint import BUCKETS, MOST_OUTPUTS
from gpullm.engine.jobs import Job, Report
from gpullm.engine.runner import Runner
from gpullm.engine.work import Cost
from gpullm.errors import ContextOverflowError
from gpullm.memory import SequenceState, Tail

Result = TypeVar("Result")


class _Step:
    """The jobs of one step, and how much more it can take."""

    def __init__(self, company: Hashable) -> None:
        self.company, self.tokens, self.outputs = company, BUCKETS[-1], MOST_OUTPUTS
        self.tails: dict[Job, Tail] = {}
        self.before: dict[Job, tuple[int, int]] = {}  # the `done` and the length to go back to if the step fails

    @property
    def is_full(self) -> bool:
        return not (self.tokens and self.outputs)

    def add(self, job: Job) -> None:
        self.before.setdefault(job, (job.done, len(job.sequence)))
        tail = self.tails[job] = job.take(self.tokens, self.outputs)
        self.tokens, self.outputs = self.tokens - tail.length, self.outputs - tail.outputs


class Scheduler:
    """First come, first served. The youngest job is the first to lose its sequence, so the oldest always ends."""

    def __init__(self, runner: Runner, drafter: Drafter | None) -> None:
        self._runner, self._memory, self._drafter = runner, runner.memory, drafter
        self.running: dict[Job, None] = {}  # oldest first
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        self.steps = self.preemptions = 0
        self._refused: tuple[Job, int] | None = None  # the first in the queue, and the spare room that was too little

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if not job.is_borrowed:
                self.waiting[job] = None
            elif job.sequence.row is None:
                self.end(job, ValueError("the sequence is closed"))
            else:
                job.start()
                self.running[job] = None

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Also those that have just ended, since their caller never saw the result."""
        for job in jobs:
            job.undo()
            self._remove(job)

    def end_all(self, error: Exception) -> None:
        for job in [*self.running, *self.waiting]:
            self.end(job, copy.copy(error).with_traceback(error.__traceback__))

    def end(self, job: Job, result: Any) -> None:
        if isinstance(result, BaseException):
            job.undo()
        self._remove(job)
        with suppress(RuntimeError):  # the caller's event loop is closed
            job.listener(Report(job, result, is_last=True))

    def close_sequence(self, sequence: SequenceState) -> None:
        for job in [job for job in self.running if job.sequence is sequence]:
            self.end(job, ValueError("the sequence is closed"))
        self._memory.close(sequence)

    def with_room(self, action: Callable[[], Result]) -> Result:
        """Preempt jobs until an action finds the slots or the sequence that it needs."""
        while True:
            try:
                return action()
            except ContextOverflowError:
                if not self._preempt_youngest():
                    raise

    def step(self) -> None:
        started = time.perf_counter()
        self.steps += 1
        self._make_room()
        step = self._schedule()
        if not step.tails:
            return
        try:
            scheduled, planned = time.perf_counter(), self._runner.planning_seconds
            drafts = self._drafts(step)
            drafted = time.perf_counter()
            works = {job: job.work(tail, drafts.get(job, ())) for job, tail in step.tails.items()}
            outcomes = self._runner.run(next(iter(works)).variant, list(works.values()))
        except BaseException as error:
            return self._recover(step, error)
        planning, drafting = self._runner.planning_seconds - planned, drafted - scheduled if drafts else 0.0
        cost = Cost(self.steps, started, drafting, planning, time.perf_counter() - drafted - planning)
        for job, work in works.items():
            job.company = job.variant
            with self._failing_alone(job):
                if (result := job.record(work, outcomes[job.sequence], cost)) is not None:
                    self.end(job, result)

    def _make_room(self) -> None:
        """Afterwards the cache has room for all that the running jobs have left to run."""
        for job in list(self.running):
            with self._failing_alone(job):
                self.with_room(partial(self._prepare, job))
        while (demand := sum(job.demand for job in self.running)) > self._memory.room:
            if not self._preempt_youngest():
                with self._failing_alone(next(reversed(self.running))):
                    self._memory.require_room(demand)

    def _prepare(self, job: Job) -> None:
        if job in self.running:  # it may have been preempted, for another's edit or for its own
            job.prepare()

    def _schedule(self) -> _Step:
        """Companies take turns. Those who decode go first, so that a long prompt never holds up a stream."""
        leader = min(self.running, key=lambda job: job.last_turn, default=None) or next(iter(self.waiting), None)
        step = _Step(leader and leader.company)
        members = [job for job in self.running if job.company == step.company]
        for job in sorted(members, key=lambda job: job.backlog > 1):
            job.last_turn = self.steps
            if not step.is_full:
                with self._failing_alone(job):
                    step.add(job)
        while not step.is_full and (newcomer := self._admit()):
            step.before[newcomer] = 0, 0  # it may have found slots that this very step is to fill
            if newcomer.company != step.company:
                break
            newcomer.last_turn = self.steps
            with self._failing_alone(newcomer):
                step.add(newcomer)
        return step

    def _admit(self) -> Job | None:
        """The first in the queue, if there is room for all its tokens and for one more of each running job's."""
        if not (job := next(iter(self.waiting), None)):
            return None
        reserved = sum(other.demand + 1 for other in self.running)
        spare = self._memory.room - reserved
        # Looking up a long prompt takes a while, so that is not done again until there is more room.
        if self.running and self._refused and self._refused[0] is job and spare <= self._refused[1]:
            return None
        try:
            job.start()
            self._memory.require_room(job.demand + reserved)
        except ContextOverflowError as error:
            self._refused = (job, spare) if job.sequence.row is not None else None
            job.stop()
            if not self.running:  # only the caller's own sequences are in the way
                self.end(job, error)
            return None
        del self.waiting[job]
        self.running[job] = None
        return job

    def _drafts(self, step: _Step) -> dict[Job, list[int]]:
        """Drafts only use what is left over, and are shared evenly."""
        if not self._drafter:
            return {}
        wanted = {job: room for job in step.tails if (room := job.draft_room())}
        spare = min(step.tokens, step.outputs, self._memory.room - sum(job.demand for job in self.running))
        if not wanted or (each := spare // len(wanted)) < 1:
            return {}
        return self._drafter.propose({job: min(room, each) for job, room in wanted.items()})

    def _recover(self, step: _Step, error: BaseException) -> None:
        """Nothing says whose fault a failed step was, so each of its jobs tries again in a step of its own."""
        traceback.clear_frames(error.__traceback__)
        affected = [job for job in self.running if job in step.before]
        for job in affected:
            job.done, length = step.before[job]
            self._memory.retract(job.sequence, length)
        for job in reversed(affected):
            job.company = object()
            if list(step.tails) == [job]:
                self.end(job, error)
            elif not job.is_borrowed:
                self._preempt(job)

    def _preempt_youngest(self) -> bool:
        if victim := next((job for job in reversed(self.running) if not job.is_borrowed), None):
            self._preempt(victim)
            self.preemptions += 1
        return victim is not None

    def _preempt(self, job: Job) -> None:
        self._remove(job)
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=False)

    def _remove(self, job: Job) -> None:
        job.stop()
        self.running.pop(job, None)
        self.waiting.pop(job, None)
        self._refused = None
        if self._drafter:
            self._drafter.forget(job)

    @contextmanager
    def _failing_alone(self, job: Job) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a caller's callback may raise anything
            self.end(job, error)
