"""What generation gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class Timings:
    """In seconds. Time that the caller spends between two chunks is in none of them."""

    planning: float  # building Programs and compiling kernels, which only a model's first requests do
    prompt: float
    decode: float  # one step for each token after the first
    sampling: float


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`tokens` has all that were generated, with the one that ended generation or completed a stop string."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """What is new since the last chunk. Only the last one has `finish_reason`, `usage` and `timings`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    timings: Timings | None = None
