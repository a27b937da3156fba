"""BPE with a list of merges. `tokenizer.ggml.pre` says how text is cut into words, and what a word is made of."""

import codecs
import logging
from collections.abc import Callable, Sequence

import regex
import tokenizers

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, as_llama_cpp_reads
from gpullm.tokenizers.merging import merge
from gpullm.tokenizers.scheme import SPACE, Scheme
from gpullm.tokenizers.vocabulary import Vocabulary
from gpullm.tokenizers.words import SpacedWords, Words, before_spaces

logger = logging.getLogger(__name__)

# A vocabulary spells a printable byte as itself, and the other bytes as the characters from U+0100 on.
_OTHERS = sorted(set(range(256)) - {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)})
_SPELLINGS = "".join(chr(256 + _OTHERS.index(byte) if byte in _OTHERS else byte) for byte in range(256))
_BYTES = {character: bytes([byte]) for byte, character in enumerate(_SPELLINGS)}


def gpt2(metadata: Metadata, vocabulary: Vocabulary) -> Scheme:
    if not (name := metadata.text("tokenizer.ggml.pre", "")):
        logger.warning("the file has no tokenizer.ggml.pre, so text may be split otherwise than in training")
    if not (pre := PRE_TOKENIZERS.get(name or "default")):
        raise UnsupportedError(
            f"unknown pre-tokenizer {name!r}; to use a known one in its place, such as gpt-2, llama-bpe or qwen2, "
            "set tokenizer.ggml.pre with metadata_overrides or --override-kv"
        )
    vocabulary.assume({"bos": 11, "eos": 11} if pre.has_bos else {"eos": 11})
    return (ByteLevel if pre.alphabet == "bytes" else CharacterLevel)(metadata, vocabulary, pre)


def gemma4(metadata: Metadata, vocabulary: Vocabulary) -> Scheme:
    return CharacterLevel(metadata, vocabulary, PRE_TOKENIZERS["gemma4"])


class BytePairs(Scheme):
    def __init__(self, metadata: Metadata, pre: PreTokenizer) -> None:
        self.adds, self.opening, self.cleans_spaces = pre.adds, pre.opening, pre.cleans_spaces
        self.leading_space = metadata.text(key := "tokenizer.ggml.metaspace.prepend_scheme", "never")
        if self.leading_space not in ("never", "first"):
            raise UnsupportedError(f"{key} is {self.leading_space!r}, and for BPE the choices are never and first")
        self._lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", pre.lowercase)
        self._rewrite = pre.rewrite and (regex.compile(pre.rewrite[0]), pre.rewrite[1])
        self._patterns = [regex.compile(f"({as_llama_cpp_reads(pattern)})", regex.V1) for pattern in pre.patterns]

    def _normalize(self, text: str) -> str:
        if self._lowercase:
            text = text.replace("Σ", "σ").lower()  # Python alone would write another letter at the end of a word
        return self._rewrite[0].sub(self._rewrite[1], text) if self._rewrite else text

    def _split(self, text: str) -> list[str]:
        """Some of the words are empty."""
        words: list[str] = self._patterns[0].split(text, concurrent=False)
        for pattern in self._patterns[1:]:
            words = [part for word in words if word for part in pattern.split(word, concurrent=False)]
        return words


class ByteLevel(BytePairs):
    """As in GPT-2, Llama 3 and Qwen. The `tokenizers` library does the merging."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, pre: PreTokenizer) -> None:
        super().__init__(metadata, pre)
        self._lost = len(vocabulary.texts)  # an id for the bytes that have no token
        ids, merges = vocabulary.ids | {" ": self._lost}, _merges(metadata, vocabulary)
        try:
            self._merger = tokenizers.models.BPE(
                ids, merges, unk_token=" ", ignore_merges=pre.whole_words_first, cache_capacity=0
            )
        except (TypeError, ValueError):
            raise ModelError("tokenizer.ggml.tokens holds a token that is not valid UTF-8") from None
        self._words = Words(self._encode_word)

    def encode(self, text: str) -> list[int]:
        return self._words.encode(filter(None, self._split(self._normalize(text))))

    def spell(self, text: str) -> bytes:
        return b"".join(_BYTES.get(character) or character.encode() for character in text)

    def _encode_word(self, word: str) -> list[int]:
        spelled, _ = codecs.charmap_decode(word.encode(), "strict", _SPELLINGS)
        tokens = [token.id for token in self._merger.tokenize(spelled)]
        return _without(self._lost, tokens, word) if self._lost in tokens else tokens


class CharacterLevel(BytePairs):
    """As in Gemma 4. A character that has no token is given as its bytes."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, pre: PreTokenizer) -> None:
        super().__init__(metadata, pre)
        merges = metadata.texts("tokenizer.ggml.merges")
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))  # the first of two stays
        self._ids, self._whole = vocabulary.ids, "\n" * pre.whole_newlines
        self._bytes = [self._ids.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
        self._unknown = vocabulary.needed("unknown") if pre.uses_unknown else None
        self._space = SPACE if pre.alphabet == "marked spaces" else " "
        self._encode: Callable[[str], list[int]] = self._encode_run
        if self._space == SPACE:
            self._encode = SpacedWords(self._encode_run, before_spaces(self._ids, SPACE)).encode

    def encode(self, text: str) -> list[int]:
        return self._encode(self._normalize(text.replace(self._space, " ")))

    def spell(self, text: str) -> bytes:
        return text.replace(self._space, " ").encode("utf-8", "surrogateescape")

    def _encode_run(self, run: str) -> list[int]:
        ids, tokens = self._ids, list[int]()
        for word in filter(None, self._split(run.replace(" ", self._space))):
            for piece in [word] if word[0] == self._whole and word in ids else merge(word, self._ranks.get, " "):
                if piece in ids:
                    tokens.append(ids[piece])
                else:
                    tokens += map(self._bytes.__getitem__, piece.encode()) if self._unknown is None else [self._unknown]
        return _without(-1, tokens, run) if -1 in tokens else tokens


def _merges(metadata: Metadata, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Without repeats, and without those that would make a control token of text."""
    ids, merges = vocabulary.ids, []
    for merged in dict.fromkeys(metadata.texts("tokenizer.ggml.merges")):
        left, _, right = merged.partition(" ")
        if left + right in ids and left in ids and right in ids:
            merges.append((left, right))
        elif not any(vocabulary.texts[token] in (left, right, left + right) for token in vocabulary.control):
            raise ModelError(
                f"tokenizer.ggml.merges joins {left, right}, but the vocabulary lacks a part or the result"
            )
    return merges


def _without(lost: int, tokens: Sequence[int], word: str) -> list[int]:
    logger.warning("the vocabulary has no token for a byte of %r, which is left out", word[:40])
    return [token for token in tokens if token != lost]
