"""A value for every sampler's parameter: the request's, else the file's, else llama.cpp's default."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.sampling.order import DEFAULT_ORDER, VETOES, canonical, switched_on
from gpullm.sampling.params import SamplingParams

logger = logging.getLogger(__name__)

_FILE_KEYS = {
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}
_REPLACED_BY_MIROSTAT = frozenset({"top_k", "top_p", "min_p"})


@dataclass(frozen=True)
class Settings:
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    top_n_sigma: float = -1.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    min_keep: int = 0
    samplers: tuple[str, ...] = DEFAULT_ORDER

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= 0


def file_settings(metadata: Metadata) -> Settings:
    values: dict[str, Any] = {}
    for name, suffix in _FILE_KEYS.items():
        if (key := f"general.sampling.{suffix}") in metadata:
            number = metadata.real(key)
            values[name] = int(number) if number.is_integer() else number
            try:
                SamplingParams(**{name: values[name]})
            except (TypeError, ValueError) as error:
                raise ModelError(f"the metadata key {key} is wrong: {error}") from None
    if spellings := [text for text in metadata.text("general.sampling.sequence", "").split(";") if text]:
        if unknown := [text for text in spellings if not canonical(text)]:
            logger.warning("general.sampling.sequence names unknown samplers, which are skipped: %s", unknown)
        values["samplers"] = tuple(filter(None, map(canonical, spellings)))
    return Settings(**values)


def request_settings(params: SamplingParams, defaults: Settings) -> Settings:
    """Its `samplers` are just those that run. No default holds off a sampler that the request switches on."""
    given = {name: value for name in vars(defaults) if (value := getattr(params, name)) is not None}
    requested = switched_on(vars(params))
    for key, (name, vetoes) in VETOES.items():
        if name in requested and vetoes(getattr(defaults, key)):
            given.setdefault(key, getattr(Settings, key))
    settings = replace(defaults, **given)

    order, active = list(settings.samplers), {*switched_on(vars(settings)), "infill"}
    for place, name in enumerate(DEFAULT_ORDER):
        if name in requested and name not in order:
            later = (index for index, other in enumerate(order) if other in DEFAULT_ORDER[place:])
            order.insert(next(later, len(order)), name)
    if "temperature" not in order:
        settings = replace(settings, temperature=1.0)
    if settings.is_greedy:
        return replace(settings, samplers=_among(order, active & {"penalties", "dry"}), mirostat=0)
    if settings.mirostat and params.samplers is None:
        # Clients send their usual filters along with mirostat, which could not reach its target behind them.
        active -= _REPLACED_BY_MIROSTAT if params.mirostat else _REPLACED_BY_MIROSTAT - requested.keys()
    return replace(settings, samplers=_among(order, active))


def _among(order: list[str], names: set[str]) -> tuple[str, ...]:
    return tuple(name for name in order if name in names)
