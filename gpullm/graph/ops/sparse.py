"""The ops that choose what a token reads: blocks of keys for sparse attention, and rows of a hashed n-gram table."""

from typing import NamedTuple

import numpy as np

from gpullm.graph.ops.views import cont, node
from gpullm.graph.tensor import Tensor


class Sparsity(NamedTuple):
    """The shape of block-sparse attention.

    A token's span is cut into blocks of `block_size` keys from its start. The token attends to the `kept` best of the
    whole blocks, and to the keys after the last of those.
    """

    block_size: int
    kept: int

    @property
    def width(self) -> int:
        """The most keys that a token attends to."""
        return (self.kept + 1) * self.block_size - 1

    def within(self, longest_span: int) -> "Sparsity":
        """Return the equivalent that keeps no more blocks than there can be."""
        return self._replace(kept=min(self.kept, max(1, longest_span // self.block_size)))

    def spans(self, whole_spans: np.ndarray) -> np.ndarray:
        """Return each token's span of the table that `select_blocks` makes."""
        blocks, rest = np.divmod(whole_spans[:, 1] - whole_spans[:, 0], self.block_size)
        starts = self.width * np.arange(len(whole_spans), dtype=np.int32)
        return np.column_stack([starts, starts + np.minimum(blocks, self.kept) * self.block_size + rest])


class Selection(NamedTuple):
    """A slot table and spans, in which each token has a run of its own."""

    table: Tensor
    spans: Tensor


def select_blocks(
    q: Tensor, keys: Tensor, table: Tensor, spans: Tensor, sparsity: Sparsity, longest_span: int
) -> Tensor:
    """Return a slot table with `sparsity.width` entries for each token, which start with the slots that it attends to.

    `q` is `[tokens, heads, size]`, and `keys` is a cache of `[slots, 1, size]` in F16 or F32, which has a block's key
    in the slot of its last token. A block's score is the sum over the heads of `relu(q @ key)`, and of equal scores the
    earlier block wins. The slots keep their order, so a token that has no more blocks than it keeps gets its own span.
    """
    tokens, _, size = q.shape
    if keys.shape[1:] != (1, size) or keys.dtype not in ("F16", "F32"):
        raise ValueError(f"select_blocks: {q} cannot score {keys}")
    options, blocks = sparsity._asdict(), max(1, longest_span // sparsity.block_size)
    # Only the scores that a token has to choose between are computed.
    scores = node("score_blocks", "F32", (tokens, blocks), q, keys, table, spans, like=q, **options)
    return Tensor("select_blocks", "I32", (tokens * sparsity.width,), (scores, cont(table), cont(spans)), options)


def hash_ngrams(ngrams: Tensor, multipliers: Tensor, ranges: Tensor, *, boundary: int) -> Tensor:
    """Return each token's row of an n-gram table for each head, as I32 `[tokens, heads]`.

    `ngrams` is `[tokens, n]`: the token and those before it, latest first, as floats and less `boundary`. From the
    latest earlier token that is the `boundary` on, all count as that. `multipliers` is `[heads, n, 2]`, the low and
    high words of unsigned 64-bit numbers. The XOR of the tokens' products with them is taken modulo a head's number of
    rows, and added to its first row. `ranges` is `[heads, 2]`: that first row, and that number.
    """
    (tokens, n), heads = ngrams.shape, ranges.shape[0]
    if (multipliers.shape, ranges.shape) != ((heads, n, 2), (heads, 2)):
        raise ValueError(f"hash_ngrams: cannot hash {ngrams} by {multipliers} into {ranges}")
    return node("hash_ngrams", "I32", (tokens, heads), ngrams, multipliers, ranges, like=ngrams, boundary=boundary)
