"""Byte-level BPE, as in GPT-2 and Llama 3. The `tokenizers` library does the merging."""

import logging
from collections.abc import Sequence

import tokenizers

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.pre_tokenizers import PRE_TOKENIZERS

logger = logging.getLogger(__name__)

# A vocabulary spells a printable byte as itself, and the other bytes as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTES = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(256 + at): bytes([byte]) for at, byte in enumerate(_OTHERS)
}


class ByteLevel:
    default_bos = default_eos = 11
    adds_space = False

    def __init__(self, metadata: Metadata, texts: Sequence[str]) -> None:
        if "tokenizer.ggml.pre" not in metadata:
            logger.warning("the file has no tokenizer.ggml.pre, so text may be split otherwise than in training")
        name = metadata.text("tokenizer.ggml.pre", "default")
        if name not in PRE_TOKENIZERS:
            raise UnsupportedError(
                f"unknown pre-tokenizer {name!r}; to use one of {', '.join(PRE_TOKENIZERS)} in its place, "
                "set tokenizer.ggml.pre with metadata_overrides or --override-kv"
            )
        patterns, whole_words_first, self.adds_bos = PRE_TOKENIZERS[name]
        ids = {text: index for index, text in enumerate(texts)}
        merges = [merge.partition(" ")[::2] for merge in metadata.texts("tokenizer.ggml.merges")]
        if stray := next(
            (pair for pair in merges if not (pair[0] in ids and pair[1] in ids and "".join(pair) in ids)), None
        ):
            raise ModelError(f"tokenizer.ggml.merges joins {stray}, but the vocabulary lacks a part or the result")
        try:
            self._merger = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=whole_words_first))
        except (TypeError, ValueError):
            raise ModelError("tokenizer.ggml.tokens holds a token that is not valid UTF-8") from None
        splits = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._merger.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*splits, spelling])
        self._known_bytes = b"".join(byte for character, byte in _BYTES.items() if character in ids)

    def encode(self, text: str, continues: bool) -> list[int]:
        if lost := text.encode().translate(None, self._known_bytes):
            logger.warning("the vocabulary has no token for the byte %#04x, which is left out", lost[0])
        return list(self._merger.encode(text, add_special_tokens=False).ids)

    def spell(self, text: str) -> bytes:
        return b"".join(_BYTES.get(character) or character.encode() for character in text)
