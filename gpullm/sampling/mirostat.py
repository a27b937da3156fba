"""Mirostat, which truncates the candidates under feedback to hold the text's mean surprise at a target."""

import math

import numpy as np

from gpullm.sampling.candidates import Candidates
from gpullm.sampling.stages import Stage, StageInputs

_FITTED_TOKENS = 100


class Mirostat(Stage):
    """The feedback loop of both versions. It is always the last stage, and measures surprise in bits."""

    def __init__(self, inputs: StageInputs) -> None:
        super().__init__(inputs)
        self._mu = 2 * self.settings.mirostat_tau  # the maximum surprise
        self._last_candidates: Candidates | None = None

    def __call__(self, candidates: Candidates) -> Candidates:
        self._last_candidates = self._truncate(candidates)
        return self._last_candidates

    def accept(self, token: int) -> None:
        """Update mu from the token's surprise. A forced token, not sampled from the last candidates, is ignored."""
        last, self._last_candidates = self._last_candidates, None
        if last is not None and (probability := last.probabilities()[last.tokens == token].sum()):
            self._mu += self.settings.mirostat_eta * (self.settings.mirostat_tau + math.log2(probability))

    def _truncate(self, candidates: Candidates) -> Candidates:
        raise NotImplementedError


class MirostatV1(Mirostat):
    """Fits Zipf's law to the likeliest tokens, and keeps as many as give a surprise of mu under that law."""

    def _truncate(self, candidates: Candidates) -> Candidates:
        logits = candidates.top(_FITTED_TOKENS).logits.astype(np.float64)
        drops = np.diff(np.sort(-logits[logits > -np.inf]))
        if not len(drops):
            return candidates.top(1)
        rank_steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
        exponent = float(drops @ rank_steps / (rank_steps @ rank_steps))
        # The integral of rank ** -exponent over the vocabulary, and its limit at an exponent of 1.
        log_size, excess = math.log(len(candidates.initial)), exponent - 1
        area = -math.expm1(-excess * log_size) / excess if excess else log_size
        log_count = (self._mu * math.log(2) - math.log(area)) / max(exponent, 1e-9)
        return candidates if log_count >= log_size else candidates.top(max(int(math.exp(log_count)), 1))


class MirostatV2(Mirostat):
    """Keeps the tokens whose surprise is at most mu."""

    def _truncate(self, candidates: Candidates) -> Candidates:
        log_total = candidates.logits.max() + np.log(candidates.weights().sum(dtype=np.float64))
        within = np.flatnonzero(candidates.logits >= log_total - self._mu * math.log(2))
        return candidates.keep(within) if len(within) else candidates.top(1)
