"""A step as it is put together, and the steps that have begun and not yet ended.

There are several of those only where ranks share the layers. Each rank then works on another, as on an assembly line.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpullm.engine.graphs import BUCKETS, MAX_OUTPUTS
from gpullm.engine.jobs import Job
from gpullm.engine.work import Cost, Outcome, Variant, Work
from gpullm.memory import SequenceState, Tail

_FEWEST_TOKENS = 128  # that a prompt is cut into. Smaller products would leave the matrix units idle.


class Step:
    """The jobs of one step, and how much more it can take."""

    def __init__(self, tokens: int) -> None:
        self.tokens, self.outputs, self.variant = tokens, MAX_OUTPUTS, Variant()
        self.is_repeatable = False  # whether it is to be cut as the same request's step would be the next time
        self.tails: dict[Job, Tail] = {}
        self.before: dict[Job, tuple[int, int]] = {}  # the `done` and the length to go back to if the step fails
        self.starts: dict[Job, int] = {}  # of the tails, which is before that length for tokens that run again

    def has_room_for(self, job: Job) -> bool:
        """A text that cannot be cut, and is longer than a usual step, gets one to itself."""
        return not self.tails or (self.outputs > 0 and job.least_tokens <= self.tokens)

    def add(self, job: Job, *, is_new: bool = False) -> None:
        # A new job may have found slots that this very step is to fill.
        self.before[job], self.variant = (0, 0) if is_new else (job.done, len(job.sequence)), job.variant
        most = job.repeatable_tokens(self.tokens) if self.is_repeatable else self.tokens
        tail = self.tails[job] = job.take(max(most, job.least_tokens), self.outputs)
        self.starts[job] = tail.entries.start
        self.tokens, self.outputs = self.tokens - tail.length, self.outputs - tail.outputs


class Flight(NamedTuple):
    """A step that has begun."""

    works: dict[Job, Work]  # of the jobs that wait for it
    tokens: int
    finish: Callable[[], dict[SequenceState, Outcome]]
    cost: Callable[[bool], Cost]  # until now, given whether it is over


class Pipeline:
    """Every rank runs steps and edits in the order that they began, so a freed slot may be used again at once."""

    def __init__(self, stages: int) -> None:
        self._stages = stages
        self.flights: deque[Flight] = deque()

    @property
    def is_full(self) -> bool:
        return len(self.flights) >= self._stages

    def has(self, job: Job) -> bool:
        return any(job in flight.works for flight in self.flights)

    def drop(self, job: Job) -> None:
        for flight in self.flights:
            flight.works.pop(job, None)

    def portion(self, members: Sequence[Job], waiting: Sequence[Job]) -> tuple[Step, list[Job]]:
        """An empty step, and those of the running jobs that may be in it: so many that each stage gets a like share."""
        if self._stages == 1:
            return Step(BUCKETS[-1]), list(members)
        tokens = sum(job.backlog for job in (*members, *waiting)) + sum(flight.tokens for flight in self.flights)
        ready = [job for job in members if not self.has(job)]
        decoding = sorted((job for job in ready if job.backlog <= 1), key=lambda job: job.last_step)
        later = set(decoding[math.ceil(len(members) / self._stages) :])
        # Most stages wait during the first step and the last, so those should be a small part of the whole.
        step = Step(min(max(tokens // (2 * self._stages), _FEWEST_TOKENS), BUCKETS[-1]))
        return step, [job for job in ready if job not in later]
