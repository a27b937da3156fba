"""The request that continues a prompt: each token that it samples becomes the next one to run."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpullm.engine.attempts import Attempt, Attempts
from gpullm.engine.batch import GREEDY, BatchItem, BatchKey, ItemOutput, StepStats
from gpullm.engine.context_extension import FixedContext
from gpullm.engine.output import Stopwatch
from gpullm.engine.request import Request, RequestContext, RequestOutput
from gpullm.engine.results import Chunk, Usage
from gpullm.kv_cache import PENDING, VECTOR, ScheduledChunk, SequenceState
from gpullm.sampling import DeviceSampling, SamplingParams
from gpullm.sampling.sampler import certain

if TYPE_CHECKING:
    from gpullm.engine.model_runner import ModelRunner

_USUAL_DRAFT = 8
_QUICK_MASK_SECONDS = 0.001  # a grammar's mask that takes less is never worth another thread

# A chunk costs its reader about 0.1 ms under the GIL, if that is a server. So in a crowd, chunks come less often.
_CROWD, _PAUSE_FOR_EACH_MORE, _LONGEST_PAUSE = 8, 0.005, 0.1


class Generation(Request):
    """Generates a completion. Its result is its last `Chunk`, which has all that was not streamed.

    A draft is verified by sampling a token as usual at each of its places, for as long as that is the token it guessed.
    So drafts never change what is sampled, only how many samples a step allows.

    With overlap it runs ahead: its next step is launched with a `PENDING` token, which the device fills in. The sampler
    of that step is queued only once the host knows the token, so penalties and grammars are always up to date.

    If a schema needs the final check, another thread makes it. An output that fails is rewound for another attempt.
    """

    generates = True

    def __init__(
        self,
        context: RequestContext,
        prompt: list[int],
        params: SamplingParams,
        borrowed: SequenceState | None,
        *,
        attempts: Attempts,
        extension: FixedContext,
        stopwatch: Stopwatch,
        is_streamed: bool,
    ) -> None:
        earlier = [] if borrowed is None else borrowed.tokens
        super().__init__(context, earlier + prompt, BatchKey(), borrowed)
        self._params, self._attempts = params, attempts
        self._sampler, self._constraint, self._output = attempts.current
        self._is_checked = False  # whether its output has been given to the final check
        self._extension, self._stopwatch, self._is_streamed = extension, stopwatch, is_streamed
        # Without a prompt, the sequence's last token runs again for its logits, in the slot that it has.
        self._repeated = None if prompt else len(earlier) - 1
        self.num_computed_tokens = len(earlier) - (not prompt)
        self._other_positions -= len(earlier)
        self.is_private = not params.cache_prompt
        self.is_offloaded = not (self.is_private or self.is_borrowed)
        # A scope that nobody shares, in which it still finds its own tokens after a preemption.
        self._private_scope = object() if self.is_private else None
        self._prompt_tokens = len(prompt)
        self._cached_tokens: int | None = None
        self._streamed_at = -math.inf
        longest_draft = _USUAL_DRAFT if params.draft_tokens is None else params.draft_tokens
        self.longest_draft = 0 if VECTOR in earlier else longest_draft
        self._samples_on_device = False  # in its latest step
        self._sampling_error: Exception | None = None  # that its step's sampler could not raise
        self._stats: StepStats | None = None  # of the latest step that it has had the output of

    @property
    def generated_tokens(self) -> int:
        return self._output.count

    @property
    def is_decoding(self) -> bool:
        return self.remaining_tokens <= 1 and not self.is_paused

    @property
    def slots_needed(self) -> int:
        """The number of KV cache slots that it needs.

        After a context shift, that includes all that it may yet generate, since a preemption would recompute it all.
        """
        context = self._extension.context_length
        coming = self._output.tokens_left if len(self.tokens) > context else 0
        return min(self.remaining_tokens + coming, context - len(self.sequence))

    def submit(self, listener: Callable[[RequestOutput], object], caller: object) -> None:
        super().submit(listener, caller)
        self._stopwatch.start()

    def stop(self) -> None:
        if self._is_ahead:
            self.kv.truncate(self.sequence, len(self.sequence) - 1)
        if self._private_scope and not self.is_borrowed and (self._output.finish_reason or self.is_cancelled):
            self.kv.retract(self.sequence, 0)
        super().stop()

    def edit_cache(self, runner: "ModelRunner") -> None:
        super().edit_cache(runner)
        if places := self._extension.places(self.sequence):
            runner.rearrange(self.sequence, places)
            if self._inherited is not None:
                self._inherited -= places[: self._inherited].count(None)
        if self.num_computed_tokens == self._repeated:
            self.kv.rewind(self.sequence, len(self.sequence) - 1)  # in case all of it has been recomputed
            runner.unshare(self.sequence, range(len(self.sequence))[-1:])

    def schedule(self, max_tokens: int, max_outputs: int) -> ScheduledChunk:
        if self.num_computed_tokens == self._repeated:
            self.num_computed_tokens += 1
            chunk = ScheduledChunk(self.sequence, 1, 1)
        else:
            chunk = super().schedule(min(max_tokens, self._extension.room(len(self.sequence))), max_outputs)
        if not self._output.finish_reason:
            return chunk
        self.sequence.checkpoints.add(len(self.sequence) - 1)  # for a later call without a prompt
        return chunk._replace(outputs=0)

    def add_image_seconds(self, seconds: float) -> None:
        self._stopwatch.add_encoding(seconds)

    def can_run_ahead(self) -> bool:
        """Return whether it may run ahead, which it cannot past its last token or across an edit of its sequence."""
        is_last = self._output.tokens_left <= 1 or bool(self._output.finish_reason)
        return self._samples_on_device and not (is_last or self._has_slow_grammar()) and self._tokens_before_edit() > 0

    def run_ahead(self) -> ScheduledChunk:
        self.kv.cache_prefix(self.sequence)
        self.kv.extend(self.sequence, [PENDING])
        self.num_computed_tokens += 1
        return ScheduledChunk(self.sequence, 1, 1, speculative=1)

    def draft_room(self) -> int:
        if (
            self.remaining_tokens
            or self._output.finish_reason
            or self._output.forced_tokens
            or self._has_slow_grammar()
        ):
            return 0
        return min(self.longest_draft, self._output.tokens_left - 1, self._tokens_before_edit())

    def item(self, chunk: ScheduledChunk, drafts: Sequence[int]) -> BatchItem:
        scores_on_host = self._params.post_sampling_logprobs
        self._samples_on_device = (
            bool(chunk.outputs) and not scores_on_host and self._sampler.runs_on_device(len(drafts))
        )
        if not chunk.outputs:
            return BatchItem(chunk)
        if drafts:
            self.kv.extend(self.sequence, drafts)
            chunk = ScheduledChunk(self.sequence, chunk.length + len(drafts), 1 + len(drafts), len(drafts))
        sampling = partial(self._device_sampling, drafts) if self._samples_on_device else None
        top_logprobs = None if scores_on_host else self._params.logprobs
        return BatchItem(chunk, wants_logits=not sampling, sampling=sampling, top_logprobs=top_logprobs)

    def update(self, item: BatchItem, output: ItemOutput, stats: StepStats) -> Chunk | None:
        length, outputs, self._stats = item.chunk.length, item.chunk.outputs, stats
        if self._cached_tokens is None:
            first = self.num_computed_tokens - self._is_ahead - length + max(0, outputs - 1)
            self._cached_tokens = 0 if self.is_borrowed else first
        self._stopwatch.add(stats, "decode" if self._output.count else "prompt")
        if self._is_streamed and self._params.track_progress and not self._output.count:
            self._stream(Chunk(text="", tokens=[], logprobs=None if self._params.logprobs is None else []))
        if outputs and not self._output.finish_reason:  # or else it has run ahead of its final check
            start = time.perf_counter()
            self._take_samples(item, output)
            self._stopwatch.seconds["sampling"] += time.perf_counter() - start
        return None if self.background_work else self._report(has_news=bool(outputs))

    def resume(self, result: object) -> Chunk | None:
        if not self._is_checked:
            self._output.add(self.tokens[-1])
        elif isinstance(result, Attempt):
            self._rewind(result)
            return None
        return self._report(has_news=not self._is_checked)

    def scope(self) -> Hashable:
        return (super().scope(), self._private_scope) if self._private_scope else super().scope()

    def reusable(self) -> int:
        # Short of the first edit, so that the first step has something to run without one.
        is_resumed = self._cached_tokens is not None
        return min(len(self.tokens), self._extension.room(0)) - 1 if self._params.cache_prompt or is_resumed else 0

    @property
    def _is_ahead(self) -> bool:
        return self.sequence.tokens[-1:] == [PENDING]

    def _tokens_before_edit(self) -> int:
        """Return how many tokens may follow before the context shifts, or LongRoPE's factors change."""
        room = 0 if self._extension.places(self.sequence) else self._extension.room(len(self.sequence))
        short_left = self.model.short_positions - self._other_positions - len(self.tokens)
        return room if self._is_long() else int(max(0, min(room, short_left)))

    def _has_slow_grammar(self) -> bool:
        """Return whether its last mask held up other requests for more than its share of half a step."""
        if not (self._constraint and (stats := self._stats)) or stats.is_alone:
            return False
        return self._constraint.mask_seconds > max(_QUICK_MASK_SECONDS, stats.running / (2 * stats.requests))

    def _device_sampling(self, drafts: Sequence[int]) -> list[DeviceSampling]:
        """Return the device sampler's settings for each of its output rows.

        The request may have ended since its step was launched, and no error of its own may fail that step.
        """
        try:
            if not self._output.finish_reason:
                if forced := self._output.forced_tokens:
                    return [GREEDY._replace(bitmask=_bitmask(forced, self.model.vocabulary))]
                return [self._sampler.device_sampling(drafts[:assumed]) for assumed in range(len(drafts) + 1)]
        except Exception as error:
            self._sampling_error = error
        return [GREEDY] * (len(drafts) + 1)

    def _take_samples(self, item: BatchItem, output: ItemOutput) -> None:
        first_draft = len(self.sequence) - (item.chunk.outputs - 1)
        drafts, accepted = self.sequence.tokens[first_draft:], 0
        for row in range(item.chunk.outputs):
            self.tokens.append(token := self._sample(item, output, row))
            if self._has_slow_grammar() and not (drafts or self._is_ahead):
                self.background_work = partial(self._advance_grammar, token)
                return
            self._sampler.accept(token)
            self._output.add(token)
            # The next row was sampled without knowing that the reasoning would have to close there.
            accepted += drafts[row : row + 1] == [token] and not self._output.forced_tokens
            if accepted == row or self._output.finish_reason:
                break
        # A caller's sequence is to end in the last token. Any other drops it, as if it had never run ahead.
        if self._is_ahead and (self.is_borrowed or not self._output.finish_reason):
            self.sequence.tokens[-1] = token
        if drafts:
            self.kv.truncate(self.sequence, first_draft + accepted)
            self.num_computed_tokens += accepted
            self.drafts.add(len(drafts), accepted, len(self.tokens))

    def _advance_grammar(self, token: int) -> bool:
        """Accept a token, and compute the next mask, which the constraint keeps. llguidance releases the GIL."""
        assert self._constraint
        self._sampler.accept(token)
        return self._constraint.is_finished

    def _rewind(self, attempt: Attempt) -> None:
        """Go back to the tokens that another attempt keeps. The last of them runs again, for its logits."""
        sequence, length = self.sequence, len(self.tokens) - self._output.count + attempt.output.count
        if sequence.row is not None:  # or it has been preempted, and starts over anyway
            kept, inherited = self.kv.resumable(sequence, length - 1), self._inherited or 0
            is_edited = len(sequence) != self.num_computed_tokens or (self._params.self_extend or 1) > 1
            if is_edited or kept < min(inherited, length - 1):
                raise self._attempts.error()
            self.kv.truncate(sequence, max(kept, inherited))
            self.num_computed_tokens = kept
            sequence.prefix = None  # since its blocks have been named by the tokens that are taken back
        del self.tokens[length:]
        self._attempts.begin(attempt)
        self._sampler, self._constraint, self._output = attempt
        self._is_checked = False

    def _sample(self, item: BatchItem, output: ItemOutput, row: int) -> int:
        is_scored = item.top_logprobs is not None
        if not item.sampling and (forced := self._output.forced_tokens):
            token = max(sorted(forced), key=output.logits[row].item)
            if self._params.post_sampling_logprobs:
                self._output.add_logprob(*certain(token))
        elif self._params.post_sampling_logprobs:
            token, *_ = scored = self._sampler.sample_with_logprobs(output.logits[row], self._params.logprobs or 0)
            self._output.add_logprob(*scored)
        elif not item.sampling:
            token = self._sampler.sample(output.logits[row].copy() if is_scored else output.logits[row])
        elif self._sampling_error or not output.samples[row, 1]:
            raise self._sampling_error or self._sampler.device_failure()
        else:
            token = int(output.samples[row, 0])
        if is_scored:
            logprob = (
                output.sample_logprobs[row] if item.sampling else output.logits[row, token] - output.normalizers[row]
            )
            best = (output.best_tokens[row], output.best_logprobs[row]) if item.top_logprobs else np.empty((2, 0))
            self._output.add_logprob(token, logprob.item(), best[0].tolist(), best[1].tolist())
        return token

    def _report(self, *, has_news: bool) -> Chunk | None:
        """Return the last chunk if it has finished, and otherwise stream what is new."""
        output, stats = self._output, self._stats
        assert stats
        if output.finish_reason and output.guard and output.guard.has_values and not self._is_checked:
            self._is_checked, self.background_work = True, partial(self._attempts.check, self.tokens[-output.count :])
            return None
        # A caller's sequence must end up with the last token too.
        if output.finish_reason and not (self.remaining_tokens and (self.is_borrowed or not output.count)):
            last = replace(output.flush(), finish_reason=output.finish_reason, stop_string=output.stop_string)
            return replace(last, usage=self._usage(), timings=self._stopwatch.read())
        pause = min((stats.requests - _CROWD) * _PAUSE_FOR_EACH_MORE, _LONGEST_PAUSE)
        is_held = output.guard and output.guard.is_holding
        if has_news and self._is_streamed and not is_held and stats.started - self._streamed_at >= pause:
            self._streamed_at = stats.started
            self._stream(output.flush())
        return None

    def _stream(self, chunk: Chunk) -> None:
        chunk = replace(chunk, usage_so_far=self._usage())
        if self._params.track_progress:
            prefilled = self._prompt_tokens - (0 if self._output.count else max(0, self.remaining_tokens))
            chunk = replace(chunk, timings_so_far=self._stopwatch.read(), prefilled_tokens=prefilled)
        self.listener(RequestOutput(self, chunk, is_last=False))

    def _usage(self) -> Usage:
        assert self._cached_tokens is not None
        return Usage(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            completion_tokens=self._output.count,
            reasoning_tokens=self._output.reasoning_tokens,
            drafted_tokens=self.drafts.drafted,
            accepted_tokens=self.drafts.accepted,
        )


def _bitmask(tokens: list[int], vocabulary: int) -> bytes:
    """Return the device sampler's mask that allows only these tokens."""
    flags = np.zeros(-(-vocabulary // 32) * 32, bool)
    flags[tokens] = True
    return np.packbits(flags, bitorder="little").tobytes()
