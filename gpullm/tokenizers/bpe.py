"""BPE with a list of merges. `tokenizer.ggml.pre` says how text is cut into words, and what a word is made of."""

import codecs
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import regex
import tokenizers

from gpullm.backends.tokenizing import NONE, Trie
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, as_llama_cpp_reads
from gpullm.tokenizers.base import SPACE, TokenizerModel, leading_space
from gpullm.tokenizers.merging import Merger
from gpullm.tokenizers.vocabulary import Vocabulary
from gpullm.tokenizers.word_cache import WordCache

logger = logging.getLogger(__name__)

# A vocabulary spells a printable byte as itself, and the other bytes as the characters from U+0100 on.
_OTHERS = sorted(set(range(256)) - {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)})
_SPELLINGS = "".join(chr(256 + _OTHERS.index(byte) if byte in _OTHERS else byte) for byte in range(256))
_BYTES = {character: bytes([byte]) for byte, character in enumerate(_SPELLINGS)}

# Old files, and many of Ollama's, do not name their pre-tokenizer. These are known by one token at one id.
_SIGNATURES = {
    "llama-bpe": (128009, "<|eot_id|>"),
    "qwen2": (151644, "<|im_start|>"),
    "qwen35": (248045, "<|im_start|>"),
    "gpt-4o": (200002, "<|return|>"),
    "tekken": (3, "[INST]"),
    "gpt-2": (50256, "<|endoftext|>"),
}

_MAX_PART_LENGTH = 256  # of a merge that could make a control token; a bound keeps the search for those linear


def spell_bytes(data: bytes) -> str:
    """Return bytes in GPT-2's byte-to-Unicode spelling."""
    return codecs.charmap_decode(data, "strict", _SPELLINGS)[0]


def gpt2(metadata: Metadata, vocabulary: Vocabulary) -> TokenizerModel:
    """Build the BPE model for a file's pre-tokenizer, which is inferred from the vocabulary if it is not named."""
    if (name := metadata.text("tokenizer.ggml.pre", "")) in ("", "default"):
        matches = (known for known, (token, text) in _SIGNATURES.items() if text in vocabulary.texts[token : token + 1])
        name = next(matches, name)
    if not (pre := PRE_TOKENIZERS.get(name)):
        problem = f"unknown pre-tokenizer {name!r}" if name else "the file does not name its pre-tokenizer"
        raise UnsupportedError(
            f"{problem}; to choose a known one, such as gpt-2, llama-bpe, qwen2 or llama.cpp's default, "
            "set tokenizer.ggml.pre with metadata_overrides or --override-kv"
        )
    vocabulary.set_default_roles({"bos": 11, "eos": 11} if pre.has_bos else {"eos": 11})
    return (ByteLevelBpe if pre.alphabet == "bytes" else CharacterLevelBpe)(metadata, vocabulary, pre)


def gemma4(metadata: Metadata, vocabulary: Vocabulary) -> TokenizerModel:
    """Build Gemma 4's character-level BPE model."""
    return CharacterLevelBpe(metadata, vocabulary, PRE_TOKENIZERS["gemma4"])


class Bpe(TokenizerModel):
    """The normalization and pre-tokenization that the BPE models share."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, pre: PreTokenizer, bytes_: Sequence[str]) -> None:
        """Compile the pre-tokenizer. `bytes_` are the texts of the tokens for single bytes."""
        self.adds, self.first_role = pre.adds, pre.first_role
        self.leading_space = leading_space(metadata, "never")
        self._ids, self._missing = vocabulary.ids, len(vocabulary.texts)  # an id for the bytes that have no token
        self._bytes = [self._ids.get(text, self._missing) for text in bytes_]
        self._lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", pre.lowercase)
        self._rewrite = pre.rewrite and (regex.compile(pre.rewrite[0]), pre.rewrite[1])
        self._patterns = [regex.compile(f"({as_llama_cpp_reads(pattern)})", regex.V1) for pattern in pre.patterns]

    def _normalize(self, text: str) -> str:
        if self._lowercase:
            text = text.replace("Σ", "σ").lower()  # Python alone would write another letter at the end of a word
        return self._rewrite[0].sub(self._rewrite[1], text) if self._rewrite else text

    def _split(self, text: str) -> list[str]:
        """Pre-tokenize a text into words, some of which are empty."""
        words: list[str] = self._patterns[0].split(text, concurrent=False)
        for pattern in self._patterns[1:]:
            words = [part for word in words if word for part in pattern.split(word, concurrent=False)]
        return words

    def _without_missing(self, tokens: list[int], pieces: Iterable[str]) -> list[int]:
        if self._missing not in tokens:
            return tokens
        byte = next(
            (x for x in "".join(pieces).encode() if self._bytes[x] == self._missing), self._bytes.index(self._missing)
        )
        logger.warning("the vocabulary has no token for the byte %#04x, which is left out", byte)
        return [token for token in tokens if token != self._missing]


class ByteLevelBpe(Bpe):
    """Byte-level BPE, as in GPT-2, Llama 3 and Qwen. The `tokenizers` library does the merging."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, pre: PreTokenizer) -> None:
        super().__init__(metadata, vocabulary, pre, _SPELLINGS)
        self._whole_words = self._ids if pre.ignore_merges else {}
        merges = _ranked_merges(metadata, vocabulary)
        parts = " ".join(merges).split(" ") if merges else []
        if len(parts) != 2 * len(merges):
            raise ModelError("each of tokenizer.ggml.merges must be two tokens with a space between them")
        # The library panics if a merge is longer than every token, so the missing-byte placeholder is longer still.
        missing = " " * 4 * max(map(len, merges), default=1)
        ids = {vocabulary.texts[token]: token for token in vocabulary.control} | self._ids | {missing: self._missing}
        pairs = list(zip(parts[::2], parts[1::2], strict=True))
        try:
            self._bpe = tokenizers.models.BPE(ids, pairs, unk_token=missing, cache_capacity=0)
        except (TypeError, ValueError):
            raise ModelError("tokenizer.ggml.tokens or its merges hold a token that is not valid UTF-8") from None
        except Exception as error:  # which is all that the library raises
            raise ModelError(f"tokenizer.ggml.merges joins or makes a string that is not a token ({error})") from None
        self._words = WordCache(self._encode_word)

    def encode(self, text: str) -> list[int]:
        return self._words.encode(filter(None, self._split(self._normalize(text))))

    def piece_bytes(self, text: str) -> bytes:
        return b"".join(_BYTES.get(character) or character.encode() for character in text)

    def _encode_word(self, word: str) -> list[int]:
        if (spelled := spell_bytes(word.encode())) in self._whole_words:
            return [self._whole_words[spelled]]
        return self._without_missing([token.id for token in self._bpe.tokenize(spelled)], [word])


class CharacterLevelBpe(Bpe):
    """Character-level BPE, as in Gemma 4. A character that has no token falls back to its bytes."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, pre: PreTokenizer) -> None:
        super().__init__(metadata, vocabulary, pre, [f"<0x{byte:02X}>" for byte in range(256)])
        self._merges, self._whole = metadata.texts("tokenizer.ggml.merges"), "\n" * pre.whole_newlines
        self._vocabulary = vocabulary
        self._unknown = vocabulary.required("unknown") if pre.uses_unknown else None
        self._space = SPACE if pre.alphabet == "marked spaces" else " "
        self._dropped = ("", " ") if pre.drops_spaces else ("",)

    def encode(self, text: str) -> list[int]:
        text = self._normalize(text.replace(self._space, " ")).replace(" ", self._space)
        tokens = self._merger.encode([word for word in self._split(text) if word not in self._dropped])
        return self._without_missing(tokens, (character for character in text if character not in self._ids))

    def piece_bytes(self, text: str) -> bytes:
        return text.replace(self._space, " ").encode("utf-8", "surrogateescape")

    @cached_property
    def _merger(self) -> Merger:
        forbidden, merges = list(_merges_into_control_tokens(self._vocabulary)), self._merges
        order = np.concatenate([np.arange(len(merges))[::-1], np.full(len(forbidden), NONE)])
        ranks = Trie.of_texts([*reversed(merges), *forbidden], order)  # of equal keys the last counts
        fallback = self._bytes if self._unknown is None else self._unknown
        return Merger(self._ids, Trie.of_ids(self._ids), ranks, fallback, joiner=" ", whole=self._whole)


def _ranked_merges(metadata: Metadata, vocabulary: Vocabulary) -> Collection[str]:
    """Return the merges in order, without duplicates or those that would turn text into a control token."""
    merges = dict.fromkeys(metadata.texts("tokenizer.ggml.merges"))
    for forbidden in _merges_into_control_tokens(vocabulary):
        merges.pop(forbidden, None)
    return merges


def _merges_into_control_tokens(vocabulary: Vocabulary) -> Iterator[str]:
    for text in map(vocabulary.texts.__getitem__, vocabulary.control):
        for cut in range(1, min(len(text), _MAX_PART_LENGTH)):
            yield f"{text[:cut]} {text[cut:]}"
