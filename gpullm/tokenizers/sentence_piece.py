"""SentencePiece's BPE, as in Llama 2 and Mistral: the neighbours whose result scores highest are joined first."""

from functools import cached_property

import numpy as np

from gpullm.backends.tokenizing import Trie
from gpullm.files import Metadata
from gpullm.tokenizers.base import SPACE, TokenizerModel, leading_space
from gpullm.tokenizers.merging import Merger
from gpullm.tokenizers.vocabulary import Vocabulary


class SentencePiece(TokenizerModel):
    """The tokenizer model for GGUF's `llama`, with byte fallback."""

    adds = ("bos",)

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        vocabulary.set_default_roles({"unknown": 0, "bos": 1, "eos": 2})
        adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        self.leading_space = leading_space(metadata, "always") if adds_space else "never"
        self._ids = ids = vocabulary.ids
        self._scores = metadata.numbers("tokenizer.ggml.scores", len(vocabulary.texts), 0.0)
        self._bytes = [ids.get(f"<0x{byte:02X}>", vocabulary.required("unknown")) for byte in range(256)]

    def encode(self, text: str) -> list[int]:
        return self._merger.encode([text.replace(" ", SPACE)])

    @cached_property
    def _merger(self) -> Merger:
        ranks = np.unique(np.negative(self._scores), return_inverse=True)[1]  # equal scores get equal ranks
        tokens = Trie.of_ids(self._ids)
        return Merger(self._ids, tokens, tokens.mapped(ranks), self._bytes)
