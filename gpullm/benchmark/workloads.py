"""What is timed, and the steps that the engine makes of it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gpullm.engine.batch import MAX_OUTPUTS

MAX_SEQUENCES = MAX_OUTPUTS
"""The most sequences of a workload. More would take turns, and not be decoded together."""


class WorkloadStep(NamedTuple):
    """What one step does in each sequence."""

    positions: range
    outputs: int


class Workload(NamedTuple):
    """A prefill or a decode of `tokens` tokens, in sequences that each have `depth` tokens in their KV cache."""

    kind: Literal["prefill", "decode"]
    tokens: int
    depth: int = 0
    sequences: int = 1  # only for decoding

    @property
    def prompt(self) -> int:
        """The length of each request's prompt."""
        return self.tokens if self.kind == "prefill" else 1

    def steps(self, batch_tokens: int) -> list[WorkloadStep]:
        """Return the steps that the engine makes of it."""
        end = self.depth + self.tokens
        if self.kind == "decode":
            return [WorkloadStep(range(at, at + 1), 1) for at in range(self.depth, end)]
        chunks = (range(at, min(at + batch_tokens, end)) for at in range(self.depth, end, batch_tokens))
        return [WorkloadStep(chunk, int(chunk.stop == end)) for chunk in chunks]

    def __str__(self) -> str:
        batch = f", {self.sequences} sequences" * (self.sequences > 1)
        return f"{self.kind} of {self.tokens}{batch}" + f" at a depth of {self.depth}" * (self.depth > 0)


def room_for(workloads: Sequence[Workload]) -> dict[str, Any]:
    """Return the least that a model must be loaded with, as `LLM` names it. The last sample needs a slot too."""
    return {
        "context_length": max(one.depth + one.tokens + 1 for one in workloads),
        "cache_tokens": max(one.sequences * (one.depth + one.tokens + 1) for one in workloads),
        "max_sequences": max(one.sequences for one in workloads),
    }
