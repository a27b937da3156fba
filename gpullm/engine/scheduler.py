"""Continuous batching: which requests share the next step, and which are preempted when the KV cache is full."""

import copy
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from gpullm.engine.batch import MAX_OUTPUTS, BatchItem, BatchKey
from gpullm.engine.offloading import Offloader
from gpullm.engine.pacing import SHORT_PROMPT, PrefillPacer, least_chunk
from gpullm.engine.request import Request, RequestOutput
from gpullm.errors import ContextOverflowError
from gpullm.kv_cache import KVCacheManager, ScheduledChunk, SequenceState

_LOOK_AHEAD = 256  # how many callers with nothing running a step looks at
_NEWEST_CALLERS = 32  # that it looks at too, since one may have a short prompt
_PACED_PREFILLS = 8  # the first so many say at what depth a step is likely to prefill
_MIN_PIPELINE_CHUNK = 128  # smaller matmuls would leave the matrix units idle


class Claim(NamedTuple):
    """Something that a caller's own sequence is to do, and that may find no room."""

    attempt: Callable[[], None]  # raises a `ContextOverflowError` if so, having changed nothing
    refuse: Callable[[Exception], None]


class ScheduledBatch:
    """The requests of one step, and what is left of its budget."""

    def __init__(self, tokens: int, *, is_repeatable: bool) -> None:
        """Start an empty batch. With `is_repeatable`, a prompt is chunked as a repeat of its request would be."""
        self.tokens_left, self.outputs_left, self._is_repeatable = tokens, MAX_OUTPUTS, is_repeatable
        self.key = BatchKey()
        self.chunks: dict[Request, ScheduledChunk] = {}
        self.awaited: dict[Request, BatchItem] = {}  # once it is launched: of the requests that wait for its output
        self.rollback: dict[Request, tuple[int, int, int]] = {}  # computed tokens, length and start, in case it fails
        self.decodes = self.prefilled = 0
        self.depth = 0.0  # the mean over the prefilled tokens
        self.load = 0  # how many requests were decoding, in this step or not
        self.is_collected = False

    def has_room_for(self, request: Request) -> bool:
        """Return whether a request fits. A text that cannot be cut, and is over the budget, gets a whole step."""
        fits = request.min_chunk <= self.tokens_left or (self.tokens_left > 0 and not self.chunks)
        return fits and self.outputs_left > 0

    def add(self, request: Request, *, reserve: int = 0, is_new: bool = False, is_ahead: bool = False) -> None:
        """Add a request's next chunk, and leave `reserve` tokens for others."""
        # A new request may have found slots that this very step is to fill.
        before = (0, 0) if is_new else (request.num_computed_tokens, len(request.sequence))
        is_decoding, budget, self.key = request.is_decoding, self.tokens_left - reserve, request.key
        budget = request.repeatable_chunk(budget) if self._is_repeatable else budget
        chunk = request.run_ahead() if is_ahead else request.schedule(max(budget, request.min_chunk), self.outputs_left)
        self.chunks[request], self.rollback[request] = chunk, (*before, chunk.entries.start)
        self.tokens_left, self.outputs_left = self.tokens_left - chunk.length, self.outputs_left - chunk.outputs
        if is_decoding:
            self.decodes += 1
        else:
            self.prefilled += chunk.length
            self.depth += (chunk.entries.stop - self.depth) * chunk.length / self.prefilled


class Scheduler:
    """Decides which tokens each step computes. It allocates their KV cache slots, and does no device work.

    Steps are shared between callers, and one call's requests are served in order. Decodes go first. The oldest prefill
    gets at least half of the rest, and shorter prompts of other callers go ahead of it in the other half. If that
    leaves it no room, it goes first in the next step, so nothing starves. The caller with the fewest running requests
    is the first to be admitted. The one with the most is the first to be preempted, and loses its youngest, so the
    oldest request always ends.

    A caller's own sequence cannot be preempted, so where it lacks room it does not preempt a request either, which
    might never get that back. It waits for requests to end.
    """

    def __init__(
        self,
        kv: KVCacheManager,
        batch_tokens: int,
        pipeline_stages: int,
        forget: Callable[[Request], None],
        offloader: Offloader,
    ) -> None:
        """Make an empty scheduler, which calls `forget` with each request that stops running."""
        self._kv, self._batch_tokens, self._stages, self._forget = kv, batch_tokens, pipeline_stages, forget
        self._offloader = offloader
        self.running: dict[Request, None] = {}  # oldest first
        self.claims: list[Claim] = []
        # Every rank runs steps and edits in the order of their launch, so a freed slot may be used again at once.
        self.in_flight: deque[ScheduledBatch] = deque()
        self.pacer = PrefillPacer()
        self.num_waiting = self.preemptions = 0
        self._waiting: OrderedDict[object, OrderedDict[Request, None]] = OrderedDict()  # by caller, in turn
        self._shares: Counter[object] = Counter()  # by caller, how many run on sequences of their own
        self._groups: list[Hashable] = []  # in the order of their next turns
        self._blocked: Request | None = None  # found no room, and holds back the later ones
        self._has_more_room = False  # since a claim was last tried
        self._too_little = -math.inf  # the spare room that the blocked request has been offered

    @property
    def is_idle(self) -> bool:
        """Whether nothing runs, waits or is in flight."""
        return not (self.running or self._waiting or self.claims or self.in_flight)

    @property
    def is_alone(self) -> bool:
        """Whether there is at most one request."""
        return len(self.running) + self.num_waiting <= 1

    @property
    def spare_slots(self) -> int:
        """The number of slots that are left once every running request has caught up."""
        return self._kv.room - sum(request.slots_needed for request in self.running)

    def __contains__(self, request: Request) -> bool:
        return request in self.running or request in self._waiting.get(request.caller, ())

    def add(self, requests: Sequence[Request]) -> None:
        """Queue the requests of one call."""
        self._offloader.look_up(requests)
        for request in requests:
            if request.is_borrowed:
                self.claim(Claim(partial(self._start_borrowed, request), partial(self.finish, request)))
            else:
                self._enqueue(request)

    def claim(self, claim: Claim) -> None:
        """Try a claim now, and again whenever a request has ended, for as long as that could make room."""
        try:
            claim.attempt()
        except ContextOverflowError as error:
            if self._shares or any(head.last_step for head in self._queue_heads()[0]):
                self.claims.append(claim)
            else:
                claim.refuse(error)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Remove requests and undo them: also those that have just ended, since their caller never saw the result."""
        for request in requests:
            request.undo()
            request.background_work = None
            self._remove(request)

    def finish(self, request: Request, result: Any) -> None:
        """Remove a request, and give its caller a result or an exception."""
        if isinstance(result, BaseException):
            request.undo()
        self._remove(request)
        with suppress(RuntimeError):  # the caller's event loop is closed
            request.listener(RequestOutput(request, result, is_last=True))

    def fail(self, requests: Iterable[Request], error: BaseException) -> None:
        """Finish each request with a copy of the error, since each caller may add to its own."""
        for request in requests:
            self.finish(request, copy.copy(error).with_traceback(error.__traceback__))

    def fail_in_flight(self, error: BaseException) -> None:
        """Fail the requests of the steps in flight, whose slots may never be filled and so leave the prefix cache."""
        failed: dict[Request, None] = {}
        while self.in_flight:
            for request, (_, length, _) in self.in_flight.pop().rollback.items():
                if request in self.running:
                    self._kv.retract(request.sequence, min(length, len(request.sequence)))
                    failed[request] = None
        self.fail(failed, error)
        self._preempt_unstepped()

    def fail_all(self, error: Exception) -> None:
        """Fail every request and every claim."""
        self.fail_in_flight(error)
        self.fail([*self.running, *chain.from_iterable(self._waiting.values())], error)
        claims, self.claims = self.claims, []
        for claim in claims:
            claim.refuse(copy.copy(error))

    def close_sequence(self, sequence: SequenceState) -> None:
        """Close a caller's sequence, and fail any request that runs on it."""
        for request in [request for request in self.running if request.sequence is sequence]:
            self.finish(request, ValueError("the sequence is closed"))
        self._kv.close(sequence)
        self._has_more_room = True

    def retry_claims(self) -> None:
        """Try the waiting claims again, if any room has been freed."""
        if self._has_more_room:
            claims, self.claims, self._has_more_room = self.claims, [], False
            for claim in claims:
                self.claim(claim)

    def make_room(self, edit: Callable[[Request], None]) -> None:
        """Let each request `edit` its sequence, and preempt until all that are running have slots to catch up."""
        for request in [one for one in self.running if not (self._is_in_flight(one) or one.is_paused)]:
            with self._failing_alone(request):
                self._with_room(request, edit)
        while (spare := self.spare_slots) < 0:
            if not self._preempt_for_room():
                # The others had room for all their tokens when they began.
                with self._failing_alone(max(reversed(self.running), key=lambda request: request.generates)):
                    self._kv.require_room(self._kv.room - spare)

    def schedule(self, *, runs_ahead: bool) -> ScheduledBatch | None:
        """Return the next step, if there is one. With `runs_ahead`, it may have requests of the step in flight."""
        ready = [one for one in self.running if not (self._is_in_flight(one) or one.is_paused)]
        ahead = [one for batch in self.in_flight for one in batch.awaited if runs_ahead and one.can_run_ahead()]
        if len(ahead) > self.spare_slots:
            return None
        heads = self._heads()
        # Requests that need different graphs take turns.
        present = dict.fromkeys(request.batch_group for request in (*ahead, *ready, *heads))
        self._groups = list(dict.fromkeys(group for group in (*self._groups, *present) if group in present))
        for group in list(self._groups):
            self._groups = self._groups[1:] + self._groups[:1]
            if (batch := self._fill(group, ready, ahead, heads)).chunks:
                return batch
        return None

    def update(self, request: Request, progress: Callable[[], Any]) -> None:
        """Let a request take a step's output, and finish it if that gives its result or fails."""
        request.is_suspect = False
        with self._failing_alone(request):
            if (result := progress()) is not None:
                self.finish(request, result)

    def retire(self) -> None:
        """Drop the oldest step in flight, whose requests have had its outputs."""
        for request in self.in_flight.popleft().chunks:
            if request in self.running:
                self._offloader.keep(request, self._settled_length(request))

    def recover(self, batch: ScheduledBatch, error: BaseException) -> None:
        """Undo a step that failed. Nothing says whose fault that was, so each request tries again alone."""
        for request, (computed, length, _) in batch.rollback.items():
            request.num_computed_tokens = computed
            self._kv.retract(request.sequence, length)
        for request, (*_, start) in reversed(batch.rollback.items()):
            request.is_suspect = True
            # A recurrent state that the step was changing in place is lost.
            if len(batch.chunks) == 1 or (request.is_borrowed and self._kv.rewind(request.sequence, start) != start):
                self.finish(request, error)
            elif not request.is_borrowed:
                self._preempt(request)
        self._preempt_unstepped()

    def _preempt_unstepped(self) -> None:
        """Preempt the requests that still wait for their first step, since a failed one was to fill their prefix."""
        for request in [one for one in reversed(self.running) if not (one.is_borrowed or one.sequence.uploaded)]:
            self._preempt(request)

    def _fill(
        self, group: Hashable, ready: list[Request], ahead: list[Request], heads: list[Request]
    ) -> ScheduledBatch:
        own_heads = [head for head in heads if head.batch_group == group]
        self._preempt_for_fairness(own_heads)
        members = [one for one in (*ahead, *ready) if one in self.running and one.batch_group == group]
        prefills = [request for request in members if not request.is_decoding]
        # A crowd takes turns.
        decodes = sorted((request for request in members if request.is_decoding), key=lambda one: one.last_step)
        batch = ScheduledBatch(self._token_budget(members, own_heads), is_repeatable=self.is_alone)
        decoding = [request for request in self.running if request.is_decoding]
        batch.load = min(len(decoding), MAX_OUTPUTS)
        if self._stages > 1:  # each stage gets a like share of the decodes
            del decodes[math.ceil(sum(one.batch_group == group for one in self.running) / self._stages) :]

        def add_decodes(requests: list[Request]) -> None:
            for request in requests:
                self._add(batch, request, is_ahead=self._is_in_flight(request))

        # This leaves room for a prefill.
        reserve = max([1, *(request.uncut_image_tokens for request in prefills[:1])])
        first = max(0, min(batch.tokens_left - reserve, batch.outputs_left - 1))
        add_decodes(decodes[:first])
        if prefills or own_heads:
            self._add_prefills(batch, group, prefills, own_heads, self._paced_budget(decoding, prefills + own_heads))
        add_decodes(decodes[first:])
        return batch

    def _token_budget(self, members: list[Request], heads: list[Request]) -> int:
        if self._stages == 1:
            return self._batch_tokens
        # Most stages wait during the first step and the last, so those should be a small part of the whole.
        waiting = (one for head in heads for one in islice(self._waiting[head.caller], _LOOK_AHEAD))
        tokens = sum(request.remaining_tokens for request in (*members, *waiting))
        tokens += sum(batch.decodes + batch.prefilled for batch in self.in_flight)
        return min(max(tokens // (2 * self._stages), _MIN_PIPELINE_CHUNK), self._batch_tokens)

    def _paced_budget(self, decoding: list[Request], prefills: list[Request]) -> int:
        """Return how many tokens may be prefilled without stalling another caller's decoding."""
        if len({request.caller for request in (*decoding, *prefills)}) < 2 or not decoding:
            return self._batch_tokens
        depth = max(len(request.tokens) - self._left(request) for request in prefills[:_PACED_PREFILLS])
        return self.pacer.budget(min(len(decoding), MAX_OUTPUTS), depth)

    def _add_prefills(
        self, batch: ScheduledBatch, group: Hashable, prefills: list[Request], heads: list[Request], paced: int
    ) -> None:
        """Add `paced` tokens of prefill, or a few more where a short prompt needs them."""
        oldest, available = (prefills or heads)[0], batch.tokens_left
        paced = min(paced, available)
        # A budget of 0 asks for a measurement, which a steady flow of short prompts must not put off for ever.
        may_hurry = paced or self.num_waiting + len(prefills) <= _PACED_PREFILLS

        def least(request: Request) -> int:
            hurried = least_chunk(self._left(request), len(request.tokens)) if may_hurry else 0
            return max(hurried, request.uncut_image_tokens)

        shorter = [] if oldest.was_passed_over else self._shorter_than(oldest, prefills, heads)
        kept = min(self._left(oldest), paced // 2) if shorter else 0
        for request in shorter:
            reserve = max(kept, available - max(paced - kept, least(request)))
            if batch.tokens_left - request.min_chunk < reserve:
                break
            if request in self.running:
                self._add(batch, request, reserve=reserve)
            elif batch.outputs_left and not any(map(request.follows, prefills)) and self._admit(request, batch):
                prefills.append(request)
                self._add(batch, request, group, reserve=reserve)
        taken = available - batch.tokens_left
        withheld = max(0, batch.tokens_left - max(kept, max(paced, least(oldest)) - taken))
        batch.tokens_left -= withheld
        self._add_in_order(batch, group, prefills)
        batch.tokens_left += withheld
        oldest.was_passed_over = bool(taken) and oldest not in batch.chunks

    def _shorter_than(self, oldest: Request, prefills: list[Request], heads: list[Request]) -> list[Request]:
        """Return the other callers' prompts that may go ahead of the oldest one, shortest first."""
        others = [one for one in prefills if one.caller is not oldest.caller]
        others += (head for head in heads if head is not oldest and head.caller not in self._shares)
        return sorted((one for one in others if self._left(one) < self._left(oldest)), key=self._left)

    def _add_in_order(self, batch: ScheduledBatch, group: Hashable, prefills: list[Request]) -> None:
        """Add the running prefills, and then admit one request of each caller, round by round."""
        for request in [one for one in prefills if one not in batch.chunks and one.batch_group == group]:
            self._add(batch, request)
        while heads := [head for head in self._heads() if head.batch_group == group]:
            for request in heads:
                if not (batch.has_room_for(request) and self._admit(request, batch)):
                    return
                self._add(batch, request, group)

    def _left(self, request: Request) -> int:
        """Return how many tokens a request has yet to prefill."""
        if request in self.running:
            return request.remaining_tokens
        return min(request.uncached_tokens, len(request.tokens) - self._offloader.stored_length(request))

    def _add(
        self, batch: ScheduledBatch, request: Request, group: Hashable = None, reserve: int = 0, is_ahead: bool = False
    ) -> None:
        """Add a request if it fits. A new one has a `group`, which it may have left by finding an encoder's output."""
        is_ready = request in self.running and not request.is_fetching and request.awaited_span is None
        if is_ready and group in (None, request.batch_group) and batch.has_room_for(request):
            with self._failing_alone(request):
                batch.add(request, reserve=reserve, is_new=group is not None, is_ahead=is_ahead)

    def _heads(self) -> list[Request]:
        """Return the waiting requests that may start, at most one for each caller, in the order of admission.

        A short one may overtake what waits for room, but only while that has older requests to wait for anyway.
        """
        in_turn, held_back = self._queue_heads()
        if held_back and any(not (one.has_overtaken or one.is_borrowed) for one in self.running):
            in_turn += (one for one in held_back if one.caller not in self._shares and self._left(one) <= SHORT_PROMPT)
            in_turn.sort(key=lambda head: self._shares[head.caller])
        return in_turn

    def _queue_heads(self) -> tuple[list[Request], list[Request]]:
        """Return callers' first waiting requests: those in turn, and those behind a claim or a blocked request."""
        queues = self._waiting.values()
        nearest = chain(islice(queues, len(self._shares) + _LOOK_AHEAD), islice(reversed(queues), _NEWEST_CALLERS))
        heads = [head for head in dict.fromkeys(next(iter(queue)) for queue in nearest) if not head.is_paused]
        heads = [head for head in heads if not (head.images and any(map(head.follows_image, self.running)))]
        heads.sort(key=lambda head: self._shares[head.caller])
        # A claim waits for the requests that were preempted, so those cannot wait for it.
        in_turn = [head for head in heads if head.last_step or not self.claims]
        stop = in_turn.index(self._blocked) + 1 if self._blocked in in_turn else len(in_turn)
        return in_turn[:stop], in_turn[stop:] + [head for head in heads if self.claims and not head.last_step]

    def _admit(self, request: Request, batch: ScheduledBatch) -> bool:
        """Start a request, if there is room for all its tokens and for one more of each running request's."""
        spare = self.spare_slots - len(self.running)
        # Looking up a long prompt takes a while, so that is not done again until there is more room.
        if self.running and request is self._blocked and spare <= self._too_little:
            return False
        reserved = self._kv.room - spare
        overtakes = bool(self.claims or self._blocked) and request in self._queue_heads()[1]
        try:
            request.start()
            self._kv.require_room(request.slots_needed + reserved)
        except ContextOverflowError as error:
            if not overtakes:
                self._blocked, self._too_little = request, spare if request.sequence.row is not None else -math.inf
            request.stop()
            if not self.running:  # only callers' sequences are in the way
                self.finish(request, error)
            return False
        if self._kv.request_checkpoint(request.sequence, batch.chunks.values()):
            request.stop()
            return False
        self._dequeue(request)
        self.running[request] = None
        request.has_overtaken |= overtakes
        self._shares[request.caller] += 1
        if request.caller in self._waiting:
            self._waiting.move_to_end(request.caller)
        self._offloader.admit(request)
        return True

    def _start_borrowed(self, request: Request) -> None:
        if request.is_cancelled or request.sequence.row is None:
            return self.finish(request, ValueError("the sequence is closed"))
        held_by_requests = sum(len(other.sequence) for other in self.running if not other.is_borrowed)
        if request.slots_needed > self._kv.room + held_by_requests:  # waiting would not help
            with self._failing_alone(request):
                self._kv.require_room(request.slots_needed)
            return
        self._kv.require_room(request.slots_needed + self._kv.room - self.spare_slots)
        request.start()
        self.running[request] = None

    def _with_room(self, request: Request, edit: Callable[[Request], None]) -> None:
        while request in self.running:  # it may be preempted, for another's edit or for its own
            try:
                return edit(request)
            except ContextOverflowError:
                if not self._preempt_for_room():
                    raise

    def _preempt_for_fairness(self, heads: list[Request]) -> None:
        """Free a sequence and slots for each of these whose caller has far fewer running requests than another."""
        slots = 0
        for sequences, head in enumerate(heads, 1):
            slots += min(len(head.tokens), self._kv.context_length) + 1
            while self._kv.free_sequences < sequences or self.spare_slots - len(self.running) < slots:
                if max(self._shares.values(), default=0) <= self._shares[head.caller] + 1:
                    return
                self._preempt_for_room()

    def _preempt_for_room(self) -> bool:
        """Preempt the youngest request of the caller that has the most, if there is one."""
        requests = (request for request in reversed(self.running) if not request.is_borrowed)
        if victim := max(requests, key=lambda request: self._shares[request.caller], default=None):
            self._preempt(victim)
            self.preemptions += 1
        return victim is not None

    def _preempt(self, request: Request) -> None:
        self._remove(request)
        self._enqueue(request)
        self._waiting[request.caller].move_to_end(request, last=False)
        self._waiting.move_to_end(request.caller, last=False)

    def _enqueue(self, request: Request) -> None:
        self._waiting.setdefault(request.caller, OrderedDict())[request] = None
        self.num_waiting += 1

    def _dequeue(self, request: Request) -> None:
        if (queue := self._waiting.get(request.caller)) and request in queue:
            del queue[request]
            self.num_waiting -= 1
            if not queue:
                del self._waiting[request.caller]
        if request is self._blocked:
            self._blocked = None

    def _remove(self, request: Request) -> None:
        self._offloader.release(request, self._settled_length(request))
        request.stop()
        for batch in self.in_flight:
            batch.awaited.pop(request, None)
        if request in self.running and not request.is_borrowed:
            self._shares[request.caller] -= 1
            if not self._shares[request.caller]:
                del self._shares[request.caller]
        self.running.pop(request, None)
        self._dequeue(request)
        self._has_more_room, self._too_little = True, -math.inf
        if not (self.running or self._waiting):
            self._groups.clear()  # which may keep a request alive
        self._forget(request)

    def _settled_length(self, request: Request) -> int:
        """Return how many of a request's entries no step has yet to fill, or may yet fail to."""
        pending = (batch.rollback.get(request) for batch in self.in_flight if not batch.is_collected)
        return min([len(request.sequence), *(length for _, length, _ in filter(None, pending))])

    def _is_in_flight(self, request: Request) -> bool:
        return any(request in batch.awaited for batch in self.in_flight)

    @contextmanager
    def _failing_alone(self, request: Request) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a caller's callback may raise anything
            self.finish(request, error)
