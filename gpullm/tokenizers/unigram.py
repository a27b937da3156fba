"""SentencePiece's Unigram, as in T5: of all the ways to cut a text into tokens, the one whose scores sum highest."""

import math

from gguf import TokenType

from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.tokenizers.character_map import CharacterMap
from gpullm.tokenizers.matching import reaches
from gpullm.tokenizers.scheme import SPACE, Scheme
from gpullm.tokenizers.vocabulary import Vocabulary
from gpullm.tokenizers.words import SpacedWords, before_spaces

_UNKNOWN_PENALTY = 10  # below the lowest score


class Unigram(Scheme):
    adds = ("eos",)

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        vocabulary.assume({"eos": 1, "unknown": 2})
        self._merges_spaces = metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False)
        if metadata.flag("tokenizer.ggml.add_space_prefix", False) or self._merges_spaces:
            self.leading_space = "always"
        self._map, self._unknown = CharacterMap(metadata), vocabulary.needed("unknown")
        self._ids, self._scores = (
            dict(vocabulary.ids),
            metadata.numbers("tokenizer.ggml.scores", len(vocabulary.texts), 0.0),
        )
        if not math.isfinite(sum(self._scores)):
            raise ModelError("the metadata key tokenizer.ggml.scores must hold finite numbers")
        for token in vocabulary.of_kind(TokenType.BYTE, TokenType.UNUSED):
            self._ids.pop(vocabulary.texts[token], None)
        for token in vocabulary.of_kind(TokenType.USER_DEFINED):
            self._scores[token] = 0.0
        self._unknown_score = min(map(self._scores.__getitem__, self._ids.values()), default=0) - _UNKNOWN_PENALTY
        self._reaches = reaches(self._ids)
        # Words can be taken one by one if no token reaches over a space, not even the unknown one.
        are_apart = SPACE in self._ids and not before_spaces(self._ids, SPACE)
        self._encode = SpacedWords(self._encode_run).encode if are_apart else self._encode_run

    def encode(self, text: str) -> list[int]:
        return self._encode(text)

    def _encode_run(self, run: str) -> list[int]:
        run = self._map.apply(run)
        if self._merges_spaces:
            ending, *words = run.split(" ")
            run = " ".join([ending, *filter(None, words)])
        return self._best_cut(run.replace(" ", SPACE))

    def _best_cut(self, text: str) -> list[int]:
        """Viterbi's algorithm. Each place has the best sum of scores up to it, and the last token with its start."""
        find, scores, length = self._ids.get, self._scores, len(text)
        sums, lasts = [0.0] + [-math.inf] * length, [(0, 0)] * (length + 1)
        for start, character in enumerate(text):
            before, token = sums[start], find(character)
            if (total := before + (self._unknown_score if token is None else scores[token])) > sums[start + 1]:
                sums[start + 1], lasts[start + 1] = total, (self._unknown if token is None else token, start)
            for end in range(start + 2, min(start + self._reaches.get(text[start : start + 2], 0), length) + 1):
                if (token := find(text[start:end])) is not None and (total := before + scores[token]) > sums[end]:
                    sums[end], lasts[end] = total, (token, start)
        tokens: list[int] = []
        while length:
            token, length = lasts[length]
            if token != self._unknown or tokens[-1:] != [token]:
                tokens.append(token)
        return tokens[::-1]
