"""The bookkeeping of the KV cache. It says what a device must do, and does none of it."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from gpullm.errors import ContextOverflowError, UnsupportedError
from gpullm.kv_cache.groups import GROUPS, REUSE_CHECKPOINT, CacheGroup, SlidingWindowGroup
from gpullm.kv_cache.images import positions_after
from gpullm.kv_cache.metadata import BatchMetadata, causal_metadata
from gpullm.kv_cache.pool import SlotPool
from gpullm.kv_cache.prefix_cache import Prefix, PrefixCache
from gpullm.kv_cache.sequence import VECTOR, Move, ScheduledChunk, SequenceState
from gpullm.kv_cache.spec import FULL, CacheSpec

MAX_POSITION = 2**24  # that an edit may give; rotary angles are float32, which has no more whole numbers

TOKENS_WORTH_A_WAIT = 8
"""A request waits a step for a prefix that another is computing, if that saves so many tokens."""

_EVICTABLE_CONTEXTS_ON_HOST = 2


class KVCacheManager:
    """Allocates KV cache slots to sequences, shares them through the prefix cache, and keeps the cache groups in step.

    A slot is free, referenced by one sequence or several, or evictable: kept only in case its prefix comes again. A
    method that raises has changed nothing.
    """

    def __init__(
        self,
        sizes: Mapping[CacheSpec, int],
        *,
        context_length: int,
        max_sequences: int,
        batch_tokens: int,
        draft_states: int = 0,
        is_on_host: bool = False,
        learned_positions: int | None = None,
    ) -> None:
        """Make empty pools. `sizes` has each cache group's slots, and the full one's even if no layer is in it.

        Of the recurrent states, `draft_states` are reserved for draft tokens.
        The host pays for a page only once it is used, so with `is_on_host` old prefixes fill only a part of the pools.
        """
        self.context_length, self.max_sequences = context_length, max_sequences
        self._learned_positions = learned_positions
        self.pool = SlotPool(sizes[FULL])
        self.groups: list[CacheGroup] = [
            GROUPS[spec.kind](spec, size, batch_tokens, draft_states, is_on_host=is_on_host)
            for spec, size in sizes.items()
            if spec != FULL
        ]
        self._ref_counts = array("i", [0]) * self.pool.size
        self._prefix_cache = PrefixCache()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the next to go is first
        self._max_evictable = _EVICTABLE_CONTEXTS_ON_HOST * context_length if is_on_host else self.pool.size
        self._free_rows = list(reversed(range(max_sequences)))
        self._before_loss: Callable[[CacheSpec, int], None] = lambda spec, slot: None

    @property
    def room(self) -> int:
        """The number of slots that are free or evictable."""
        return self.pool.free_count + len(self._evictable)

    @property
    def free_sequences(self) -> int:
        """The number of sequences that can still be opened."""
        return len(self._free_rows)

    def watch(self, before_loss: Callable[[CacheSpec, int], None]) -> None:
        """Have a function called with a group and a token's slot, before that group's row for it is lost or changed."""
        self._before_loss = before_loss
        for group in self.groups:
            group.before_loss = before_loss

    def own_slots(self, spec: CacheSpec, slots: Sequence[int]) -> list[int] | None:
        """Return where a group keeps its rows for these tokens' slots, or None unless it has them all."""
        if spec == FULL:
            return list(slots)
        attached = self.group(spec).attached
        return [attached[slot] for slot in slots] if all(slot in attached for slot in slots) else None

    def group(self, spec: CacheSpec) -> CacheGroup:
        """Return a sliding-window or recurrent group."""
        return next(group for group in self.groups if group.spec == spec)

    def room_for_drafts(self, sequences: int) -> int:
        """Return how many draft tokens a step of so many sequences may have."""
        limits = (group.room_for_drafts(sequences) for group in self.groups)
        return min([self.room, *(limit for limit in limits if limit is not None)])

    def is_shared(self, slot: int) -> bool:
        """Return whether more than one sequence references a slot."""
        return self._ref_counts[slot] > 1

    def is_cached(self, slot: int) -> bool:
        """Return whether the prefix cache has a slot."""
        return slot in self._prefix_cache

    def require_room(self, count: int) -> None:
        """Raise a `ContextOverflowError` unless so many slots are free or evictable."""
        if count > self.room:
            raise ContextOverflowError(
                f"the cache has room for {self.room} more of its {self.pool.size} tokens, not {count}; "
                "close a sequence, or raise cache_tokens"
            )

    def require_context(self, length: int) -> None:
        """Raise a `ContextOverflowError` if a sequence of this length would exceed the context."""
        if length > self.context_length:
            raise ContextOverflowError(f"{length} tokens do not fit in the context of {self.context_length}")

    def resumable(self, sequence: SequenceState, length: int) -> int:
        """Return the longest length up to this that every group can resume from. What follows must be recomputed."""
        while (agreed := min((one.resumable(sequence, length).stop for one in self.groups), default=length)) < length:
            length = agreed
        return length

    def is_at(self, sequence: SequenceState, length: int) -> bool:
        """Return whether a sequence references all that it needs to go on from this length."""
        return all(sequence.views[group.spec].held.stop == length for group in self.groups)

    def require_rewind(self, sequence: SequenceState, length: int) -> None:
        """Raise if a sequence could not go on from this length, even by recomputing."""
        if 0 < length <= sequence.encoder_length:
            raise UnsupportedError(
                f"the first {sequence.encoder_length + 1} tokens are the encoder's input and the decoder's start; "
                "remove all of them, or none"
            )
        if VECTOR in sequence.tokens[self.resumable(sequence, length) : length]:
            raise UnsupportedError(
                f"the model has not kept its state after {length} tokens, and cannot compute that again from embeddings"
            )

    def open(self, sequence: SequenceState, scope: Prefix | None = None) -> None:
        """Give a sequence a row of the slot table. Until it is edited, it shares prefixes with those of its scope."""
        if not self._free_rows:
            raise ContextOverflowError(
                f"all {self.max_sequences} sequences are in use; close one, or raise max_sequences"
            )
        sequence.row, sequence.prefix, sequence.prefix_length = self._free_rows.pop(), scope, 0
        sequence.checkpoints, sequence.reuse_checkpoints, sequence.missed = set(), set(), None

    def close(self, sequence: SequenceState) -> None:
        """Free a sequence's row, and leave its tokens in the prefix cache."""
        if sequence.row is None:
            return
        self.cache_prefix(sequence)
        # The next turn starts here. One that was turned away before its first step has shown nothing.
        if sequence.prefix is not None and sequence.uploaded:
            self._keep_checkpoint(sequence)
        self.truncate(sequence, 0)
        self._free_rows.append(sequence.row)
        sequence.row = None

    def fork(self, source: SequenceState, copy: SequenceState) -> None:
        """Open `copy` with the entries of `source`, and share their slots."""
        self.open(copy)
        self._reference(source.slots)
        copy.slots, copy.tokens, copy.positions = list(source.slots), list(source.tokens), list(source.positions)
        copy.encoder_length, copy.is_long = source.encoder_length, source.is_long
        copy.edited_from, copy.is_foreign = source.edited_from, source.is_foreign
        for group in self.groups:
            copy.views[group.spec] = replace(view := source.views[group.spec], held=range(0), uploaded=0)
            group.hold(copy, view.held)

    def match_prefix(self, scope: Prefix, tokens: Iterable[int]) -> Iterator[tuple[Prefix, int]]:
        """Yield the name and the slot of each of the first tokens that the prefix cache has."""
        for token in tokens:
            if not (found := self._prefix_cache.find(scope, token)):
                return
            scope = found[0]
            yield found

    def reuse_prefix(self, sequence: SequenceState, tokens: Sequence[int], *, encoder_length: int = 0) -> None:
        """Give an empty sequence the longest cached prefix that it can resume from, with all of an encoder's input."""
        matched = list(self.match_prefix(sequence.prefix, tokens))
        sequence.slots, sequence.tokens = [slot for _, slot in matched], list(tokens[: len(matched)])
        sequence.positions, sequence.encoder_length = list(positions_after(-1, sequence.tokens)), encoder_length
        length = self.resumable(sequence, len(sequence)) if len(sequence) >= encoder_length else 0
        if length < len(sequence):
            # Where two sequences have parted, a third is likely to.
            sequence.reuse_checkpoints.add(len(sequence))
            sequence.missed = len(sequence), sequence.slots[-1]
        del sequence.slots[length:], sequence.tokens[length:], sequence.positions[length:]
        self._reference(sequence.slots)
        sequence.prefix, sequence.prefix_length = matched[length - 1][0] if length else sequence.prefix, length
        self.rewind(sequence, length)

    def reuse_more(self, sequence: SequenceState, tokens: Iterable[int]) -> None:
        """Extend a sequence by as many of these tokens as the prefix cache has, even if it cannot resume there."""
        for token in tokens:
            if not (found := self._prefix_cache.find(sequence.prefix, token)):
                return
            sequence.prefix, slot = found
            self._reference([slot])
            sequence.positions += positions_after(sequence.positions[-1] if sequence.slots else -1, [token])
            sequence.slots.append(slot)
            sequence.tokens.append(token)
            sequence.prefix_length += 1

    def request_checkpoint(self, sequence: SequenceState, chunks: Iterable[ScheduledChunk]) -> bool:
        """Ask the coming step for a checkpoint that `reuse_prefix` missed. Return whether it is worth waiting for."""
        length, slot = sequence.missed or (0, None)
        for chunk in chunks if length >= len(sequence) + TOKENS_WORTH_A_WAIT else ():
            if length - 1 in chunk.entries and chunk.sequence.slots[length - 1] == slot:
                chunk.sequence.reuse_checkpoints.add(length)
                return True
        return False

    def extend(self, sequence: SequenceState, tokens: Sequence[int], positions: Sequence[int] | None = None) -> None:
        """Give slots to tokens, whose positions follow the last one by default. The caller must fill those slots."""
        last, last_slot = (sequence.positions[-1], sequence.slots[-1]) if sequence.slots else (-1, None)
        positions = positions_after(last, tokens) if positions is None else positions
        self.require_context(len(sequence) + len(tokens))
        if self._learned_positions and positions and positions[-1] >= self._learned_positions:
            raise ContextOverflowError(f"the model has learned {self._learned_positions} positions, and no more")
        self.require_room(len(tokens))
        sequence.slots += self._allocate(len(tokens), last_slot)
        sequence.tokens += tokens
        sequence.positions += positions

    @contextmanager
    def stepping(self, chunks: Sequence[ScheduledChunk]) -> Iterator[BatchMetadata]:
        """Yield the metadata of the step that computes these chunks. The step is launched within the block."""
        batch = causal_metadata(chunks, self.context_length)
        with ExitStack() as stack:
            for group in self.groups:
                batch.groups[group.spec] = stack.enter_context(group.stepping(chunks, batch))
            yield batch

    def drafting(self, chunks: Sequence[ScheduledChunk], *, stores_keys: bool) -> BatchMetadata:
        """Return the metadata of a draft head's step, with one token for each sequence. No sequence moves on.

        A head that `stores_keys` has them in the full group. Any other attends to the model's, before its token.
        """
        batch = causal_metadata(chunks, self.context_length)
        if not stores_keys:
            batch.groups.update(
                {x.spec: x.reading(chunks, batch) for x in self.groups if isinstance(x, SlidingWindowGroup)}
            )
            for group in batch.groups.values():
                group.spans[:, 1] -= 1
        return batch

    def cache_prefix(self, sequence: SequenceState) -> None:
        """Insert a sequence's new tokens into the prefix cache.

        That may be done before the step that fills their slots, since each layer writes before it attends.
        """
        if sequence.prefix is None:
            return
        sequence.prefix = self._insert(sequence, sequence.prefix, range(sequence.prefix_length, len(sequence)))
        sequence.prefix_length = len(sequence)

    def cache_unedited(self, sequence: SequenceState, scope: Prefix) -> None:
        """Insert the unedited start of a caller's sequence into the prefix cache. What it adds later stays out."""
        self._insert(sequence, scope, range(length := sequence.unedited_length))
        if length == len(sequence):
            self._keep_checkpoint(sequence)

    def rewind(self, sequence: SequenceState, length: int) -> int:
        """Reference what it takes to go on from the `resumable` length, and return that. Later entries stay."""
        length = self.resumable(sequence, min(length, len(sequence)))
        for group in self.groups:
            group.hold(sequence, group.resumable(sequence, length))
        return length

    def truncate(self, sequence: SequenceState, length: int) -> None:
        """Remove the entries after this length. What is left may be longer than is `resumable`."""
        for view in sequence.views.values():
            if length <= view.horizon:
                view.horizon = 0
        if length < sequence.encoder_length:
            sequence.encoder_length = 0
        if sequence.edited_from is not None and length <= sequence.edited_from:
            sequence.edited_from = None
        sequence.is_foreign &= length > 0
        self.rewind(sequence, length)
        self._release(sequence.slots[length:])
        del sequence.slots[length:], sequence.tokens[length:], sequence.positions[length:]
        sequence.uploaded = min(sequence.uploaded, length)
        if length < sequence.prefix_length:
            sequence.prefix = None

    def retract(self, sequence: SequenceState, length: int) -> None:
        """Truncate after a step that failed, which may have filled neither the later slots nor the slot tables."""
        for slot in sequence.slots[length:]:
            self._prefix_cache.remove(slot)
        self.truncate(sequence, length)
        sequence.prefix, sequence.uploaded = None, 0
        for view in sequence.views.values():
            view.uploaded = 0

    def rearrange(
        self, sequence: SequenceState, places: Sequence[int | None], *, owned: range = range(0)
    ) -> dict[CacheSpec, list[Move]]:
        """Give each entry a new position, or with None remove it. Return each group's moves, for the caller to make.

        An entry that moves gets a slot of its own first, and so do the `owned` ones.
        """
        kept = [(place, at) for at, place in enumerate(places) if place is not None]
        kept.sort()
        slots = list(sequence.slots)
        changed = [(place, at) for place, at in kept if place != sequence.positions[at] or at in owned]
        for place, at in changed:
            if not 0 <= place <= max(MAX_POSITION, sequence.positions[at]):
                raise ValueError(f"a position would become {place}, and they must be from 0 to {MAX_POSITION}")
        shared = [at for _, at in changed if self.is_shared(slots[at])]
        removed = [slot for slot, place in zip(slots, places, strict=True) if place is None]
        self.require_room(len(shared) - sum(not self.is_shared(slot) for slot in removed))

        for spec in (FULL, *(group.spec for group in self.groups)):
            for _, at in changed:
                self._before_loss(spec, slots[at])
        edits = {group: group.begin_edit(sequence, (at for _, at in kept)) for group in self.groups}
        self._release(removed)
        for at, copy in zip(shared, self._allocate(len(shared), None), strict=True):
            self._ref_counts[slots[at]] -= 1
            slots[at] = copy
        moves = [Move(sequence.slots[at], slots[at], place - sequence.positions[at]) for place, at in changed]
        for move in moves:
            self._prefix_cache.remove(move.target)
        unchanged = [*(entry == (sequence.positions[at], at) for at, entry in enumerate(kept)), False].index(False)
        sequence.slots, sequence.tokens = [slots[at] for _, at in kept], [sequence.tokens[at] for _, at in kept]
        sequence.positions = [place for place, _ in kept]
        sequence.prefix, sequence.uploaded = None, 0
        moves = [move for move in moves if move.distance or move.source != move.target]
        own_moves = {group.spec: group.end_edit(sequence, held, moves) for group, held in edits.items()}
        sequence.mark_edited(unchanged)
        return {FULL: moves} | own_moves

    def _insert(self, sequence: SequenceState, prefix: Prefix, entries: range) -> Prefix:
        for at in entries:
            token, slot = int(sequence.tokens[at]), sequence.slots[at]  # an `ImageToken` would keep its image alive
            prefix, displaced = self._prefix_cache.insert(prefix, token, slot)
            if displaced is not None and displaced in self._evictable:
                self._evict(displaced)
        return prefix

    def _keep_checkpoint(self, sequence: SequenceState) -> None:
        for group in self.groups:
            held = sequence.views[group.spec].held
            group.keep(sequence.slots[held.start : held.stop], REUSE_CHECKPOINT)

    def _allocate(self, count: int, after: int | None) -> list[int]:
        while self.pool.free_count < count:
            self._evict(next(iter(self._evictable)))
        slots = self.pool.allocate(count, after)
        self._reference(slots)
        return slots

    def _reference(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._ref_counts[slot] += 1
            self._evictable.pop(slot, None)

    def _release(self, slots: Sequence[int]) -> None:
        # From the end, so that a prefix is evicted after all that follows it.
        for slot in reversed(slots):
            self._ref_counts[slot] -= 1
            if self._ref_counts[slot]:
                continue
            if slot in self._prefix_cache:
                self._evictable[slot] = None
            else:
                self._free(slot)
        while len(self._evictable) > self._max_evictable:
            self._evict(next(iter(self._evictable)))

    def _evict(self, slot: int) -> None:
        del self._evictable[slot]
        self._prefix_cache.remove(slot)
        self._free(slot)

    def _free(self, slot: int) -> None:
        self._before_loss(FULL, slot)
        for group in self.groups:
            group.evict(slot)
        self.pool.free(slot)
