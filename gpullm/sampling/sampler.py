"""One request's sampler, and the factory that makes them for a model."""

import functools
import logging
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpullm.arguments import number_array
from gpullm.constraints import Constraint
from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.graph.ops.sampling import MAX_ADJUSTMENTS
from gpullm.sampling.candidates import HUGE, Candidates, RandomStream, top_indices
from gpullm.sampling.mirostat import MirostatV1, MirostatV2
from gpullm.sampling.params import SamplingParams
from gpullm.sampling.settings import Settings, file_settings, request_settings
from gpullm.sampling.stages import (
    SAMPLERS,
    MinP,
    Penalties,
    Stage,
    StageInputs,
    Temperature,
    TopK,
    TopP,
    clamp_temperature,
    enabled_samplers,
)
from gpullm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_ALL_BANNED = "no token can be sampled, since logit_bias or ignore_eos bans every one"
_ONLY_BANNED = (
    "no token can be sampled, since the grammar, schema or regex allows only what logit_bias or ignore_eos bans"
)


class DeviceSampling(NamedTuple):
    """The arguments with which the device samples one token. The `sample` op says what they mean."""

    top_k: int  # 0 is off
    top_p: float  # 1 is off
    min_p: float  # 0 is off
    temperature: float  # 0 or less is greedy
    draw: float  # in [0, 1), and exact in float32
    tokens: np.ndarray  # int32 [n], distinct
    adjustments: np.ndarray  # float32 [n, 3]: bias, repeat, subtracted
    bitmask: bytes | None = None  # of the tokens that a constraint allows


class LogitsProcessor:
    """A user's `logits_processor` function, and the token history that it is called with."""

    def __init__(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], history: Sequence[int]) -> None:
        self._function, self._tokens, self._count = function, np.array(history, np.int32), len(history)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """Return the function's result as a copy, since the chain changes it and the user may keep the original."""
        tokens = self._tokens[: self._count]
        tokens.flags.writeable = False
        returned = self._function(tokens, logits)
        if (result := number_array(returned)).dtype.kind not in "fiu":
            raise TypeError(f"logits_processor must return an array of numbers, not {type(returned).__name__}")
        if result.shape != logits.shape:
            raise ValueError(f"logits_processor must return the shape {logits.shape}, not {result.shape}")
        # Processors ban with the least float and force with the greatest, which a penalty would make overflow.
        with np.errstate(over="ignore"):
            result = np.minimum(result.astype(np.float32, copy=False), HUGE)
        result[result < -HUGE] = -np.inf
        return result

    def accept(self, token: int) -> None:
        """Append a token to the history."""
        if self._count == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, self._count + 1))
        self._tokens[self._count] = token
        self._count += 1


class Sampler:
    """Samples the tokens of one request. `SamplerFactory.start` makes it."""

    def __init__(
        self,
        *,
        biases: Mapping[int, float],
        constraint: Constraint | None,
        processor: LogitsProcessor | None,
        stages: Sequence[Stage],
        is_greedy: bool,
        draws: RandomStream,
    ) -> None:
        self._constraint, self._processor, self._stages = constraint, processor, stages
        self._is_greedy, self._draws = is_greedy, draws
        self._biased = np.array(list(biases), np.int32)
        self._bias_rows = np.array([(bias, 1, 0) for bias in biases.values()], np.float32).reshape(-1, 3)
        self._biased.flags.writeable = self._bias_rows.flags.writeable = False
        self._banned = self._biased[self._bias_rows[:, 0] == -np.inf]
        self._penalties = stages[0] if stages and isinstance(stages[0], Penalties) else None
        filters = stages[1:] if self._penalties else stages
        self._device_values = None if processor else _device_values(filters, is_greedy)

    def sample(self, logits: np.ndarray) -> int:
        """Return the next token, without accepting it. This may change `logits`."""
        candidates = self.candidates(logits)
        if self._is_greedy:
            return int(candidates.logits.argmax())
        return candidates.sample(self._draws.peek())

    def sample_with_logprobs(self, logits: np.ndarray, count: int) -> tuple[int, float, list[int], list[float]]:
        """Return what `sample` does, its log-probability in that draw, and the `count` likeliest tokens with theirs."""
        candidates = self.candidates(logits)
        if self._is_greedy:
            return certain(int(candidates.logits.argmax()))
        token, probabilities = candidates.sample(self._draws.peek()), candidates.probabilities()
        best = top_indices(probabilities, max(count, 1))
        best = best[np.argsort(-probabilities[best], kind="stable")][: np.count_nonzero(probabilities)]
        logprob = math.log(probabilities[candidates.tokens.searchsorted(token)])
        return token, logprob, candidates.tokens[best].tolist(), np.log(probabilities[best]).tolist()

    def candidates(self, logits: np.ndarray) -> Candidates:
        """Return the candidates that remain after every stage, which `sample` draws from."""
        candidates = Candidates.of_vocabulary(self._preprocess(logits))
        # What overflows is a negligible token's logit, or a penalty that is then capped.
        with np.errstate(over="ignore"):
            for stage in self._stages:
                candidates = stage(candidates)
        return candidates

    def accept(self, token: int) -> None:
        """Make `token` the next one, whether it was sampled here, on the device or not at all."""
        token = int(token)
        if self._constraint is not None:
            self._constraint.accept(token)
        if self._processor is not None:
            self._processor.accept(token)
        for stage in self._stages:
            stage.accept(token)
        self._draws.advance()

    def runs_on_device(self, drafts: int = 0) -> bool:
        """Return whether the device can sample the next token, even after 1 + `drafts` more are accepted."""
        if self._device_values is None or (drafts and self._constraint):
            return False
        return (self._penalties.table_size + 1 + drafts if self._penalties else len(self._biased)) <= MAX_ADJUSTMENTS

    def device_sampling(self, assumed: Sequence[int] = ()) -> DeviceSampling:
        """Return how to sample the token that would follow `assumed`, if it `runs_on_device`. This changes nothing."""
        assert self._device_values
        tokens, rows = self._penalties.table(assumed) if self._penalties else (self._biased, self._bias_rows)
        bitmask = self._constraint.bitmask() if self._constraint else None
        return DeviceSampling(*self._device_values, self._draws.peek(len(assumed)), tokens, rows, bitmask)

    def device_failure(self) -> Exception:
        """Return the reason why the device has found no token with a finite logit."""
        if self._constraint and np.isin(np.flatnonzero(self._constraint.allowed()), self._banned).all():
            return ValueError(_ONLY_BANNED)
        return ModelError("no token can be sampled, since the best logit is not finite; the weights may be damaged")

    def _preprocess(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits after the biases, the constraint and the processor. Their maximum is finite."""
        if len(self._biased):
            with np.errstate(invalid="ignore"):
                logits[self._biased] += self._bias_rows[:, 0]
        if (best := logits.max()) == -np.inf and len(self._banned):
            raise ValueError(_ALL_BANNED)
        if not math.isfinite(best):
            raise ModelError(f"no token can be sampled, since the best logit is {best}; the weights may be damaged")
        if self._constraint is not None:
            allowed = self._constraint.allowed()
            logits = np.where(allowed, logits, -np.inf)
            if logits.max() == -np.inf:
                none = "no token can be sampled, since the grammar, schema or regex allows none"
                raise ValueError(_ONLY_BANNED if allowed[self._banned].any() else none)
        if self._processor is not None:
            logits = self._processor(logits)
            logits[self._banned] = -np.inf
            if self._constraint is not None:
                logits = np.where(allowed, logits, -np.inf)
            if not math.isfinite(best := logits.max()):
                raise ValueError(f"no token can be sampled, since the best logit after logits_processor is {best}")
        return logits


def certain(token: int) -> tuple[int, float, list[int], list[float]]:
    """Return what `sample_with_logprobs` does for a token to which there was no alternative."""
    return token, 0.0, [token], [0.0]


def _device_values(stages: Sequence[Stage], is_greedy: bool) -> tuple[int, float, float, float] | None:
    """Return top-k, top-p, min-p and the temperature, if the stages are only some of those, in that order."""
    top_k, top_p, min_p, temperature, rest = 0, 1.0, 0.0, 0.0 if is_greedy else 1.0, list(stages)
    if rest and type(stage := rest[0]) is TopK:
        top_k, rest = stage.settings.top_k, rest[1:]
    if rest and type(stage := rest[0]) is TopP and stage.settings.min_keep <= 1:
        top_p, rest = stage.settings.top_p, rest[1:]
    if rest and type(stage := rest[0]) is MinP and stage.settings.min_keep <= 1:
        min_p, rest = stage.settings.min_p, rest[1:]
    if rest and type(stage := rest[0]) is Temperature and not stage.settings.dynatemp_range:
        temperature, rest = clamp_temperature(stage.settings.temperature), rest[1:]
    return None if rest else (top_k, top_p, min_p, temperature)


class SamplerFactory:
    """Makes the samplers of one model's requests. It checks the file's defaults when it is built. Thread-safe."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, defaults: Mapping[str, Any] | None = None) -> None:
        """Make a model's factory. Its `defaults` take the place of the file's."""
        self._tokenizer, self._defaults = tokenizer, file_settings(metadata, defaults)
        self._suppressed = _suppressed_tokens(metadata, len(tokenizer))
        self._per_model = functools.lru_cache(maxsize=8)(lambda make, *args: make(tokenizer, *args))
        self._has_warned = False

    def start(self, params: SamplingParams, history: Sequence[int], constraint: Constraint | None = None) -> Sampler:
        """Return the sampler for a request. `history` is the prompt, whose ids are already checked."""
        settings, biases = request_settings(params, self._defaults), self._biases(params)
        if settings.mirostat and not self._has_warned:
            self._warn_of_replaced(params, settings)
        seed = secrets.randbits(64) if params.seed is None or params.seed < 0 else params.seed
        return Sampler(
            biases=biases,
            constraint=constraint,
            processor=None if params.logits_processor is None else LogitsProcessor(params.logits_processor, history),
            stages=self._stages(StageInputs(settings, history, biases, seed, self._per_model)),
            is_greedy=settings.temperature <= 0,
            draws=RandomStream(b"pick", seed),  # seeded outputs depend on this name
        )

    def _biases(self, params: SamplingParams) -> dict[int, float]:
        biases, size = dict(params.logit_bias or {}), len(self._tokenizer)
        if (largest := max(biases, default=0)) >= size:
            raise ValueError(f"the token id {largest} in logit_bias is out of range: the ids are 0 to {size - 1}")
        banned = [*self._suppressed, *(self._tokenizer.end_tokens if params.ignore_eos else ())]
        biases |= dict.fromkeys(banned, -math.inf)
        if len(biases) == size and max(biases.values()) == -math.inf:
            raise ValueError(_ALL_BANNED)
        return biases

    def _stages(self, inputs: StageInputs) -> list[Stage]:
        settings = inputs.settings
        is_narrow = settings.top_k < len(self._tokenizer)
        stages = [SAMPLERS[name](inputs) for name in settings.samplers if name != "top_k" or is_narrow]
        if settings.mirostat:
            stages.append(MirostatV1(inputs) if settings.mirostat == 1 else MirostatV2(inputs))
        return stages

    def _warn_of_replaced(self, params: SamplingParams, settings: Settings) -> None:
        if replaced := [key for name, key in enabled_samplers(vars(params)).items() if name not in settings.samplers]:
            logger.warning("mirostat replaces %s, unless `samplers` is given too", " and ".join(replaced))
            self._has_warned = True


def _suppressed_tokens(metadata: Metadata, vocabulary: int) -> list[int]:
    """Return the tokens that the model file bans. Its list may name ids of a larger vocabulary."""
    return [token for token in sorted(metadata.ids("tokenizer.ggml.suppress_tokens")) if 0 <= token < vocabulary]
