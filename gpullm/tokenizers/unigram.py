"""SentencePiece's Unigram, as in T5: of all the ways to cut a text into tokens, the one whose scores sum highest."""

import math
from array import array
from functools import cached_property

from gguf import TokenType

from gpullm.backends.tokenizing import Trie
from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.tokenizers.base import SPACE, TokenizerModel, leading_space
from gpullm.tokenizers.character_map import CharacterMap
from gpullm.tokenizers.vocabulary import Vocabulary

_UNKNOWN_PENALTY = 10  # below the lowest score, as in SentencePiece


class Unigram(TokenizerModel):
    """The tokenizer model for GGUF's `t5`."""

    adds = ("eos",)

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        vocabulary.set_default_roles({"eos": 1, "unknown": 2})
        self._map = CharacterMap(metadata)
        self._merges_spaces = metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False)
        if metadata.flag("tokenizer.ggml.add_space_prefix", False) or self._merges_spaces:
            self.leading_space = leading_space(metadata, "always")
        scores = metadata.numbers("tokenizer.ggml.scores", len(vocabulary.texts), 0.0)
        if not math.isfinite(sum(scores)):
            raise ModelError("the metadata key tokenizer.ggml.scores must hold finite numbers")
        self._texts, self._unknown = vocabulary.texts, vocabulary.required("unknown")
        self._unreachable = vocabulary.control.union(vocabulary.of_kind(TokenType.BYTE, TokenType.UNUSED))
        for token in self._unreachable.union(vocabulary.of_kind(TokenType.USER_DEFINED)):
            scores[token] = 0.0
        self._scores = array("d", [min(scores) - _UNKNOWN_PENALTY, *scores])

    def encode(self, text: str) -> list[int]:
        text = self._map.apply(text)
        if self._merges_spaces:
            ending, *words = text.split(" ")  # the ending is of a word that an earlier text began
            text = " ".join([ending, *filter(None, words)])
        return self._trie.best_path(text.replace(" ", SPACE), self._scores, self._unknown)

    @cached_property
    def _trie(self) -> Trie:
        tokens = [token for token in range(len(self._texts)) if token not in self._unreachable]
        return Trie.of_texts(map(self._texts.__getitem__, tokens), tokens)
