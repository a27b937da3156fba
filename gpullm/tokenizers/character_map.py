"""SentencePiece's normalisation rules, which a file holds precompiled. The longest rule that matches is applied.

    | size of the trie, uint32 | the trie, uint32 units | the replacements, each ending in a zero byte |

The trie is a double array over the bytes of UTF-8. From a node, the unit at `node ^ byte` describes the child:

    | bit 31 | bits 10 to 30 | bit 9 | bit 8 | bits 0 to 7 |
    | 0 | child ^ this unit's index | that is shifted by 8 | a rule ends here | the byte |

Where a rule ends, the unit at the child itself has bit 31 set, and below it the offset of the replacement.
"""

from array import array

from gpullm.backends.tokenizing import map_characters
from gpullm.errors import ModelError
from gpullm.files import Metadata

_KEY = "tokenizer.ggml.precompiled_charsmap"
_IS_VALUE = 1 << 31


class CharacterMap:
    """The normalizer in `tokenizer.ggml.precompiled_charsmap`."""

    def __init__(self, metadata: Metadata) -> None:
        data = metadata.blob(_KEY)
        size = int.from_bytes(data[:4], "little")
        if data and (not size or size % 4 or size + 4 >= len(data) or data[-1]):
            raise ModelError(f"the metadata key {_KEY} is damaged: its trie and replacements do not fill it")
        self._units, self._replacements = array("I", data[4 : 4 + size]), array("B", data[4 + size :])
        if max(self._units, default=0) - _IS_VALUE >= len(self._replacements):
            raise ModelError(f"the metadata key {_KEY} is damaged: a rule points beyond the replacements")

    def apply(self, text: str) -> str:
        """Return the normalized text."""
        if (mapped := map_characters(text, self._units, self._replacements) if self._units else text) is None:
            raise ModelError(f"the metadata key {_KEY} is damaged: a rule has no replacement")
        return mapped
