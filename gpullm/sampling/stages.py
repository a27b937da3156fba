"""The samplers that run on the host.

To add one, subclass `Stage` in this file, and declare its parameters in `SamplingParams`. The order of the
classes in this file is the default order of the chain.
"""

# ruff: noqa: RUF012 (`Stage` types the class attributes)

import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from gpullm.sampling.candidates import HUGE, Candidates, RandomStream, top_indices
from gpullm.sampling.dry import Breakers, suffix_match_lengths
from gpullm.tokenizers import Tokenizer

_INFILL_THRESHOLD = 0.2

Conditions = Mapping[str, Callable[[Any], bool]]

SAMPLERS: dict[str, type["Stage"]] = {}
"""Every subclass of `Stage` that has names, by the first, in the order of their definitions."""


class StageInputs(NamedTuple):
    """What the stages of one request are built from."""

    settings: SimpleNamespace  # a value for each sampler parameter of `SamplingParams`, never None
    history: Sequence[int]
    biases: Mapping[int, float]
    seed: int
    per_model: Callable[..., Any]  # `per_model(make, *args)` is `make(tokenizer, *args)`, cached across requests


class Stage:
    """One sampler in a request's chain. Its class attributes say how a request names it and switches it on.

    Attributes:
        names: Its name in `SamplingParams.samplers`, then any aliases. Case, dashes and underscores never matter.
        letter: llama.cpp's abbreviation of that name.
        on_if: Conditions on parameters, any of which switches it on. With none, it runs only if `samplers` names it.
        off_if: Conditions that keep it off whatever `on_if` says.
        runs_when_greedy: Whether it also runs at temperature 0.
    """

    names: tuple[str, ...]
    letter = ""
    on_if: Conditions = {}
    off_if: Conditions = {}
    runs_when_greedy = False

    def __init_subclass__(cls) -> None:
        if "names" in vars(cls):  # Mirostat has none, since it replaces the chain
            SAMPLERS[cls.names[0]] = cls

    def __init__(self, inputs: StageInputs) -> None:
        self.settings = inputs.settings

    def __call__(self, candidates: Candidates) -> Candidates:
        """Return the candidates that remain, of which at least one is not banned. Logits may be changed in place."""
        raise NotImplementedError

    def accept(self, token: int) -> None:
        """Record the token that came next."""


class Penalties(Stage):
    """Applies the repeat, frequency and presence penalties.

    It keeps a table with a row (bias, repeat, subtracted) for each token that is in the window or has a bias. A new
    token changes at most two rows. The biases are there only for `table`: on the host they precede the chain.
    """

    names, letter = ("penalties",), "e"
    on_if = {
        "repeat_penalty": lambda value: value != 1,
        "frequency_penalty": lambda value: value != 0,
        "presence_penalty": lambda value: value != 0,
    }
    off_if = {"repeat_last_n": lambda value: value == 0}
    runs_when_greedy = True

    def __init__(self, inputs: StageInputs) -> None:
        super().__init__(inputs)
        history, self._biases, self._last_n = inputs.history, inputs.biases, self.settings.repeat_last_n
        self._window = deque(np.asarray(history[-self._last_n :] if self._last_n > 0 else history).tolist())
        self._counts = Counter(self._window)
        self._row_of = {token: row for row, token in enumerate({**self._biases, **self._counts})}
        self._tokens = np.array(list(self._row_of), np.int32)
        rows = [self._adjustment(token, self._counts[token]) for token in self._row_of]
        self._rows = np.array(rows, np.float32).reshape(-1, 3)

    @property
    def table_size(self) -> int:
        """The number of rows in the table."""
        return len(self._row_of)

    def __call__(self, candidates: Candidates) -> Candidates:
        positions, present = candidates.find(self._tokens[: len(self._row_of)])
        _, repeat, subtracted = self._rows[: len(self._row_of)][present].T
        logits = candidates.logits[positions]
        candidates.logits[positions] = np.where(logits > 0, logits / repeat, logits * repeat) - subtracted
        return candidates

    def accept(self, token: int) -> None:
        self._window.append(token)
        self._count(token, 1)
        if 0 < self._last_n < len(self._window):
            self._count(self._window.popleft(), -1)

    def table(self, assumed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return a copy of the tokens and rows as they would be after `assumed`. Some rows may have no effect."""
        size = len(self._row_of)
        if not len(assumed):
            return self._tokens[:size].copy(), self._rows[:size].copy()
        changes = dict.fromkeys(assumed, 0)
        for token in assumed:
            changes[token] += 1
        leaving = max(len(self._window) + len(assumed) - self._last_n, 0) if self._last_n > 0 else 0
        for token in islice(chain(self._window, assumed), leaving):
            changes[token] = changes.get(token, 0) - 1
        tokens, rows = self._copy(size + len(changes))
        for token, change in changes.items():
            if (row := self._row_of.get(token)) is None:
                row, size = size, size + 1
            tokens[row], rows[row] = token, self._adjustment(token, self._counts[token] + change)
        return tokens[:size], rows[:size]

    def _adjustment(self, token: int, count: int) -> tuple[float, float, float]:
        bias, settings = self._biases.get(token, 0.0), self.settings
        if not count:
            return bias, 1.0, 0.0
        return bias, settings.repeat_penalty, count * settings.frequency_penalty + settings.presence_penalty

    def _count(self, token: int, change: int) -> None:
        self._counts[token] += change
        if self._counts[token] or token in self._biases:
            if len(self._row_of) == len(self._tokens):
                self._tokens, self._rows = self._copy(2 * len(self._row_of) + 1)
            row = self._row_of.setdefault(token, len(self._row_of))
            self._tokens[row], self._rows[row] = token, self._adjustment(token, self._counts[token])
            return
        del self._counts[token]
        row, last = self._row_of.pop(token), len(self._row_of)
        if row != last:
            self._tokens[row], self._rows[row] = self._tokens[last], self._rows[last]
            self._row_of[int(self._tokens[row])] = row

    def _copy(self, capacity: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, rows, size = np.empty(capacity, np.int32), np.empty((capacity, 3), np.float32), len(self._row_of)
        tokens[:size], rows[:size] = self._tokens[:size], self._rows[:size]
        return tokens, rows


class Dry(Stage):
    """Penalizes the tokens that would extend a repeated phrase ("don't repeat yourself").

    `_matches[i]` is how many tokens before `_window[i]` equal the last ones. It may count some that have left the
    window.
    """

    names, letter = ("dry",), "d"
    on_if = {"dry_multiplier": lambda value: value > 0}
    off_if = {"dry_penalty_last_n": lambda value: value == 0}
    runs_when_greedy = True

    def __init__(self, inputs: StageInputs) -> None:
        super().__init__(inputs)
        history, self._last_n = inputs.history, self.settings.dry_penalty_last_n
        self._breakers: Breakers = inputs.per_model(Breakers, self.settings.dry_sequence_breakers)
        self._window = np.array(history[-self._last_n :] if self._last_n > 0 else history, np.int32)
        self._matches = suffix_match_lengths(self._window)
        self._breaker: tuple[int, int] | None = None  # how many tokens back the latest one starts and stops
        self._look_for_breaker(self._window)

    def __call__(self, candidates: Candidates) -> Candidates:
        settings, unbroken = self.settings, len(self._window)
        if self._breaker and self._breaker[0] <= len(self._window):
            unbroken = self._breaker[1]
        if unbroken < settings.dry_allowed_length:
            return candidates
        first = max(settings.dry_allowed_length, 1)
        repeats = first + np.flatnonzero(self._matches[first:] >= settings.dry_allowed_length)
        if not len(repeats):
            return candidates
        tokens, groups = np.unique(self._window[repeats], return_inverse=True)
        lengths = np.zeros(len(tokens), repeats.dtype)
        np.maximum.at(lengths, groups, np.minimum(self._matches[repeats], repeats))
        excess = np.minimum(lengths, unbroken) - settings.dry_allowed_length
        penalties = np.minimum(settings.dry_multiplier * np.float64(settings.dry_base) ** excess, HUGE)
        penalties[[() in self._breakers.tails(token) for token in tokens.tolist()]] = 0
        positions, present = candidates.find(tokens)
        candidates.logits[positions] -= penalties[present]
        return candidates

    def accept(self, token: int) -> None:
        matches = np.zeros(len(self._window) + 1, np.int32)
        np.multiply(self._matches + 1, self._window == token, out=matches[1:])
        start = int(len(self._window) == self._last_n)
        self._window, self._matches = np.append(self._window, np.int32(token))[start:], matches[start:]
        if self._breaker:
            self._breaker = self._breaker[0] + 1, self._breaker[1] + 1
        self._look_for_breaker(self._window[max(len(self._window) - self._breakers.max_tokens, 0) :])

    def _look_for_breaker(self, recent: np.ndarray) -> None:
        if found := self._breakers.latest(recent.tolist()):
            self._breaker = len(recent) - found[0], len(recent) - found[1]


class TopNSigma(Stage):
    """Keeps the logits within `top_n_sigma` standard deviations of the largest."""

    names, letter = ("top_n_sigma",), "s"
    on_if = {"top_n_sigma": lambda value: value > 0}

    def __call__(self, candidates: Candidates) -> Candidates:
        logits = candidates.logits
        deviation = (logits if logits.min() > -np.inf else logits[logits > -np.inf]).std(dtype=np.float64)
        floor = logits.max() - self.settings.top_n_sigma * deviation
        # The rest are banned and not dropped, because the dynamic temperature and infill count them.
        return candidates.with_logits(np.where(logits >= floor, logits, -np.inf))


class TopK(Stage):
    """Keeps the `top_k` likeliest tokens."""

    names, letter = ("top_k",), "k"
    on_if = {"top_k": lambda value: value > 0}

    def __call__(self, candidates: Candidates) -> Candidates:
        return candidates.top(self.settings.top_k)


class Typical(Stage):
    """Keeps the tokens whose surprise is nearest to the entropy, until their probabilities pass `typical_p`."""

    names, letter = ("typ_p", "typ", "typical", "typical_p"), "y"
    on_if = {"typical_p": lambda value: value < 1}

    def __call__(self, candidates: Candidates) -> Candidates:
        weights, gaps = candidates.weights(), candidates.logits - np.float64(candidates.logits.max())
        # A surprise and the entropy both hold the softmax's normaliser, so their difference needs only the logits.
        nearness = -np.abs(gaps - _expectation(gaps, weights))
        count = _count_for_mass(nearness, weights, self.settings.typical_p, "right")
        return candidates.keep(top_indices(nearness, max(count, self.settings.min_keep)))


class TopP(Stage):
    """Keeps the fewest likeliest tokens whose probabilities reach `top_p`."""

    names, letter = ("top_p", "nucleus"), "p"
    on_if = {"top_p": lambda value: value < 1}

    def __call__(self, candidates: Candidates) -> Candidates:
        count = _count_for_mass(candidates.logits, candidates.weights(), self.settings.top_p, "left")
        return candidates.top(max(count, self.settings.min_keep))


class MinP(Stage):
    """Keeps the tokens that are at least `min_p` times as likely as the likeliest."""

    names, letter = ("min_p",), "m"
    on_if = {"min_p": lambda value: value > 0}

    def __call__(self, candidates: Candidates) -> Candidates:
        settings = self.settings
        likely = np.flatnonzero(candidates.logits >= candidates.logits.max() + math.log(settings.min_p))
        return candidates.keep(likely) if len(likely) >= settings.min_keep else candidates.top(settings.min_keep)


class Xtc(Stage):
    """Excludes top choices: at random, drops all tokens that reach `xtc_threshold` but the least likely of them."""

    names, letter = ("xtc",), "x"
    on_if = {"xtc_probability": lambda value: value > 0}
    off_if = {"xtc_threshold": lambda value: value > 0.5}

    def __init__(self, inputs: StageInputs) -> None:
        super().__init__(inputs)
        self._coins = RandomStream(b"xtc", inputs.seed)

    def __call__(self, candidates: Candidates) -> Candidates:
        if self._coins.peek() >= self.settings.xtc_probability:
            return candidates
        are_likely = (candidates.probabilities() >= self.settings.xtc_threshold) & (candidates.logits > -np.inf)
        dropped = int(np.count_nonzero(are_likely)) - 1
        if dropped < 1 or len(are_likely) - dropped < self.settings.min_keep:
            return candidates
        kept = np.ones_like(are_likely)
        kept[top_indices(candidates.logits, dropped)] = False
        return candidates.keep(kept)

    def accept(self, token: int) -> None:
        self._coins.advance()


class Temperature(Stage):
    """Divides the logits by the temperature. With `dynatemp_range`, that rises with the candidates' entropy."""

    names, letter = ("temperature", "temp"), "t"
    on_if = {"temperature": lambda value: value != 1, "dynatemp_range": lambda value: value > 0}

    def __call__(self, candidates: Candidates) -> Candidates:
        settings, temperature = self.settings, self.settings.temperature
        if settings.dynatemp_range:
            if len(candidates.tokens) == 1:
                return candidates
            weights, gaps = candidates.weights(), candidates.logits - candidates.logits.max()
            entropy = math.log(weights.sum(dtype=np.float64)) - _expectation(gaps, weights)
            fraction = min(entropy / math.log(len(weights)), 1.0) ** settings.dynatemp_exponent
            low, high = max(temperature - settings.dynatemp_range, 0.0), temperature + settings.dynatemp_range
            temperature = low + fraction * (high - low)
        return candidates.with_logits(candidates.logits / np.float64(clamp_temperature(temperature)))


class InfillFilter(Stage):
    """Continues a fill-in-the-middle completion only while the model is confident, and otherwise ends it."""

    names, letter = ("infill",), "i"

    def __init__(self, inputs: StageInputs) -> None:
        super().__init__(inputs)
        self._piece, self._ends = inputs.per_model(_infill_tables)

    def __call__(self, candidates: Candidates) -> Candidates:
        probabilities, are_ends = candidates.probabilities(), np.isin(candidates.tokens, self._ends)
        ending = probabilities[are_ends].sum()
        if 3 * len(probabilities) * ending > 1 - ending:
            return candidates.keep(are_ends)
        probabilities = self._merge_prefixes(candidates, probabilities)
        are_confident = ~are_ends & (probabilities >= _INFILL_THRESHOLD)
        if count := np.count_nonzero(are_confident):
            fair_share = probabilities[are_confident | are_ends].sum() / (count + 1)
            return candidates.keep((are_confident & (probabilities >= fair_share)) | (are_ends & (probabilities > 0)))
        if len(allowed := self._ends[candidates.initial[self._ends] > -np.inf]):
            return Candidates(allowed[:1], np.ones(1, np.float32), candidates.initial)
        return candidates.keep(top_indices(probabilities, 1))

    def _merge_prefixes(self, candidates: Candidates, probabilities: np.ndarray) -> np.ndarray:
        """Merge each token whose text begins another's into the likelier of the two. The likeliest merge first."""
        possible = np.flatnonzero(probabilities)
        ranked = possible[np.argsort(-candidates.logits[possible], kind="stable")]
        pieces = [self._piece(token) for token in candidates.tokens[ranked].tolist()]
        longer: dict[bytes, list[int]] = {piece: [] for piece in pieces}
        for rank, piece in enumerate(pieces):
            for length in range(1, len(piece) + 1):
                if (start := piece[:length]) in longer:
                    longer[start].append(rank)
        shares = probabilities[ranked].tolist()
        for rank, piece in enumerate(pieces):
            for rival in longer[piece]:
                if rival != rank and shares[rank] and shares[rival]:
                    both = shares[rank] + shares[rival]
                    shares[rank], shares[rival] = (both, 0.0) if shares[rank] >= shares[rival] else (0.0, both)
        merged = np.zeros_like(probabilities)
        merged[ranked] = shares
        return merged


DEFAULT_ORDER = tuple(name for name, stage in SAMPLERS.items() if stage.on_if)


def enabled_samplers(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the samplers that `values` switch on, each with a parameter that does so. A value of None is ignored."""

    def met(conditions: Conditions) -> list[str]:
        return [key for key, holds in conditions.items() if values[key] is not None and holds(values[key])]

    return {name: key for name, stage in SAMPLERS.items() if not met(stage.off_if) for key in met(stage.on_if)}


def canonical_name(spelling: str) -> str | None:
    """Return the name of the sampler that `spelling` stands for, or None if there is none."""
    key = spelling.strip().lower().replace("-", "").replace("_", "")
    for name, stage in SAMPLERS.items():
        if any(key == alias.replace("_", "") for alias in stage.names):
            return name
    return None


def sampler_names(argument: str, value: object) -> tuple[str, ...] | None:
    """Return canonical names from a list, a string of names between semicolons, or a string of llama.cpp's letters."""
    if value is None:
        return None
    if isinstance(value, str):
        letters = {stage.letter: name for name, stage in SAMPLERS.items()}
        are_letters = not canonical_name(value) and set(value) <= letters.keys()
        value = [letters[letter] for letter in value] if are_letters else value.split(";")
    if not isinstance(value, Sequence) or not all(isinstance(spelling, str) for spelling in value):
        raise TypeError(f"{argument} must be a list of names")
    names = []
    for spelling in value:
        if not (name := canonical_name(spelling)):
            raise ValueError(
                f"{argument} names the unknown sampler {spelling!r}; the choices are {', '.join(SAMPLERS)}"
            )
        names.append(name)
    return tuple(names)


def clamp_temperature(temperature: float) -> float:
    """Return the nearest temperature that is safe to divide logits by."""
    return min(max(temperature, 1 / HUGE), HUGE)


def _infill_tables(tokenizer: Tokenizer) -> tuple[Callable[[int], bytes], np.ndarray]:
    """Return a cached lookup of a token's bytes, and the end tokens with the preferred one first."""
    preferred = tokenizer.special_tokens.get("eot", tokenizer.eos_token)
    ends = sorted(tokenizer.end_tokens, key=lambda token: (token != preferred, token))
    return functools.lru_cache(maxsize=1 << 16)(tokenizer.token_bytes), np.array(ends, np.int32)


def _expectation(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted mean. The floor keeps a banned token's minus infinity, of weight 0, from making a NaN."""
    return float((np.maximum(values, -HUGE) * weights).sum(dtype=np.float64) / weights.sum(dtype=np.float64))


def _count_for_mass(scores: np.ndarray, weights: np.ndarray, mass: float, side: Literal["left", "right"]) -> int:
    """Return how many of the highest scores it takes to reach ("left") or pass ("right") this share of the weight."""
    target, count = mass * weights.sum(dtype=np.float64), 128
    while count < len(scores):
        front = top_indices(scores, count)
        if weights[front].sum(dtype=np.float64) > target:
            scores, weights = scores[front], weights[front]
            break
        count *= 8
    sums = weights[np.argsort(-scores)].cumsum(dtype=np.float64)
    return int(sums.searchsorted(target, side)) + 1
