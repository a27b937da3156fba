"""`SamplingParams`, with the one declaration of each sampler parameter."""

import copy
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from gpullm.arguments import checked_float, checked_int, flag, require_unicode, scalar
from gpullm.models import Adapter
from gpullm.records import changed_fields, short_repr
from gpullm.sampling.candidates import HUGE
from gpullm.sampling.stages import DEFAULT_ORDER, enabled_samplers, sampler_names

MAX_TOP_LOGPROBS = 64
MAX_DRAFT_TOKENS = 64
DEFAULT_SELF_EXTEND_WIDTH = 512

_MAX_STRENGTH = 1e6  # keeps a penalty, times any count or logit, finite in float32
_MAX_STOPS = 1024
_MAX_BREAKERS, _MAX_BREAKER_LENGTH = 64, 256


class _Biases(Mapping[int, float]):
    """A read-only mapping that, unlike `MappingProxyType`, can be hashed and pickled."""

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
    for token, bias in (map(scalar, entry) for entry in value.items()):
        if token is None or bias is None:
            raise TypeError(f"{name} must not hold None")
        checked_int(f"a token id in {name}", token, 0)
        if isinstance(bias, numbers.Real) and float(bias) < -HUGE:
            entries[int(token)] = -math.inf
        else:
            checked_float(f"{name}[{token}]", bias, maximum=HUGE)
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
    if len(texts) > _MAX_BREAKERS or any(len(text) > _MAX_BREAKER_LENGTH for text in texts):
        raise ValueError(f"{name} may hold at most {_MAX_BREAKERS} strings of {_MAX_BREAKER_LENGTH} characters")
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
    """Return None, one adapter or a list of distinct adapters as a tuple, and raise for anything else."""
    adapters = (value,) if isinstance(value, Adapter) else () if value is None else value
    if not isinstance(adapters, Sequence) or not all(isinstance(adapter, Adapter) for adapter in adapters):
        raise TypeError(f"{name} must be a list of what LLM.load_adapter gives")
    if len(set(adapters)) < len(adapters):
        raise ValueError(f"{name} holds the same adapter twice")
    return tuple(adapters)


def _check(function: Callable[..., object], *bounds: float) -> dict[str, Any]:
    """Return the metadata of a field that stores the result of `function(name, value, *bounds)`."""
    return {"check": lambda name, value: function(name, value, *bounds)}


class SamplerParameter(NamedTuple):
    """What the defaults, the command line and the server need to know of a sampler's parameter."""

    default: Any  # llama.cpp's, for when neither the request nor the model file has a value
    help: str
    flags: str  # separated by spaces; if empty, the flag is the field's name with dashes
    gguf_key: str  # what follows `general.sampling.`, if a model file can set it


def _sampler(
    default: object, help: str, check: Callable[..., object], *bounds: float, flags: str = "", gguf: str = ""
) -> Any:
    """Declare a sampler's parameter. The field itself defaults to None, which means unset."""
    parameter = SamplerParameter(default, help, flags, gguf)
    return field(default=None, metadata=_check(check, *bounds) | {"sampler": parameter})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The parameters of one generation request.

    The samplers' parameters, from `temperature` to `samplers`, have llama-server's names and meanings, which
    docs/sampling.md lists. One that is None takes the model file's `general.sampling.*` value, or else llama.cpp's
    default.

    Attributes:
        max_tokens: The maximum number of tokens to generate. None goes on until the model stops or the context is full.
        reasoning_budget: The most reasoning tokens, after which the reasoning is closed and the answer begins. 0 closes
            it as soon as it opens. None or -1 sets no limit.
        seed: Makes the random draws repeatable. As in llama.cpp, -1 chooses a random seed.
        stop: End before the first of these strings, which is left out of the text.
        ignore_eos: Never sample a token that ends generation.
        logit_bias: Numbers to add to the logits of these token ids. Minus infinity bans a token.
        logits_processor: Called with the int32 ids so far and the float32 logits. Returns the logits to use.
        json_schema: A dict or a Pydantic class that the text must follow. Or give a GBNF `grammar`, or a `regex`.
        logprobs: Return each token's log-probability, with this many of the likeliest alternatives.
        post_sampling_logprobs: Take those from the distribution that the token was drawn from, after every sampler.
        track_progress: Give a stream's chunks their timings, and add an empty chunk after each step of the prompt.
        adapters: Adapters from `LLM.load_adapter`, which apply to this request alone.
        cache_prompt: Reuse the part of the prompt that is in the prefix cache, and leave the rest there. With False,
            nothing of the request is kept, in memory or on disk.
        draft_tokens: The maximum draft length, if the model `has_draft`. 0 disables drafting. Default 8.
        context_shift: When the context is full, drop the older half of what follows the first `n_keep` tokens, and go
            on. An `n_keep` of -1 is the whole prompt.
        self_extend: Let this many neighbours share a position, in each finished run of `self_extend_width` tokens.
            That is 512 by default.
    """

    max_tokens: int | None = field(default=None, metadata=_check(checked_int, 0))
    reasoning_budget: int | None = field(default=None, metadata=_check(checked_int, -1))
    seed: int | None = field(default=None, metadata=_check(checked_int, -1))
    stop: str | Sequence[str] = field(default=(), metadata=_check(_stops))
    ignore_eos: bool = field(default=False, metadata=_check(flag))
    logit_bias: Mapping[int, float] | None = field(default=None, metadata=_check(_biases))
    logits_processor: Callable[[np.ndarray, np.ndarray], Any] | None = field(default=None, metadata=_check(_function))

    temperature: float | None = _sampler(
        0.8, "Divide the logits by X. 0 is greedy.", checked_float, gguf="temp", flags="--temp --temperature"
    )
    top_k: int | None = _sampler(40, "Keep the N likeliest tokens. 0 keeps all.", checked_int, gguf="top_k")
    top_p: float | None = _sampler(
        0.95, "Keep the fewest tokens whose probabilities reach X. 1 keeps all.", checked_float, 0, 1, gguf="top_p"
    )
    min_p: float | None = _sampler(
        0.05, "Keep tokens at least X times as likely as the best. 0 keeps all.", checked_float, 0, 1, gguf="min_p"
    )
    typical_p: float | None = _sampler(
        1.0, "Keep typical tokens up to probability X. 1 keeps all.", checked_float, 0, 1, flags="--typical --typical-p"
    )
    top_n_sigma: float | None = _sampler(
        -1.0,
        "Keep logits within X sigmas of the best. -1 keeps all.",
        checked_float,
        flags="--top-nsigma --top-n-sigma",
    )
    min_keep: int | None = _sampler(
        0, "Make typical, top-p, min-p and XTC sampling keep at least N tokens.", checked_int, 0
    )
    repeat_penalty: float | None = _sampler(
        1.0,
        "Penalize the logits of recent tokens by this factor. 1 disables it.",
        checked_float,
        1 / _MAX_STRENGTH,
        _MAX_STRENGTH,
        gguf="penalty_repeat",
    )
    repeat_last_n: int | None = _sampler(
        64, "Penalize the last N tokens. -1 means the whole context.", checked_int, -1, gguf="penalty_last_n"
    )
    presence_penalty: float | None = _sampler(
        0.0, "Subtract X once from the logit of each recent token.", checked_float, -_MAX_STRENGTH, _MAX_STRENGTH
    )
    frequency_penalty: float | None = _sampler(
        0.0, "Subtract X from a recent token's logit for each occurrence.", checked_float, -_MAX_STRENGTH, _MAX_STRENGTH
    )
    dry_multiplier: float | None = _sampler(
        0.0, "Set the strength of DRY, which penalizes repeated phrases. 0 disables it.", checked_float, 0
    )
    dry_base: float | None = _sampler(
        1.75, "Multiply the DRY penalty by X for each further repeated token.", checked_float, 1
    )
    dry_allowed_length: int | None = _sampler(
        2, "Exempt repeats of fewer than N tokens from DRY.", checked_int, 0, 2**31 - 1
    )
    dry_penalty_last_n: int | None = _sampler(
        64, "Let DRY search the last N tokens. -1 means the whole context.", checked_int, -1
    )
    dry_sequence_breakers: Sequence[str] | None = _sampler(
        ("\n", ":", '"', "*"),
        "End a DRY phrase at this text. Repeat the flag for several, or pass none for no breakers.",
        _breakers,
        flags="--dry-sequence-breaker",
    )
    xtc_probability: float | None = _sampler(
        0.0, "Exclude the top choices (XTC) with probability X.", checked_float, 0, 1, gguf="xtc_probability"
    )
    xtc_threshold: float | None = _sampler(
        0.1, "Set the probability at which XTC counts a top choice.", checked_float, 0, 1, gguf="xtc_threshold"
    )
    dynatemp_range: float | None = _sampler(
        0.0, "Let the entropy move the temperature by up to X either way.", checked_float, 0, _MAX_STRENGTH
    )
    dynatemp_exponent: float | None = _sampler(
        1.0, "Set the exponent of the dynamic temperature.", checked_float, 0, flags="--dynatemp-exp"
    )
    mirostat: int | None = _sampler(
        0, "Use Mirostat version 1 or 2. 0 disables it.", checked_int, 0, 2, gguf="mirostat"
    )
    mirostat_tau: float | None = _sampler(
        5.0,
        "Set Mirostat's target entropy, in bits.",
        checked_float,
        0,
        _MAX_STRENGTH,
        gguf="mirostat_tau",
        flags="--mirostat-ent",
    )
    mirostat_eta: float | None = _sampler(
        0.1,
        "Set Mirostat's learning rate.",
        checked_float,
        0,
        _MAX_STRENGTH,
        gguf="mirostat_eta",
        flags="--mirostat-lr",
    )
    samplers: str | Sequence[str] | None = _sampler(
        DEFAULT_ORDER,
        "Run these samplers in this order. Give names, as in 'top_k;temp', or letters, as in kt.",
        sampler_names,
        gguf="sequence",
        flags="--samplers --sampler-seq --sampling-seq",
    )

    json_schema: Mapping[str, Any] | type | None = field(default=None, hash=False, metadata=_check(_schema))
    grammar: str | None = field(default=None, metadata=_check(_text))
    regex: str | None = field(default=None, metadata=_check(_text))

    logprobs: int | None = field(default=None, metadata=_check(checked_int, 0, MAX_TOP_LOGPROBS))
    post_sampling_logprobs: bool = field(default=False, metadata=_check(flag))
    track_progress: bool = field(default=False, metadata=_check(flag))
    adapters: Sequence[Adapter] = field(default=(), metadata=_check(checked_adapters))
    cache_prompt: bool = field(default=True, metadata=_check(flag))
    draft_tokens: int | None = field(default=None, metadata=_check(checked_int, 0, MAX_DRAFT_TOKENS))
    context_shift: bool = field(default=False, metadata=_check(flag))
    n_keep: int | None = field(default=None, metadata=_check(checked_int, -1))
    self_extend: int | None = field(default=None, metadata=_check(checked_int, 1))
    self_extend_width: int | None = field(default=None, metadata=_check(checked_int, 1))

    def __post_init__(self) -> None:
        for entry in fields(self):
            object.__setattr__(self, entry.name, entry.metadata["check"](entry.name, getattr(self, entry.name)))
        given = [name for name in ("json_schema", "grammar", "regex") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be used together")
        if self.samplers is not None:
            for name, key in enabled_samplers(vars(self)).items():
                if name not in self.samplers:
                    raise ValueError(f"{key}={getattr(self, key)} would have no effect, as samplers leaves out {name}")
        if self.post_sampling_logprobs and self.logprobs is None:
            raise ValueError("post_sampling_logprobs would have no effect without logprobs")
        if self.n_keep and not self.context_shift:
            raise ValueError("n_keep would have no effect without context_shift")
        if self.self_extend_width and (self.self_extend or 1) == 1:
            raise ValueError("self_extend_width would have no effect without self_extend")
        factor, width = self.self_extend or 1, self.self_extend_width or DEFAULT_SELF_EXTEND_WIDTH
        if factor > 1 and self.context_shift:
            raise ValueError("context_shift and self_extend cannot be used together")
        if width % factor:
            raise ValueError(f"self_extend_width must be a multiple of self_extend ({factor}), not {width}")

    def __repr__(self) -> str:
        return short_repr(self, **changed_fields(self))


SAMPLER_PARAMETERS: dict[str, SamplerParameter] = {
    entry.name: entry.metadata["sampler"] for entry in fields(SamplingParams) if "sampler" in entry.metadata
}
