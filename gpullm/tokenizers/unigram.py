"""SentencePiece's Unigram, as in T5: of all the ways to cut a text into tokens, the one whose scores sum highest.

The `tokenizers` library finds it. Its character maps work on graphemes and so give other results, which is why
`CharacterMap` is ours.
"""

import math

import tokenizers
from gguf import TokenType

from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.tokenizers.base import SPACE, TokenizerModel, leading_space
from gpullm.tokenizers.character_map import CharacterMap
from gpullm.tokenizers.vocabulary import Vocabulary
from gpullm.tokenizers.word_cache import SpaceWordCache, before_spaces

_UNREACHABLE = " ", 0.0  # no space is left in a text by the time that it is cut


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
        scored = list(zip(vocabulary.texts, scores, strict=True))
        for token in vocabulary.of_kind(TokenType.USER_DEFINED):
            scored[token] = vocabulary.texts[token], 0.0
        for token in vocabulary.control.union(vocabulary.of_kind(TokenType.BYTE, TokenType.UNUSED)):
            scored[token] = _UNREACHABLE
        try:
            self._unigram = tokenizers.models.Unigram(scored, vocabulary.required("unknown"))
        except (TypeError, ValueError):
            raise ModelError("tokenizer.ggml.tokens holds a token that is not valid UTF-8") from None
        # Words can be taken one by one if no token reaches over a space, not even the unknown one.
        are_apart = SPACE in vocabulary.ids and not before_spaces(vocabulary.ids, SPACE)
        self._encode = SpaceWordCache(self._encode_run).encode if are_apart else self._encode_run

    def encode(self, text: str) -> list[int]:
        return self._encode(text)

    def _encode_run(self, run: str) -> list[int]:
        run = self._map.apply(run)
        if self._merges_spaces:
            ending, *words = run.split(" ")
            run = " ".join([ending, *filter(None, words)])
        return [token.id for token in self._unigram.tokenize(run.replace(" ", SPACE))]
