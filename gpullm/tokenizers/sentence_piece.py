"""SentencePiece's BPE, as in Llama 2 and Mistral: the neighbours whose result scores highest are joined first."""

import numpy as np

from gpullm.files import Metadata
from gpullm.tokenizers.base import SPACE, TokenizerModel, leading_space
from gpullm.tokenizers.merging import merge
from gpullm.tokenizers.vocabulary import Vocabulary
from gpullm.tokenizers.word_cache import BoundaryWordCache


class SentencePiece(TokenizerModel):
    """The tokenizer model for GGUF's `llama`, with byte fallback."""

    adds = ("bos",)

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        vocabulary.set_default_roles({"unknown": 0, "bos": 1, "eos": 2})
        adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        self.leading_space = leading_space(metadata, "always") if adds_space else "never"
        self._ids = ids = vocabulary.ids
        scores = metadata.numbers("tokenizer.ggml.scores", len(vocabulary.texts), 0.0)
        ranks = np.unique(np.negative(scores), return_inverse=True)[1].tolist()  # equal scores get equal ranks
        self._ranks = {text: ranks[token] for text, token in ids.items()}
        self._bytes = [ids.get(f"<0x{byte:02X}>", vocabulary.required("unknown")) for byte in range(256)]
        self._words = BoundaryWordCache(self._encode_word, ids)

    def encode(self, text: str) -> list[int]:
        return self._words.encode(text.replace(" ", SPACE))

    def _encode_word(self, word: str) -> list[int]:
        tokens: list[int] = []
        for piece in merge(word, self._ranks, ""):
            tokens += [self._ids[piece]] if piece in self._ids else map(self._bytes.__getitem__, piece.encode())
        return tokens
