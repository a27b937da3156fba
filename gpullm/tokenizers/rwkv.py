"""RWKV's World tokenizer: the longest token at each place. Tokens are bytes, written with Python's escapes."""

import re
from functools import cached_property

from gguf import TokenType

from gpullm.backends.tokenizing import NONE, Trie
from gpullm.errors import UnsupportedError
from gpullm.files import Metadata
from gpullm.tokenizers.base import TokenizerModel
from gpullm.tokenizers.vocabulary import Vocabulary

_ESCAPE = re.compile(rb"((?:\\x[0-9a-fA-F]{2})+)|\\(.)", re.DOTALL)
_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


class Rwkv(TokenizerModel):
    """The RWKV tokenizer model."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._unknown = vocabulary, vocabulary.roles.get("unknown", NONE)

    def encode(self, text: str) -> list[int]:
        tokens = self._trie.longest_match(text, self._unknown)
        if self._unknown == NONE and NONE in tokens:
            at = sum(len(self.piece_bytes(self._vocabulary.texts[token])) for token in tokens[: tokens.index(NONE)])
            raise UnsupportedError(f"the vocabulary has no token for the byte {text.encode()[at]:#04x}")
        return tokens

    def piece_bytes(self, text: str) -> bytes:
        data = text.encode("utf-8", "surrogateescape")
        return _ESCAPE.sub(_unescaped, data) if "\\" in text else data

    @cached_property
    def _trie(self) -> Trie:
        ids, unused = self._vocabulary.ids, set(self._vocabulary.of_kind(TokenType.UNUSED))
        return Trie.of_bytes((self.piece_bytes(text), token) for text, token in ids.items() if token not in unused)


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes.fromhex(escape[1].decode().replace("\\x", "")) if escape[1] else _LETTERS.get(escape[2], escape[2])
