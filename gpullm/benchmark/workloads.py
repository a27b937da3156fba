"""What is timed, and the steps that the engine makes of it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gpullm.engine.graphs import BUCKETS, MAX_OUTPUTS

MAX_SEQUENCES = MAX_OUTPUTS
"""More would take turns, and not be decoded together."""


class Step(NamedTuple):
    """What one step does in each sequence."""

    positions: range
    outputs: int


class Workload(NamedTuple):
    """Each sequence has `depth` tokens in its cache, and gets `tokens` more: at once in a prefill, else one by one."""

    kind: Literal["prefill", "decode"]
    tokens: int
    depth: int = 0
    sequences: int = 1  # only for decoding

    @property
    def prompt(self) -> int:
        return self.tokens if self.kind == "prefill" else 1

    def steps(self) -> list[Step]:
        end = self.depth + self.tokens
        if self.kind == "decode":
            return [Step(range(at, at + 1), 1) for at in range(self.depth, end)]
        chunks = (range(at, min(at + BUCKETS[-1], end)) for at in range(self.depth, end, BUCKETS[-1]))
        return [Step(chunk, int(chunk.stop == end)) for chunk in chunks]

    def __str__(self) -> str:
        company = f", {self.sequences} sequences" * (self.sequences > 1)
        return f"{self.kind} of {self.tokens}{company}" + f" at a depth of {self.depth}" * (self.depth > 0)


def room_for(workloads: Sequence[Workload]) -> dict[str, Any]:
    """The least that a model must be loaded with, as `LLM` names it. The last token picked needs a place too."""
    return {
        "context_length": max(one.depth + one.tokens + 1 for one in workloads),
        "cache_tokens": max(one.sequences * (one.depth + one.tokens + 1) for one in workloads),
        "max_sequences": max(one.sequences for one in workloads),
    }
