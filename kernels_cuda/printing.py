"""The printers of a weight format as source text. In CUDA C a word is a thread's register, and in Triton it is a tile.

Nothing from a model file is ever printed. The text comes from the format's description alone.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from kernels_cuda.layout import TILE_ROWS, Recipe, block_bytes, cell_places, piece_widths, plain_loads
from kernels_cuda.rolling import RolledStep, roll

Words = tuple[int, ...]
"""For each slice of a block, one of the sorted block's words."""

# Four bits, one to a byte: the product holds four copies of them, 7 bits apart.
_SIGNS = "(({1} >> {immediate} & 0xF) * 0x00204081 & 0x01010101)"

# In a template, {0} and {1} are the operands, and {immediate} is the step's constant part.
_SHARED = {
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "add": "{0} + {1}",
    "multiply": "{0} * {1}",
    "negate": f"({{0}} ^ {_SIGNS} * 0xFF) + {_SIGNS}",  # no byte is zero, so none carries into the next
    "real_multiply": "{0} * {1}",
    "real_subtract": "{0} - {1}",
}
_C = _SHARED | {
    "cell": "words[{immediate[0]}] >> {immediate[1]} & {immediate[2]:#x}u",
    "word": "{immediate:#x}u",
    "shift_left": "{0} << {immediate}",
    "shift_right": "{0} >> {immediate}",
    "real": "{immediate!r}f",
    "lookup": "look_up({0}, {immediate})",
    "gather": "TABLE[{immediate[0]} + {immediate[1]} * {0}]",
    "signed_byte": "(float)(signed char)({0} >> 8 * {immediate})",
    "unsigned_byte": "(float)(unsigned char)({0} >> 8 * {immediate})",
    "half": "half_bits_to_float((unsigned short){0})",
    "float": "__uint_as_float({0})",
}
_TRITON = _SHARED | {
    "select": "tl.where({immediate} != 0, {0}, {1})",
    "word": "tl.zeros((1, 1), tl.uint32) + {immediate}",
    "real": "{immediate!r}",
    "lookup": "look_up({0}, {immediate})",
    "gather": "tl.load(table + {immediate[0]} + {immediate[1]} * {0}).to(tl.uint32, bitcast=True)",
    "signed_byte": "({0} >> 8 * {immediate}).to(tl.int8).to(tl.float32)",
    "unsigned_byte": "({0} >> 8 * {immediate} & 0xFF).to(tl.float32)",
    "half": "{0}.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)",
    "float": "{0}.to(tl.float32, bitcast=True)",
}
_TRITON_START = (
    "import triton",
    "import triton.language as tl",
    "from kernels_cuda.tiled.words import *",
    "@triton.jit",
)


@cache
def gathered_table(recipe: Recipe) -> tuple[int, ...]:
    """Return the words of the one table that a format gathers from, if any."""
    tables = {immediate[0] for steps, _ in recipe.values for operation, _, immediate in steps if operation == "gather"}
    assert len(tables) <= 1
    return tuple(word for table in tables for entry in table for word in entry)


@cache
def cuda_header(recipe: Recipe) -> str:
    """Return the `format.cuh` that `blocks.cuh` includes. With a constant slice, each switch folds away."""
    lines = [
        f"// {recipe.name}",
        f"#define HAS_CODES {int(bool(recipe.codes))}",
        f"constexpr int BLOCK_BYTES = {block_bytes(recipe)}, SLICES = {len(recipe.values)};",
        f"constexpr int GROUPS = {recipe.groups}, HAS_OFFSET = {int(recipe.has_offset)}, ZERO = {recipe.zero};",
        f"constexpr int CODE_SPAN = {recipe.code_range[1] - recipe.code_range[0]};",
        f"constexpr unsigned long long EARLY_WORDS = {_words_read(recipe, recipe.codes[:4]):#x};",
        f"constexpr unsigned long long LATE_WORDS = {_words_read(recipe, recipe.codes[-4:]):#x};",
    ]
    if entries := gathered_table(recipe):
        lines.append(f"__device__ const unsigned TABLE[] = {{{', '.join(map(hex, entries))}}};")
    factors = [f"factors[{group}][{part}]" for group in range(recipe.groups) for part in range(1 + recipe.has_offset)]
    functions = (
        ("decode_values", "float* values", recipe.values, [f"values[{at}]" for at in range(32)]),
        (
            "decode_codes",
            "unsigned* codes, float (*factors)[1 + HAS_OFFSET]",
            recipe.codes,
            [*(f"codes[{at}]" for at in range(8)), *factors],
        ),
    )
    for name, outputs, routines, targets in functions:
        lines.append(f"__device__ __forceinline__ void {name}(const unsigned* words, int slice, {outputs}) {{")
        for index, (steps, results) in enumerate(routines):
            lines.append(f"    if (slice == {index}) {{")
            lines += [f"        const auto {assignment};" for assignment in _assignments(recipe, steps)]
            lines += [f"        {target} = step_{result};" for target, result in zip(targets, results, strict=True)]
            lines.append("    }")
        lines.append("}")
    unit, words = plain_loads(recipe)
    lines.append("__device__ __forceinline__ void sort_cells(const unsigned char* bytes, unsigned* words) {")
    lines.append(f"    const auto* units = (const unsigned {'short' if unit == 2 else 'char'}*)bytes;")
    for word, loads in enumerate(words):
        parts = (f"(unsigned)units[{load}] << {8 * unit * at}" for at, load in enumerate(loads))
        lines.append(f"    words[{word}] = {' | '.join(parts)};")
    return "\n".join([*lines, "}\n"])


@cache
def triton_tile_decoder(recipe: Recipe) -> str:
    """Return a module with the `decode` that `tiled/mmq.py` describes."""
    steps, results = _rolled(recipe)
    scales = {steps[result].operation for result in results[8 :: 1 + recipe.has_offset]}
    has_minimum = recipe.has_offset and not recipe.zero
    if recipe.codes and scales == {"half"} and not has_minimum:
        values = _values_in_pairs(recipe, results)
    else:
        values = f"{_values(recipe, results)}.to(tl.float16)"
    body = [*_tile_loads(recipe, steps), *_rolled_assignments(recipe, steps)]
    return _triton_module(recipe, "step, table, lanes, turns, is_late, ROWS: tl.constexpr", body, values)


@cache
def triton_plain_decoder(recipe: Recipe) -> str:
    """Return a module with the `decode` that `tiled/cache_tiles.py` describes, for a one-slice format with no grid."""
    steps, results = _rolled(recipe)
    body = [*_plain_loads(recipe, steps), *_rolled_assignments(recipe, steps)]
    codes = _joined([f"step_{result}" for result in results[:8]])
    scales, *offsets = (f"step_{result}.to(tl.float16)" for result in results[8:])
    minimums = offsets[0] if recipe.has_offset and not recipe.zero else f"tl.zeros_like({scales})"
    unsigned = f"{codes} ^ 0x80808080, 128" if recipe.code_range[0] < 0 else f"{codes}, {recipe.zero}"
    factors = (_for_each_word(recipe, [factor]) for factor in (scales, minimums))
    return _triton_module(recipe, "blocks, mask", body, ", ".join([unsigned, *factors]))


@cache
def fetched_bytes(recipe: Recipe) -> int:
    """Return the bytes that the tile decoder loads for one slice, which pass through shared memory."""
    steps, _ = _rolled(recipe)
    return 4 * (sum(map(len, _pieces_of(recipe, steps))) + sum(step.operation == "gather" for step in steps))


def _words_read(recipe: Recipe, routines: Sequence[Any]) -> int:
    """Return a bit for each word of the sorted block that these routines read."""
    places, steps = cell_places(recipe), (step for steps, _ in routines for step in steps)
    return sum({1 << places[cell][0] for operation, _, cell in steps if operation == "cell"})


def _triton_module(recipe: Recipe, parameters: str, body: Sequence[str], values: str) -> str:
    lines = [f"    {line}" for line in (*body, f"return {values}\n")]
    return "\n".join([f'"""{recipe.name}"""', *_TRITON_START, f"def decode({parameters}):", *lines])


def _rolled(recipe: Recipe) -> tuple[list[RolledStep], list[int]]:
    places, whole_words = cell_places(recipe), block_bytes(recipe) // 4
    return roll(recipe.codes or recipe.values, lambda cell: (places[cell][2], places[cell][0] == whole_words))


def _values(recipe: Recipe, results: Sequence[int]) -> str:
    names = [f"step_{result}" for result in results]
    if not recipe.codes:
        return _joined(names)
    codes, scales = _joined(names[:8]), _for_each_word(recipe, names[8 :: 1 + recipe.has_offset])
    if recipe.code_range[0] < 0:
        return f"scaled_signed({codes}, {scales})"
    assert recipe.has_offset and recipe.code_range[1] < 128
    return f"scaled({codes}, {scales}, {_for_each_word(recipe, names[9::2])})"


def _values_in_pairs(recipe: Recipe, results: Sequence[int]) -> str:
    """Return float16 decoding for a format whose scales are plain halves.

    Any other scale would lose digits or range.
    """
    codes = _joined([f"step_{result}" for result in results[:8]])
    scales = _for_each_word(recipe, [f"step_{at}.to(tl.float16)" for at in results[8 :: 1 + recipe.has_offset]])
    if recipe.code_range[0] < 0:
        return f"scaled_in_pairs({codes} ^ 0x80808080, {scales}, 128)"
    return f"scaled_in_pairs({codes}, {scales}, {recipe.zero})"


def _for_each_word(recipe: Recipe, factors: Sequence[str]) -> str:
    return _joined([factors[word * recipe.groups // 8] for word in range(8)])


def _rolled_assignments(recipe: Recipe, steps: Sequence[RolledStep]) -> list[str]:
    places, lines = cell_places(recipe), {}

    def number(numbers: Sequence[int]) -> str:
        if len(set(numbers)) == 1:
            return str(numbers[0])
        lines[name := f"by_slice_{'_'.join(map(str, numbers))}"] = _by_slice(numbers, "turns")
        return name

    def shifted(word: str, direction: str, distances: Sequence[int]) -> str:
        return f"{word} {direction} {number(distances)}" if any(distances) else word

    for index, (operation, operands, immediates) in enumerate(steps):
        names = [f"step_{operand}" for operand in operands]
        if operation == "cell":
            words, bits, (mask, *_) = zip(*(places[cell] for cell in immediates), strict=True)
            expression = shifted(_word_name(words), ">>", bits) + f" & {mask:#x}" * (mask < 2**32 - 1)
        elif operation == "shift":
            left, right = ([max(0, sign * distance) for distance in immediates] for sign in (-1, 1))
            expression = shifted(shifted(names[0], "<<", left), ">>", right)
        elif operation == "select" and immediates == (1, 1, 1, 1, 0, 0, 0, 0):
            expression = f"{names[1]} if is_late else {names[0]}"
        else:
            immediate = number(immediates) if len(set(immediates)) > 1 else _printable(operation, immediates[0])
            expression = _TRITON[operation].format(*names, immediate=immediate)
        lines[f"step_{index}"] = expression
    return [f"{name} = {expression}" for name, expression in lines.items()]


def _by_slice(numbers: Sequence[int], turns: str) -> str:
    is_one = len(set(numbers)) == 1
    return str(numbers[0]) if is_one else f"by_slice({turns}, is_late, {tuple(numbers) * (8 // len(numbers))})"


def _word_name(words: Sequence[int]) -> str:
    return f"word_{'_'.join(map(str, words))}"


def _words_of(recipe: Recipe, steps: Sequence[RolledStep]) -> list[Words]:
    """Return the words that the cells are read from."""
    places = cell_places(recipe)
    return sorted({tuple(places[cell][0] for cell in step.immediates) for step in steps if step.operation == "cell"})


def _plain_loads(recipe: Recipe, steps: Sequence[RolledStep]) -> Iterator[str]:
    unit, loads = plain_loads(recipe)
    yield f"units = blocks.to(tl.pointer_type(tl.uint{8 * unit}))"
    for words in _words_of(recipe, steps):
        numbered = enumerate(loads[words[0]])
        parts = (f"tl.load(units + {load}, mask, 0).to(tl.uint32) << {8 * unit * at}" for at, load in numbered)
        yield f"{_word_name(words)} = {' | '.join(parts)}"


def _pieces_of(recipe: Recipe, steps: Sequence[RolledStep]) -> list[tuple[Words, ...]]:
    """Group words into loads.

    Words that share a 16-byte piece in every slice are loaded together, and any other alone.
    """
    needed, in_quads = _words_of(recipe, steps), block_bytes(recipe) // 16 * 4

    def piece(words: Words) -> tuple[Words, ...]:
        quad = tuple(tuple(word // 4 * 4 + at for word in words) for at in range(4))
        return quad if max(words) < in_quads and words in quad and len(set(quad) & set(needed)) > 1 else (words,)

    return list(dict.fromkeys(map(piece, needed)))


def _tile_loads(recipe: Recipe, steps: Sequence[RolledStep]) -> Iterator[str]:
    pieces, widths = _pieces_of(recipe, steps), piece_widths(recipe)
    # For each word of a block: which word of the tile that is for the first row, and the width of its piece.
    places = [
        ((start * TILE_ROWS + byte) // 4, width)
        for start, width in zip(accumulate(widths, initial=0), widths, strict=False)
        for byte in range(0, width, 4)
    ]
    kinds, sizes = {4: "quad", 1: "word"}, f"{len(recipe.values)}, {block_bytes(recipe)}"
    for count in sorted(set(map(len, pieces))):
        names = ", ".join(f"{kinds[count]}_{name}" for name in ("blocks", "lanes", "turns", "mask"))
        yield f"{names} = locate(step, ROWS, {count}, {sizes})"
    for piece in pieces:
        kind = kinds[len(piece)]
        start, width = (_by_slice([places[word][at] for word in piece[0]], f"{kind}_turns") for at in range(2))
        load = f"load_{kind}({kind}_blocks + ({start} + {kind}_lanes * {width} // 4), {kind}_mask)"
        if places[piece[0][0]][1] < 4:  # Triton pipelines no narrower load, so other rows' pieces come along
            load += f" >> (lanes * {width} * 8 & 31)"
        yield f"{', '.join(map(_word_name, piece))} = {load}"


def _packed(table: tuple[int, ...]) -> str:
    return ", ".join(map(hex, struct.unpack("<4I", bytes(table))))


def _joined(values: Sequence[str]) -> str:
    """Return the text that joins values.

    Each join adds a last axis of two, so the outermost one tells neighbours apart.
    """
    return values[0] if len(values) == 1 else f"tl.join({_joined(values[::2])}, {_joined(values[1::2])})"


def _printable(operation: str, immediate: Any) -> Any:
    if operation == "gather":
        return immediate[1], len(immediate[0][0])  # the part, and the words in an entry
    return _packed(immediate) if operation == "lookup" else immediate


def _assignments(recipe: Recipe, steps: Sequence[Any]) -> Iterator[str]:
    places = cell_places(recipe)
    for index, (operation, operands, immediate) in enumerate(steps):
        immediate = places[immediate] if operation == "cell" else _printable(operation, immediate)
        yield f"step_{index} = {_C[operation].format(*(f'step_{at}' for at in operands), immediate=immediate)}"
