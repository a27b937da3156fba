"""The tokenizers' kernels, which run on the caller's thread without the GIL, whatever device has the model.

A call of a short text must take only microseconds, so its buffers are `array`s, whose addresses are quick to get.
"""

import copy
import ctypes
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Self

import numpy as np

from gpullm.errors import ModelError
from gpullm.storage import kernel_cache

NONE = -1

_END = b"\xff"  # follows each key of a trie
_MAX_KEY_BYTES, _MAX_WORD_LENGTH = 1 << 30, 1 << 28  # since kernels keep offsets in 32 bits
_MAX_VALUE = (1 << 23) - 1

_TRIE = "int32 int32 int"
_TOKENIZING = f"int32 uint8 int {_TRIE}"
_ARGUMENT_TYPES = {
    "build_trie": f"{_TRIE} int32 int",
    "longest_match": f"{_TOKENIZING} int",
    "word_pieces": f"{_TOKENIZING} int int uint8 int",
    "best_path": f"{_TOKENIZING} int float64 float64 int32 int32",
    "merge_pairs": f"{_TOKENIZING} {_TRIE} int int int int32 int64 int32 int int64",
    "map_characters": "int64 uint8 int uint8 int int32 int uint8",
}


class Trie:
    """A map from byte strings to numbers, with the tokenizers that look their tokens up in one. Thread-safe."""

    def __init__(self, keys: bytes, values: Sequence[int] | np.ndarray) -> None:
        """Build one from keys that each end in the byte 0xFF. Of equal keys the last counts."""
        given, slots = np.array(values, np.int32), 2 * len(values) + 1
        if len(keys) > _MAX_KEY_BYTES or given.max(initial=0) > _MAX_VALUE:
            raise ModelError(
                f"a tokenizer may have {_MAX_VALUE:,} tokens or merges, of {_MAX_KEY_BYTES >> 30} GiB in all"
            )
        self._nodes, self._edges = np.frombuffer(keys, np.uint8) | np.int32(NONE << 8), np.zeros(2 * slots, np.int32)
        self._cells = self._nodes.ctypes.data, self._edges.ctypes.data, slots
        _run("build_trie", *self._cells, given.ctypes.data, len(given))

    @classmethod
    def of_texts(cls, keys: Iterable[str], values: Sequence[int] | np.ndarray) -> Self:
        """Build one from texts. One that is not valid Unicode matches nothing."""
        return cls(_END.join([key.encode("utf-8", "surrogatepass") for key in keys]) + _END, values)

    @classmethod
    def of_ids(cls, ids: Mapping[str, int]) -> Self:
        """Build one from a vocabulary."""
        return cls.of_texts(ids, list(ids.values()))

    @classmethod
    def of_bytes(cls, pairs: Iterable[tuple[bytes, int]]) -> Self:
        """Build one from keys with their values."""
        possible = {key: value for key, value in pairs if _END not in key}
        return cls(_END.join(possible) + _END, list(possible.values()))

    def mapped(self, table: np.ndarray) -> Self:
        """Return a trie of the same keys, with `table[value]` in place of each value."""
        other, (ends,) = copy.copy(self), (self._nodes >= 0).nonzero()
        other._nodes = nodes = self._nodes.copy()
        nodes[ends] = table[nodes[ends] >> 8] << 8 | nodes[ends] & 0xFF
        other._cells = nodes.ctypes.data, *self._cells[1:]
        return other

    def longest_match(self, text: str, unknown: int) -> list[int]:
        """Return the longest token at the text's start, and so on. A byte that starts none is `unknown`."""
        return self._tokenize("longest_match", text.encode(), unknown)

    def word_pieces(self, text: str, mark: str, unknown: int, max_length: int) -> list[int]:
        """Return the longest tokens of each word, which has a mark in place of any space before it.

        Each of ASCII's punctuation marks is a word, as if it had a space on each side.
        A word is one `unknown` if any part of it has no token, or if with its mark it is longer than `max_length`.
        """
        data = array("B", mark.encode())
        return self._tokenize("word_pieces", text.encode(), unknown, max_length, _address(data), len(data))

    def best_path(self, text: str, scores: "array[float]", unknown: int) -> list[int]:
        """Return the tokens whose scores sum highest. The first score is of an unknown character, and then by id."""
        size = len(data := text.encode()) + 1
        totals, path = _zeros("d", size), _zeros("i", 2 * size)
        first_score, lengths = _address(scores) + scores.itemsize, _address(path)
        return self._tokenize("best_path", data, unknown, first_score, _address(totals), lengths, lengths + 4 * size)[
            ::-1
        ]

    def merge_pairs(
        self, text: str, sizes: Sequence[int], ranks: "Trie", joiner: str, whole: str, fallback: "int | array[int]"
    ) -> list[int]:
        """Return the tokens of BPE.

        Args:
            text: Words, one after another.
            sizes: Their lengths, which are above zero.
            ranks: The rank of each pair of pieces that may be merged.
            joiner: An ASCII character that is between the two pieces in those keys, or nothing.
            whole: An ASCII character, or nothing. A word that starts with it is not merged if it is a token.
            fallback: For a piece that is no token, the unknown token or each byte's token.
        """
        if (width := max(sizes, default=0) + 1) > _MAX_WORD_LENGTH:
            raise ValueError(f"the text has a word of more than {_MAX_WORD_LENGTH:,} characters")
        words, work, heap = array("q", sizes), _zeros("i", 5 * width), _zeros("q", 2 * width)
        settings = ord(joiner) if joiner else NONE, ord(whole) if whole else NONE
        fallbacks = (fallback, 0) if isinstance(fallback, int) else (NONE, _address(fallback))
        scratch = _address(words), _address(work), width, _address(heap)
        return self._tokenize("merge_pairs", text.encode(), *ranks._cells, *settings, *fallbacks, *scratch)

    def _tokenize(self, kernel: str, data: bytes, *cells: int) -> list[int]:
        text, tokens = array("B", data), _zeros("i", 2 * len(data) + 1)
        _run(kernel, _address(tokens), _address(text), len(data), *self._cells, *cells)
        return tokens[1 : 1 + tokens[0]].tolist()


def map_characters(text: str, units: "array[int]", replacements: "array[int]") -> str | None:
    """Return a text after the rules of SentencePiece's character map, or None if one has no replacement."""
    data, size, capacity = array("B", text.encode()), array("q", [0]), 0
    rules, size[0] = (_address(units), len(units), _address(replacements)), 2 * len(data) + 1
    while size[0] > capacity:  # which it is a second time only if the text more than doubles
        output = _zeros("B", capacity := size[0])
        _run("map_characters", _address(size), _address(output), capacity, _address(data), len(data), *rules)
    return None if size[0] == NONE else str(output[: size[0]], "utf-8", "replace")


def _run(kernel: str, *cells: int) -> None:
    arguments = array("q", cells)
    _function(kernel)(_address(arguments), 0, 1, 0)


@cache
def _function(name: str) -> Callable[[int, int, int, int], None]:
    from kernels_cpu.library import Kernel, Library  # which loads LLVM

    kernel = Kernel(f"tokenizing.{name}", tuple(_ARGUMENT_TYPES[name].split()))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(Library(kernel_cache("cpu")).address(kernel))


def _zeros(code: str, count: int) -> "array[int]":
    return array(code, [0]) * count


def _address(values: "array[int] | array[float]") -> int:
    return values.buffer_info()[0]
