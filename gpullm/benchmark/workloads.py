"""The prefill and decode workloads that are timed, and the engine steps that they take."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gpullm.engine.batch import MAX_OUTPUTS

MAX_SEQUENCES = MAX_OUTPUTS
"""The maximum number of sequences in a workload. More would not fit in one decode batch."""


class WorkloadStep(NamedTuple):
    """The positions that one step computes in each sequence, and how many of them need logits."""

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
        """Return the engine steps of this workload, with a prefill in chunks of `batch_tokens`."""
        end = self.depth + self.tokens
        if self.kind == "decode":
            return [WorkloadStep(range(at, at + 1), 1) for at in range(self.depth, end)]
        chunks = (range(at, min(at + batch_tokens, end)) for at in range(self.depth, end, batch_tokens))
        return [WorkloadStep(chunk, int(chunk.stop == end)) for chunk in chunks]

    def __str__(self) -> str:
        batch = f", {self.sequences} sequences" * (self.sequences > 1)
        return f"{self.kind} of {self.tokens}{batch}" + f" at a depth of {self.depth}" * (self.depth > 0)


def room_for(workloads: Sequence[Workload]) -> dict[str, Any]:
    """Return the smallest `LLM` options that fit these workloads. The last sampled token needs a slot too."""
    return {
        "context_length": max(one.depth + one.tokens + 1 for one in workloads),
        "cache_tokens": max(one.sequences * (one.depth + one.tokens + 1) for one in workloads),
        "max_sequences": max(one.sequences for one in workloads),
    }
