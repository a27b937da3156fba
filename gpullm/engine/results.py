"""The results that callers get."""

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gpullm.chat import ToolCall
from gpullm.records import Record, short_repr

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Activity(Record):
    """What a model is doing. Each prompt or text of a batch counts as a request."""

    running: int
    waiting: int
    steps: int  # since the model was loaded
    preemptions: int  # how often a request has had to give up its KV cache
    expert_hits: int = 0  # as in `Timings`, for all steps
    expert_misses: int = 0


@dataclass(frozen=True, kw_only=True, repr=False)
class Usage(Record):
    """A request's counts of tokens."""

    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that were not computed again
    completion_tokens: int
    reasoning_tokens: int = 0  # of those, the ones that the model wrote between its reasoning tags
    drafted_tokens: int  # guessed by speculative decoding
    accepted_tokens: int  # of those, the right ones


@dataclass(frozen=True, kw_only=True, repr=False)
class Timings(Record):
    """Where a request's time went, in seconds. A step counts in full for each request in it."""

    load: float  # of the model, which is no part of the total
    total: float  # from the request's arrival to its last token; the sum of the next seven
    waiting: float  # for its turn
    planning: float  # building Programs and compiling kernels, on first use of a kind of step
    prompt: float  # the prefill, and the encoding of any images
    drafting: float
    decode: float  # the steps after the first token, with any sampling that the device did in them
    sampling: float  # on the host
    unaccounted: float
    steps: int
    graphs_reused: int  # the steps that needed no planning
    memory: dict[str, int]  # the bytes that the model has set aside on each device
    expert_hits: int = 0  # how often a token's expert was in a GPU's expert cache
    expert_misses: int = 0  # and how often the CPU computed it instead

    @property
    def expert_hit_rate(self) -> float | None:
        """The share of hits in the expert cache, or None if no step has looked there."""
        return self.expert_hits / lookups if (lookups := self.expert_hits + self.expert_misses) else None

    def __repr__(self) -> str:
        phases = "total", "waiting", "planning", "prompt", "drafting", "decode", "sampling"
        return short_repr(self, **{name: round(getattr(self, name), 3) or None for name in phases}, steps=self.steps)


@dataclass(frozen=True, kw_only=True, repr=False)
class TokenLogprob(Record):
    """A token's log-probability by the model's own distribution, unless `post_sampling_logprobs` is set."""

    token: int
    bytes: builtins.bytes
    logprob: float
    alternatives: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this place, best first

    def __repr__(self) -> str:
        best = {one.bytes: one.logprob for one in self.alternatives}
        return short_repr(self, token=self.token, bytes=self.bytes, logprob=self.logprob, alternatives=best or None)


def token_logprob(
    bytes_of: Callable[[int], bytes],
    token: int,
    logprob: float,
    best_tokens: Sequence[int] = (),
    best_logprobs: Sequence[float] = (),
) -> TokenLogprob:
    """Return the record of a token's log-probability and of its alternatives."""
    alternatives = tuple(token_logprob(bytes_of, *best) for best in zip(best_tokens, best_logprobs, strict=False))
    return TokenLogprob(token=token, bytes=bytes_of(token), logprob=logprob, alternatives=alternatives)


@dataclass(frozen=True, kw_only=True, repr=False)
class Completion(Record):
    """A finished generation. `tokens` includes the one that ended it or completed a stop string."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one of `SamplingParams.stop` that ended it

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to those of a `Chat`."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}

    def __repr__(self) -> str:
        counts = {"prompt_tokens": self.usage.prompt_tokens, "completion_tokens": self.usage.completion_tokens}
        return short_repr(self, **_said(self), **counts)


@dataclass(frozen=True, kw_only=True, repr=False)
class Chunk(Record):
    """A piece of a stream. Only the last one has `finish_reason`, `usage`, `timings` and `stop_string`.

    The others have `usage_so_far`, so the counts of the prompt are known from the first. With `track_progress` they
    also have `timings_so_far`, and `prefilled_tokens`, which counts the prompt's that are cached or computed.
    """

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None
    usage_so_far: Usage | None = None
    timings_so_far: Timings | None = None
    prefilled_tokens: int | None = None

    def __repr__(self) -> str:
        return short_repr(self, **_said(self), tokens=self.tokens, prefilled_tokens=self.prefilled_tokens)


def _said(result: Completion | Chunk) -> dict[str, Any]:
    extras = {name: getattr(result, name) or None for name in ("reasoning", "tool_calls", "finish_reason")}
    return {"text": result.text, **extras}
