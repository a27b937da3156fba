"""The samplers' names, and the parameters that switch each on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

DEFAULT_ORDER = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")

_NAMES = (*DEFAULT_ORDER, "infill")
_LETTERS = dict(zip("edskypmxti", _NAMES, strict=True))
_SPELLINGS = {name.replace("_", ""): name for name in _NAMES} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
    "typical": "typ_p",
    "typicalp": "typ_p",
}

_SWITCHES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "repeat_penalty": ("penalties", lambda value: value != 1),
    "frequency_penalty": ("penalties", lambda value: value != 0),
    "presence_penalty": ("penalties", lambda value: value != 0),
    "dry_multiplier": ("dry", lambda value: value > 0),
    "top_n_sigma": ("top_n_sigma", lambda value: value > 0),
    "top_k": ("top_k", lambda value: value > 0),
    "typical_p": ("typ_p", lambda value: value < 1),
    "top_p": ("top_p", lambda value: value < 1),
    "min_p": ("min_p", lambda value: value > 0),
    "xtc_probability": ("xtc", lambda value: value > 0),
    "temperature": ("temperature", lambda value: value != 1),
    "dynatemp_range": ("temperature", lambda value: value > 0),
}

VETOES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "repeat_last_n": ("penalties", lambda value: value == 0),
    "dry_penalty_last_n": ("dry", lambda value: value == 0),
    "xtc_threshold": ("xtc", lambda value: value > 0.5),
}
"""The parameters that can hold a sampler off, whatever its switches say."""


def switched_on(values: Mapping[str, Any]) -> dict[str, str]:
    """The samplers that these parameters switch on, each with a parameter that does so. None says nothing."""

    def matching(rules: Mapping[str, tuple[str, Callable[[float], bool]]]) -> dict[str, str]:
        return {name: key for key, (name, holds) in rules.items() if values[key] is not None and holds(values[key])}

    vetoed = matching(VETOES)
    return {name: key for name, key in matching(_SWITCHES).items() if name not in vetoed}


def canonical(spelling: str) -> str | None:
    return _SPELLINGS.get(spelling.strip().lower().replace("-", "").replace("_", ""))


def sampler_names(argument: str, value: object) -> tuple[str, ...] | None:
    """From a list of names, a string of them between semicolons, or a string of llama.cpp's letters."""
    if value is None:
        return None
    if isinstance(value, str):
        are_letters = not canonical(value) and set(value) <= _LETTERS.keys()
        value = [_LETTERS[letter] for letter in value] if are_letters else value.split(";")
    if not isinstance(value, Sequence) or not all(isinstance(spelling, str) for spelling in value):
        raise TypeError(f"{argument} must be a list of names")
    names = []
    for spelling in value:
        if not (name := canonical(spelling)):
            raise ValueError(f"{argument} names the unknown sampler {spelling!r}; the choices are {', '.join(_NAMES)}")
        names.append(name)
    return tuple(names)
