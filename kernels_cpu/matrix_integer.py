"""Matrices in a block format, multiplied in integers. No kernel here knows any format.

A lane is a row, so nothing is ever summed across lanes. One word holds four codes of each of 16 rows; four int8
activations are broadcast against it, and the products are summed in 16 bits for as long as the codes' range allows.

For many tokens a tile is first unpacked into a panel in scratch, with this for each slice of 32 columns:

    | 8 words of codes | the first group's scale | its offset, if any | the same for a second group, if any |
"""

from typing import Any

import numpy as np

from kernels_cpu.arithmetic import Four, four_zeros
from kernels_cpu.decoder import row_decoder, slice_decoder
from kernels_cpu.matrix import fetch_ahead, four_inputs, members_of, tile_count, write, write_four
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, pick, share, unrolled
from kernels_cpu.simd import (
    Floats,
    Shorts,
    Words,
    largest_magnitude,
    pinned,
    round_to_words,
    signed_products,
    splat,
    sum_lanes,
    sum_shorts,
    to_floats,
    unsigned_products,
    zero_shorts,
)
from kernels_cpu.sizes import LANES, RECORD_BYTES, SLICE, Recipe

_RECORD_WORDS = RECORD_BYTES // 4
_SCALE, _HALF_SUMS, _SUM = 8, 9, 11  # where a record keeps them, in words


@inline
def quantize(task: Task, output: Pointer, x: Pointer, length: Pointer, inner: int) -> None:
    """Float32 activations to records. A leading entry has `inner` values."""
    for index in share(task, length[0] * (inner // SLICE)):
        low, high = load(x + index * SLICE, LANES), load(x + index * SLICE + LANES, LANES)
        scale = largest_magnitude(low, high) / np.float32(127)
        inverse = np.float32(1) / scale if scale > 1e-37 else np.float32(0)
        low_codes, high_codes = round_to_words(low * inverse), round_to_words(high * inverse)
        record = output + index * RECORD_BYTES
        store(record, low_codes, LANES)
        store(record + LANES, high_codes, LANES)
        # These sum the rounded values, so that a format's offset cancels what it added to the codes.
        low_sum, high_sum = sum_lanes(to_floats(low_codes)), sum_lanes(to_floats(high_codes))
        fields = as_floats(record)
        fields[_SCALE] = scale
        fields[_HALF_SUMS] = low_sum * scale
        fields[_HALF_SUMS + 1] = high_sum * scale
        fields[_SUM] = (low_sum + high_sum) * scale


class _Plan:
    """What a recipe means for these kernels."""

    def __init__(self, recipe: Recipe) -> None:
        lowest, highest = recipe.code_range
        self.products = signed_products if lowest < 0 else unsigned_products
        self.slices = len(recipe.codes)
        self.block_bytes = LANES * sum(width for _, width in recipe.cells)
        self.group_words = 8 // recipe.groups
        self.group_factors = 1 + recipe.has_offset
        self.panel_stride = LANES * (8 + recipe.groups * self.group_factors)
        # Each word adds two products to a 16-bit sum. A run is as many words as cannot overflow it.
        safe_words = 32767 // (2 * 127 * max(-lowest, highest))
        self.run_words = min(self.group_words, 1 << safe_words.bit_length() - 1)
        self.decode = slice_decoder(recipe)
        self.add_group = _group_adder(recipe)
        self.unpack = _slice_unpacker(self.decode, recipe.groups * self.group_factors)


def _group_adder(recipe: Recipe) -> Any:
    has_offset, first_sum = recipe.has_offset, _SUM if recipe.groups == 1 else _HALF_SUMS

    @inline
    def add_group(total: Floats, dot: Words, scale: Floats, offset: Floats, record: Pointer, group: int) -> Floats:
        fields = as_floats(record)
        total += to_floats(dot) * (scale * fields[_SCALE])
        return total + offset * fields[first_sum + group] if has_offset else total

    return add_group


def _slice_unpacker(decode: Any, factor_count: int) -> Any:
    @inline
    def unpack(block: Pointer, index: int, panel: Pointer) -> None:
        codes, factors = decode(block, index)
        for word in range(8):
            store(panel + word * LANES, pick(codes, word), LANES)
        for factor in range(factor_count):
            store(as_floats(panel) + (8 + factor) * LANES, pick(factors, factor), LANES)

    return unpack


def mat_vec(recipe: Recipe) -> Any:
    """Decodes in registers as the weights stream past."""
    plan = _Plan(recipe)
    decode, products, add_group = plan.decode, plan.products, plan.add_group
    slices, block_bytes = plan.slices, plan.block_bytes
    group_words, group_factors, run_words = plan.group_words, plan.group_factors, plan.run_words

    word_bytes = block_bytes // (8 * slices)

    @inline
    def add_word(sums: tuple[Floats, Words, Shorts], operands: Any, word: int) -> tuple[Floats, Words, Shorts]:
        (total, dot, pairs), (codes, factors, record, weights) = sums, operands
        if word % 2 == 0:  # little and often: 10% faster on a Zen 2 than once a slice
            fetch_ahead(weights + word * word_bytes, 2 * word_bytes)
        pairs = pinned(pairs + products(pick(codes, word), splat(record[word])))
        if (word + 1) % run_words == 0:
            dot, pairs = dot + sum_shorts(pairs), zero_shorts()
        if (word + 1) % group_words == 0:
            group = word // group_words
            scale, offset = pick(factors, group * group_factors), pick(factors, (group + 1) * group_factors - 1)
            total, dot = add_group(total, dot, scale, offset, record, group), splat(0)
        return total, dot, pairs

    add_words = unrolled(add_word, 8)

    @inline
    def add_slice(total: Floats, operands: tuple[Pointer, Pointer], index: int) -> Floats:
        block, records = operands
        codes, factors = decode(block, index)
        record, weights = records + index * _RECORD_WORDS, block + 8 * index * word_bytes
        return add_words((total, splat(0), zero_shorts()), (codes, factors, record, weights))[0]

    add_block = unrolled(add_slice, slices)

    @inline
    def kernel(
        task: Task, output: Pointer, residual: Pointer, period: int, matrix: Pointer, x: Pointer, length: Pointer,
        rows: int, columns: int, ids: Pointer, used: int, sharing: int,
    ) -> None:  # fmt: skip
        blocks, block_words = columns // (slices * SLICE), slices * _RECORD_WORDS
        for pair in range(length[0] * max(used, 1)):
            first_tile = ids[pair] * tile_count(rows) if used else 0
            records = as_words(x) + pair // sharing * blocks * block_words
            for tile in share(task, tile_count(rows)):
                total, weights = splat(0.0), matrix + (first_tile + tile) * blocks * block_bytes
                for block in range(blocks):
                    total = add_block(total, (weights + block * block_bytes, records + block * block_words))
                write((output, residual, period, rows), pair, tile, total)

    return kernel


def mat_mat(recipe: Recipe) -> Any:
    """Unpacks each tile once, and multiplies the panel by four tokens at a time."""
    plan = _Plan(recipe)
    unpack, products, add_group = plan.unpack, plan.products, plan.add_group
    slices, block_bytes, groups, panel_stride = plan.slices, plan.block_bytes, recipe.groups, plan.panel_stride
    group_words, group_factors, run_words = plan.group_words, plan.group_factors, plan.run_words

    @inline
    def add_slice(totals: Four, panel: Pointer, records: tuple[Pointer, ...]) -> Four:
        for group in range(groups):
            dot_0 = dot_1 = dot_2 = dot_3 = splat(0)
            for run in range(0, group_words, run_words):
                pairs_0 = pairs_1 = pairs_2 = pairs_3 = zero_shorts()
                for member in range(run_words):
                    word = group * group_words + run + member
                    codes = load(panel + word * LANES, LANES)
                    pairs_0 = pinned(pairs_0 + products(codes, splat(records[0][word])))
                    pairs_1 = pinned(pairs_1 + products(codes, splat(records[1][word])))
                    pairs_2 = pinned(pairs_2 + products(codes, splat(records[2][word])))
                    pairs_3 = pinned(pairs_3 + products(codes, splat(records[3][word])))
                dot_0 += sum_shorts(pairs_0)
                dot_1 += sum_shorts(pairs_1)
                dot_2 += sum_shorts(pairs_2)
                dot_3 += sum_shorts(pairs_3)
            factors = as_floats(panel) + (8 + group * group_factors) * LANES
            scale, offset = load(factors, LANES), load(factors + (group_factors - 1) * LANES, LANES)
            totals = (
                add_group(totals[0], dot_0, scale, offset, records[0], group),
                add_group(totals[1], dot_1, scale, offset, records[1], group),
                add_group(totals[2], dot_2, scale, offset, records[2], group),
                add_group(totals[3], dot_3, scale, offset, records[3], group),
            )
        return totals

    @inline
    def kernel(
        task: Task, output: Pointer, residual: Pointer, period: int, matrix: Pointer, x: Pointer, length: Pointer,
        rows: int, columns: int, route: Pointer, experts: int,
    ) -> None:  # fmt: skip
        panel, tiles, row_slices = as_words(task.scratch), tile_count(rows), columns // SLICE
        for expert in range(max(experts, 1)):
            members = members_of(route, experts, expert, length[0])
            for tile in share(task, tiles if members.total else 0):
                for index in range(row_slices):
                    block = matrix + ((expert * tiles + tile) * row_slices + index) // slices * block_bytes
                    fetch_ahead(block + index % slices * (block_bytes // slices), block_bytes // slices)
                    unpack(block, index % slices, panel + index * panel_stride)
                for member in range(0, members.total, 4):
                    first, second, third, fourth = four_inputs(as_words(x), row_slices * _RECORD_WORDS, members, member)
                    totals = four_zeros()
                    for index in range(row_slices):
                        at = index * _RECORD_WORDS
                        records = first + at, second + at, third + at, fourth + at
                        totals = add_slice(totals, panel + index * panel_stride, records)
                    write_four((output, residual, period, rows), members, member, tile, totals)

    return kernel


def get_rows(recipe: Recipe) -> Any:
    plan, decode = _Plan(recipe), row_decoder(recipe, is_tiled=True)
    slices, block_bytes = plan.slices, plan.block_bytes

    @inline
    def kernel(task: Task, output: Pointer, matrix: Pointer, indexes: Pointer, length: Pointer, columns: int) -> None:
        row_slices = columns // SLICE
        for token in share(task, length[0]):
            tile, lane = indexes[token] // LANES, indexes[token] % LANES
            for index in range(row_slices):
                low, high = decode(matrix + (tile * row_slices + index) // slices * block_bytes, lane, index % slices)
                store(output + token * columns + index * SLICE, low, LANES)
                store(output + token * columns + index * SLICE + LANES, high, LANES)

    return kernel
