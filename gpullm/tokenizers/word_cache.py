"""A cache of words' tokens, since most words of a text have been seen before."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import iadd

_MAX_WORDS, _MAX_WORD_LENGTH = 1 << 16, 64


class WordCache(dict[str, Sequence[int]]):
    """A cache of each word's tokens. A hit costs one look-up, without the bookkeeping of `functools.lru_cache`."""

    def __init__(self, encode_word: Callable[[str], Sequence[int]]) -> None:
        self._encode_word = encode_word

    def __missing__(self, word: str) -> Sequence[int]:
        tokens = tuple(self._encode_word(word))  # which the garbage collector stops walking
        if len(word) <= _MAX_WORD_LENGTH:
            if len(self) >= _MAX_WORDS:
                self.clear()
            self[word] = tokens
        return tokens

    def encode(self, words: Iterable[str]) -> list[int]:
        """Return the tokens of the words."""
        return reduce(iadd, map(self.__getitem__, words), [])
