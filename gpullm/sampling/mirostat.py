"""Mirostat: a cut-off that feedback moves, to hold the text's mean surprise at a target."""

import math

import numpy as np

from gpullm.sampling.candidates import Candidates, Stage

_FITTED_TOKENS = 100


class Mirostat(Stage):
    """It ends the chain. Surprises are in bits."""

    def __init__(self, target: float, rate: float) -> None:
        self._target, self._rate, self._ceiling = target, rate, 2 * target
        self._offered: Candidates | None = None

    def __call__(self, candidates: Candidates) -> Candidates:
        self._offered = self._cut(candidates)
        return self._offered

    def accept(self, token: int) -> None:
        """A token that was forced, and not picked from what this offered, teaches it nothing."""
        offered, self._offered = self._offered, None
        if offered is not None and (chance := offered.probabilities()[offered.tokens == token].sum()):
            self._ceiling += self._rate * (self._target + math.log2(chance))

    def _cut(self, candidates: Candidates) -> Candidates:
        raise NotImplementedError


class MirostatOne(Mirostat):
    """Fits Zipf's law to the likeliest tokens, and keeps as many as would give the ceiling under that law."""

    def _cut(self, candidates: Candidates) -> Candidates:
        logits = candidates.best(_FITTED_TOKENS).logits.astype(np.float64)
        drops = np.diff(np.sort(-logits[logits > -np.inf]))
        if not len(drops):
            return candidates.best(1)
        rank_steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
        exponent = float(drops @ rank_steps / (rank_steps @ rank_steps))
        # The integral of rank ** -exponent over the vocabulary, and its limit at an exponent of 1.
        log_size, excess = math.log(len(candidates.initial)), exponent - 1
        area = -math.expm1(-excess * log_size) / excess if excess else log_size
        log_count = (self._ceiling * math.log(2) - math.log(area)) / max(exponent, 1e-9)
        return candidates if log_count >= log_size else candidates.best(max(int(math.exp(log_count)), 1))


class MirostatTwo(Mirostat):
    """Keeps the tokens whose surprise is within the ceiling."""

    def _cut(self, candidates: Candidates) -> Candidates:
        log_total = candidates.logits.max() + np.log(candidates.weights().sum(dtype=np.float64))
        within = np.flatnonzero(candidates.logits >= log_total - self._ceiling * math.log(2))
        return candidates.keep(within) if len(within) else candidates.best(1)
