"""BPE on characters: join the best-ranked adjacent pair, the leftmost on a tie, until no pair has a rank.

The `tokenizers` library is slow to load merges, of which Gemma 4 has very many. It also wants a list of them, in which
no two have one rank, and SentencePiece's files have only a score for each token.
"""

from array import array
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from gpullm.backends.tokenizing import Trie

_PAIRS = 1 << 22
_MAX_UNCUT = 1 << 18  # characters; for fewer, the table of pairs would take longer to build than it saves


class Merger:
    """Turns words into tokens. `texts` are the keys of `tokens`, and the rest is as `Trie.merge_pairs` has it."""

    def __init__(
        self,
        texts: Collection[str],
        tokens: Trie,
        ranks: Trie,
        fallback: int | Sequence[int],
        joiner: str = "",
        whole: str = "",
    ) -> None:
        self._texts, self._tokens = texts, tokens
        self._rules = ranks, joiner, whole, fallback if isinstance(fallback, int) else array("i", fallback)

    def encode(self, words: Sequence[str]) -> list[int]:
        """Return the tokens of words, none of which is empty.

        To keep the heap small, long words are first cut wherever no token has the two characters side by side.
        """
        text, sizes = "".join(words), list(map(len, words))
        if max(sizes, default=0) > _MAX_UNCUT:
            is_cut = np.concatenate([[True], ~self._is_joined.take(_pair_hashes(text)), [True]])
            is_cut[np.cumsum(sizes)] = True
            sizes = np.diff(np.flatnonzero(is_cut)).tolist()
        return self._tokens.merge_pairs(text, sizes, *self._rules)

    @cached_property
    def _is_joined(self) -> np.ndarray:
        table = np.zeros(_PAIRS, bool)
        table[_pair_hashes("\ud800".join(self._texts))] = True  # a collision only loses a cut
        return table


def _pair_hashes(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return (codes[:-1] * 2053 + codes[1:]) & (_PAIRS - 1)
