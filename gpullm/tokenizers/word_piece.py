"""WordPiece, as in BERT: words and punctuation apart, and each word as the longest tokens from its left.

A file marks the tokens that start a word with a space, where BERT's own vocabulary marks the others with `##`.
"""

import unicodedata
from functools import cached_property

from gpullm.backends.tokenizing import Trie
from gpullm.files import Metadata
from gpullm.tokenizers.base import SPACE, TokenizerModel
from gpullm.tokenizers.vocabulary import Vocabulary

_IDEOGRAPHS = (
    *((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF)),
    *((0x20000, 0x2A6DF), (0x2A700, 0x2B81F), (0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F)),
)


class WordPiece(TokenizerModel):
    """The tokenizer model for GGUF's `bert`, with BERT's normalizer."""

    leading_space, first_role, last_role = "always", "bos", "separator"

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        vocabulary.set_default_roles({"unknown": 100, "bos": 101, "separator": 102})
        lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", True)
        self._normal = _NormalForms(lowercase, metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase))
        self._ids, self._unknown = vocabulary.ids, vocabulary.required("unknown")
        self._max_word_length = metadata.integer("tokenizer.ggml.max_word_length", 2**31 - 1)

    def encode(self, text: str) -> list[int]:
        return self._trie.word_pieces(text.translate(self._normal), SPACE, self._unknown, self._max_word_length + 1)

    @cached_property
    def _trie(self) -> Trie:
        return Trie.of_ids(self._ids)


class _NormalForms(dict[int, str | None]):
    """A lazily filled table for `str.translate`. A character that is a word alone gets a space on each side.

    ASCII's punctuation is left to the kernel, since Python has a fast path for text in which no character grows.
    """

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase, self._strip_accents = lowercase, strip_accents
        self.update({code: f" {chr(code)} " for code in range(0x4E00, 0xA000)})  # of which one text has thousands

    def __missing__(self, code: int) -> str | None:
        parts = unicodedata.normalize("NFD", chr(code)) if self._strip_accents else chr(code)
        form = "".join(map(self._form, parts))
        return self.setdefault(code, form or None)

    def _form(self, character: str) -> str:
        category = unicodedata.category(character)
        if character in "\t\n\v\f\r\x85" or category[0] == "Z":
            return " "
        if character == "\ufffd" or category in ("Cc", "Cf", "Co") or (self._strip_accents and category == "Mn"):
            return ""
        is_ideograph = any(first <= ord(character) <= last for first, last in _IDEOGRAPHS)
        if is_ideograph or (category[0] == "P" and not character.isascii()):
            return f" {character} "
        return character.lower() if self._lowercase else character
