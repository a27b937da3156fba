"""The parts of a vision transformer (ViT): a batch of patches, and the blocks that run over it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpullm.errors import ModelError
from gpullm.graph import Tensor, constant, ops, placeholder
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import stored_rows
from gpullm.graph.ops.rotary import rope_by
from gpullm.models.layers import Gate, join_heads, split_heads
from gpullm.models.scope import WeightScope


class Grid(NamedTuple):
    """A count of rows and columns, of patches or of tokens."""

    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def coordinates(self) -> np.ndarray:
        """Return each cell's row and column, row by row, as `[size, 2]`."""
        return np.indices(self, np.int32).reshape(2, -1).T


Fill = Callable[[Grid], np.ndarray]
"""A function that gives an input's values for a tile, from its grid of patches."""

Unary = Callable[[Tensor], Tensor]
ROW, COLUMN = 0, 1  # the axes of a grid


class PatchBatch:
    """The graph inputs for the patches of one tile, row by row. Each square of `merge` by `merge` becomes a token."""

    def __init__(self, tokens: int, merge: int, patch_size: int) -> None:
        """Declare the inputs for a tile of up to so many tokens."""
        self._merge, self._fills = merge, dict[Tensor, Fill]()
        capacity = tokens * merge**2
        self._count = self._input("I32", (1,), None, lambda grid: np.array([grid.size]))
        token_count = self._input("I32", (1,), None, lambda grid: np.array([grid.size // merge**2]))
        self._squares = self._input("I32", (tokens, merge**2), token_count, self._patches_of_tokens)
        self.pixels = placeholder("F32", (capacity, 3 * patch_size**2), length=self._count, name="pixels")
        self._spans = self.per_patch("I32", lambda grid: np.tile([0, grid.size], (grid.size, 1)), 2)
        self._table = constant(np.arange(capacity, dtype=np.int32), name="patches")

    def per_patch(self, dtype: str, fill: Fill, *shape: int) -> Tensor:
        """Return a new input, I32 or F32, with an entry of this shape for each patch."""
        return self._input(dtype, (self.pixels.shape[0], *shape), self._count, fill)

    def coordinate(self, axis: int) -> Tensor:
        """Return a new input with each patch's `ROW` or `COLUMN`."""
        return self.per_patch("I32", lambda grid: grid.coordinates()[:, axis])

    def rope(self, frequencies: Tensor, axes: Sequence[int], *, neox: bool) -> Unary:
        """Return a 2-D RoPE. The first half of a head's pairs turn by one of the `axes`, and the rest by the other."""
        pairs = np.repeat(axes, frequencies.size // 2)
        positions = self.per_patch("I32", lambda grid: grid.coordinates()[:, pairs], len(pairs))
        return lambda x: rope_by(x, positions, frequencies, neox=neox)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Return the attention of every patch to every other."""
        return attend(q, k, v, self._table, self._spans, scale=scale)

    def merged(self, x: Tensor) -> Tensor:
        """Return the patches of each token, row by row: `[tokens, merge * merge, size]`."""
        return stored_rows(x, self._squares)

    def pooled(self, x: Tensor) -> Tensor:
        """Return the mean of each token's patches."""
        patches, count = self.merged(x), self._merge**2
        return ops.scale(reduce(ops.add, (patches[:, at] for at in range(count))), 1 / count)

    def inputs(self, pixels: np.ndarray, grid: Grid) -> dict[Tensor, np.ndarray]:
        """Return the values of all inputs, for a tile with this grid of patches."""
        types = {"I32": np.int32, "F32": np.float32}
        filled = {x: np.ascontiguousarray(fill(grid), types[x.dtype]) for x, fill in self._fills.items()}
        return filled | {self.pixels: pixels}

    def _patches_of_tokens(self, grid: Grid) -> np.ndarray:
        side = self._merge
        squares = np.arange(grid.size).reshape(grid.rows // side, side, grid.columns // side, side)
        return squares.swapaxes(1, 2).reshape(-1, side**2)

    def _input(self, dtype: str, shape: tuple[int, ...], length: Tensor | None, fill: Fill) -> Tensor:
        self._fills[tensor := placeholder(dtype, shape, length=length)] = fill
        return tensor


@dataclass(frozen=True, kw_only=True)
class VisionScope(WeightScope):
    """A vision encoder's weights under one prefix, while its graph is built."""

    batch: PatchBatch

    @property
    def epsilon(self) -> float:
        """The epsilon of the RMS norms, which mmproj files keep under the layer norms' key."""
        return self.settings.positive("attention.layer_norm_epsilon")

    @property
    def head_size(self) -> int:
        """The size of one attention head."""
        if self.hidden_size % (heads := self.settings.integer("attention.head_count")):
            raise ModelError(f"{self.settings.name('attention.head_count')} does not divide the hidden size")
        return self.hidden_size // heads

    def qkv(self, x: Tensor) -> list[Tensor]:
        """Project to Q, K and V, each `[patches, heads, head size]`."""
        sizes = dict.fromkeys(("attn_q", "attn_k", "attn_v"), self.hidden_size)
        return [split_heads(one, self.head_size) for one in self.linears(x, "attn_qkv", sizes)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """Apply non-causal attention, and its output projection."""
        return self.linear(join_heads(self.batch.attend(q, k, v, scale or self.head_size**-0.5)), "attn_out")

    def mlp(self, x: Tensor, activation: Unary) -> Tensor:
        """Apply a feed-forward with no gate."""
        return self.linear(activation(self.linear(x, "ffn_up", self._intermediate_size)), "ffn_down")

    def gated_mlp(self, x: Tensor, gate: Gate) -> Tensor:
        """Apply a gated feed-forward, such as SwiGLU or GeGLU."""
        size = self._intermediate_size
        return self.linear(gate(self.linear(x, "ffn_gate", size), self.linear(x, "ffn_up", size)), "ffn_down")

    @property
    def _intermediate_size(self) -> int:
        return self.weights.rows(f"{self.prefix}ffn_up.weight")


def siglip_block(x: Tensor, layer: VisionScope, rope: Unary = lambda x: x) -> Tensor:
    """Return the residual stream after a block of SigLIP: attention and a GELU feed-forward, behind layer norms."""
    q, k, v = layer.qkv(layer.layer_norm(x, "ln1"))
    x = x + layer.attend(rope(q), rope(k), v)
    return x + layer.mlp(layer.layer_norm(x, "ln2"), ops.gelu)
