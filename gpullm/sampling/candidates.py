"""The tokens that can still be sampled, and the random numbers that choose among them."""

import functools
import hashlib
from typing import NamedTuple

import numpy as np

HUGE = 1e30
"""Larger than any real logit, with room left to compute in float32."""

_COLUMNS = 2048


class Candidates(NamedTuple):
    """The tokens that remain in a chain of samplers, in order of id.

    A banned token may stay among them at minus infinity, and then counts, as in llama.cpp.
    """

    tokens: np.ndarray
    logits: np.ndarray
    initial: np.ndarray  # the logits that the chain began with, which tell what is banned

    @classmethod
    def of_vocabulary(cls, logits: np.ndarray) -> "Candidates":
        """Return every token of the vocabulary as a candidate."""
        return cls(_all_tokens(len(logits)), logits, logits)

    def keep(self, chosen: np.ndarray) -> "Candidates":
        """Return the candidates that a mask, or an array of ascending positions, selects."""
        return Candidates(self.tokens[chosen], self.logits[chosen], self.initial)

    def top(self, count: int) -> "Candidates":
        """Return the `count` likeliest candidates."""
        return self.keep(top_indices(self.logits, count)) if count < len(self.tokens) else self

    def with_logits(self, logits: np.ndarray) -> "Candidates":
        """Return the same tokens with other logits."""
        return Candidates(self.tokens, logits, self.initial)

    def find(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
        """Return the positions of those int32 `tokens` that are candidates, and their index into `tokens`."""
        if len(self.tokens) == len(self.initial):
            return tokens, slice(None)
        positions = np.minimum(self.tokens.searchsorted(tokens), len(self.tokens) - 1)
        are_here = self.tokens[positions] == tokens
        return positions[are_here], are_here

    def weights(self) -> np.ndarray:
        """Return unnormalized probabilities, with 1 for the likeliest token."""
        return np.exp(self.logits - self.logits.max())

    def probabilities(self) -> np.ndarray:
        """Return the softmax of the logits."""
        weights = self.weights()
        return weights / weights.sum(dtype=np.float64)

    def sample(self, draw: float) -> int:
        """Return the first token whose cumulative probability exceeds `draw`."""
        sums = self.weights().cumsum(dtype=np.float64)
        return int(self.tokens[sums.searchsorted(draw * sums[-1], side="right")])


class RandomStream:
    """A counter-based random generator, which can be read ahead.

    The n-th number is a hash of the name, the seed and n. Its 24 bits fit a float32 exactly.
    """

    def __init__(self, name: bytes, seed: int) -> None:
        self._key, self._position = b"%s %x " % (name, seed), 0

    def peek(self, ahead: int = 0) -> float:
        """Return the number in [0, 1) that is `ahead` places after the current one."""
        digest = hashlib.blake2s(self._key + b"%d" % (self._position + ahead), digest_size=3).digest()
        return int.from_bytes(digest) / 2**24

    def advance(self) -> None:
        """Move on to the next number."""
        self._position += 1


def top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the ascending positions of the `count` largest values. Of equal values, the earlier counts as larger."""
    if count >= len(values):
        return np.arange(len(values))
    if len(values) < 4 * _COLUMNS or count > _COLUMNS // 2:
        return _top_by_partition(values, count)
    # Seen as a table, `count` columns reach this floor, so the answer lies at or above it, and little else does.
    maxima = values[: len(values) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
    floor = np.partition(maxima, -count)[-count]
    if floor > -np.inf:
        close = np.flatnonzero(values >= floor)
    else:  # nearly all are banned, and so many equal values would make a partition very slow
        are_close = values > floor
        are_close[:count] = True
        close = np.flatnonzero(are_close)
    return close[_top_by_partition(values[close], count)]


def _top_by_partition(values: np.ndarray, count: int) -> np.ndarray:
    # Partitioning values is several times quicker than partitioning indexes.
    last = np.partition(values, -count)[-count]
    chosen = np.flatnonzero(values >= last)
    if surplus := len(chosen) - count:
        return np.delete(chosen, np.flatnonzero(values[chosen] == last)[-surplus:])
    return chosen


@functools.lru_cache(maxsize=8)
def _all_tokens(count: int) -> np.ndarray:
    tokens = np.arange(count, dtype=np.int32)
    tokens.flags.writeable = False
    return tokens
