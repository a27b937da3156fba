"""Context shift and self-extend: the edits of a sequence that outgrows the context, or the trained positions.

Edits fall at lengths that do not depend on how the tokens were cut into steps. A request that lost its sequence
therefore gets the same one back by running its tokens again.
"""

from dataclasses import dataclass

from gpullm.kv_cache import SequenceState


@dataclass(frozen=True)
class FixedContext:
    """A context that is never edited."""

    context_length: int

    def room(self, length: int) -> int:
        """Return how many tokens may follow so many, before the next edit or the end."""
        return self.context_length - length

    def places(self, sequence: SequenceState) -> list[int | None] | None:
        """Return the edit that is due before another token is added, as `KVCacheManager.rearrange` takes it."""
        return None


@dataclass(frozen=True)
class ContextShift(FixedContext):
    """A full context loses the older half of what follows its first `keep` tokens, and the rest closes the gap."""

    keep: int

    def places(self, sequence: SequenceState) -> list[int | None] | None:
        if len(sequence) < self.context_length:
            return None
        positions, dropped = sequence.positions, (len(sequence) - self.keep) // 2
        gap = positions[self.keep + dropped] - positions[self.keep]
        return [*positions[: self.keep], *[None] * dropped, *(at - gap for at in positions[self.keep + dropped :])]


@dataclass(frozen=True)
class SelfExtend(FixedContext):
    """Self-extend, by which `factor` neighbours share a position in each finished run of `width` tokens."""

    factor: int
    width: int

    def room(self, length: int) -> int:
        return min(super().room(length), self.width - length % self.width)

    def places(self, sequence: SequenceState) -> list[int | None] | None:
        grouped = len(sequence) // self.width * self.width
        if not grouped or sequence.positions[grouped - 1] == (grouped - 1) // self.factor:
            return None
        return [*self._layout(len(sequence), grouped)]

    def could_have_left(self, positions: list[int]) -> bool:
        """Return whether these positions are its own. An edit would overwrite any that a caller has chosen."""
        saved = len(positions) - 1 - positions[-1] if positions else 0
        grouped = saved * self.factor // (self.factor - 1)
        return grouped >= 0 and grouped % self.width == 0 and positions == self._layout(len(positions), grouped)

    def _layout(self, length: int, grouped: int) -> list[int]:
        saved = grouped - grouped // self.factor
        return [at // self.factor if at < grouped else at - saved for at in range(length)]
