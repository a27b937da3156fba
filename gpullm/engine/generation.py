"""The job that continues a prompt: each token that it picks becomes the next one to run."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpullm.engine.extension import FixedContext
from gpullm.engine.jobs import Job, Report
from gpullm.engine.results import Chunk, Usage
from gpullm.engine.runner import Runner
from gpullm.engine.stopwatch import Stopwatch
from gpullm.engine.transcript import Transcript
from gpullm.engine.work import Cost, Outcome, Variant, Work
from gpullm.errors import ModelError
from gpullm.memory import VECTOR, SequenceState, Tail
from gpullm.sampling import DeviceSampling, Sampler, SamplingParams

_USUAL_DRAFT = 8

# A chunk costs its reader about 0.1 ms under the GIL, if that is a server. So in a crowd, chunks come less often.
_CROWD, _PAUSE_FOR_EACH_MORE, _LONGEST_PAUSE = 8, 0.005, 0.1


class Generation(Job):
    """Its result is its last `Chunk`, which has all that was not streamed.

    A draft is checked by picking a token as usual at each of its places, for as long as that is the token it guessed.
    So drafts never change what is picked, only how many picks a step allows.
    """

    grows = True

    def __init__(
        self,
        runner: Runner,
        prompt: list[int],
        params: SamplingParams,
        variant: Variant,
        borrowed: SequenceState | None,
        *,
        sampler: Sampler,
        transcript: Transcript,
        extension: FixedContext,
        stopwatch: Stopwatch,
        is_streamed: bool,
    ) -> None:
        earlier = [] if borrowed is None else borrowed.tokens
        super().__init__(runner, earlier + prompt, variant, borrowed)
        self._params, self._sampler, self._transcript, self._extension = params, sampler, transcript, extension
        self._stopwatch, self._is_streamed = stopwatch, is_streamed
        # Without a prompt, the sequence's last token runs again for its logits, in the slot that it has.
        self._repeated = None if prompt else len(earlier) - 1
        self.done = len(earlier) - (not prompt)
        self._other_positions -= len(earlier)
        self._prompt_tokens = len(prompt)
        self._cached_tokens: int | None = None
        self._drafted = self._accepted = 0
        self._streamed_at = -math.inf
        longest_draft = _USUAL_DRAFT if params.draft_tokens is None else params.draft_tokens
        self._longest_draft = 0 if VECTOR in earlier else longest_draft
        self._draft_length = min(3, self._longest_draft)

    @property
    def demand(self) -> int:
        """After a shift, starting over is dear, so it asks for all that it will come to need."""
        context = self._extension.context_length
        coming = self._transcript.tokens_left if len(self.tokens) > context else 0
        return min(self.backlog + coming, context - len(self.sequence))

    def submit(self, listener: Callable[[Report], object]) -> None:
        super().submit(listener)
        self._stopwatch.start()

    def prepare(self) -> None:
        super().prepare()
        if places := self._extension.places(self.sequence):
            self.runner.rearrange(self.sequence, places)
            if self._inherited is not None:
                self._inherited -= places[: self._inherited].count(None)
        if self.done == self._repeated:
            self.runner.memory.go_back(self.sequence, len(self.sequence) - 1)  # in case all of it has run again
            self.runner.unshare(self.sequence, range(len(self.sequence))[-1:])

    def take(self, most_tokens: int, most_outputs: int) -> Tail:
        if self.done == self._repeated:
            self.done += 1
            tail = Tail(self.sequence, 1, 1)
        else:
            tail = super().take(min(most_tokens, self._extension.room(len(self.sequence))), most_outputs)
        if not self._transcript.finish_reason:
            return tail
        self.sequence.marks.add(len(self.sequence) - 1)  # for a later call without a prompt
        return tail._replace(outputs=0)

    def draft_room(self) -> int:
        if self.backlog or self._transcript.finish_reason or self._extension.places(self.sequence):
            return 0
        most = min(self._draft_length, self._transcript.tokens_left - 1, self._extension.room(len(self.sequence)))
        short_left = self.runner.model.short_positions - self._other_positions - len(self.tokens)
        return most if self._is_long() else int(max(0, min(most, short_left)))

    def work(self, tail: Tail, drafts: Sequence[int]) -> Work:
        if not tail.outputs:
            return Work(tail)
        if drafts:
            self.runner.memory.extend(self.sequence, drafts)
        tail = Tail(self.sequence, tail.length + len(drafts), 1 + len(drafts), len(drafts))
        chains = self._chains(drafts)
        return Work(tail, wants_logits=not chains, chains=chains, alternatives=self._params.logprobs)

    def record(self, work: Work, outcome: Outcome, cost: Cost) -> Chunk | None:
        transcript, length, outputs = self._transcript, work.tail.length, work.tail.outputs
        if self._cached_tokens is None:
            self._cached_tokens = 0 if self.is_borrowed else self.done - length + max(0, outputs - 1)
        self._stopwatch.add(cost, "decode" if transcript.count else "prompt")
        if outputs:
            self._pick_tokens(work, outcome)
        # A caller's sequence must end up with the last token too.
        if transcript.finish_reason and not (self.backlog and (self.is_borrowed or not transcript.count)):
            usage = Usage(
                prompt_tokens=self._prompt_tokens,
                cached_tokens=self._cached_tokens,
                completion_tokens=transcript.count,
                drafted_tokens=self._drafted,
                accepted_tokens=self._accepted,
            )
            chunk = transcript.flush()
            return replace(chunk, finish_reason=transcript.finish_reason, usage=usage, timings=self._stopwatch.read())
        pause = min((cost.jobs - _CROWD) * _PAUSE_FOR_EACH_MORE, _LONGEST_PAUSE)
        if outputs and self._is_streamed and cost.started - self._streamed_at >= pause:
            self._streamed_at = cost.started
            self.listener(Report(self, transcript.flush(), is_last=False))
        return None

    def _reusable(self) -> int:
        # Short of the first edit, so that the first step has something to run without one.
        is_resumed = self._cached_tokens is not None
        return min(len(self.tokens), self._extension.room(0)) - 1 if self._params.cache_prompt or is_resumed else 0

    def _chains(self, drafts: Sequence[int]) -> list[DeviceSampling]:
        """For the device to pick with. Empty, if the host must."""
        if not self._sampler.runs_on_device(1 + len(drafts)):
            return []
        return [self._sampler.device_sampling(drafts[:assumed]) for assumed in range(len(drafts) + 1)]

    def _pick_tokens(self, work: Work, outcome: Outcome) -> None:
        first_draft = len(self.sequence) - (work.tail.outputs - 1)
        drafts, accepted = self.sequence.tokens[first_draft:], 0
        start = time.perf_counter()
        for row in range(work.tail.outputs):
            token = self._pick(work, outcome, row)
            self.tokens.append(token)
            self._transcript.add(token)
            accepted += drafts[row : row + 1] == [token]
            if accepted == row or self._transcript.finish_reason:
                break
        self._stopwatch.seconds["sampling"] += time.perf_counter() - start
        if drafts:
            self.runner.memory.truncate(self.sequence, first_draft + accepted)
            self.done += accepted
            self._drafted, self._accepted = self._drafted + len(drafts), self._accepted + accepted
            # A wrong guess costs a little, so drafts grow while they are right and shrink when they are not.
            wanted = self._draft_length + 2 if accepted == len(drafts) else max(accepted + 1, self._draft_length // 2)
            self._draft_length = min(wanted, self._longest_draft)

    def _pick(self, work: Work, outcome: Outcome, row: int) -> int:
        is_scored = work.alternatives is not None
        if not work.chains:
            token = self._sampler.sample(outcome.logits[row].copy() if is_scored else outcome.logits[row])
        elif outcome.picks[row, 1]:
            token = int(outcome.picks[row, 0])
        else:
            raise ModelError("no token can be picked, since the best logit is not finite; the weights may be damaged")
        self._sampler.accept(token)
        if is_scored:
            logprob = (
                outcome.pick_logprobs[row] if work.chains else outcome.logits[row, token] - outcome.normalizers[row]
            )
            best = (outcome.best_tokens[row], outcome.best_logprobs[row]) if work.alternatives else np.empty((2, 0))
            self._transcript.add_logprob(token, logprob.item(), best[0].tolist(), best[1].tolist())
        return token
