"""The inner loops of the integer matmuls, as straight-line IR for one format and one processor.

A lane is a row, so nothing is ever summed across lanes. One word holds four codes of each of 16 rows, and four int8
activations are broadcast against it. For several tokens a tile is first unpacked into a panel, with this for each
slice of 32 columns:

    | 8 words of codes | the first group's scale | its minimum, if any | the same for a second group, if any |
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from numba import types

from kernels_cpu.decoder import TileBlock, has_minimum
from kernels_cpu.integers import Codes, Multiplier
from kernels_cpu.matrix import AHEAD
from kernels_cpu.native import emit_prefetch, instruction
from kernels_cpu.row_major import lines_of_next_tile
from kernels_cpu.simd import FLOATS, INT32, INT64, WORDS, filled, repeated
from kernels_cpu.sizes import HALF_SUMS, LANES, RECORD_WORDS, SCALE, SUM, Recipe, block_bytes, tile_offsets

Dots = Callable[[int], Iterable[Any]]
"""A function that emits each token's integer sums for one group of a slice."""

_FUSED = ["contract"]


def panel_stride(recipe: Recipe) -> int:
    """Return the number of int32 in one slice of a panel."""
    return LANES * (8 + recipe.groups * (1 + has_minimum(recipe)))


def block_product(recipe: Recipe, is_tiled: bool, tokens: int) -> Any:
    """Return `add(totals, first, tile, block, row_bytes, records, apart)`, which decodes weights as they stream past.

    The tokens' totals start at `totals[first]`, and their records lie `apart` bytes from each other.
    """
    multiplier, slices, size = Multiplier(recipe.code_range), len(recipe.codes), LANES * block_bytes(recipe)
    ahead = AHEAD + _lead(recipe)

    @instruction(types.void)
    def add(
        builder: Any, totals: Any, first: Any, tile: Any, at: Any, row_bytes: Any, records: Any, apart: Any
    ) -> None:
        address = builder.gep(tile, [builder.mul(at, INT64(size if is_tiled else size // LANES))])
        block = TileBlock(builder, recipe, address, None if is_tiled else row_bytes)
        own_lines = [(address, line + ahead) for line in range(0, size if AHEAD else 0, 64)]
        lines = own_lines if is_tiled else lines_of_next_tile(builder, tile, at, row_bytes, size)
        pace = size if is_tiled else 64 * len(lines)

        def words(index: int) -> Iterator[Codes]:
            for word, codes in enumerate(block.codes(index), start=8 * index):
                # Little and often, since a burst stalls the loads behind it.
                for line, (start, offset) in enumerate(lines):
                    if 64 * line * 8 * slices // pace == word:
                        emit_prefetch(builder, builder.gep(start, [INT64(offset)]))
                yield multiplier.prepared(builder, codes)

        places = [builder.gep(totals, [builder.add(first, INT64(token))]) for token in range(tokens)]
        rows = [_as_words(builder, builder.gep(records, [builder.mul(apart, INT64(x))])) for x in range(tokens)]
        sums = list(map(builder.load, places))
        for index in range(slices):
            own = [builder.gep(row, [INT64(index * RECORD_WORDS)]) for row in rows]
            dots = _group_dots(builder, recipe, multiplier.dots, words(index), own)
            sums = _add_slice(builder, recipe, sums, dots, partial(block.factors, index), own)
        for place, total in zip(places, sums, strict=True):
            builder.store(total, place)

    return add


def _lead(recipe: Recipe) -> int:
    """Return how far, in bytes, decoding gets ahead of an even pace. A word may hold bits for several slices."""
    if any(operation == "gather" for operation, _, _ in recipe.codes[0][0]):  # all its indexes are read first
        return LANES * block_bytes(recipe) // 64 * 64
    offsets, word_bytes, leads = tile_offsets(recipe), LANES * block_bytes(recipe) / (8 * len(recipe.codes)), [0.0]
    for index, (steps, results) in enumerate(recipe.codes):
        for word, result in enumerate(results[:8], start=8 * index):
            cells = (cell for operation, _, cell in steps[: result + 1] if operation == "cell")
            leads += (offsets[cell] - word * word_bytes for cell in cells)
    return int(max(leads)) // 64 * 64


def block_unpacker(recipe: Recipe) -> Any:
    """Return `unpack(panel, block)`, which decodes one block of a tile into a panel."""
    multiplier = Multiplier(recipe.code_range)

    @instruction(types.void)
    def unpack(builder: Any, panel: Any, address: Any) -> None:
        block = TileBlock(builder, recipe, address)

        def vectors() -> Iterator[Any]:
            for index in range(len(recipe.codes)):
                yield from multiplier.for_panel(builder, block.codes(index))
                for group in range(recipe.groups):
                    yield from block.factors(index, group)

        for place, vector in enumerate(vectors()):
            builder.store(vector, _vector_at(builder, panel, place, vector.type))

    return unpack


def panel_product(recipe: Recipe, tokens: int) -> Any:
    """Return the inner loop of `matrix.panel_multiplier` for this format and so many tokens."""

    @instruction(types.void)
    def add(builder: Any, totals: Any, panel: Any, rows: Any, index: Any, columns: Any) -> None:
        add_from_panel(builder, recipe, tokens, totals, panel, rows, index)

    return add


def add_from_panel(
    builder: Any, recipe: Recipe, tokens: int, totals: Any, panel: Any, rows: Any, index: Any, dots: Dots | None = None
) -> None:
    """Emit the addition of one slice of a panel to the totals. With `dots`, its integer sums come from there."""
    factor_count = 1 + has_minimum(recipe)
    start = builder.gep(_as_words(builder, panel), [builder.mul(index, INT64(panel_stride(recipe)))])
    words = (Codes(builder.load(_vector_at(builder, start, word, WORDS.llvm))) for word in range(8))

    def factors(group: int) -> list[Any]:
        places = range(8 + group * factor_count, 8 + (group + 1) * factor_count)
        return [builder.load(_vector_at(builder, start, place, FLOATS.llvm)) for place in places]

    offset, numbers = builder.mul(index, INT64(RECORD_WORDS)), list(map(INT64, range(tokens)))
    starts = (_as_words(builder, builder.load(builder.gep(rows, [token]))) for token in numbers)
    records = [builder.gep(row, [offset]) for row in starts]
    places = [builder.gep(totals, [token]) for token in numbers]
    dots = dots or _group_dots(builder, recipe, Multiplier(recipe.code_range).panel_dots, words, records)
    sums = _add_slice(builder, recipe, list(map(builder.load, places)), dots, factors, records)
    for place, total in zip(places, sums, strict=True):
        builder.store(total, place)


def _group_dots(builder: Any, recipe: Recipe, dots: Any, words: Iterator[Codes], records: Sequence[Any]) -> Dots:
    count = 8 // recipe.groups

    def of_group(group: int) -> Any:
        activations = [builder.gep(record, [INT32(group * count)]) for record in records]
        return dots(builder, (next(words) for _ in range(count)), count, activations)

    return of_group


def _add_slice(
    builder: Any,
    recipe: Recipe,
    totals: Sequence[Any],
    dots: Dots,
    factors: Callable[[int], list[Any]],
    records: Sequence[Any],
) -> list[Any]:
    multiplier, totals = Multiplier(recipe.code_range), list(totals)
    multiply, add = partial(builder.fmul, flags=_FUSED), partial(builder.fadd, flags=_FUSED)

    def field(record: Any, place: int) -> Any:
        address = builder.bitcast(builder.gep(record, [INT32(place)]), FLOATS.llvm.element.as_pointer())
        return repeated(builder, builder.load(address))

    for group in range(recipe.groups):
        sums = dots(group)
        scale, *minimum = factors(group)
        sum_place = SUM if recipe.groups == 1 else HALF_SUMS + group
        for token, (dot, record) in enumerate(zip(sums, records, strict=True)):
            product = multiply(builder.sitofp(dot, FLOATS.llvm), field(record, SCALE))
            if zero := recipe.zero + multiplier.lift:
                product = add(product, builder.fmul(field(record, sum_place), filled(FLOATS.llvm, -float(zero))))
            totals[token] = add(totals[token], multiply(product, scale))
            if minimum:
                totals[token] = add(totals[token], multiply(minimum[0], field(record, sum_place)))
    return totals


def _as_words(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, INT32.as_pointer())


def _vector_at(builder: Any, words: Any, place: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(words, [INT64(place * LANES)]), kind.as_pointer())
