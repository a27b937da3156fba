"""Continuous batching: which jobs share the next step, and which give way when the cache is full."""

import copy
import math
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from gpullm.engine.drafting import Drafter
from gpullm.engine.graphs import MAX_OUTPUTS
from gpullm.engine.jobs import Job, Report
from gpullm.engine.pipeline import Flight, Pipeline, Step
from gpullm.engine.runner import Runner
from gpullm.engine.work import Cost, Outcome, Work
from gpullm.errors import ContextOverflowError
from gpullm.memory import SequenceState

_LOOK_AHEAD = 256  # how far down the queue a step looks for jobs of its company


class Claim(NamedTuple):
    """Something that a caller's own sequence is to do, and that may find no room."""

    attempt: Callable[[], None]  # raises a `ContextOverflowError` if so, having changed nothing
    refuse: Callable[[Exception], None]


class Scheduler:
    """First come, first served. The youngest request is the first to lose its sequence, so the oldest always ends.

    A request is a job with a sequence of its own. A caller's sequence cannot be taken away, so where it lacks room it
    does not take a request's either, which might never get that back. It waits for requests to end.
    """

    def __init__(self, runner: Runner, drafter: Drafter | None) -> None:
        self._runner, self._memory, self._drafter = runner, runner.memory, drafter
        # An annex keeps what a wrong draft goes back to only until the next step.
        self._pipeline = Pipeline(1 if drafter and runner.memory.annex else runner.stages)
        self.running: dict[Job, None] = {}  # oldest first
        self.waiting: OrderedDict[Job, None] = OrderedDict()  # those that were preempted are first
        self.claims: list[Claim] = []
        self.steps = self.preemptions = 0
        self._companies: list[Hashable] = []  # in the order of their next turns
        self._blocked: Job | None = None  # found no room, and no other may overtake it
        self._has_more_room = False  # since a claim was last tried
        self._too_little = -math.inf  # the spare room that the blocked job has been offered

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting or self.claims or self._pipeline.flights)

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.is_borrowed:
                self.claim(Claim(partial(self._start_borrowed, job), partial(self.end, job)))
            else:
                self.waiting[job] = None

    def claim(self, claim: Claim) -> None:
        try:
            claim.attempt()
        except ContextOverflowError as error:
            if any(job.last_step for job in islice(self.waiting, 1)) or self._youngest_request():
                self.claims.append(claim)
            else:
                claim.refuse(error)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Also those that have just ended, since their caller never saw the result."""
        for job in jobs:
            job.undo()
            self._remove(job)

    def end(self, job: Job, result: Any) -> None:
        if isinstance(result, BaseException):
            job.undo()
        self._remove(job)
        with suppress(RuntimeError):  # the caller's event loop is closed
            job.listener(Report(job, result, is_last=True))

    def end_all(self, error: Exception) -> None:
        for job in [*self.running, *self.waiting]:
            self.end(job, copy.copy(error).with_traceback(error.__traceback__))
        self._pipeline.flights.clear()
        claims, self.claims = self.claims, []
        for claim in claims:
            claim.refuse(copy.copy(error))

    def close_sequence(self, sequence: SequenceState) -> None:
        for job in [job for job in self.running if job.sequence is sequence]:
            self.end(job, ValueError("the sequence is closed"))
        self._memory.close(sequence)
        self._has_more_room = True

    def step(self) -> None:
        """Begin one, and end the oldest if no other could begin next."""
        started = time.perf_counter()
        self._make_room()
        if (step := self._schedule()).tails:
            self._begin(step, started)
        if self._pipeline.is_full or (self._pipeline.flights and not step.tails):
            self._finish(self._pipeline.flights[0])
            self._pipeline.flights.popleft()

    def _begin(self, step: Step, started: float) -> None:
        self.steps += 1
        try:
            scheduled, planned = time.perf_counter(), self._runner.planning_seconds
            drafts = self._drafts(step)
            drafted = time.perf_counter()
            works = {job: job.work(tail, drafts.get(job, ())) for job, tail in step.tails.items()}
            finish = self._runner.start(step.variant, list(works.values()))
        except BaseException as error:
            return self._recover(step, error)
        planning, drafting = self._runner.planning_seconds - planned, drafted - scheduled if drafts else 0.0

        def cost(is_over: bool) -> Cost:
            running = time.perf_counter() - drafted - planning
            return Cost(number, len(step.tails), started, drafting, planning, running, is_over)

        number, tokens = self.steps, sum(work.tail.length for work in works.values())
        self._pipeline.flights.append(Flight(works, tokens, finish, cost))
        for job in [job for job, work in works.items() if self._runner.stages > 1 and not job.awaits(work)]:
            self._record(job, works.pop(job), Outcome(), cost(False))

    def _finish(self, flight: Flight) -> None:
        """This fails only if a rank is lost, which ends all jobs."""
        outcomes, cost = flight.finish(), flight.cost(True)
        for job, work in list(flight.works.items()):
            self._record(job, work, outcomes[job.sequence], cost)

    def _record(self, job: Job, work: Work, outcome: Outcome, cost: Cost) -> None:
        job.is_suspect = False
        with self._failing_alone(job):
            if (result := job.record(work, outcome, cost)) is not None:
                self.end(job, result)
            job.last_step = cost.number

    @property
    def _demand(self) -> int:
        return sum(job.demand for job in self.running)

    def _start_borrowed(self, job: Job) -> None:
        if job.is_cancelled or job.sequence.row is None:
            return self.end(job, ValueError("the sequence is closed"))
        held_by_requests = sum(len(other.sequence) for other in self.running if not other.is_borrowed)
        if job.demand > self._memory.room + held_by_requests:  # waiting would not help
            with self._failing_alone(job):
                self._memory.require_room(job.demand)
            return
        self._memory.require_room(job.demand + self._demand)
        job.start()
        self.running[job] = None

    def _make_room(self) -> None:
        """Afterwards the cache has room for all that the running jobs have left to run."""
        if self._has_more_room:
            claims, self.claims, self._has_more_room = self.claims, [], False
            for claim in claims:
                self.claim(claim)
        for job in [job for job in self.running if not self._pipeline.has(job)]:
            with self._failing_alone(job):
                self._prepare(job)
        while (demand := self._demand) > self._memory.room:
            if not self._preempt_youngest():
                # The others had room for all their tokens when they began.
                with self._failing_alone(max(reversed(self.running), key=lambda job: job.grows)):
                    self._memory.require_room(demand)

    def _prepare(self, job: Job) -> None:
        while job in self.running:  # it may be preempted, for another's edit or for its own
            try:
                return job.prepare()
            except ContextOverflowError:
                if not self._preempt_youngest():
                    raise

    def _schedule(self) -> Step:
        company = self._next_company()
        waiting = [job for job in islice(self.waiting, _LOOK_AHEAD) if job.company == company]
        step, members = self._pipeline.portion([job for job in self.running if job.company == company], waiting)
        step.is_repeatable = self._runner.rounds_by_step and len(self.running) + len(self.waiting) == 1
        # Those who decode go first, so that a long prompt never holds up a stream. A crowd takes turns.
        is_crowd = len(members) > MAX_OUTPUTS
        for job in sorted(members, key=lambda job: job.last_step if is_crowd else job.backlog > 1):
            if step.has_room_for(job):
                with self._failing_alone(job):
                    step.add(job)
        for job in waiting:
            if not (step.has_room_for(job) and self._admit(job, step)):
                break
            if job.company == company:  # what it found in the prefix index says whether an encoder must run
                with self._failing_alone(job):
                    step.add(job, is_new=True)
        return step

    def _next_company(self) -> Hashable:
        ready = (job for job in (*self.running, *islice(self.waiting, 1)) if not self._pipeline.has(job))
        present = dict.fromkeys(job.company for job in ready)
        line = list(dict.fromkeys(company for company in (*self._companies, *present) if company in present))
        self._companies = line[1:] + line[:1]
        return line[0] if line else None

    def _admit(self, job: Job, step: Step) -> bool:
        """If there is room for all its tokens, and for one more of each running job's."""
        first = next(iter(self.waiting))
        if (job is not first and first is self._blocked) or (self.claims and not job.last_step):
            return False
        reserved = self._demand + len(self.running)
        spare = self._memory.room - reserved
        # Looking up a long prompt takes a while, so that is not done again until there is more room.
        if self.running and job is self._blocked and spare <= self._too_little:
            return False
        try:
            job.start()
            self._memory.require_room(job.demand + reserved)
        except ContextOverflowError as error:
            if job is first:
                self._blocked, self._too_little = job, spare if job.sequence.row is not None else -math.inf
            job.stop()
            if not self.running:  # only callers' sequences are in the way
                self.end(job, error)
            return False
        if self._memory.ask_for_prefix(job.sequence, step.tails.values()):
            job.stop()
            return False
        del self.waiting[job]
        self.running[job] = None
        return True

    def _drafts(self, step: Step) -> dict[Job, list[int]]:
        """Drafts only use what is left over, and are shared evenly."""
        if not self._drafter:
            return {}
        wanted = {job: most for job in step.tails if (most := job.draft_room())}
        room = min(self._memory.room - self._demand, self._memory.room_for_drafts(len(step.tails)))
        spare = min(step.tokens, step.outputs, room)
        if not wanted or (each := spare // len(wanted)) < 1:
            return {}
        return self._drafter.propose({job: min(most, each) for job, most in wanted.items()})

    def _recover(self, step: Step, error: BaseException) -> None:
        """Nothing says whose fault a failed step was, so each of its jobs tries again in a step of its own."""
        traceback.clear_frames(error.__traceback__)
        for job in step.tails:
            job.done, length = step.before[job]
            self._memory.retract(job.sequence, length)
        for job in reversed(step.tails):
            job.is_suspect = True
            # A recurrent state that the step was changing in place is lost.
            if len(step.tails) == 1 or (job.is_borrowed and not self._memory.go_back(job.sequence, step.starts[job])):
                self.end(job, error)
            elif not job.is_borrowed:
                self._preempt(job)

    def _youngest_request(self) -> Job | None:
        return next((job for job in reversed(self.running) if not job.is_borrowed), None)

    def _preempt_youngest(self) -> bool:
        if victim := self._youngest_request():
            self._preempt(victim)
            self.preemptions += 1
        return victim is not None

    def _preempt(self, job: Job) -> None:
        self._remove(job)
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=False)

    def _remove(self, job: Job) -> None:
        job.stop()
        self._pipeline.drop(job)
        self.running.pop(job, None)
        self.waiting.pop(job, None)
        self._has_more_room, self._too_little = True, -math.inf
        if job is self._blocked:
            self._blocked = None
        if not (self.running or self.waiting):
            self._companies.clear()  # which would keep adapters alive
        if self._drafter:
            self._drafter.forget(job)

    @contextmanager
    def _failing_alone(self, job: Job) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a caller's callback may raise anything
            self.end(job, error)
