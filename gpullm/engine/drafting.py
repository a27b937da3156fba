"""Guesses at a job's next tokens, for speculative decoding. A wrong guess costs time, and nothing else."""

import sys
from collections.abc import Mapping, Sequence
from typing import Protocol

from gpullm.engine.graphs import BUCKETS
from gpullm.engine.jobs import Job
from gpullm.engine.runner import Runner
from gpullm.engine.work import GREEDY, Variant, Work
from gpullm.errors import ModelError, UnsupportedError
from gpullm.memory import SequenceState, Tail
from gpullm.models import Model

_MATCH_LENGTHS = (6, 4, 3, 2)
_MAX_EXTRA_TOKENS = 512  # the models of one family pad their vocabulary to different sizes


class Drafter(Protocol):
    def propose(self, wanted: Mapping[Job, int]) -> dict[Job, list[int]]:
        """Up to so many tokens to follow each job's. Between two calls, a job's tokens only grow."""

    def forget(self, job: Job) -> None: ...


class PromptLookup:
    """Where the latest tokens have occurred before, guesses what followed them then."""

    def __init__(self) -> None:
        self._texts: dict[Job, str] = {}  # a character for each token, since Python searches strings quickly

    def propose(self, wanted: Mapping[Job, int]) -> dict[Job, list[int]]:
        return {job: self._guess(job, count) for job, count in wanted.items()}

    def forget(self, job: Job) -> None:
        self._texts.pop(job, None)

    def _guess(self, job: Job, count: int) -> list[int]:
        text = self._texts.get(job, "")
        text = self._texts[job] = text + "".join(chr(token % sys.maxunicode) for token in job.tokens[len(text) :])
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                # What follows the match may reach the end, and then it is a cycle.
                return (job.tokens[found + length : found + length + count] * count)[:count]
        return []


class DraftModel:
    """Guesses what a smaller model would say greedily. It drafts for all jobs in the same steps."""

    def __init__(self, runner: Runner, vocabulary: int) -> None:
        """`vocabulary` is the size of the main model's."""
        self._runner, self._vocabulary = runner, min(vocabulary, runner.model.vocabulary)
        self._variant = Variant(is_long=runner.memory.context_length > runner.model.short_positions)
        self._sequences: dict[Job, SequenceState] = {}
        self._known: dict[Job, int] = {}  # how many of a sequence's first tokens are the job's, and no guesses

    def propose(self, wanted: Mapping[Job, int]) -> dict[Job, list[int]]:
        drafts: dict[Job, list[int]] = {job: [] for job in wanted}
        try:
            tails = self._catch_up(wanted)
            while tails:
                guesses, tails = self._guess(tails), {}
                for job, token in guesses.items():
                    if token < self._vocabulary:
                        drafts[job].append(token)
                        if len(drafts[job]) < wanted[job] and (tail := self._extend(job, [token], 1)):
                            tails[job] = tail
        except BaseException:
            for job in wanted.keys() & self._sequences.keys():
                self._runner.memory.retract(self._sequences[job], 0)
                self.forget(job)
            raise
        return drafts

    def forget(self, job: Job) -> None:
        if job in self._sequences:
            self._runner.memory.close(self._sequences.pop(job))
            del self._known[job]

    def _catch_up(self, wanted: Mapping[Job, int]) -> dict[Job, Tail]:
        """One step's worth, so that a long prompt holds nobody up. Its job gets no drafts until that is done."""
        memory, tails, budget = self._runner.memory, {}, BUCKETS[-1]
        for job in sorted(wanted, key=lambda job: len(job.tokens) - self._known.get(job, 0)):
            if job not in self._sequences:
                self._sequences[job] = SequenceState()
                memory.open(self._sequences[job], scope=())
                memory.reuse(self._sequences[job], job.tokens[:-1])
                if self._runner.rounds_by_step and len(wanted) == 1:
                    self._prefill(job)
                self._known[job] = len(self._sequences[job])
            sequence, known = self._sequences[job], self._known[job]
            while known < min(len(sequence), len(job.tokens) - 1) and sequence.tokens[known] == job.tokens[known]:
                known += 1
            known = memory.resumable(sequence, min(known, len(job.tokens) - 1))
            memory.truncate(sequence, known)
            sequence.marks = {len(job.tokens)}  # where its guesses start
            missing = job.tokens[known : known + budget]
            if missing and (tail := self._extend(job, missing, int(known + len(missing) == len(job.tokens)))):
                tails[job], budget = tail, budget - len(missing)
                memory.publish(sequence)
            self._known[job] = len(sequence)
        return tails

    def _prefill(self, job: Job) -> None:
        """Compute at once what the same request would find in the prefix cache, so that both get the same drafts."""
        sequence, prefix = self._sequences[job], job.tokens[:-1]
        sequence.landmarks.add(len(prefix))
        while (missing := prefix[len(sequence) :][: BUCKETS[-1]]) and (tail := self._extend(job, missing, 0)):
            self._guess({job: tail})

    def _extend(self, job: Job, tokens: Sequence[int], outputs: int) -> Tail | None:
        """None for what is beyond the draft model's cache, context or vocabulary."""
        memory, sequence = self._runner.memory, self._sequences[job]
        if len(tokens) > min(memory.room, memory.context_length - len(sequence)) or max(tokens) >= self._vocabulary:
            return None
        memory.extend(sequence, tokens)
        return Tail(sequence, len(tokens), outputs)

    def _guess(self, tails: Mapping[Job, Tail]) -> dict[Job, int]:
        outcomes = self._runner.run(
            self._variant, [Work(tail, chains=[GREEDY] * tail.outputs) for tail in tails.values()]
        )
        return {job: int(outcomes[tail.sequence].picks[0, 0]) for job, tail in tails.items() if tail.outputs}


def check_draft(model: Model, smaller: Model) -> None:
    """Some families use spare ids differently from size to size, so a few tokens may differ."""
    for one in (model, smaller):
        if not one.is_causal or one.start_token is not None:
            raise UnsupportedError(f"a draft model is for two decoders, and {one.architecture} has an encoder")
    main, draft = model.metadata.token_texts(), smaller.metadata.token_texts()
    differing = abs(len(main) - len(draft)) + sum(one != other for one, other in zip(main, draft, strict=False))
    if differing > min(_MAX_EXTRA_TOKENS, len(main) // 8):
        raise ModelError(f"the draft model has another vocabulary: {differing:,} of its tokens differ")
