"""The indexer of block-sparse attention, which chooses the blocks of keys that each token attends to."""

from dataclasses import dataclass
from functools import reduce

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.sparse import Selection, Sparsity
from gpullm.models.layers import Layer, split_heads
from gpullm.models.rope import Rope
from gpullm.models.settings import Settings

_BLOCK_SIZES, _BUDGET = "attention.compress_ratios", "attention.indexer.top_k"
_MAX_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Indexer:
    """Scores blocks of tokens by a few small heads, which share one key for each block.

    A block's key is the mean of its tokens' keys, which is then normed, and rotated to the position of the first. Each
    token caches that for its block so far, and only what the last one cached is ever read. So the indexer has a row
    for each token, and is shared, taken back and saved with the attention's own keys.
    """

    heads: int
    sparsity: Sparsity

    @classmethod
    def read(cls, settings: Settings) -> "Indexer":
        """Read the indexer that every attention layer has.

        Under transformers 5.27, llama.cpp's converter states a block size only for an MTP layer.
        """
        blocks, budget = range(settings.integer("block_count")), settings.integer(_BUDGET)
        sizes = {settings.integer(_BLOCK_SIZES, 0, minimum=0, maximum=_MAX_BLOCK_SIZE, at=at) for at in blocks} - {0}
        if len(sizes) != 1:
            raise ModelError(
                f"{settings.name(_BLOCK_SIZES)} must give one size for the blocks of the sparse attention; override it "
                "with the checkpoint's indexer_compress_ratio"
            )
        if budget % (size := sizes.pop()):
            raise ModelError(f"{settings.name(_BUDGET)} is {budget}, which is no whole number of blocks of {size}")
        return cls(settings.integer("attention.indexer.head_count"), Sparsity(size, budget // size))

    def __call__(self, x: Tensor, layer: Layer, rope: Rope) -> Selection:
        """Return what each token of a layer attends to."""
        batch, block_size = layer.batch, self.sparsity.block_size
        size = layer.settings.integer("attention.indexer.key_length", minimum=2 * rope.frequencies.width)
        q, k = (
            split_heads(layer.linear(x, f"indexer.{kind}_proj", heads * size), size)
            for kind, heads in (("q", self.heads), ("k", 1))
        )
        members = batch.block_members(layer.index, k, block_size)
        mean = ops.scale(reduce(ops.add, (members[:, at] for at in range(block_size))), 1 / block_size)
        k = rope.at(layer.rms_norm(mean, "indexer.k_norm"), batch.block_positions(block_size, rope.axes), batch)
        return batch.select_blocks(layer.index, rope(layer.rms_norm(q, "indexer.q_norm"), batch), k, self.sparsity)
