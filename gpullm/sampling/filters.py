"""The samplers that look only at the logits."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpullm.sampling.candidates import HUGE, Candidates, Stage, leading
from gpullm.sampling.stream import RandomStream


@dataclass
class TopK(Stage):
    count: int

    def __call__(self, candidates: Candidates) -> Candidates:
        return candidates.best(self.count)


@dataclass
class TopP(Stage):
    mass: float
    min_keep: int

    def __call__(self, candidates: Candidates) -> Candidates:
        count = _count_for_mass(candidates.logits, candidates.weights(), self.mass, "left")
        return candidates.best(max(count, self.min_keep))


@dataclass
class MinP(Stage):
    ratio: float
    min_keep: int

    def __call__(self, candidates: Candidates) -> Candidates:
        likely = np.flatnonzero(candidates.logits >= candidates.logits.max() + math.log(self.ratio))
        return candidates.keep(likely) if len(likely) >= self.min_keep else candidates.best(self.min_keep)


@dataclass
class Typical(Stage):
    """Prefers the tokens whose surprise is nearest to the expected one."""

    mass: float
    min_keep: int

    def __call__(self, candidates: Candidates) -> Candidates:
        weights, gaps = candidates.weights(), candidates.logits - np.float64(candidates.logits.max())
        # A surprise and the entropy both hold the softmax's normaliser, so their difference needs only the logits.
        nearness = -np.abs(gaps - _expectation(gaps, weights))
        count = _count_for_mass(nearness, weights, self.mass, "right")
        return candidates.keep(leading(nearness, max(count, self.min_keep)))


@dataclass
class TopNSigma(Stage):
    deviations: float

    def __call__(self, candidates: Candidates) -> Candidates:
        logits = candidates.logits
        spread = (logits if logits.min() > -np.inf else logits[logits > -np.inf]).std(dtype=np.float64)
        # The rest are banned and not dropped, because the dynamic temperature and infill count them.
        return candidates.with_logits(np.where(logits >= logits.max() - self.deviations * spread, logits, -np.inf))


@dataclass
class Xtc(Stage):
    """At times drops all the likely tokens but the least of them."""

    probability: float
    threshold: float
    min_keep: int
    coins: RandomStream

    def __call__(self, candidates: Candidates) -> Candidates:
        if self.coins.peek() >= self.probability:
            return candidates
        are_likely = (candidates.probabilities() >= self.threshold) & (candidates.logits > -np.inf)
        dropped = int(np.count_nonzero(are_likely)) - 1
        if dropped < 1 or len(are_likely) - dropped < self.min_keep:
            return candidates
        stay = np.ones_like(are_likely)
        stay[leading(candidates.logits, dropped)] = False
        return candidates.keep(stay)

    def accept(self, token: int) -> None:
        self.coins.advance()


class Temperature(Stage):
    def __init__(self, divisor: float) -> None:
        self.divisor = min(max(divisor, 1 / HUGE), HUGE)

    def __call__(self, candidates: Candidates) -> Candidates:
        return candidates.with_logits(candidates.logits / np.float64(self.divisor))


@dataclass
class DynamicTemperature(Stage):
    """Hotter the nearer that the candidates are to equally likely."""

    middle: float
    reach: float
    exponent: float

    def __call__(self, candidates: Candidates) -> Candidates:
        if len(candidates.tokens) == 1:
            return candidates
        weights, gaps = candidates.weights(), candidates.logits - candidates.logits.max()
        entropy = math.log(weights.sum(dtype=np.float64)) - _expectation(gaps, weights)
        heat = min(entropy / math.log(len(weights)), 1.0) ** self.exponent
        coldest, hottest = max(self.middle - self.reach, 0.0), self.middle + self.reach
        return Temperature(coldest + heat * (hottest - coldest))(candidates)


def _expectation(values: np.ndarray, weights: np.ndarray) -> float:
    """The floor keeps a banned token's minus infinity, which has no weight, from making a NaN."""
    return float((np.maximum(values, -HUGE) * weights).sum(dtype=np.float64) / weights.sum(dtype=np.float64))


def _count_for_mass(scores: np.ndarray, weights: np.ndarray, mass: float, side: Literal["left", "right"]) -> int:
    """How many of the highest scores it takes to reach ("left") or to pass ("right") this share of the weight."""
    wanted, count = mass * weights.sum(dtype=np.float64), 128
    while count < len(scores):
        front = leading(scores, count)
        if weights[front].sum(dtype=np.float64) > wanted:
            scores, weights = scores[front], weights[front]
            break
        count *= 8
    sums = weights[np.argsort(-scores)].cumsum(dtype=np.float64)
    return int(sums.searchsorted(wanted, side)) + 1
