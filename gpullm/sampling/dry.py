"""DRY: a penalty on the tokens that would lengthen a repeated passage."""

import functools
from collections.abc import Sequence

import numpy as np

from gpullm.sampling.candidates import HUGE, Candidates, Stage
from gpullm.sampling.settings import Settings
from gpullm.tokenizers import Tokenizer

_CACHED_TOKENS = 1 << 14


class Breakers:
    """Where some strings lie in the tokens of one vocabulary. Each token is examined when it is first met."""

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str]) -> None:
        self._tokenizer, self._texts = tokenizer, [text.encode() for text in texts]
        self._rests: dict[bytes, list[bytes]] = {}
        for text in self._texts:
            for cut in range(1, len(text)):
                self._rests.setdefault(text[:cut], []).append(text[cut:])
        # The most tokens that one spans: a byte each, and three for the space that a tokenizer may put before a rest.
        self.reach = max((len(text) + 3 if len(text) > 1 else 1 for text in self._texts), default=0)
        self.sequels = functools.lru_cache(_CACHED_TOKENS)(self._sequels)
        self._encode = functools.cache(self._encode_rest)

    def latest(self, tokens: list[int]) -> tuple[int, int] | None:
        """The half-open range of the breaker that starts last, and of those the longest."""
        for start in reversed(range(len(tokens))):
            for sequel in self.sequels(tokens[start]):
                stop = start + 1 + len(sequel)
                if tuple(tokens[start + 1 : stop]) == sequel:
                    return start, stop
        return None

    def _sequels(self, token: int) -> list[tuple[int, ...]]:
        """The runs of tokens that make a breaker when they follow this one, longest first. An empty run may be one."""
        piece = self._tokenizer.token_bytes(token, special=True)
        runs: set[tuple[int, ...]] = {()} if any(text in piece for text in self._texts) else set()
        for ending in (piece[cut:] for cut in range(len(piece))):
            runs.update(self._encode(rest) for rest in self._rests.get(ending, ()) if ending + rest not in piece)
        return sorted(runs, key=len, reverse=True)

    def _encode_rest(self, rest: bytes) -> tuple[int, ...]:
        """The bytes that finish a character are no text, so each is taken as a token of its own."""
        text = rest.decode(errors="ignore")
        loose = [self._byte_tokens.get(rest[index : index + 1], -1) for index in range(len(rest) - len(text.encode()))]
        return *loose, *self._tokenizer.encode(text, add_special=False, parse_special=False)

    @functools.cached_property
    def _byte_tokens(self) -> dict[bytes, int]:
        tokenizer = self._tokenizer
        return {piece: token for token in range(len(tokenizer)) if len(piece := tokenizer.token_bytes(token)) == 1}


class Dry(Stage):
    """`_echoes[i]` is how many tokens before `_window[i]` equal the last ones, which may count some that have left."""

    def __init__(self, settings: Settings, history: Sequence[int], breakers: Breakers) -> None:
        self._settings, self._breakers, self._span = settings, breakers, settings.dry_penalty_last_n
        self._window = np.array(history[-self._span :] if self._span > 0 else history, np.int32)
        self._echoes = echo_lengths(self._window)
        self._breaker: tuple[int, int] | None = None  # how many tokens back the latest one starts and stops
        self._look_for_breaker(self._window)

    def __call__(self, candidates: Candidates) -> Candidates:
        settings, unbroken = self._settings, len(self._window)
        if self._breaker and self._breaker[0] <= len(self._window):
            unbroken = self._breaker[1]
        if unbroken < settings.dry_allowed_length:
            return candidates
        first = max(settings.dry_allowed_length, 1)
        places = first + np.flatnonzero(self._echoes[first:] >= settings.dry_allowed_length)
        if not len(places):
            return candidates
        tokens, groups = np.unique(self._window[places], return_inverse=True)
        lengths = np.zeros(len(tokens), places.dtype)
        np.maximum.at(lengths, groups, np.minimum(self._echoes[places], places))
        excess = np.minimum(lengths, unbroken) - settings.dry_allowed_length
        penalties = np.minimum(settings.dry_multiplier * np.float64(settings.dry_base) ** excess, HUGE)
        penalties[[() in self._breakers.sequels(token) for token in tokens.tolist()]] = 0
        positions, present = candidates.find(tokens)
        candidates.logits[positions] -= penalties[present]
        return candidates

    def accept(self, token: int) -> None:
        echoes = np.zeros(len(self._window) + 1, np.int32)
        np.multiply(self._echoes + 1, self._window == token, out=echoes[1:])
        start = int(len(self._window) == self._span)
        self._window, self._echoes = np.append(self._window, np.int32(token))[start:], echoes[start:]
        if self._breaker:
            self._breaker = self._breaker[0] + 1, self._breaker[1] + 1
        self._look_for_breaker(self._window[max(len(self._window) - self._breakers.reach, 0) :])

    def _look_for_breaker(self, recent: np.ndarray) -> None:
        if found := self._breakers.latest(recent.tolist()):
            self._breaker = len(recent) - found[0], len(recent) - found[1]


def echo_lengths(tokens: np.ndarray) -> np.ndarray:
    """For each position, how many of the tokens just before it equal the last tokens.

    Runs of 1, 2, 4, ... tokens are given numbers, the same for equal runs, until the last run occurs nowhere else. Each
    length is then found a binary digit at a time. So even one token, repeated, takes a logarithmic number of passes.
    """
    count = len(tokens)
    # A run is known by where it stops. The mark before the first token makes those that stick out unlike all others.
    levels = [np.concatenate([[0], tokens.astype(np.int64) + 1])]
    while (levels[-1][:-1] == levels[-1][-1]).any():
        numbers, width = levels[-1], 1 << len(levels) - 1
        earlier = numbers[np.maximum(np.arange(count + 1) - width, 0)]
        levels.append(np.unique(earlier << 32 | numbers, return_inverse=True)[1])
    stops, lengths = np.arange(count), np.zeros(count, np.int32)
    for digit, numbers in reversed(list(enumerate(levels[:-1]))):
        lengths[numbers[stops - lengths] == numbers[count - lengths]] += 1 << digit
    return lengths
