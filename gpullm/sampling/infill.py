"""The sampler for filling a gap in code: go on only while the model is sure how, and otherwise end."""

import functools

import numpy as np

from gpullm.sampling.candidates import Candidates, Stage, leading
from gpullm.tokenizers import Tokenizer

_SURE = 0.2


class GapFilling(Stage):
    """It has no state, so all requests share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._piece = functools.lru_cache(maxsize=1 << 16)(tokenizer.token_bytes)
        preferred = tokenizer.special_tokens.get("eot", tokenizer.eos_token)
        self._ends = np.array(sorted(tokenizer.end_tokens, key=lambda token: (token != preferred, token)), np.int32)

    def __call__(self, candidates: Candidates) -> Candidates:
        chances, are_ends = candidates.probabilities(), np.isin(candidates.tokens, self._ends)
        ending = chances[are_ends].sum()
        if 3 * len(chances) * ending > 1 - ending:
            return candidates.keep(are_ends)
        chances = self._pooled(candidates, chances)
        are_sure = ~are_ends & (chances >= _SURE)
        if count := np.count_nonzero(are_sure):
            fair_share = chances[are_sure | are_ends].sum() / (count + 1)
            return candidates.keep((are_sure & (chances >= fair_share)) | (are_ends & (chances > 0)))
        if len(allowed := self._ends[candidates.initial[self._ends] > -np.inf]):
            return Candidates(allowed[:1], np.ones(1, np.float32), candidates.initial)
        return candidates.keep(leading(chances, 1))

    def _pooled(self, candidates: Candidates, chances: np.ndarray) -> np.ndarray:
        """Where one token's text begins another's, the likelier takes the chance of both. The likeliest meet first."""
        possible = np.flatnonzero(chances)
        ranked = possible[np.argsort(-candidates.logits[possible], kind="stable")]
        pieces = [self._piece(token) for token in candidates.tokens[ranked].tolist()]
        longer: dict[bytes, list[int]] = {piece: [] for piece in pieces}
        for rank, piece in enumerate(pieces):
            for length in range(1, len(piece) + 1):
                if (start := piece[:length]) in longer:
                    longer[start].append(rank)
        shares = chances[ranked].tolist()
        for rank, piece in enumerate(pieces):
            for rival in longer[piece]:
                if rival != rank and shares[rank] and shares[rival]:
                    both = shares[rank] + shares[rival]
                    shares[rank], shares[rival] = (both, 0.0) if shares[rank] >= shares[rival] else (0.0, both)
        pooled = np.zeros_like(chances)
        pooled[ranked] = shares
        return pooled
