"""The repacking of experts on a GPU, from the host's layout into its own, so that the host needs only one copy."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from gpullm.backends.buffers import BufferType
from gpullm.backends.cuda.shared_buffers import SharedBuffers
from gpullm.backends.protocol import ExpertMoves
from gpullm.graph import Tensor
from gpullm.quant import FORMATS, Recipe
from gpullm.quant.tiling import TILE_ROWS, Pieces, file_offsets
from kernels_cuda import layout, routing
from kernels_cuda.launches import Launch


def launch(buffers: SharedBuffers, matrix: Tensor, host: BufferType, moves: ExpertMoves) -> Launch:
    """Return the launch that makes moves between stacks of a matrix's experts, which arrive in the layout of `host`."""
    recipe, row_bytes = FORMATS[matrix.dtype].recipe, matrix.nbytes // matrix.rows
    offsets, unit, host_tile_bytes = _tile_order(recipe, row_bytes, host.pieces)
    order = buffers.words(f"{host.name} tiles of {matrix.dtype} {row_bytes}", offsets.view(np.uint32))
    expert_words = -(-matrix.shape[1] // TILE_ROWS) * len(offsets) * unit // 4
    target, cached = (x.view(torch.int32).view(-1, expert_words) for x in (moves.target, moves.cached))
    arrived, numbers = moves.arrived.view(-1, host.size(matrix) // matrix.shape[0]), moves.numbers.view(torch.int32)
    length, pairs = numbers[:1], numbers[1:].view(-1, 2)
    return routing.repack_experts(
        target, length, pairs, arrived, cached, routing.TileOrder(order, unit, host_tile_bytes)
    )


@cache
def _tile_order(
    recipe: Recipe, row_bytes: int, host_pieces: Callable[[Recipe], Pieces] | None
) -> tuple[np.ndarray, int, int]:
    """Return the fields of a `TileOrder`. Without pieces, the host has rows as the file does."""
    theirs = file_offsets(row_bytes, host_pieces(recipe)) if host_pieces else np.arange(TILE_ROWS * row_bytes)
    places = np.zeros(TILE_ROWS * row_bytes + 1, np.int32)
    places[theirs] = np.arange(len(theirs))
    places[-1] = -1
    offsets = places[file_offsets(row_bytes, layout.pieces(recipe))]

    def moves_together(unit: int) -> bool:
        runs = offsets.reshape(-1, unit)
        return np.array_equal(runs, np.where(runs[:, :1] < 0, -1, runs[:, :1] // unit * unit + np.arange(unit)))

    unit = next(unit for unit in (4, 2, 1) if row_bytes % unit == 0 and moves_together(unit))
    return offsets[::unit].copy(), unit, len(theirs)
