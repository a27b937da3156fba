"""Matrices in a block format, multiplied in integers. No kernel here knows any format."""

from functools import partial
from typing import Any

import numpy as np

from kernels_cpu.decoder import row_decoder
from kernels_cpu.integers import sums_in_pairs
from kernels_cpu.matrix import STREAMS, panel_kernel, streaming_kernel
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, share
from kernels_cpu.simd import largest_magnitude, magnitude, max_lanes, quad_sums, round_to_words, sum_lanes, to_floats
from kernels_cpu.sizes import HALF_SUMS, LANES, LARGEST_QUAD, RECORD_BYTES, SCALE, SLICE, SUM, Recipe, block_bytes
from kernels_cpu.slices import block_product, block_unpacker, panel_product, panel_stride
from kernels_cpu.target import current_target

_SUMS_IN_PAIRS = sums_in_pairs()


@inline
def quantize(task: Task, output: Pointer, x: Pointer, length: Pointer, inner: int) -> None:
    """Float32 activations to records. A leading entry has `inner` values."""
    for index in share(task, length[0] * (inner // SLICE)):
        low, high = load(x + index * SLICE, LANES), load(x + index * SLICE + LANES, LANES)
        scale = largest_magnitude(low, high) / np.float32(127)
        if _SUMS_IN_PAIRS:  # rounding may add 2 to a quad
            coarse = max_lanes(quad_sums(magnitude(low), magnitude(high))) / np.float32(LARGEST_QUAD - 3)
            scale = coarse if coarse > scale else scale
        inverse = np.float32(1) / scale if scale > 1e-37 else np.float32(0)
        low_codes, high_codes = round_to_words(low * inverse), round_to_words(high * inverse)
        record = output + index * RECORD_BYTES
        store(record, low_codes, LANES)
        store(record + LANES, high_codes, LANES)
        # These sum the rounded values, so that a format's offset cancels what it added to the codes.
        low_sum, high_sum = sum_lanes(to_floats(low_codes)), sum_lanes(to_floats(high_codes))
        fields = as_floats(record)
        fields[SCALE] = scale
        fields[HALF_SUMS] = low_sum * scale
        fields[HALF_SUMS + 1] = high_sum * scale
        fields[SUM] = (low_sum + high_sum) * scale


@inline
def _record_bytes(columns: int) -> int:
    return columns // SLICE * RECORD_BYTES


def mat_vec(recipe: Recipe) -> Any:
    add_block, slices, size = block_product(recipe), len(recipe.codes), LANES * block_bytes(recipe)

    @inline
    def tile_products(totals: Pointer, starts: Pointer, records: Pointer, columns: int) -> None:
        for block in range(columns // (slices * SLICE)):
            for stream in range(STREAMS):
                here = as_words(records + block * slices * RECORD_BYTES)
                totals[stream] = add_block(totals[stream], starts[stream] + block * size, here)

    return streaming_kernel(tile_products, size // slices, _record_bytes)


def mat_mat(recipe: Recipe) -> Any:
    unpack_block, slices, size = block_unpacker(recipe), len(recipe.codes), LANES * block_bytes(recipe)
    stride = slices * panel_stride(recipe)

    @inline
    def unpack(panel: Pointer, weights: Pointer, columns: int) -> None:
        for block in range(columns // (slices * SLICE)):
            unpack_block(as_words(panel) + block * stride, weights + block * size)

    # Sums in pairs take registers of their own.
    widest = current_target().spare_vectors - 2 * (_SUMS_IN_PAIRS and current_target().register_bits == 256)
    return panel_kernel(unpack, partial(panel_product, recipe), widest, size // slices, _record_bytes)


def get_rows(recipe: Recipe) -> Any:
    decode, slices, size = row_decoder(recipe, is_tiled=True), len(recipe.codes), LANES * block_bytes(recipe)

    @inline
    def kernel(task: Task, output: Pointer, matrix: Pointer, indexes: Pointer, length: Pointer, columns: int) -> None:
        row_slices = columns // SLICE
        for token in share(task, length[0]):
            tile, lane = indexes[token] // LANES, indexes[token] % LANES
            for index in range(row_slices):
                low, high = decode(matrix + (tile * row_slices + index) // slices * size, lane, index % slices)
                store(output + token * columns + index * SLICE, low, LANES)
                store(output + token * columns + index * SLICE + LANES, high, LANES)

    return kernel
