"""What a request may say about how to generate."""

import copy
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from gpullm.arguments import flag, real_number, require_unicode, whole_number
from gpullm.models import Adapter
from gpullm.sampling.candidates import HUGE
from gpullm.sampling.order import sampler_names, switched_on

MAX_ALTERNATIVES = 64
MAX_DRAFT_TOKENS = 64
USUAL_SELF_EXTEND_WIDTH = 512

_STRONGEST = 1e6  # keeps a penalty, times any count or logit, finite in float32
_MAX_STOPS = 1024
_MAX_BREAKERS, _LONGEST_BREAKER = 64, 256


class _Biases(Mapping[int, float]):
    """Read-only like `MappingProxyType`, which can be neither hashed nor pickled."""

    def __init__(self, entries: dict[int, float]) -> None:
        self._entries = entries

    def __getitem__(self, token: int) -> float:
        return self._entries[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


def _biases(name: str, value: object) -> _Biases | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping of token ids to numbers, not {type(value).__name__}")
    entries = {}
    for token, bias in value.items():
        if token is None or bias is None:
            raise TypeError(f"{name} must not hold None")
        whole_number(f"a token id in {name}", token, 0)
        if isinstance(bias, numbers.Real) and float(bias) < -HUGE:
            entries[int(token)] = -math.inf
        else:
            real_number(f"{name}[{token}]", bias, maximum=HUGE)
            entries[int(token)] = float(bias)
    return _Biases(entries)


def _texts(name: str, value: object) -> tuple[str, ...]:
    texts = (value,) if isinstance(value, str) else () if value is None else value
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name} must be a string or a list of strings")
    if "" in texts:
        raise ValueError(f"{name} must not hold an empty string")
    return tuple(texts)


def _stops(name: str, value: object) -> tuple[str, ...]:
    if len(texts := _texts(name, value)) > _MAX_STOPS:
        raise ValueError(f"{name} may hold at most {_MAX_STOPS} strings, not {len(texts)}")
    return texts


def _breakers(name: str, value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    texts = tuple(dict.fromkeys(_texts(name, value)))
    if len(texts) > _MAX_BREAKERS or any(len(text) > _LONGEST_BREAKER for text in texts):
        raise ValueError(f"{name} may hold at most {_MAX_BREAKERS} strings of {_LONGEST_BREAKER} characters")
    for text in texts:
        require_unicode(name, text)
    return texts


def _text(name: str, value: object) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


def _function(name: str, value: object) -> object:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    return value


def _schema(name: str, value: object) -> object:
    if value is None or (isinstance(value, type) and hasattr(value, "model_json_schema")):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict or a Pydantic class, not {type(value).__name__}")
    try:
        return copy.deepcopy(dict(value))
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None


def checked_adapters(name: str, value: object) -> tuple[Adapter, ...]:
    adapters = (value,) if isinstance(value, Adapter) else () if value is None else value
    if not isinstance(adapters, Sequence) or not all(isinstance(adapter, Adapter) for adapter in adapters):
        raise TypeError(f"{name} must be a list of what LLM.load_adapter gives")
    if len(set(adapters)) < len(adapters):
        raise ValueError(f"{name} holds the same adapter twice")
    return tuple(adapters)


def _check(function: Callable[..., object], *bounds: float) -> dict[str, Any]:
    """A field's metadata. The field keeps what `function(name, value, *bounds)` returns."""
    return {"check": lambda name, value: function(name, value, *bounds)}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A sampler left at None takes the file's `general.sampling.*` value, or else llama.cpp's default.

    Attributes:
        max_tokens: The most tokens to generate. With None, go on until the model stops or the context is full.
        temperature: Divides the logits, after the filters. At 0 or less, the likeliest token is taken. Default 0.8.
        top_k: Keep this many tokens. At 0 or less, keep all. Default 40.
        top_p: Keep the fewest likeliest tokens whose probabilities reach this sum. Default 0.95.
        min_p: Keep the tokens that are at least this likely, relative to the likeliest. Default 0.05.
        seed: Makes the random draws repeatable. As in llama.cpp, -1 is a random one.
        stop: End before the first of these strings, which is left out of the text.
        ignore_eos: Never pick a token that ends generation.
        logit_bias: Numbers to add to the logits of these token ids. Minus infinity bans a token.
        samplers: The samplers to run, in order, by llama.cpp's names.
        logits_processor: Called with the int32 ids so far and the float32 logits. Returns the logits to use.
        json_schema: A dict or a Pydantic class that the text must follow. Or give a GBNF `grammar`, or a `regex`.
        logprobs: Give each token's log-probability, with so many of the best alternatives.
        adapters: From `LLM.load_adapter`, for this request alone.
        cache_prompt: Reuse what earlier requests computed of the prompt.
        draft_tokens: The longest draft, if the model has a `draft`. 0 is off. Default 8.
        context_shift: When the context is full, drop the older half of what follows the first `n_keep` tokens, and go
            on. An `n_keep` of -1 is the whole prompt.
        self_extend: Let so many neighbours share a position, in each finished run of `self_extend_width` tokens.
            That is 512 by default.

    The other samplers have llama-server's names and meanings, which docs/sampling.md lists.
    """

    max_tokens: int | None = field(default=None, metadata=_check(whole_number, 0))
    temperature: float | None = field(default=None, metadata=_check(real_number))
    top_k: int | None = field(default=None, metadata=_check(whole_number))
    top_p: float | None = field(default=None, metadata=_check(real_number, 0, 1))
    min_p: float | None = field(default=None, metadata=_check(real_number, 0, 1))
    seed: int | None = field(default=None, metadata=_check(whole_number, -1))
    stop: str | Sequence[str] = field(default=(), metadata=_check(_stops))
    ignore_eos: bool = field(default=False, metadata=_check(flag))
    logit_bias: Mapping[int, float] | None = field(default=None, metadata=_check(_biases))

    repeat_penalty: float | None = field(default=None, metadata=_check(real_number, 1 / _STRONGEST, _STRONGEST))
    repeat_last_n: int | None = field(default=None, metadata=_check(whole_number, -1))
    frequency_penalty: float | None = field(default=None, metadata=_check(real_number, -_STRONGEST, _STRONGEST))
    presence_penalty: float | None = field(default=None, metadata=_check(real_number, -_STRONGEST, _STRONGEST))
    dry_multiplier: float | None = field(default=None, metadata=_check(real_number, 0))
    dry_base: float | None = field(default=None, metadata=_check(real_number, 1))
    dry_allowed_length: int | None = field(default=None, metadata=_check(whole_number, 0, 2**31 - 1))
    dry_penalty_last_n: int | None = field(default=None, metadata=_check(whole_number, -1))
    dry_sequence_breakers: Sequence[str] | None = field(default=None, metadata=_check(_breakers))

    top_n_sigma: float | None = field(default=None, metadata=_check(real_number))
    typical_p: float | None = field(default=None, metadata=_check(real_number, 0, 1))
    xtc_probability: float | None = field(default=None, metadata=_check(real_number, 0, 1))
    xtc_threshold: float | None = field(default=None, metadata=_check(real_number, 0, 1))
    dynatemp_range: float | None = field(default=None, metadata=_check(real_number, 0, _STRONGEST))
    dynatemp_exponent: float | None = field(default=None, metadata=_check(real_number, 0))
    mirostat: int | None = field(default=None, metadata=_check(whole_number, 0, 2))
    mirostat_tau: float | None = field(default=None, metadata=_check(real_number, 0, _STRONGEST))
    mirostat_eta: float | None = field(default=None, metadata=_check(real_number, 0, _STRONGEST))
    min_keep: int | None = field(default=None, metadata=_check(whole_number, 0))
    samplers: str | Sequence[str] | None = field(default=None, metadata=_check(sampler_names))
    logits_processor: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = field(
        default=None, metadata=_check(_function)
    )

    json_schema: Mapping[str, Any] | type | None = field(default=None, hash=False, metadata=_check(_schema))
    grammar: str | None = field(default=None, metadata=_check(_text))
    regex: str | None = field(default=None, metadata=_check(_text))

    logprobs: int | None = field(default=None, metadata=_check(whole_number, 0, MAX_ALTERNATIVES))
    adapters: Sequence[Adapter] = field(default=(), metadata=_check(checked_adapters))
    cache_prompt: bool = field(default=True, metadata=_check(flag))
    draft_tokens: int | None = field(default=None, metadata=_check(whole_number, 0, MAX_DRAFT_TOKENS))
    context_shift: bool = field(default=False, metadata=_check(flag))
    n_keep: int | None = field(default=None, metadata=_check(whole_number, -1))
    self_extend: int | None = field(default=None, metadata=_check(whole_number, 1))
    self_extend_width: int | None = field(default=None, metadata=_check(whole_number, 1))

    def __post_init__(self) -> None:
        for entry in fields(self):
            object.__setattr__(self, entry.name, entry.metadata["check"](entry.name, getattr(self, entry.name)))
        given = [name for name in ("json_schema", "grammar", "regex") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be used together")
        if self.samplers is not None:
            for name, key in switched_on(vars(self)).items():
                if name not in self.samplers:
                    raise ValueError(f"{key}={getattr(self, key)} would have no effect, as samplers leaves out {name}")
        if self.n_keep and not self.context_shift:
            raise ValueError("n_keep would have no effect without context_shift")
        if self.self_extend_width and (self.self_extend or 1) == 1:
            raise ValueError("self_extend_width would have no effect without self_extend")
        factor, width = self.self_extend or 1, self.self_extend_width or USUAL_SELF_EXTEND_WIDTH
        if factor > 1 and self.context_shift:
            raise ValueError("context_shift and self_extend cannot be used together")
        if width % factor:
            raise ValueError(f"self_extend_width must be a multiple of self_extend ({factor}), not {width}")
