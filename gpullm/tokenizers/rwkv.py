"""RWKV's World tokenizer: the longest token at each place. Tokens are bytes, written with Python's escapes."""

import re

from gguf import TokenType

from gpullm.errors import UnsupportedError
from gpullm.files import Metadata
from gpullm.tokenizers.base import TokenizerModel
from gpullm.tokenizers.longest_match import NO_TOKEN, LongestMatch
from gpullm.tokenizers.vocabulary import Vocabulary
from gpullm.tokenizers.word_cache import SpaceWordCache, before_spaces

_ESCAPE = re.compile(rb"((?:\\x[0-9a-fA-F]{2})+)|\\(.)", re.DOTALL)
_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


class Rwkv(TokenizerModel):
    """The RWKV tokenizer model. It works on strings with one character for each byte."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        unused = set(vocabulary.of_kind(TokenType.UNUSED))
        ids = {
            self.piece_bytes(text).decode("latin-1"): token
            for text, token in vocabulary.ids.items()
            if token not in unused
        }
        self._longest_match, self._unknown = LongestMatch(ids), vocabulary.roles.get("unknown")
        self._words = SpaceWordCache(self._encode_word, before_spaces(ids, " "))

    def encode(self, text: str) -> list[int]:
        return self._words.encode(text.encode().decode("latin-1"))

    def piece_bytes(self, text: str) -> bytes:
        data = text.encode("utf-8", "surrogateescape")
        return _ESCAPE.sub(_unescaped, data) if "\\" in text else data

    def _encode_word(self, word: str) -> list[int]:
        if NO_TOKEN not in (tokens := self._longest_match(word)):
            return tokens
        if self._unknown is None:
            raise UnsupportedError(f"the vocabulary has no token for a byte of {word[:40].encode('latin-1')!r}")
        return [self._unknown if token == NO_TOKEN else token for token in tokens]


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes.fromhex(escape[1].decode().replace("\\x", "")) if escape[1] else _LETTERS.get(escape[2], escape[2])
