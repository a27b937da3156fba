"""One request's chain of samplers, and what the requests of one model share."""

import functools
import logging
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpullm.constraints import Constraint
from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.graph.ops.sampling import MAX_ADJUSTMENTS
from gpullm.sampling.candidates import Candidates, Stage
from gpullm.sampling.dry import Breakers, Dry
from gpullm.sampling.filters import DynamicTemperature, MinP, Temperature, TopK, TopNSigma, TopP, Typical, Xtc
from gpullm.sampling.infill import GapFilling
from gpullm.sampling.mirostat import MirostatOne, MirostatTwo
from gpullm.sampling.order import switched_on
from gpullm.sampling.params import SamplingParams
from gpullm.sampling.penalties import Penalties
from gpullm.sampling.processor import Processor
from gpullm.sampling.settings import Settings, file_settings, request_settings
from gpullm.sampling.stream import RandomStream
from gpullm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_ONLY_BANNED = (
    "no token can be picked, since the grammar, schema or regex allows only what logit_bias or ignore_eos bans"
)


class DeviceSampling(NamedTuple):
    """How the device is to sample one token: the arguments of the `sample` op, which says what they mean."""

    top_k: int  # 0 is off
    top_p: float  # 1 is off
    min_p: float  # 0 is off
    temperature: float  # 0 or less is greedy
    draw: float  # in [0, 1), and exact in float32
    tokens: np.ndarray  # int32 [n], distinct
    adjustments: np.ndarray  # float32 [n, 3]: bias, repeat, subtracted
    bitmask: bytes | None = None  # of the tokens that a constraint allows


class Sampler:
    """One request's. `Samplers.start` makes it."""

    def __init__(
        self,
        *,
        biases: Mapping[int, float],
        constraint: Constraint | None,
        processor: Processor | None,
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
        self._common = None if processor else _common_values(stages[1:] if self._penalties else stages, is_greedy)

    def sample(self, logits: np.ndarray) -> int:
        """Pick a token, without accepting it. This may change `logits`."""
        candidates = self.candidates(logits)
        if self._is_greedy:
            return int(candidates.logits.argmax())
        return candidates.pick(self._draws.peek())

    def candidates(self, logits: np.ndarray) -> Candidates:
        """What `sample` picks from."""
        candidates = Candidates.of_vocabulary(self._prepared(logits))
        with np.errstate(over="ignore"):  # what overflows is a hopeless token's logit, or a penalty that is then capped
            for stage in self._stages:
                candidates = stage(candidates)
        return candidates

    def accept(self, token: int) -> None:
        """Make `token` the next one, however it was picked."""
        token = int(token)
        if self._constraint is not None:
            self._constraint.accept(token)
        if self._processor is not None:
            self._processor.accept(token)
        for stage in self._stages:
            stage.accept(token)
        self._draws.advance()

    def runs_on_device(self, drafts: int = 0) -> bool:
        """Return whether the device can sample the next token, even after one more is accepted, and so many drafts."""
        if self._common is None or (drafts and self._constraint):
            return False
        return (self._penalties.table_size + 1 + drafts if self._penalties else len(self._biased)) <= MAX_ADJUSTMENTS

    def device_sampling(self, assumed: Sequence[int] = ()) -> DeviceSampling:
        """Return how to sample the token that would follow `assumed`, if it `runs_on_device`. This changes nothing."""
        assert self._common
        tokens, rows = self._penalties.table(assumed) if self._penalties else (self._biased, self._bias_rows)
        bitmask = self._constraint.bitmask() if self._constraint else None
        return DeviceSampling(*self._common, self._draws.peek(len(assumed)), tokens, rows, bitmask)

    def device_failure(self) -> Exception:
        """Return the reason why the device has found no token with a finite logit."""
        if self._constraint and np.isin(np.flatnonzero(self._constraint.allowed()), self._banned).all():
            return ValueError(_ONLY_BANNED)
        return ModelError("no token can be picked, since the best logit is not finite; the weights may be damaged")

    def _prepared(self, logits: np.ndarray) -> np.ndarray:
        """After the biases, the constraint and the processor. The best of them is finite."""
        if len(self._biased):
            with np.errstate(invalid="ignore"):
                logits[self._biased] += self._bias_rows[:, 0]
        if (best := logits.max()) == -np.inf and len(self._banned):
            raise ValueError("no token can be picked, since logit_bias or ignore_eos bans every one")
        if not math.isfinite(best):
            raise ModelError(f"no token can be picked, since the best logit is {best}; the weights may be damaged")
        if self._constraint is not None:
            allowed = self._constraint.allowed()
            logits = np.where(allowed, logits, -np.inf)
            if logits.max() == -np.inf:
                none = "no token can be picked, since the grammar, schema or regex allows none"
                raise ValueError(_ONLY_BANNED if allowed[self._banned].any() else none)
        if self._processor is not None:
            logits = self._processor(logits)
            logits[self._banned] = -np.inf
            if self._constraint is not None:
                logits = np.where(allowed, logits, -np.inf)
            if not math.isfinite(best := logits.max()):
                raise ValueError(f"no token can be picked, since the best logit after logits_processor is {best}")
        return logits


def _common_values(stages: Sequence[Stage], is_greedy: bool) -> tuple[int, float, float, float] | None:
    """Top-k, top-p, min-p and the temperature, if the stages are nothing but some of those, in that order."""
    top_k, top_p, min_p, temperature, rest = 0, 1.0, 0.0, 0.0 if is_greedy else 1.0, list(stages)
    if rest and isinstance(stage := rest[0], TopK):
        top_k, rest = stage.count, rest[1:]
    if rest and isinstance(stage := rest[0], TopP) and stage.min_keep <= 1:
        top_p, rest = stage.mass, rest[1:]
    if rest and isinstance(stage := rest[0], MinP) and stage.min_keep <= 1:
        min_p, rest = stage.ratio, rest[1:]
    if rest and isinstance(stage := rest[0], Temperature):
        temperature, rest = stage.divisor, rest[1:]
    return None if rest else (top_k, top_p, min_p, temperature)


class Samplers:
    """One model's. Making it checks the file's defaults. Any thread may call `start`."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._defaults = tokenizer, file_settings(metadata)
        self._suppressed = _suppressed_tokens(metadata, len(tokenizer))
        self._infill = GapFilling(tokenizer)
        self._breakers = functools.lru_cache(maxsize=8)(functools.partial(Breakers, tokenizer))
        self._has_warned = False

    def start(self, params: SamplingParams, history: Sequence[int], constraint: Constraint | None = None) -> Sampler:
        """`history` is the prompt, whose ids are already checked."""
        settings, biases = request_settings(params, self._defaults), self._biases(params)
        if settings.mirostat and not self._has_warned:
            self._warn_of_replaced(params, settings)
        seed = secrets.randbits(64) if params.seed is None or params.seed < 0 else params.seed
        return Sampler(
            biases=biases,
            constraint=constraint,
            processor=None if params.logits_processor is None else Processor(params.logits_processor, history),
            stages=self._stages(settings, history, biases, seed),
            is_greedy=settings.is_greedy,
            draws=RandomStream(b"pick", seed),
        )

    def _biases(self, params: SamplingParams) -> dict[int, float]:
        biases, size = dict(params.logit_bias or {}), len(self._tokenizer)
        if (largest := max(biases, default=0)) >= size:
            raise ValueError(f"the token id {largest} in logit_bias is out of range: the ids are 0 to {size - 1}")
        banned = [*self._suppressed, *(self._tokenizer.end_tokens if params.ignore_eos else ())]
        biases |= dict.fromkeys(banned, -math.inf)
        if len(biases) == size and max(biases.values()) == -math.inf:
            raise ValueError("no token can be picked, since logit_bias or ignore_eos bans every one")
        return biases

    def _stages(self, settings: Settings, history: Sequence[int], biases: dict[int, float], seed: int) -> list[Stage]:
        makers: dict[str, Callable[[], Stage]] = {
            "penalties": lambda: Penalties(settings, history, biases),
            "dry": lambda: Dry(settings, history, self._breakers(settings.dry_sequence_breakers)),
            "top_n_sigma": lambda: TopNSigma(settings.top_n_sigma),
            "top_k": lambda: TopK(settings.top_k),
            "typ_p": lambda: Typical(settings.typical_p, settings.min_keep),
            "top_p": lambda: TopP(settings.top_p, settings.min_keep),
            "min_p": lambda: MinP(settings.min_p, settings.min_keep),
            "xtc": lambda: Xtc(
                settings.xtc_probability, settings.xtc_threshold, settings.min_keep, RandomStream(b"xtc", seed)
            ),
            "temperature": lambda: (
                DynamicTemperature(settings.temperature, settings.dynatemp_range, settings.dynatemp_exponent)
                if settings.dynatemp_range
                else Temperature(settings.temperature)
            ),
            "infill": lambda: self._infill,
        }
        is_narrow = settings.top_k < len(self._tokenizer)
        stages = [makers[name]() for name in settings.samplers if name != "top_k" or is_narrow]
        if settings.mirostat:
            kind = MirostatOne if settings.mirostat == 1 else MirostatTwo
            stages.append(kind(settings.mirostat_tau, settings.mirostat_eta))
        return stages

    def _warn_of_replaced(self, params: SamplingParams, settings: Settings) -> None:
        if replaced := [key for name, key in switched_on(vars(params)).items() if name not in settings.samplers]:
            logger.warning("mirostat takes the place of %s, unless `samplers` is given too", " and ".join(replaced))
            self._has_warned = True


def _suppressed_tokens(metadata: Metadata, vocabulary: int) -> list[int]:
    """Those that the file says are never to be generated. A list may name ids of a larger vocabulary."""
    return [token for token in sorted(metadata.ids("tokenizer.ggml.suppress_tokens")) if 0 <= token < vocabulary]
