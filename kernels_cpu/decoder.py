"""The CPU's decoder for any weight format, in which a word is a vector with one row of the tile in each lane.

Where one row is wanted by itself, a word is a plain integer instead.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kernels_cpu.integers import Codes, look_up_bytes, signs_from_bits
from kernels_cpu.memory import widen_halves
from kernels_cpu.native import instruction
from kernels_cpu.row_major import cell_loader
from kernels_cpu.simd import FLOATS, INT8, INT32, INT64, WORDS, filled, pinned, repeated, shuffled
from kernels_cpu.sizes import LANES, SLICE, Recipe, tile_offsets

Table = tuple[tuple[int, ...], ...]


class TileBlock:
    """One block of a tile. Each part is decoded when it is asked for, since a whole slice would fill the registers."""

    def __init__(self, builder: Any, recipe: Recipe, address: Any, row_bytes: Any = None) -> None:
        """With `row_bytes`, the matrix was not repacked, and the address is that of the first row's block."""
        self._builder, self._recipe = builder, recipe
        cells = (
            _cells_of_rows(builder, recipe, address, row_bytes)
            if row_bytes
            else _cells_of_tile(builder, recipe, address)
        )
        self._evaluator = _Evaluator(builder, cells, WORDS.llvm)
        self._evaluator.gather_ahead(recipe.codes)

    def codes(self, index: int) -> Iterator[Codes]:
        """Yield a slice's 8 words of codes."""
        (steps, results), evaluator = self._recipe.codes[index], self._evaluator
        for result in results[:8]:
            operation, operands, start = steps[result]
            if operation == "negate":
                magnitudes, bits = (evaluator.value(steps, operand) for operand in operands)
                yield Codes(magnitudes, signs_from_bits(self._builder, bits, start))
            else:
                yield Codes(evaluator.value(steps, result))
            evaluator.forget_cells()

    def factors(self, index: int, group: int) -> list[Any]:
        """Return a group's scale, and its offset if that is a minimum."""
        (steps, results), recipe = self._recipe.codes[index], self._recipe
        own = results[8 + group * (1 + recipe.has_offset) :][: 1 + has_minimum(recipe)]
        return [self._evaluator.value(steps, result) for result in own]


def has_minimum(recipe: Recipe) -> bool:
    """Return whether a format stores an offset for each group, and not just a fixed zero point."""
    return recipe.has_offset and not recipe.zero


def row_decoder(recipe: Recipe, *, is_tiled: bool) -> Any:
    """Return `decode(block, lane, index)`, which gives the 32 values of one slice of one row.

    Outside a tile, the lane is zero.
    """

    @instruction(types.UniTuple(FLOATS, 2))
    def decode(builder: Any, block: Any, lane: Any, index: Any) -> Any:
        def cell(number: int) -> Any:
            offset, width = recipe.cells[number]
            offset = tile_offsets(recipe)[number] if is_tiled else offset
            at = builder.add(INT64(offset), builder.mul(lane, INT64(width)))
            return builder.zext(_load(builder, block, at, ir.IntType(8 * width)), INT32)

        def emit_slice(steps: Any, results: Sequence[int]) -> Any:
            values = list(map(partial(_Evaluator(builder, cell, INT32).value, steps), results))
            words = ir.Constant(ir.VectorType(INT32, 8), ir.Undefined)
            for at, value in enumerate(values[:8]):
                words = builder.insert_element(words, value, INT32(at))
            codes, factors = builder.bitcast(words, ir.VectorType(INT8, SLICE)), values[8:]
            return cgutils.pack_array(builder, [_values(builder, recipe, codes, factors, half) for half in range(2)])

        return _switch(builder, index, recipe.codes, emit_slice)

    return decode


def column_decoder(recipe: Recipe) -> Any:
    """Return `decode(column)` for a float format.

    Its tiles are plain columns of 16, so the first value's steps serve all.
    """
    steps, results = recipe.values[0]

    @instruction(FLOATS)
    def decode(builder: Any, column: Any) -> Any:
        return _Evaluator(builder, _cells_of_tile(builder, recipe, column), WORDS.llvm).value(steps, results[0])

    return decode


def _values(builder: Any, recipe: Recipe, codes: Any, factors: Sequence[Any], half: int) -> Any:
    """Return one half of a slice, rounded exactly as the format's description says."""
    chosen = shuffled(builder, codes, codes, range(half * LANES, (half + 1) * LANES))
    words = (builder.sext if recipe.code_range[0] < 0 else builder.zext)(chosen, WORDS.llvm)
    group = half * (recipe.groups - 1) * (1 + recipe.has_offset)
    centered = builder.sitofp(builder.sub(words, filled(WORDS.llvm, recipe.zero)), FLOATS.llvm)
    scaled = builder.fmul(centered, repeated(builder, factors[group]))
    return builder.fadd(scaled, repeated(builder, factors[group + 1])) if has_minimum(recipe) else scaled


def _switch(builder: Any, index: Any, routines: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """Return what `emit` gives for routine `index`. With a constant index this folds away."""
    done, impossible = builder.append_basic_block(), builder.append_basic_block()
    switch, arrivals = builder.switch(index, impossible), []
    with builder.goto_block(impossible):
        builder.unreachable()
    for case, routine in enumerate(routines):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(INT64(case), builder.block)
        arrivals.append((emit(*routine), builder.block))
        builder.branch(done)
    builder.position_at_end(done)
    joined = builder.phi(arrivals[0][0].type)
    for arrival in arrivals:
        joined.add_incoming(*arrival)
    return joined


def _cells_of_tile(builder: Any, recipe: Recipe, block: Any) -> Callable[[int], Any]:
    def cell(number: int) -> Any:
        vector = ir.VectorType(ir.IntType(8 * recipe.cells[number][1]), LANES)
        return builder.zext(_load(builder, block, INT64(tile_offsets(recipe)[number]), vector), WORDS.llvm)

    return cell


def _cells_of_rows(builder: Any, recipe: Recipe, first: Any, row_bytes: Any) -> Callable[[int], Any]:
    load = cell_loader(builder, recipe, first, row_bytes)
    return lambda number: builder.zext(load(*recipe.cells[number]), WORDS.llvm)


def _load(builder: Any, block: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(block, [offset]), kind.as_pointer()), align=1)


class _Evaluator:
    """The emitter of the steps that a value needs.

    Equal ones are emitted once, even if they are in different routines.
    """

    def __init__(self, builder: Any, cell: Callable[[int], Any], word_type: Any) -> None:
        self._builder, self._operations = builder, _operations(builder, cell, word_type)
        self._numbers: dict[tuple[Any, ...], int] = {}  # of each distinct step
        self._routines: dict[int, list[int]] = {}  # those numbers, for each routine that was seen
        self._values: dict[int, Any] = {}
        self._cells: list[int] = []
        self._places: dict[int, Any] = {}  # of the words that were gathered ahead

    def value(self, steps: Any, index: int) -> Any:
        if (number := self._numbered(steps)[index]) in self._places:
            return self._builder.load(self._places[number])
        if number not in self._values:
            operation, operands, immediate = steps[index]
            arguments = [self.value(steps, operand) for operand in operands]
            self._values[number] = self._operations[operation](*arguments, *[immediate] * (immediate is not None))
            self._cells += [number] * (operation == "cell")
        return self._values[number]

    def gather_ahead(self, routines: Sequence[Any]) -> None:
        """Do all the gathers of vectors in one loop. Unrolled, they would outgrow a core's cache of decoded code."""
        gathers = [(steps, at) for steps, _ in routines for at, step in enumerate(steps) if step[0] == "gather"]
        if not gathers:
            return
        builder = self._builder
        rows: dict[int, int] = {}  # of `indexes`, by the number of their step
        (table,) = {steps[at][2][0] for steps, at in gathers}
        indexes, entries = (cgutils.alloca_once(builder, WORDS.llvm, len(gathers)) for _ in range(2))
        for steps, at in gathers:
            _, (operand,), (_, part) = steps[at]
            if (index := self._numbered(steps)[operand]) not in rows:
                rows[index] = len(rows)
                builder.store(self.value(steps, operand), builder.gep(indexes, [INT64(rows[index])]))
            self._places[self._numbered(steps)[at]] = builder.gep(entries, [INT64(rows[index] * len(table[0]) + part)])
        self.forget_cells()
        with cgutils.for_range(builder, INT64(len(rows))) as loop:
            first = builder.gep(entries, [builder.mul(loop.index, INT64(len(table[0])))])
            for part, words in enumerate(_gathered(builder, builder.gep(indexes, [loop.index]), table)):
                builder.store(words, builder.gep(first, [INT64(part)]))

    def forget_cells(self) -> None:
        """Drop the loaded cells, since loading one again is cheaper than keeping it in a register."""
        while self._cells:
            del self._values[self._cells.pop()]

    def _numbered(self, steps: Any) -> list[int]:
        if id(steps) not in self._routines:
            numbers = self._routines[id(steps)] = []
            for operation, operands, immediate in steps:
                key = operation, immediate, *(numbers[operand] for operand in operands)
                numbers.append(self._numbers.setdefault(key, len(self._numbers)))
        return self._routines[id(steps)]


def _operations(builder: Any, cell: Callable[[int], Any], word_type: Any) -> dict[str, Callable[..., Any]]:
    is_vector = word_type == WORDS.llvm
    real_type = FLOATS.llvm if is_vector else FLOATS.llvm.element

    def constant(kind: Any, value: float) -> Any:
        return filled(kind, value) if is_vector else kind(value)

    def word(value: int) -> Any:
        return constant(word_type, value)

    def byte(value: Any, index: int, shift_down: Any) -> Any:
        return builder.sitofp(shift_down(builder.shl(value, word(24 - 8 * index)), word(24)), real_type)

    def on_vector(emit: Callable[..., Any]) -> Callable[..., Any]:
        def apply(value: Any, *immediate: Any) -> Any:
            result = emit(builder, repeated(builder, value), *immediate)
            return result if is_vector else builder.extract_element(result, INT32(0))

        return apply

    return {
        "cell": cell,
        "word": word,
        "real": lambda value: constant(real_type, value),
        "and": builder.and_,
        "or": builder.or_,
        "xor": builder.xor,
        "add": builder.add,
        "multiply": builder.mul,
        "shift_left": lambda value, bits: builder.shl(value, word(bits)),
        "shift_right": lambda value, bits: builder.lshr(value, word(bits)),
        "lookup": on_vector(partial(look_up_bytes, in_matmul=is_vector)),
        "negate": on_vector(_negated),
        "gather": lambda value, table_and_part: _part_of_entry(builder, value, *table_and_part),
        "signed_byte": lambda value, index: byte(value, index, builder.ashr),
        "unsigned_byte": lambda value, index: byte(value, index, builder.lshr),
        "half": on_vector(widen_halves),
        "float": lambda value: builder.bitcast(value, real_type),
        "real_multiply": builder.fmul,
        "real_subtract": builder.fsub,
    }


def _negated(builder: Any, magnitudes: Any, bits: Any, start: int) -> Any:
    return Codes(magnitudes, signs_from_bits(builder, repeated(builder, bits), start)).whole(builder)


def _entry(builder: Any, index: Any, table: Table) -> Any:
    """Load all the words of a table's entry, as one integer."""
    name = f"table_{hash(table) & 0xFFFFFFFFFFFF:x}"
    if (array := builder.module.globals.get(name)) is None:
        numbers = [sum(word << 32 * part for part, word in enumerate(words)) for words in table]
        kind = ir.ArrayType(ir.IntType(32 * len(table[0])), len(table))
        array = cgutils.global_constant(builder, name, ir.Constant(kind, numbers))
    return builder.load(builder.gep(array, [INT64(0), builder.zext(index, INT64)]))


def _part_of_entry(builder: Any, index: Any, table: Table, part: int) -> Any:
    entry = _entry(builder, index, table)
    return builder.trunc(builder.lshr(entry, entry.type(32 * part)), INT32)


def _gathered(builder: Any, indexes: Any, table: Table) -> list[Any]:
    """Return every word of the entries, with one load for each lane. On a Zen 2 the gather instruction is no faster."""
    # x86 can load a double straight into either half of a register.
    kind = ir.DoubleType() if len(table[0]) == 2 else INT32

    @cache
    def pair(number: int) -> Any:
        """Loads are what limits this, so one fetches two indexes."""
        return builder.load(builder.gep(builder.bitcast(indexes, INT64.as_pointer()), [INT64(number)]))

    def entries(lanes: Sequence[int]) -> Any:
        vector = ir.Constant(ir.VectorType(kind, len(lanes)), ir.Undefined)
        for place, lane in enumerate(lanes):
            index = builder.trunc(builder.lshr(pair(lane // 2), INT64(lane % 2 * 32)), INT32)
            vector = builder.insert_element(vector, builder.bitcast(_entry(builder, index, table), kind), INT32(place))
        return builder.bitcast(pinned(builder, vector), WORDS.llvm)

    if len(table[0]) == 1:
        return [entries(range(LANES))]
    # In this order, no word has to cross from one 128 bits of a register to another.
    low, high = (entries([lane for lane in range(LANES) if lane // 2 % 2 == side]) for side in range(2))
    places = [lane // 4 * 4 + lane % 2 * 2 + lane // 2 % 2 * LANES for lane in range(LANES)]
    return [shuffled(builder, low, high, [place + part for place in places]) for part in range(2)]
