"""A weight format as source text: in CUDA C a word is a thread's register, and in Triton it is a tile.

Nothing from a model file is ever printed. The text comes from the format's description alone.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from kernels_cuda.layout import TILE_ROWS, Recipe, block_bytes, cell_places, piece_widths, plain_loads

# Four bits, one to a byte: the product holds four copies of them, 7 bits apart.
_SIGNS = "(({1} >> {immediate} & 0xF) * 0x00204081 & 0x01010101)"

# In a template, {0} and {1} are the operands, and {immediate} is the step's constant part.
_SHARED = {
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "add": "{0} + {1}",
    "multiply": "{0} * {1}",
    "shift_left": "{0} << {immediate}",
    "shift_right": "{0} >> {immediate}",
    "negate": f"({{0}} ^ {_SIGNS} * 0xFF) + {_SIGNS}",  # no byte is zero, so none carries into the next
    "real_multiply": "{0} * {1}",
    "real_subtract": "{0} - {1}",
}
_C = _SHARED | {
    "cell": "words[{immediate[0]}] >> {immediate[1]} & {immediate[2]:#x}u",
    "word": "{immediate:#x}u",
    "real": "{immediate!r}f",
    "lookup": "look_up({0}, {immediate})",
    "gather": "TABLE[{immediate[0]} + {immediate[1]} * {0}]",
    "signed_byte": "(float)(signed char)({0} >> 8 * {immediate})",
    "unsigned_byte": "(float)(unsigned char)({0} >> 8 * {immediate})",
    "half": "half_bits_to_float((unsigned short){0})",
    "float": "__uint_as_float({0})",
}
_TRITON = _SHARED | {
    "cell": "word_{immediate[0]} >> {immediate[1]} & {immediate[2]:#x}",
    "word": "tl.full((1, 1), {immediate:#x}, tl.uint32)",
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
    "from kernels_cuda.tiled.words import load_byte, load_quad, load_short, load_word, look_up",
    "@triton.jit",
)


@cache
def gathered_table(recipe: Recipe) -> tuple[int, ...]:
    """The words of the one table that a format gathers from, if any."""
    tables = {immediate[0] for steps, _ in recipe.values for operation, _, immediate in steps if operation == "gather"}
    assert len(tables) <= 1
    return tuple(word for table in tables for entry in table for word in entry)


@cache
def cuda_header(recipe: Recipe) -> str:
    """The `format.cuh` that `blocks.cuh` includes. With a constant slice, each switch folds away."""
    lines = [
        f"// {recipe.name}",
        f"#define HAS_CODES {int(bool(recipe.codes))}",
        f"constexpr int BLOCK_BYTES = {block_bytes(recipe)}, SLICES = {len(recipe.values)};",
        f"constexpr int GROUPS = {recipe.groups}, HAS_OFFSET = {int(recipe.has_offset)};",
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
            lines += [f"        const auto {assignment};" for assignment in _assignments(recipe, steps, _C)]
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
    """A module with the `decode` that `tiled/mmq.py` describes."""
    return _triton_module(recipe, "blocks, lanes, mask, table, index", partial(_tile_loads, recipe), "tl.float16")


@cache
def triton_plain_decoder(recipe: Recipe) -> str:
    """A module with the `decode` that `tiled/attention.py` describes, for a format of one slice that has no grid."""
    return _triton_module(recipe, "blocks, mask", partial(_plain_loads, recipe), "tl.float32")


def _triton_module(
    recipe: Recipe, parameters: str, loads: Callable[[set[int]], Iterator[str]], result_type: str
) -> str:
    """Only finding the codes differs from slice to slice. The rest is printed once, which keeps compiling quick."""
    routines, places = recipe.codes or recipe.values, cell_places(recipe)
    # A lookup takes Triton many instructions, so where it is every word's last step, it too is printed once.
    last_steps = {steps[result][::2] for steps, results in recipe.codes for result in results[:8]}
    table = next((table for operation, table in last_steps if operation == "lookup" and len(last_steps) == 1), None)
    body = []
    for index, (steps, results) in enumerate(routines):
        needed = {places[cell][0] for operation, _, cell in steps if operation == "cell"}
        lines = [*loads(needed), *_assignments(recipe, steps, (_TRITON | {"lookup": "{0}"}) if table else _TRITON)]
        if len(routines) == 1:
            lines += [f"part_{at} = step_{result}" for at, result in enumerate(results)]
        else:
            # Each tile that leaves a branch passes through shared memory, with its barriers, so they leave as one.
            parts = [f"step_{result}.to(tl.uint32, bitcast=True)" for result in results]
            lines.append(f"parts_1_0 = {_joined(parts + parts[-1:] * (16 - len(parts)))}")
            body.append("else:" if index == len(routines) - 1 else f"{'elif' if index else 'if'} index == {index}:")
            # Triton wants a name to have one type in all branches, so each branch has its own.
            lines = ["    " + line.replace("step_", f"step_{index}_") for line in lines]
        body += lines
    if len(routines) > 1:
        body += _split_parts(len(results))
    if recipe.codes:
        body += _values_from_codes(recipe, table)
    values = [f"byte_{at}" for at in range(4)] if recipe.codes else [f"part_{at}" for at in range(32)]
    body.append(f"return {_joined([f'{value}.to({result_type})' for value in values])}\n")
    return "\n".join(
        [f'"""{recipe.name}"""', *_TRITON_START, f"def decode({parameters}):", *(f"    {x}" for x in body)]
    )


def _split_parts(count: int) -> Iterator[str]:
    """Undoes the join of 16. `parts_4_1` holds every fourth of them, from the second on."""
    for step in (1, 2, 4, 8):
        for first in range(step):
            yield f"parts_{2 * step}_{first}, parts_{2 * step}_{first + step} = tl.split(parts_{step}_{first})"
    for at in range(count):
        yield f"part_{at} = parts_16_{at}{'' if at < 8 else '.to(tl.float32, bitcast=True)'}"


def _values_from_codes(recipe: Recipe, table: tuple[int, ...] | None) -> Iterator[str]:
    """`byte_0` to `byte_3`, each with that byte's value for all eight words."""
    codes = _joined([f"part_{word}" for word in range(8)])
    yield f"codes = {_TRITON['lookup'].format(codes, immediate=_packed(table)) if table else codes}"
    for name, part in ("scales", 0), ("offsets", recipe.has_offset):
        factors = (8 + word * recipe.groups // 8 * (1 + recipe.has_offset) + part for word in range(8))
        yield f"{name} = {_joined([f'part_{at}' for at in factors])}"
    is_signed = recipe.code_range[0] < 0
    if is_signed:
        yield "codes ^= 0x80808080"
    for at in range(4):
        # Placed in the low bits of 2**23, a byte is already a float. Converting it would take a slow instruction.
        code = f"(codes >> {8 * at} & 0xFF | 0x4B000000).to(tl.float32, bitcast=True)"
        value = f"({code} - {2**23 + 128 * is_signed + recipe.zero}) * scales"
        yield f"byte_{at} = {value}{' + offsets' if recipe.has_offset and not recipe.zero else ''}"


def _plain_loads(recipe: Recipe, needed: set[int]) -> Iterator[str]:
    unit, words = plain_loads(recipe)
    yield f"units = blocks.to(tl.pointer_type(tl.uint{8 * unit}))"
    for word in sorted(needed):
        loads = enumerate(words[word])
        parts = (f"tl.load(units + {load}, mask, 0).to(tl.uint32) << {8 * unit * at}" for at, load in loads)
        yield f"word_{word} = {' | '.join(parts)}"


def _tile_loads(recipe: Recipe, needed: set[int]) -> Iterator[str]:
    start = 0
    for width in piece_widths(recipe):
        words = range(start // 4, (start + width + 3) // 4)
        if needed.intersection(words):
            load = {16: "load_quad", 4: "load_word", 2: "load_short", 1: "load_byte"}[width]
            yield f"{', '.join(f'word_{word}' for word in words)} = {load}(blocks + {start * TILE_ROWS}, lanes, mask)"
        start += width


def _packed(table: tuple[int, ...]) -> str:
    return ", ".join(map(hex, struct.unpack("<4I", bytes(table))))


def _joined(values: Sequence[str]) -> str:
    """Each join adds a last axis of two, so the outermost one tells neighbours apart."""
    return values[0] if len(values) == 1 else f"tl.join({_joined(values[::2])}, {_joined(values[1::2])})"


def _assignments(recipe: Recipe, steps: Sequence[Any], templates: Mapping[str, str]) -> Iterator[str]:
    places = cell_places(recipe)
    for index, (operation, operands, immediate) in enumerate(steps):
        if operation == "cell":
            immediate = places[immediate]
        elif operation == "lookup":
            immediate = _packed(immediate)
        elif operation == "gather":
            immediate = immediate[1], len(immediate[0][0])  # the part, and the words in an entry
        expression = templates[operation].format(*(f"step_{operand}" for operand in operands), immediate=immediate)
        yield f"step_{index} = {expression}"
