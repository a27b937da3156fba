"""A job is a list of tokens to run through one sequence, and what becomes of their outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpullm.engine.graphs import is_whole
from gpullm.engine.results import TokenLogprob, token_logprob
from gpullm.engine.runner import Runner
from gpullm.engine.work import Cost, Outcome, Variant, Work
from gpullm.errors import UnsupportedError
from gpullm.memory import VECTOR, SequenceState, Tail, ladder

_TURN_OPENING = 4  # tokens at the end of a chat's prompt, such as `<think>`, that the next turn may not have


class Report(NamedTuple):
    """From a job to its caller. The last one holds its result, or the exception that ended it."""

    job: "Job"
    content: Any
    is_last: bool


class Job(ABC):
    """A caller makes one, which checks it. From then on only the engine's thread touches it, but for `is_cancelled`.

    Without a sequence of the caller's, it has its own. That may be taken away between any two steps, and the job then
    starts over from what the prefix index still has.

    For an encoder-decoder, the first tokens of a sequence are the encoder's input, and the decoder's start follows.
    """

    listener: Callable[[Report], object]
    grows = False  # whether it adds to its own tokens
    _wants_every_output = False

    def __init__(self, runner: Runner, tokens: list[int], variant: Variant, borrowed: SequenceState | None) -> None:
        self.runner, self.tokens, self._variant = runner, tokens, variant
        self.is_borrowed = borrowed is not None
        self.sequence = SequenceState() if borrowed is None else borrowed
        self.done = 0  # how many of the tokens have slots
        self._other_positions = self.sequence.positions[-1] + 1 if self.sequence.positions else 0  # beside its tokens
        self.is_cancelled = False
        self.is_suspect = False  # it was in a step that failed, and has not been in a good one since
        self.last_step = 0  # the latest that it was in
        self._inherited: int | None = None  # how many entries of a borrowed sequence are older than the job
        self._reusable_stop = 0  # how many of the tokens the same request would find in the prefix cache
        self._source = 0  # how many of the tokens are for an encoder
        if runner.model.start_token is not None and variant.task == "logits" and not len(self.sequence):
            self._source, self.tokens = len(tokens), [*tokens, runner.model.start_token]

    @property
    def variant(self) -> Variant:
        """Of its next step."""
        variant = self._variant._replace(is_long=True) if self._is_long() else self._variant
        return variant._replace(task="source") if self.done < self._source else variant

    @property
    def company(self) -> Hashable:
        """It shares steps with the jobs that have an equal one."""
        return self if self.is_suspect else self.variant

    @property
    def least_tokens(self) -> int:
        """That its next step must take."""
        return (self._source or len(self.tokens)) if is_whole(self.runner.model, self.variant.task) else 1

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
        memory, sequence = self.runner.memory, self.sequence
        if self.is_borrowed:
            self._inherited = len(sequence)
            sequence.marks = {len(sequence)}
        elif is_whole(self.runner.model, self._variant.task):
            memory.open(sequence)
            self.done = 0
        else:
            # Each token of an encoder's input depends on all the others.
            adapters = tuple(adaptation.number for adaptation in self._variant.adaptations)
            memory.open(sequence, (adapters, self._is_long(), tuple(self.tokens[: self._source])))
            sequence.is_long, self._reusable_stop = self._is_long(), self._reusable()
            memory.reuse(sequence, self.tokens[: self._reusable_stop], at_least=self._source)
            self.done = len(sequence)
            sequence.landmarks.add(len(self.tokens) - _TURN_OPENING)
            if self.runner.rounds_by_step:
                sequence.landmarks.add(self._reusable_stop)
        sequence.marks |= ladder(len(sequence) + self.backlog)

    def stop(self) -> None:
        if not self.is_borrowed:
            self.runner.memory.close(self.sequence)

    def undo(self) -> None:
        """Take what the job added out of a borrowed sequence."""
        if self._inherited is not None:
            self.runner.memory.truncate(self.sequence, self._inherited)

    def prepare(self) -> None:
        """Edit the sequence before a step, if need be. This may be called again before the step comes."""
        if self.sequence.is_long == self._is_long():
            return
        if self.is_borrowed:
            self.runner.recompute(self.sequence, self.variant)
        else:
            self.stop()
            self.start()

    def repeatable_tokens(self, most: int) -> int:
        """Return how many tokens its next step may take, if the same request is to give the same bits again.

        That request will find a prefix in the cache and compute only the rest, so the rest gets a step of its own.
        """
        return min(most, self._reusable_stop - self.done) if self.done < self._reusable_stop else most

    def take(self, most_tokens: int, most_outputs: int) -> Tail:
        """Give slots to the tokens that the next step will run."""
        is_source = self.done < self._source
        length = self._source if is_source else min(self.backlog, most_tokens)
        if self._wants_every_output:
            length = min(length, most_outputs)
        self.runner.memory.extend(self.sequence, self.tokens[self.done : self.done + length])
        if self._source:
            self.sequence.second_part = self._source
        if not is_source:  # whoever found that would have to wait for it
            self.runner.memory.publish(self.sequence)
        self.done += length
        return Tail(self.sequence, length, length if self._wants_every_output else int(not self.backlog))

    def draft_room(self) -> int:
        """After `take`: how many guesses at the next tokens the step may check for this job."""
        return 0

    def awaits(self, work: Work) -> bool:
        """Whether it needs the outcome. If not, its next step may begin before this one ends."""
        return bool(
            work.tail.outputs or not self.backlog or self._variant.hidden_layers or self._variant.task == "vectors"
        )

    @abstractmethod
    def work(self, tail: Tail, drafts: Sequence[int]) -> Work: ...

    @abstractmethod
    def record(self, work: Work, outcome: Outcome, cost: Cost) -> Any:
        """Gives the job's result, or None if it goes on."""

    def _reusable(self) -> int:
        """How many of the first tokens need no outputs."""
        return 0

    def _is_long(self) -> bool:
        """Whether the sequence, with all of the job's tokens so far, takes LongRoPE's long factors."""
        reach = self._other_positions + min(len(self.tokens), self.runner.memory.context_length)
        return reach > self.runner.model.short_positions


class Evaluation(Job):
    """Tokens or vectors onto a caller's sequence. Gives logits, or hidden states if the variant names layers."""

    def __init__(
        self, runner: Runner, sequence: SequenceState, given: np.ndarray, variant: Variant, *, all_logits: bool = False
    ) -> None:
        super().__init__(runner, [VECTOR] * len(given) if variant.takes_vectors else given.tolist(), variant, sequence)
        if self._source and (all_logits or variant.takes_vectors or variant.hidden_layers):
            raise UnsupportedError("the first call gives the encoder its input, so it must be a plain append")
        runner.memory.require_context(len(sequence) + len(self.tokens))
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


class CatchUp(Job):
    """Runs tokens of a caller's sequence again, in their slots, for a window or a state that it has gone back to."""

    def __init__(self, runner: Runner, sequence: SequenceState, length: int, variant: Variant) -> None:
        super().__init__(runner, sequence.tokens[:length], variant, sequence)
        self.done = sequence.held.stop

    @property
    def demand(self) -> int:
        return 0

    def start(self) -> None:
        self.sequence.marks = ladder(len(self.tokens))

    def prepare(self) -> None:
        self.runner.unshare(self.sequence, range(self.done, len(self.tokens)))

    def take(self, most_tokens: int, most_outputs: int) -> Tail:
        length = min(self.backlog, most_tokens)
        self.done += length
        return Tail(self.sequence, length, 0, short_by=len(self.sequence) - self.done)

    def work(self, tail: Tail, drafts: Sequence[int]) -> Work:
        return Work(tail)

    def record(self, work: Work, outcome: Outcome, cost: Cost) -> int | None:
        return None if self.backlog else self.done

    def _is_long(self) -> bool:
        return bool(self.sequence.is_long)


class Scores(NamedTuple):
    """Each has an entry for each token after the first."""

    tokens: list[int]
    logprobs: np.ndarray
    best_tokens: np.ndarray
    best_logprobs: np.ndarray

    def records(self, bytes_of: Callable[[int], bytes]) -> list[TokenLogprob]:
        columns = self.logprobs.tolist(), self.best_tokens.tolist(), self.best_logprobs.tolist()
        return [token_logprob(bytes_of, *row) for row in zip(self.tokens, *columns, strict=True)]


class Scoring(Job):
    """Fills in the `scores` of a text."""

    _wants_every_output = True

    def __init__(self, runner: Runner, tokens: list[int], variant: Variant, alternatives: int = 0) -> None:
        super().__init__(runner, tokens[:-1], variant, None)
        self._alternatives, self._scored = min(alternatives, runner.model.vocabulary), 0
        self._other_positions = 1  # the last token is a part of the text, though it need not run
        best = (np.empty((len(self.tokens), self._alternatives), dtype) for dtype in (np.int32, np.float32))
        self.scores = Scores(tokens[1:], np.empty(len(self.tokens), np.float32), *best)

    def work(self, tail: Tail, drafts: Sequence[int]) -> Work:
        targets = self.scores.tokens[self.done - tail.length : self.done]
        return Work(tail, alternatives=self._alternatives, targets=targets)

    def record(self, work: Work, outcome: Outcome, cost: Cost) -> Scores | None:
        latest = slice(self.done - work.tail.length, self.done)
        self.scores.logprobs[latest] = outcome.target_logprobs[:, 0]
        if self._alternatives:
            self.scores.best_tokens[latest] = outcome.best_tokens[:, : self._alternatives]
            self.scores.best_logprobs[latest] = outcome.best_logprobs[:, : self._alternatives]
        self._scored = max(self._scored, self.done)
        return None if self.backlog else self.scores

    def _reusable(self) -> int:
        return self._scored
