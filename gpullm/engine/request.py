"""The base of all requests: a list of tokens to run through one sequence, and what becomes of their outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpullm.engine.batch import BatchItem, BatchKey, ItemOutput, StepStats, is_non_causal
from gpullm.engine.draft_length import DraftRecord
from gpullm.engine.image_inputs import ImageInputs
from gpullm.errors import UnsupportedError
from gpullm.kv_cache import KVCacheManager, ScheduledChunk, SequenceState, checkpoint_lengths
from gpullm.kv_cache.images import ImageSpan
from gpullm.kv_cache.manager import TOKENS_WORTH_A_WAIT
from gpullm.models import Adapter, Model, ScaledAdapter

if TYPE_CHECKING:
    from gpullm.engine.model_runner import ModelRunner

_TURN_OPENING = 4  # tokens at the end of a chat's prompt, such as `<think>`, that the next turn may not have


class RequestContext(NamedTuple):
    """What a request runs on."""

    model: Model
    kv: KVCacheManager
    is_batch_invariant: bool
    batch_tokens: int
    adapters: tuple[ScaledAdapter, ...] = ()
    handles: frozenset[Adapter] = frozenset()  # which keep those loaded, whatever the caller drops


def prefix_scope(adapters: Sequence[ScaledAdapter], is_long: bool, source: Sequence[int]) -> Hashable:
    """Return all that keys depend on beside earlier tokens. Each token of an encoder's input depends on the others."""
    return tuple(adapter.key for adapter in adapters), is_long, tuple(source)


class RequestOutput(NamedTuple):
    """A message from a request to its caller. The last one holds its result, or the exception that ended it."""

    request: "Request"
    content: Any
    is_last: bool


class Request(ABC):
    """One prompt or text on its way through the engine.

    A caller makes one, which checks it. From then on only the engine's thread touches it, but for `is_cancelled`.

    It runs on a sequence that it borrows from its caller, or on one of its own. Its own may be preempted between any
    two steps, and it then starts over from what the prefix cache still has. For an encoder-decoder, the first tokens
    of a sequence are the encoder's input, and the decoder's start follows.
    """

    listener: Callable[[RequestOutput], object]
    caller: object  # the same for all requests of one call
    generates = False  # whether it adds to its own tokens
    longest_draft = 0
    is_offloaded = False  # whether its prefix outlives the pool, in host memory or on disk
    is_private = False  # whether it must find no other request's prefix, and leave none
    _wants_every_output = False

    def __init__(
        self, context: RequestContext, tokens: list[int], key: BatchKey, borrowed: SequenceState | None
    ) -> None:
        self.model, self.kv, self._is_batch_invariant, self._batch_tokens, self.adapters, self._handles = context
        self.tokens, self._key, self.is_borrowed = tokens, key, borrowed is not None
        self.sequence = SequenceState() if borrowed is None else borrowed
        self.num_computed_tokens = 0  # those that have slots, though the step that fills them may be in flight
        self.drafts = DraftRecord()
        self.is_cancelled = False
        self.is_suspect = False  # it was in a step that failed, and has not been in a good one since
        self.was_passed_over = False  # it was the oldest prefill, and shorter ones left it no room in its last turn
        self.has_overtaken = False  # it started while an older request or claim waited for room
        self.last_step = 0  # the latest that it was in
        self.background_work: Callable[[], object] | None = None  # that another thread must do before it can `resume`
        self.is_fetching = False  # it waits for a prefix from host memory or the disk
        self._other_positions = self.sequence.positions[-1] + 1 if self.sequence.positions else 0  # beside its tokens
        self._inherited: int | None = None  # how many entries of a borrowed sequence are older than the request
        self.reusable_stop = 0  # how many of the tokens the same request would find in the prefix cache
        self.encoder_length = 0
        if self.model.start_token is not None and key.task == "logits" and not len(self.sequence):
            self.encoder_length, self.tokens = len(tokens), [*tokens, self.model.start_token]
        self.is_started = False
        self.images = ImageInputs(self.tokens)
        longest = max((len(run.entries) for run in self.images.runs(0) if not run.span.is_causal), default=0)
        if longest > self._batch_tokens:
            raise UnsupportedError(
                f"an image's {longest} tokens attend to each other, and so must be in one step; batch_tokens is "
                f"{self._batch_tokens}"
            )

    @property
    def key(self) -> BatchKey:
        """The key of its next step."""
        key = self._key._replace(is_long=True) if self._is_long() else self._key
        return key._replace(task="encode") if self.num_computed_tokens < self.encoder_length else key

    @property
    def batch_group(self) -> Hashable:
        """What it has in common with the requests that it may share a step with."""
        return self if self.is_suspect else self.key

    @property
    def min_chunk(self) -> int:
        """The fewest tokens that its next step must take."""
        if is_non_causal(self.model, self.key.task):
            return self.encoder_length or len(self.tokens)
        return self.uncut_image_tokens or 1

    @property
    def uncut_image_tokens(self) -> int:
        """The number of its next tokens that are in a non-causal image, whose rest must be in one step."""
        return self.images.uncut(self.num_computed_tokens) if self._has_images_ahead else 0

    @property
    def awaited_span(self) -> ImageSpan | None:
        """The first span of an image that its next step may have, and that is not encoded yet."""
        if not self._has_images_ahead:
            return None
        return self.images.missing(self.num_computed_tokens, self.num_computed_tokens + self._batch_tokens)

    @property
    def text_tokens(self) -> list[int]:
        """Its tokens without those of images."""
        return self.images.text_before_stop + self.tokens[self.images.stop :] if self.images else self.tokens

    @property
    def remaining_tokens(self) -> int:
        """The number of its tokens that no step has been given yet."""
        return len(self.tokens) - self.num_computed_tokens

    @property
    def generated_tokens(self) -> int:
        """The number of its tokens that it has sampled."""
        return 0

    @property
    def is_decoding(self) -> bool:
        """Whether it generates, and has only its latest token to run."""
        return False

    @property
    def is_paused(self) -> bool:
        """Whether it must stay out of steps until another thread, or the vision encoder, has done something for it."""
        return self.is_fetching or self.background_work is not None or self.awaited_span is not None

    @property
    def slots_needed(self) -> int:
        """The number of slots that it needs to catch up."""
        return min(self.remaining_tokens, self.kv.context_length - len(self.sequence))

    @cached_property
    def uncached_tokens(self) -> int:
        """An estimate of its prefill before it has started: its tokens, less those that the prefix cache once had."""
        return len(self.tokens) - sum(1 for _ in self.kv.match_prefix(self.scope(), self.tokens[: self.reusable()]))

    def follows(self, other: "Request") -> bool:
        """Return whether it should wait to start, since it can reuse what another request is about to prefill."""
        start = other.num_computed_tokens
        if self.reusable() < (stop := start + TOKENS_WORTH_A_WAIT) or other.sequence.prefix is None:
            return False
        is_alike = self.tokens[start:stop] == other.tokens[start:stop] and self.scope() == other.scope()
        return is_alike and self.tokens[:start] == other.tokens[:start]

    def follows_image(self, other: "Request") -> bool:
        """Return whether it should wait to start, since a running request's next image is in their common prefix."""
        run = next(other.images.runs(other.num_computed_tokens), None)
        if not run or other.sequence.prefix is None or self.reusable() < (stop := run.entries.stop):
            return False
        is_alike = self.tokens[stop - 1] == other.tokens[stop - 1] and self.scope() == other.scope()
        return is_alike and self.tokens[:stop] == other.tokens[:stop]

    def submit(self, listener: Callable[[RequestOutput], object], caller: object) -> None:
        """Say where its outputs go. This is the last call on the caller's thread."""
        self.listener, self.caller = listener, caller

    def start(self) -> None:
        """Open its sequence with any cached prefix. Raises a `ContextOverflowError` if all sequences are in use."""
        kv, sequence = self.kv, self.sequence
        if self.is_borrowed:
            self._inherited = len(sequence)
            sequence.checkpoints = {len(sequence)}
        elif is_non_causal(self.model, self._key.task):
            kv.open(sequence)
            self.num_computed_tokens = 0
        else:
            kv.open(sequence, self.scope())
            sequence.is_long, self.reusable_stop = self._is_long(), self.reusable()
            kv.reuse_prefix(sequence, self.tokens[: self.reusable_stop], encoder_length=self.encoder_length)
            self.num_computed_tokens = len(sequence)
            sequence.reuse_checkpoints.add(len(self.tokens) - _TURN_OPENING)
            if not self._is_batch_invariant:
                sequence.reuse_checkpoints.add(self.reusable_stop)
        sequence.checkpoints |= checkpoint_lengths(len(sequence) + self.remaining_tokens)
        self.is_started = True

    def stop(self) -> None:
        """Close its own sequence."""
        self.is_started = False
        self.images.embeddings.clear()
        if not self.is_borrowed:
            self.kv.close(self.sequence)

    def undo(self) -> None:
        """Take what it added out of a borrowed sequence."""
        if self._inherited is not None:
            self.kv.truncate(self.sequence, self._inherited)

    def edit_cache(self, runner: "ModelRunner") -> None:
        """Make any edit of its sequence that is due before its next step. It may be called again before that comes."""
        if self.sequence.is_long == self._is_long():
            return
        if self.is_borrowed:
            runner.recompute(self.sequence, self.adapters, is_long=self._is_long())
        else:
            self.stop()
            self.start()

    def repeatable_chunk(self, budget: int) -> int:
        """Return how many tokens its next step may take, if the same request is to give the same bits again.

        That request will find a prefix in the cache and compute only the rest, so the rest gets a step of its own.
        """
        left = self.reusable_stop - self.num_computed_tokens
        return min(budget, left) if left > 0 and not self._is_batch_invariant else budget

    def schedule(self, max_tokens: int, max_outputs: int) -> ScheduledChunk:
        """Give slots to the tokens that the next step will run."""
        kv, sequence, first = self.kv, self.sequence, self.num_computed_tokens
        is_encoding = first < self.encoder_length
        length = self.encoder_length if is_encoding else min(self.remaining_tokens, max_tokens)
        if self._wants_every_output:
            length = min(length, max_outputs)
        if self._has_images_ahead:
            length = self.images.chunk_length(first, length)
        kv.extend(sequence, self.tokens[first : first + length])
        if is_encoding:  # which stays out of the prefix cache, since whoever found it would have to wait for this step
            sequence.encoder_length = length
            kv.rewind(sequence, length)
        else:
            kv.cache_prefix(sequence)
        self.num_computed_tokens += length
        return ScheduledChunk(sequence, length, length if self._wants_every_output else int(not self.remaining_tokens))

    def vectors(self, chunk: ScheduledChunk) -> np.ndarray | None:
        """Return, once after `schedule`, the embeddings that a chunk's tokens come with, as a `BatchItem` has them."""
        entries = range(self.num_computed_tokens - chunk.length, self.num_computed_tokens)
        return self.images.take(self.tokens, entries) if entries.start < self.images.stop else None

    def add_image_seconds(self, seconds: float) -> None:  # noqa: B027
        """Note the time that the vision encoder has worked for it."""

    def draft_room(self) -> int:
        """Return, after `schedule`, how many draft tokens the step may verify for it."""
        return 0

    def awaits(self, item: BatchItem) -> bool:
        """Return whether it needs a step's output. If not, its next chunk may be launched before that step ends."""
        key = self._key
        return bool(item.chunk.outputs or not self.remaining_tokens or key.hidden_layers or key.task == "vectors")

    def can_run_ahead(self) -> bool:
        """Return whether its next step may be launched on a token that is still being sampled on the device."""
        return False

    def run_ahead(self) -> ScheduledChunk:
        """Give a slot to that token."""
        raise NotImplementedError

    @abstractmethod
    def item(self, chunk: ScheduledChunk, drafts: Sequence[int]) -> BatchItem:
        """Return what it wants of the step that has this chunk, and any draft tokens after it."""

    @abstractmethod
    def update(self, item: BatchItem, output: ItemOutput, stats: StepStats) -> Any:
        """Take a step's output. Return the request's result, or None if it goes on."""

    def resume(self, result: object) -> Any:
        """Finish an `update` whose `background_work` has given this result."""
        raise NotImplementedError

    def scope(self) -> Hashable:
        """Return its name in the prefix cache, before any token."""
        return prefix_scope(self.adapters, self._is_long(), self.tokens[: self.encoder_length])

    def reusable(self) -> int:
        """Return how many of the first tokens need no outputs."""
        return 0

    @property
    def _has_images_ahead(self) -> bool:
        return self.num_computed_tokens < self.images.stop and self.is_started

    def _is_long(self) -> bool:
        """Return whether the sequence, with all of the request's tokens so far, takes LongRoPE's long factors."""
        return self._other_positions + min(len(self.tokens), self.kv.context_length) > self.model.short_positions
