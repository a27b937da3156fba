"""Tests of the weight formats' descriptions, dequantization and repacking."""

import gguf
import numpy as np
import pytest

from bench.synthetic import BEYOND_GGUF
from gpullm import UnsupportedError, quant
from gpullm.quant.codec import evaluate
from gpullm.quant.tiling import TILE_ROWS, tile, tiled_bytes
from kernels_cpu import sizes
from kernels_cuda import layout
from tests.quant import newer_formats

BLOCK_FORMATS = [name for name in quant.FORMATS if quant.block_values(name) > 1]


def random_bytes(dtype, rows, columns):
    return np.random.default_rng(0).integers(0, 256, (rows, quant.storage_bytes(dtype, [columns])), np.uint8)


@pytest.mark.parametrize("dtype", BEYOND_GGUF)
def test_the_newer_formats_decode_exactly_as_in_llama_cpp(dtype):
    decoded = quant.decode(newer_formats.blocks(dtype), dtype)
    assert np.array_equal(decoded, np.load(newer_formats.STORED)[dtype], equal_nan=True)


@pytest.mark.parametrize("dtype", [name for name in quant.FORMATS if name not in BEYOND_GGUF])
def test_any_bytes_decode_exactly_as_in_the_gguf_package(dtype):
    data = random_bytes(dtype, 1100, 1024)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[dtype])
    with np.errstate(all="raise"):
        decoded = quant.decode(data, dtype)
    assert np.array_equal(decoded, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", BLOCK_FORMATS)
def test_codes_fill_their_declared_range(dtype):
    """Kernels choose how long to sum in 16 bits by this range."""
    recipe, blocks = quant.FORMATS[dtype].recipe, random_bytes(dtype, 2000, quant.block_values(dtype))
    with np.errstate(all="ignore"):
        words = np.array([evaluate(routine, recipe, blocks)[:8] for routine in recipe.codes])
    codes = words.view(np.int8 if recipe.code_range[0] < 0 else np.uint8)
    assert (codes.min(), codes.max()) == recipe.code_range


@pytest.mark.parametrize("pieces_of", [sizes.pieces, layout.pieces])
@pytest.mark.parametrize("dtype", quant.FORMATS)
def test_tiling_puts_every_byte_where_its_docstring_says(dtype, pieces_of):
    pieces, matrix = pieces_of(quant.FORMATS[dtype].recipe), random_bytes(dtype, 21, 512)
    tiled = np.empty(tiled_bytes(*matrix.shape, pieces), np.uint8)
    tile(matrix, pieces, tiled)
    blocks = np.pad(matrix, ((0, 11), (0, 0))).reshape(2, TILE_ROWS, -1, sum(map(len, pieces)))
    expected = [
        rows[:, block, list(piece)].ravel() for rows in blocks for block in range(rows.shape[1]) for piece in pieces
    ]
    assert np.array_equal(tiled, np.concatenate(expected))
    assert tiled.size == 32 * matrix.shape[1]


def test_a_format_without_an_encoder_is_refused():
    with pytest.raises(UnsupportedError, match="cannot encode IQ2_XS"):
        quant.encode(np.zeros((1, 256)), "IQ2_XS")
