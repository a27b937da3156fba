"""Kernels for quantized matrices, which are multiplied in integers. No kernel here knows any format."""

from functools import partial
from typing import Any

import numpy as np

from kernels_cpu import amx
from kernels_cpu.decoder import row_decoder
from kernels_cpu.matrix import panel_kernel, panel_multiplier, streaming_kernel
from kernels_cpu.memory import load, store, store_sums
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, local_array, share
from kernels_cpu.row_major import block_reader
from kernels_cpu.simd import Floats, largest_magnitude, magnitude, maximum, quad_sums, round_to_words, splat, to_floats
from kernels_cpu.sizes import LANES, LARGEST_QUAD, RECORD_BYTES, SCALE, SLICE, Recipe, block_bytes
from kernels_cpu.slices import block_product, block_unpacker, panel_product, panel_stride
from kernels_cpu.target import current_target

_new_sums = local_array(4)


@inline
def _largest_or_quad(low: Floats, high: Floats) -> np.float32:
    low, high = magnitude(low), magnitude(high)
    quads = quad_sums(low, high) * (127 / (LARGEST_QUAD - 3))  # rounding may add 2 to a quad
    return largest_magnitude(maximum(low, high), quads)


def quantize(bounds_quads: bool) -> Any:
    """Return the kernel that quantizes float32 activations to records. A leading entry has `inner` values."""
    largest = _largest_or_quad if bounds_quads else largest_magnitude

    @inline
    def kernel(task: Task, output: Pointer, x: Pointer, length: Pointer, inner: int) -> None:
        own = share(task, length[0] * (inner // SLICE))
        # Several scales are found before any is used, since one long chain for each would stall the processor.
        for first in range(own.start, own.stop, LANES):
            for index in range(first, min(first + LANES, own.stop)):
                low, high = load(x + index * SLICE, LANES), load(x + index * SLICE + LANES, LANES)
                as_floats(output + index * RECORD_BYTES)[SCALE] = largest(low, high) / np.float32(127)
            for index in range(first, min(first + LANES, own.stop)):
                _fill_record(output + index * RECORD_BYTES, x + index * SLICE)

    return kernel


@inline
def _fill_record(record: Pointer, values: Pointer) -> None:
    fields, codes = as_floats(record), _new_sums(splat(0.0))
    scale = fields[SCALE]
    inverse = np.float32(1) / scale if scale > 1e-37 else np.float32(0)
    for half in range(2):
        words = round_to_words(load(values + half * LANES, LANES) * inverse)
        store(record + half * LANES, words, LANES)
        codes[1 + half] = to_floats(words)
    # The record's four floats at once. It sums the rounded values, so that a format's offset cancels exactly.
    codes[0], codes[3] = splat(1 / LANES), codes[1] + codes[2]
    store_sums(fields + SCALE, codes, scale)


@inline
def _record_bytes(columns: int) -> int:
    return columns // SLICE * RECORD_BYTES


def mat_vec(recipe: Recipe, is_tiled: bool, streams: int, tokens: int = 1) -> Any:
    """Return the matmul kernel for one token or two, which decodes the weights as they stream past."""
    add_block, slices, size = block_product(recipe, is_tiled, tokens), len(recipe.codes), block_bytes(recipe)

    @inline
    def tile_products(totals: Pointer, starts: Pointer, records: Pointer, apart: int, columns: int) -> None:
        blocks = columns // (slices * SLICE)
        for block in range(blocks):
            for stream in range(streams):
                here = records + block * slices * RECORD_BYTES
                add_block(totals, stream * tokens, starts[stream], block, blocks * size, here, apart)

    return streaming_kernel(tile_products, streams, LANES * size // slices, _record_bytes, tokens)


def mat_mat(recipe: Recipe, is_tiled: bool) -> Any:
    """Return the matmul kernel for several tokens, which unpacks each tile once."""
    unpack_block, slices, size = block_unpacker(recipe), len(recipe.codes), LANES * block_bytes(recipe)
    stride, read = slices * panel_stride(recipe), block_reader(recipe, is_tiled=is_tiled)

    @inline
    def unpack(panel: Pointer, weights: Pointer, columns: int) -> None:
        blocks = columns // (slices * SLICE)
        for block in range(blocks):
            unpack_block(as_words(panel) + block * stride, read(weights, block, blocks * size // LANES))

    # AVX2's 16-bit sums take registers of their own.
    widest = 4 if current_target().instructions == "AVX2" else current_target().spare_vectors
    multiply = panel_multiplier(partial(panel_product, recipe), widest)
    if current_target().uses_amx:
        multiply = amx.multiplier(recipe, multiply)
    return panel_kernel(unpack, multiply, size // slices, _record_bytes)


def get_rows(recipe: Recipe, is_tiled: bool) -> Any:
    """Return the kernel that dequantizes some rows of a matrix."""
    lanes = LANES if is_tiled else 1
    decode, slices, size = row_decoder(recipe, is_tiled=is_tiled), len(recipe.codes), lanes * block_bytes(recipe)

    @inline
    def kernel(
        task: Task, output: Pointer, matrix: Pointer, indexes: Pointer, length: Pointer, inner: int, columns: int
    ) -> None:
        row_slices = columns // SLICE
        for row in share(task, length[0] * inner):
            tile, lane = indexes[row] // lanes, indexes[row] % lanes
            for index in range(row_slices):
                low, high = decode(matrix + (tile * row_slices + index) // slices * size, lane, index % slices)
                store(output + row * columns + index * SLICE, low, LANES)
                store(output + row * columns + index * SLICE + LANES, high, LANES)

    return kernel
