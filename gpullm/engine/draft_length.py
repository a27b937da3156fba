"""How many tokens to draft: a request's record of guesses, and what a longer draft costs."""

from collections.abc import Sequence
from typing import NamedTuple

from gpullm.graph import Tensor, ordered

_PRIOR_RATE, _PRIOR_GUESSES = 0.7, 2  # as if a new request had been right that often, in so many guesses
_FADE_PER_GUESS, _FADE_PER_IDLE_TOKEN = 0.97, 0.99
# Over a step of one token, for Qwen 3.5 0.8B at Q4_K_M on two cores of a Zen 3. More tokens are bound by arithmetic.
_CPU_STEP_TIMES, _CPU_TIME_PER_TOKEN = {1: 1, 2: 1.15, 3: 1.45, 4: 1.52}, 0.38


class DraftRecord:
    """How a request's drafts have fared. It counts tokens and never time, so a repeated request drafts alike."""

    def __init__(self) -> None:
        self.drafted = self.accepted = 0
        self.length = 3  # for a drafter of unknown cost: it grows while guesses are right, and shrinks when not
        self._hits = self._guesses = 0.0
        self._tokens = 0  # that the request had after its last draft

    def add(self, drafted: int, accepted: int, tokens: int) -> None:
        """Record a verified draft, after which the request has so many tokens."""
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
        self.length = min(self.length, drafted) + 2 if accepted == drafted else max(accepted + 1, self.length // 2)
        tested = min(drafted, accepted + 1)  # a guess after a wrong one says nothing
        fade = self._fade(tokens - accepted - 1) * _FADE_PER_GUESS**tested
        self._hits, self._guesses, self._tokens = self._hits * fade + accepted, self._guesses * fade + tested, tokens

    def hit_rate(self, tokens: int) -> float:
        """Return the chance that a guess is right if those before it are.

        While nothing is drafted the evidence fades, so a request that has stopped drafting tries again now and then.
        """
        fade = self._fade(tokens)
        return (self._hits * fade + _PRIOR_RATE * _PRIOR_GUESSES) / (self._guesses * fade + _PRIOR_GUESSES)

    def _fade(self, tokens: int) -> float:
        return _FADE_PER_IDLE_TOKEN ** max(0, tokens - self._tokens)


class WeightReads(NamedTuple):
    """The bytes of weights that one token reads in a graph, which is what a decode step's time goes to."""

    dense: int
    routed: int
    used_share: float  # of each layer's experts

    @classmethod
    def of(cls, outputs: Sequence[Tensor]) -> "WeightReads":
        matmuls = {node.input("matrix"): node for node in ordered(outputs) if node.definition.is_matmul}
        routed = {x: node.input("ids").width / x.shape[0] for x, node in matmuls.items() if "ids" in node.input_names}
        dense = sum(matrix.nbytes for matrix in matmuls if matrix not in routed)
        return cls(dense, round(sum(x.nbytes * share for x, share in routed.items())), max(routed.values(), default=1))

    @property
    def total(self) -> int:
        return self.dense + self.routed

    def cost(self, tokens: int, *, is_on_gpu: bool) -> float:
        """Return an estimate of the time of a step of so many tokens, as the bytes that could be read in it.

        The CPU's figures are measured, and a GPU's are chosen to fit reports of llama.cpp's gain on RTX cards.
        """
        arithmetic = 1 + 0.1 * (tokens - 1) if is_on_gpu else _CPU_STEP_TIMES.get(tokens, _CPU_TIME_PER_TOKEN * tokens)
        distinct_experts = (1 - (1 - self.used_share) ** tokens) / self.used_share
        return self.dense * arithmetic + self.routed * max(arithmetic, distinct_experts)


def expected_tokens(hit_rate: float, guesses: int) -> float:
    """Return how many tokens a step yields on average, with a draft of this length."""
    return sum(hit_rate**count for count in range(guesses + 1))
