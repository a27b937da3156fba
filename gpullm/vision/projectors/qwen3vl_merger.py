"""Qwen3-VL and Qwen 3.5."""

import math
from functools import partial

import numpy as np

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.models.layers import join_heads
from gpullm.models.rope import MROPE_SECTIONS
from gpullm.vision.layers import COLUMN, ROW, Grid, VisionScope, siglip_block
from gpullm.vision.projector import EMBEDDING_MARK, Layout, Projector

_START, _END = "<|vision_start|>", "<|vision_end|>"
_MIN_TOKENS, _MAX_TOKENS = 64, 16384  # of the published processors
_DEFAULT_LIMIT = 2048  # which keeps a 1920 x 1080 screenshot at its size. Attention's cost grows with its square.


class Qwen3Vl(Projector):
    """SigLIP's blocks with 2-D RoPE over an image of any shape, and an MLP that merges each token's patches.

    In Qwen3-VL, some blocks have a merger of their own, whose output is added to an early layer of the text model
    (deepstack).
    """

    architectures = ("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe", "qwen4exp")
    placeholder = f"{_START}<|image_pad|>{_END}"
    special_tokens = (_START, _END)

    def prepare(self) -> None:
        if not self.model.settings.integers(MROPE_SECTIONS):
            raise ModelError(f"this projector needs M-RoPE, and the text model has no {MROPE_SECTIONS}")
        self.merge = self.settings.integer("spatial_merge_size", 2, maximum=64)
        area = self.token_pixels**2
        largest = self.settings.integer("image_max_pixels", min(_MAX_TOKENS * area, 2**31 - 1), minimum=area)
        self._max_pixels = min(largest, (self.max_tokens or _DEFAULT_LIMIT) * area)
        self._min_pixels = min(self.settings.integer("image_min_pixels", _MIN_TOKENS * area), self._max_pixels)
        self.tile_tokens = range(1, self._max_pixels // area + 1)

    def layout(self, width: int, height: int) -> Layout:
        unit, limit = self.token_pixels, self.tile_tokens[-1]
        sides = sorted((width, height))
        short, long = (round(side / unit) for side in sides)
        if (area := short * long * unit**2) > self._max_pixels:
            shrink = math.sqrt(width * height / self._max_pixels)
            short, long = (max(1, int(side / shrink / unit)) for side in sides)
        elif area < self._min_pixels:
            growth = math.sqrt(self._min_pixels / (width * height))
            short, long = (math.ceil(side * growth / unit) for side in sides)
        short = min(short, math.isqrt(limit))
        long = min(long, limit // short)  # where the processor would round up past the limit
        grid = Grid(short, long) if height <= width else Grid(long, short)
        return Layout(f"{_START}{EMBEDDING_MARK * grid.size}{_END}", [grid])

    def forward(self, top: VisionScope) -> list[Tensor]:
        x = self.embed_patches(top, top.batch.pixels, kernels=("weight", "weight.1"))
        side = math.isqrt(self.weights.rows("v.position_embd.weight"))
        table = top.table("v.position_embd.weight", side**2, x.width)
        for corner in Grid(2, 2).coordinates():
            places = top.batch.per_patch("I32", partial(_neighbours, side, corner))
            x = x + stored_rows(table, places) * top.batch.per_patch("F32", partial(_shares, side, corner), 1)

        def merger(tokens: Tensor, first: str, second: str) -> Tensor:
            return top.linear(ops.gelu_erf(top.linear(tokens, first, tokens.width)), second, self.model.hidden_size)

        rope, deepstack = top.batch.rope(self.rope_frequencies(top, 10000), (ROW, COLUMN), neox=True), []
        for index, layer in enumerate(self.blocks(top)):
            x = siglip_block(x, layer, rope)
            if top.has(f"{(name := f'v.deepstack.{index}')}.norm"):
                tokens = top.layer_norm(join_heads(top.batch.merged(x)), f"{name}.norm")
                deepstack.append(merger(tokens, f"{name}.fc1", f"{name}.fc2"))
        return [merger(join_heads(top.batch.merged(top.layer_norm(x, "v.post_ln"))), "mm.0", "mm.2"), *deepstack]


def _stretched(side: int, grid: Grid) -> np.ndarray:
    """Return each patch's row and column in a square table of position embeddings, whose corners meet the grid's."""
    return grid.coordinates() * (side - 1) / np.maximum(np.subtract(grid, 1), 1)


def _neighbours(side: int, corner: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the index of one of the four embeddings that each patch's is interpolated from."""
    rows, columns = np.minimum(_stretched(side, grid).astype(int) + corner, side - 1).T
    return np.asarray(rows * side + columns)


def _shares(side: int, corner: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the weight of that embedding in the bilinear interpolation."""
    return np.asarray((1 - abs(_stretched(side, grid) % 1 - corner)).prod(axis=1, keepdims=True))


PROJECTOR = Qwen3Vl
