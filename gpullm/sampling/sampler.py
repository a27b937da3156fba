"""One request's chain of samplers, and its random stream."""

from collections.abc import Callable, Collection

import numpy as np

from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.sampling.filters import Candidates, MinP, Temperature, TopK, TopP
from gpullm.sampling.params import SamplingParams


class Sampler:
    def __init__(self, params: SamplingParams, metadata: Metadata, end_tokens: Collection[int]) -> None:
        def setting(given: float | None, key: str, default: float) -> float:
            return metadata.real(f"general.sampling.{key}", default) if given is None else given

        temperature = setting(params.temperature, "temp", 0.8)
        self._is_greedy = temperature <= 0
        self._chain: list[Callable[[Candidates], Candidates]] = [
            TopK(int(setting(params.top_k, "top_k", 40))),
            TopP(setting(params.top_p, "top_p", 0.95)),
            MinP(setting(params.min_p, "min_p", 0.05)),
            Temperature(temperature),
        ]
        self._banned = list(end_tokens) if params.ignore_eos else []
        self._random = np.random.default_rng(params.seed)
        self._tokens = np.arange(0)

    def sample(self, logits: np.ndarray) -> int:
        """Pick a token. This may change `logits`."""
        logits[self._banned] = -np.inf
        best = int(logits.argmax())  # a NaN counts as the largest
        if not np.isfinite(logits[best]):
            raise ModelError(
                f"no token can be picked, since the best logit is {logits[best]}; the weights may be damaged"
            )
        if self._is_greedy:
            return best
        if len(self._tokens) != len(logits):
            self._tokens = np.arange(len(logits))
        candidates = Candidates(self._tokens, logits)
        for sampler in self._chain:
            candidates = sampler(candidates)
        sums = np.cumsum(candidates.weights())
        return int(candidates.tokens[np.searchsorted(sums, self._random.random() * sums[-1], side="right")])
