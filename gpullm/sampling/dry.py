"""The searches behind the DRY sampler: for sequence breakers, and for repeats of the latest tokens."""

import functools
from collections.abc import Sequence

import numpy as np

from gpullm.tokenizers import Tokenizer

_CACHED_TOKENS = 1 << 14


class Breakers:
    """An index of where DRY's sequence breakers lie in a vocabulary. Each token is examined when it is first met."""

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str]) -> None:
        self._tokenizer, self._texts = tokenizer, [text.encode() for text in texts]
        self._suffixes: dict[bytes, list[bytes]] = {}
        for text in self._texts:
            for cut in range(1, len(text)):
                self._suffixes.setdefault(text[:cut], []).append(text[cut:])
        # A breaker spans at most a token for each byte, and three for a space that a tokenizer may put before a suffix.
        self.max_tokens = max((len(text) + 3 if len(text) > 1 else 1 for text in self._texts), default=0)
        self.tails = functools.lru_cache(_CACHED_TOKENS)(self._tails)
        self._encode = functools.cache(self._encode_rest)

    def latest(self, tokens: list[int]) -> tuple[int, int] | None:
        """Return the half-open range of the breaker that starts last, and of those the longest."""
        for start in reversed(range(len(tokens))):
            for tail in self.tails(tokens[start]):
                stop = start + 1 + len(tail)
                if tuple(tokens[start + 1 : stop]) == tail:
                    return start, stop
        return None

    def _tails(self, token: int) -> list[tuple[int, ...]]:
        """Return the runs of tokens that complete a breaker after `token`, longest first. A run may be empty."""
        piece = self._tokenizer.token_bytes(token, special=True)
        runs: set[tuple[int, ...]] = {()} if any(text in piece for text in self._texts) else set()
        for ending in (piece[cut:] for cut in range(len(piece))):
            runs.update(self._encode(rest) for rest in self._suffixes.get(ending, ()) if ending + rest not in piece)
        return sorted(runs, key=len, reverse=True)

    def _encode_rest(self, rest: bytes) -> tuple[int, ...]:
        """Tokenize a breaker's suffix. Bytes that finish a character are not text, so each becomes its own token."""
        text = rest.decode(errors="ignore")
        loose = [self._byte_tokens.get(rest[index : index + 1], -1) for index in range(len(rest) - len(text.encode()))]
        return *loose, *self._tokenizer.encode(text, add_special=False, parse_special=False)

    @functools.cached_property
    def _byte_tokens(self) -> dict[bytes, int]:
        tokenizer = self._tokenizer
        return {piece: token for token in range(len(tokenizer)) if len(piece := tokenizer.token_bytes(token)) == 1}


def suffix_match_lengths(tokens: np.ndarray) -> np.ndarray:
    """Return, for each position, how many of the tokens just before it equal the last tokens.

    Runs of 1, 2, 4, ... tokens are given numbers, the same for equal runs, until the last run occurs nowhere else. Each
    length is then found a binary digit at a time. So even one token, repeated, takes a logarithmic number of passes.
    """
    count = len(tokens)
    # A run is known by where it stops. A sentinel before the first token makes runs that stick out unique.
    levels = [np.concatenate([[0], tokens.astype(np.int64) + 1])]
    while (levels[-1][:-1] == levels[-1][-1]).any():
        numbers, width = levels[-1], 1 << len(levels) - 1
        earlier = numbers[np.maximum(np.arange(count + 1) - width, 0)]
        levels.append(np.unique(earlier << 32 | numbers, return_inverse=True)[1])
    stops, lengths = np.arange(count), np.zeros(count, np.int32)
    for digit, numbers in reversed(list(enumerate(levels[:-1]))):
        lengths[numbers[stops - lengths] == numbers[count - lengths]] += 1 << digit
    return lengths
