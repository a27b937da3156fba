"""Word caches. Most words of a text have been seen before, so every tokenizer model encodes word by word."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import pairwise
from operator import iadd

import numpy as np

_MAX_WORDS, _MAX_WORD_LENGTH = 1 << 16, 64
_PAIRS = 1 << 22
_SEPARATOR = "\ud800"  # a lone surrogate is in no token, so it can separate them


class WordCache(dict[str, Sequence[int]]):
    """A cache of each word's tokens. A hit costs one look-up, without the bookkeeping of `functools.lru_cache`."""

    def __init__(self, encode_word: Callable[[str], Sequence[int]], prefix: str = "") -> None:
        self._encode_word, self._prefix = encode_word, prefix

    def __missing__(self, word: str) -> Sequence[int]:
        tokens = tuple(self._encode_word(self._prefix + word))  # which the garbage collector stops walking
        if len(word) <= _MAX_WORD_LENGTH:
            if len(self) >= _MAX_WORDS:
                self.clear()
            self[word] = tokens
        return tokens

    def encode(self, words: Iterable[str], earlier: Sequence[int] = ()) -> list[int]:
        """Return the `earlier` tokens followed by those of the words."""
        return reduce(iadd, map(self.__getitem__, words), list(earlier))


class BoundaryWordCache:
    """A word cache that splits a text wherever no token has the two characters side by side.

    It is slower than splitting at spaces, but finds many more repeats in code and in Chinese, which pays if a new word
    costs much.
    """

    def __init__(self, encode_word: Callable[[str], Sequence[int]], tokens: Iterable[str]) -> None:
        self._words, self._is_joined = WordCache(encode_word), np.zeros(_PAIRS, bool)
        self._is_joined[_pair_hashes(_SEPARATOR.join(tokens))] = True  # a collision only loses a cut

    def encode(self, text: str) -> list[int]:
        """Split a text into words, and return their tokens."""
        cuts = (~self._is_joined.take(_pair_hashes(text))).nonzero()[0] + 1
        return self._words.encode([text[start:end] for start, end in pairwise([0, *cuts.tolist(), len(text)])])


class SpaceWordCache:
    """A word cache that splits before each space that follows no `joining` character. No token may span a split."""

    def __init__(self, encode_word: Callable[[str], Sequence[int]], joining: str = "") -> None:
        self._first, self._later = WordCache(encode_word), WordCache(encode_word, " ")
        self._split: Callable[[str], list[str]] = partial(str.split, sep=" ")
        if joining:
            self._split = re.compile(f" (?<![{re.escape(joining)}] )").split

    def encode(self, text: str) -> list[int]:
        """Split a text into words, and return their tokens."""
        words = iter(self._split(text))
        return self._later.encode(words, self._first[next(words)])


def before_spaces(tokens: Iterable[str], space: str) -> str:
    """Return the characters that some token has before a space, which it writes as `space`."""
    found = re.findall(f"{space}(?<=([^{_SEPARATOR}]){space})", _SEPARATOR.join(tokens))
    return "".join(set(found)).replace(space, " ")


def _pair_hashes(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return (codes[:-1] * 2053 + codes[1:]) & (_PAIRS - 1)
