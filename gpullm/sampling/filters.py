"""The samplers, with llama.cpp's meanings. Each takes candidates and leaves at least one; none sorts them all."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Candidates(NamedTuple):
    """In no particular order."""

    tokens: np.ndarray
    logits: np.ndarray

    def keep(self, chosen: np.ndarray) -> "Candidates":
        return Candidates(self.tokens[chosen], self.logits[chosen])

    def best(self, count: int) -> "Candidates":
        """The likeliest, in order. Of equals, the earlier goes first."""
        # Partitioning values is several times quicker than partitioning indexes.
        threshold = np.partition(self.logits, -count)[-count] if count < len(self.logits) else -math.inf
        close = np.flatnonzero(self.logits >= threshold)
        return self.keep(close[np.argsort(-self.logits[close], kind="stable")[:count]])

    def weights(self) -> np.ndarray:
        """Proportional to the probabilities, with 1 for the likeliest."""
        return np.exp(self.logits - self.logits.max(), dtype=np.float64)


@dataclass(frozen=True)
class TopK:
    count: int

    def __call__(self, candidates: Candidates) -> Candidates:
        return candidates.best(self.count) if 0 < self.count < len(candidates.tokens) else candidates


@dataclass(frozen=True)
class TopP:
    mass: float

    def __call__(self, candidates: Candidates) -> Candidates:
        if self.mass >= 1:
            return candidates
        wanted, count = self.mass * candidates.weights().sum(), 64
        while True:
            best = candidates.best(count)
            sums = np.cumsum(best.weights())
            if sums[-1] >= wanted or count >= len(candidates.tokens):
                return best.keep(np.arange(min(len(sums), np.searchsorted(sums, wanted) + 1)))
            count *= 16


@dataclass(frozen=True)
class MinP:
    ratio: float

    def __call__(self, candidates: Candidates) -> Candidates:
        if self.ratio <= 0:
            return candidates
        return candidates.keep(candidates.logits >= candidates.logits.max() + math.log(min(self.ratio, 1)))


@dataclass(frozen=True)
class Temperature:
    divisor: float

    def __call__(self, candidates: Candidates) -> Candidates:
        with np.errstate(over="ignore"):  # a tiny divisor sends all but the best to minus infinity, as it should
            return candidates._replace(logits=(candidates.logits - candidates.logits.max()) / np.float64(self.divisor))
