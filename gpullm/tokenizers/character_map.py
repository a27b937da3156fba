"""SentencePiece's normalisation rules, which a file holds precompiled. The longest rule that matches is applied.

    | size of the trie, uint32 | the trie, uint32 units | the replacements, each ending in a zero byte |

The trie is a double array over the bytes of UTF-8. From a node, the unit at `node ^ byte` describes the child:

    | bit 31 | bits 10 to 30 | bit 9 | bit 8 | bits 0 to 7 |
    | 0 | child ^ this unit's index | that is shifted by 8 | a rule ends here | the byte |

Where a rule ends, the unit at the child itself has bit 31 set, and below it the offset of the replacement.
"""

import functools

import numpy as np

from gpullm.errors import ModelError
from gpullm.files import Metadata

_KEY = "tokenizer.ggml.precompiled_charsmap"
_IS_VALUE, _ENDS_RULE = 1 << 31, 1 << 8
_ASCII = "".join(map(chr, range(0x20, 0x7F)))


class CharacterMap:
    """The normalizer in `tokenizer.ggml.precompiled_charsmap`."""

    def __init__(self, metadata: Metadata) -> None:
        data = metadata.blob(_KEY)
        size = int.from_bytes(data[:4], "little")
        if data and (not size or size % 4 or size + 4 >= len(data) or data[-1]):
            raise ModelError(f"the metadata key {_KEY} is damaged: its trie and replacements do not fill it")
        self._units: list[int] = np.frombuffer(data[4 : 4 + size], "<u4").tolist()
        self._replacements = data[4 + size :]
        if max(self._units, default=0) - _IS_VALUE >= len(self._replacements):
            raise ModelError(f"the metadata key {_KEY} is damaged: a rule points beyond the replacements")
        self._root = self._child(0) if data else 0
        self._step = functools.lru_cache(1 << 16)(self._follow)
        firsts = [step for character in _ASCII if (step := self._follow(self._root, character))]
        self._keeps_ascii = not any(
            replacement is not None or any(self._follow(node, character) for character in _ASCII)
            for node, replacement in firsts
        )

    def apply(self, text: str) -> str:
        """Return the normalized text."""
        if self._keeps_ascii and text.isascii() and text.isprintable():
            return text
        parts, start = [], 0
        while start < len(text):
            node, at, part, end = self._root, start, text[start], start + 1
            while at < len(text) and (step := self._step(node, text[at])):
                (node, replacement), at = step, at + 1
                if replacement is not None:
                    part, end = replacement, at
            parts.append(part)
            start = end
        return "".join(parts)

    def _follow(self, node: int, character: str) -> tuple[int, str | None] | None:
        """Return the node after a character, and the replacement if a rule ends there."""
        units = self._units
        for byte in character.encode():
            index = node ^ byte
            if not byte or index >= len(units) or units[index] & (_IS_VALUE | 0xFF) != byte:
                return None
            node = self._child(index)
        if not units[index] & _ENDS_RULE:
            return node, None
        if node >= len(units) or not units[node] & _IS_VALUE:
            raise ModelError(f"the metadata key {_KEY} is damaged: a rule for {character!r} has no replacement")
        start = units[node] - _IS_VALUE
        return node, self._replacements[start : self._replacements.index(0, start)].decode(errors="replace")

    def _child(self, index: int) -> int:
        unit = self._units[index]
        return index ^ (unit >> 10 << (8 if unit & 1 << 9 else 0))
