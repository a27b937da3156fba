"""The tokens that can still be picked, and what every sampler does to them."""

import functools
from typing import NamedTuple

import numpy as np

HUGE = 1e30
"""Larger than any real logit, with room left to compute in float32."""

_COLUMNS = 2048


class Candidates(NamedTuple):
    """In order of id. A banned token may stay among them at minus infinity, and then counts, as in llama.cpp."""

    tokens: np.ndarray
    logits: np.ndarray
    initial: np.ndarray  # the logits that the chain began with, which tell what is banned

    @classmethod
    def of_vocabulary(cls, logits: np.ndarray) -> "Candidates":
        return cls(_every_token(len(logits)), logits, logits)

    def keep(self, chosen: np.ndarray) -> "Candidates":
        """By a mask, or by ascending positions."""
        return Candidates(self.tokens[chosen], self.logits[chosen], self.initial)

    def best(self, count: int) -> "Candidates":
        return self.keep(leading(self.logits, count)) if count < len(self.tokens) else self

    def with_logits(self, logits: np.ndarray) -> "Candidates":
        return Candidates(self.tokens, logits, self.initial)

    def find(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
        """The positions of those int32 `tokens` that are candidates, and an index that selects them from `tokens`."""
        if len(self.tokens) == len(self.initial):
            return tokens, slice(None)
        positions = np.minimum(self.tokens.searchsorted(tokens), len(self.tokens) - 1)
        are_here = self.tokens[positions] == tokens
        return positions[are_here], are_here

    def weights(self) -> np.ndarray:
        """Proportional to the probabilities, with 1 for the likeliest."""
        return np.exp(self.logits - self.logits.max())

    def probabilities(self) -> np.ndarray:
        weights = self.weights()
        return weights / weights.sum(dtype=np.float64)

    def pick(self, draw: float) -> int:
        sums = self.weights().cumsum(dtype=np.float64)
        return int(self.tokens[sums.searchsorted(draw * sums[-1], side="right")])


class Stage:
    """One sampler of a request's chain."""

    def __call__(self, candidates: Candidates) -> Candidates:
        """Leaves at least one candidate that is not banned. It may change their logits in place."""
        raise NotImplementedError

    def accept(self, token: int) -> None:
        """Learn which token came next."""


def leading(values: np.ndarray, count: int) -> np.ndarray:
    """The ascending positions of the `count` largest values. Of equals, the earlier counts as larger."""
    if count >= len(values):
        return np.arange(len(values))
    if len(values) < 4 * _COLUMNS or count > _COLUMNS // 2:
        return _leading_by_partition(values, count)
    # Seen as a table, `count` columns reach this floor, so the answer lies at or above it, and little else does.
    maxima = values[: len(values) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
    floor = np.partition(maxima, -count)[-count]
    if floor > -np.inf:
        close = np.flatnonzero(values >= floor)
    else:  # nearly all are banned, and so many equal values would make a partition very slow
        are_close = values > floor
        are_close[:count] = True
        close = np.flatnonzero(are_close)
    return close[_leading_by_partition(values[close], count)]


def _leading_by_partition(values: np.ndarray, count: int) -> np.ndarray:
    # Partitioning values is several times quicker than partitioning indexes.
    last = np.partition(values, -count)[-count]
    chosen = np.flatnonzero(values >= last)
    if surplus := len(chosen) - count:
        return np.delete(chosen, np.flatnonzero(values[chosen] == last)[-surplus:])
    return chosen


@functools.lru_cache(maxsize=8)
def _every_token(count: int) -> np.ndarray:
    tokens = np.arange(count, dtype=np.int32)
    tokens.flags.writeable = False
    return tokens
