"""A job is a list of tokens to run through one sequence, and what becomes of their outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpullm.engine.runner import Runner
from gpullm.engine.work import Cost, Outcome, Variant, Work
from gpullm.memory import VECTOR, SequenceState, Tail


class Report(NamedTuple):
    """From a job to its caller. The last one holds its result, or the exception that ended it."""

    job: "Job"
    content: Any
    is_last: bool


class Job(ABC):
    """A caller makes one, which checks it. From then on only the engine's thread touches it, but for `is_cancelled`.

    Without a sequence of the caller's, it has its own. That may be taken away between any two steps, and the job then
    starts over from what the prefix index still has.
    """

    listener: Callable[[Report], object]
    grows = False  # whether it adds to its own tokens
    _wants_every_output = False

    def __init__(self, runner: Runner, tokens: list[int], variant: Variant, borrowed: SequenceState | None) -> None:
        self.runner, self.tokens, self.variant = runner, tokens, variant
        self.is_borrowed = borrowed is not None
        self.sequence = SequenceState() if borrowed is None else borrowed
        self.done = 0  # how many of the tokens have slots
        self.is_cancelled = False
        self.company: Hashable = variant  # it shares steps with the jobs that have an equal one
        self.last_step = 0  # the latest that it was in
        self._inherited: int | None = None  # how many entries of a borrowed sequence are older than the job

    @property
    def backlog(self) -> int:
        return len(self.tokens) - self.done

    @property
    def demand(self) -> int:
        """The slots that it needs to catch up."""
        return min(self.backlog, self.runner.memory.context_length - len(self.sequence))

    def submit(self, listener: Callable[[Report], object]) -> None:
        """The last call on the caller's thread."""
        self.listener = listener

    def start(self) -> None:
        """Raises a `ContextOverflowError` if all sequences are in use."""
        if self.is_borrowed:
            self._inherited = len(self.sequence)
            return
        memory = self.runner.memory
        memory.open(self.sequence, tuple(adaptation.number for adaptation in self.variant.adaptations))
        memory.reuse(self.sequence, self.tokens[: self._reusable()])
        self.done = len(self.sequence)

    def stop(self) -> None:
        if not self.is_borrowed:
            self.runner.memory.close(self.sequence)

    def undo(self) -> None:
        """Take what the job added out of a borrowed sequence."""
        if self._inherited is not None:
            self.runner.memory.truncate(self.sequence, self._inherited)

    def prepare(self) -> None:  # noqa: B027
        """Edit the sequence before a step, if need be. This may be called again before the step comes."""

    def take(self, most_tokens: int, most_outputs: int) -> Tail:
        """Give slots to the tokens that the next step will run."""
        length = min(self.backlog, most_tokens)
        if self._wants_every_output:
            length = min(length, most_outputs)
        self.runner.memory.extend(self.sequence, self.tokens[self.done : self.done + length])
        self.runner.memory.publish(self.sequence)
        self.done += length
        return Tail(self.sequence, length, length if self._wants_every_output else int(not self.backlog))

    def draft_room(self) -> int:
        """After `take`: how many guesses at the next tokens the step may check for this job."""
        return 0

    @abstractmethod
    def work(self, tail: Tail, drafts: Sequence[int]) -> Work: ...

    @abstractmethod
    def record(self, work: Work, outcome: Outcome, cost: Cost) -> Any:
        """Gives the job's result, or None if it goes on."""

    def _reusable(self) -> int:
        """How many of the first tokens need no outputs."""
        return 0


class Evaluation(Job):
    """Tokens or vectors onto a caller's sequence. Gives logits, or hidden states if the variant names layers."""

    def __init__(
        self, runner: Runner, sequence: SequenceState, given: np.ndarray, variant: Variant, *, all_logits: bool = False
    ) -> None:
        super().__init__(runner, [VECTOR] * len(given) if variant.takes_vectors else given.tolist(), variant, sequence)
        runner.memory.require_context(len(sequence) + len(given))
        self._vectors, self._wants_every_output = given if variant.takes_vectors else None, all_logits
        if variant.hidden_layers:
            self._result = np.empty((len(variant.hidden_layers), len(given), runner.model.width), np.float32)
        else:
            self._result = np.empty((len(given) if all_logits else 1, runner.model.vocabulary), np.float32)

    def work(self, tail: Tail, drafts: Sequence[int]) -> Work:
        if self.variant.hidden_layers:
            return Work(tail._replace(outputs=0))
        vectors = None if self._vectors is None else self._vectors[self.done - tail.length : self.done]
        return Work(tail, vectors, wants_logits=True)

    def record(self, work: Work, outcome: Outcome, cost: Cost) -> np.ndarray | None:
        latest = slice(self.done - work.tail.length, self.done)
        if self.variant.hidden_layers:
            self._result[:, latest] = outcome.hidden_states
        elif work.tail.outputs:
            self._result[latest if self._wants_every_output else ...] = outcome.logits
        return None if self.backlog else self._result


class Scoring(Job):
    """Gives the log-probability of each token after the first."""

    _wants_every_output = True

    def __init__(self, runner: Runner, tokens: list[int], variant: Variant) -> None:
        super().__init__(runner, tokens[:-1], variant, None)
        self._targets, self._result, self._scored = tokens[1:], np.empty(len(tokens) - 1, np.float32), 0

    def work(self, tail: Tail, drafts: Sequence[int]) -> Work:
        return Work(tail, alternatives=0, targets=self._targets[self.done - tail.length : self.done])

    def record(self, work: Work, outcome: Outcome, cost: Cost) -> np.ndarray | None:
        self._result[self.done - work.tail.length : self.done] = outcome.target_logprobs[:, 0]
        self._scored = max(self._scored, self.done)
        return None if self.backlog else self._result

    def _reusable(self) -> int:
        return self._scored
