"""Repacking: the permutation of a matrix's bytes that lets a kernel read 16 rows with one load.

Rows are taken 16 at a time (a tile), and each block is cut into pieces that the device chooses. Within a tile the
order is block, piece, row:

    tile 0 | block 0 | piece 0 of row 0, of row 1, ... of row 15 | piece 1 of row 0, ... | block 1 | ... | tile 1 | ...

The last tile is filled up with rows of zeros, and a row of floats with zeros up to a whole block. Nothing else grows.
"""

from collections.abc import Sequence

import numpy as np

TILE_ROWS = 16

_FEW_RUNS = 8  # with more, one gather is as quick as their strided copies

Pieces = Sequence[Sequence[int]]
"""For each piece, the offsets of its bytes in a block as the file has it."""


def tiled_bytes(rows: int, row_bytes: int, pieces: Pieces) -> int:
    """Return the size of a repacked matrix, with its padding."""
    block_bytes = sum(map(len, pieces))
    return -(-rows // TILE_ROWS) * TILE_ROWS * -(-row_bytes // block_bytes) * block_bytes


def tile(matrix: np.ndarray, pieces: Pieces, output: np.ndarray) -> None:
    """Write uint8 `[rows, row bytes]` into `output`, which has `tiled_bytes` bytes."""
    block_bytes = sum(map(len, pieces))
    padding = (0, -len(matrix) % TILE_ROWS), (0, -matrix.shape[1] % block_bytes)
    if padding[0][1] or padding[1][1]:
        matrix = np.pad(matrix, padding)
    row_bytes = matrix.shape[1]
    are_words = all(isinstance(piece, range) and piece.step == 1 and len(piece) in (1, 2, 4, 8) for piece in pieces)
    if are_words and len(runs := _runs(pieces)) <= _FEW_RUNS:
        blocks = matrix.reshape(-1, TILE_ROWS, row_bytes // block_bytes, block_bytes)
        target, at = output.reshape(len(blocks), -1, TILE_ROWS * block_bytes), 0
        for offsets, width in runs:
            source = blocks[..., offsets.start : offsets.stop].view(f"u{width}").transpose(0, 2, 3, 1)
            target[..., at : (at := at + TILE_ROWS * len(offsets))].view(source.dtype).reshape(source.shape)[:] = source
        return
    row_starts = np.arange(TILE_ROWS)[:, None] * row_bytes
    in_block = np.concatenate([(row_starts + piece).reshape(-1) for piece in map(np.array, pieces)])
    unit = _widest_unit(in_block)
    sources = (np.arange(0, row_bytes, block_bytes)[:, None] + in_block[::unit]).reshape(-1) // unit
    tiles = matrix.reshape(-1, TILE_ROWS * row_bytes).view(f"u{unit}")
    # Any mode but the default lets NumPy write straight into the output.
    np.take(tiles, sources, axis=1, out=output.view(tiles.dtype).reshape(tiles.shape), mode="wrap")


def file_offsets(row_bytes: int, pieces: Pieces) -> np.ndarray:
    """Return for each byte of a tile its offset in those 16 rows as the file has them, or -1 if it is padding."""
    numbers = np.arange(1, TILE_ROWS * row_bytes + 1, dtype=np.int32).reshape(TILE_ROWS, row_bytes, 1).view(np.uint8)
    planes = np.empty((4, tiled_bytes(TILE_ROWS, row_bytes, pieces)), np.uint8)
    for at, plane in enumerate(planes):
        tile(numbers[..., at].copy(), pieces, plane)
    return planes.T.copy().view(np.int32).reshape(-1) - 1


def _runs(pieces: Pieces) -> list[tuple[range, int]]:
    """Return a block as runs of bytes, each with the width of its pieces. A strided copy moves a whole run."""
    runs: list[tuple[range, int]] = []
    for piece in pieces:
        width, start = len(piece), piece[0]
        if runs and runs[-1][1] == width and runs[-1][0].stop == start:
            start = runs.pop()[0].start
        runs.append((range(start, piece[0] + width), width))
    return runs


def _widest_unit(sources: np.ndarray) -> int:
    """Return the most bytes that can move together, aligned, everywhere in the permutation."""
    for unit in (8, 4, 2):
        runs = sources.reshape(-1, unit)
        if np.array_equal(runs, runs[:, :1] // unit * unit + np.arange(unit)):
            return unit
    return 1
