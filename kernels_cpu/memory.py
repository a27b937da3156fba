"""Vector loads and stores. The pointer's type says what is converted: any float type loads as `Floats`.

Each takes the number of values left in the row. From 16 up it moves a whole vector, and below that it touches only
that many (and loads zeros for the rest), so that kernels need no separate loop for a row's end.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kernels_cpu.native import call, instruction
from kernels_cpu.simd import FLOATS, INT16, INT32, INT64, WORDS, filled, repeated, shuffled
from kernels_cpu.sizes import LANES
from kernels_cpu.target import current_target

_SIXTEEN_BITS = ir.VectorType(INT16, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


def _loaded_type(pointer: Any, *counts: Any) -> Any:
    return WORDS if pointer.element == "int32" else FLOATS


@instruction(_loaded_type, needs_types=True)
def load(operand_types: Any, builder: Any, pointer: Any, left: Any) -> Any:
    """Load consecutive values, as `Words` from int32 and otherwise as `Floats`."""
    return _widened(builder, operand_types[0].element, _load_run(builder, pointer, left))


@instruction(FLOATS)
def load_quarter(builder: Any, pointer: Any, left: Any) -> Any:
    """Load four float32, repeated in each quarter of a vector."""
    quarter = _load_run(builder, pointer, left, 4)
    return shuffled(builder, quarter, quarter, [lane % 4 for lane in range(LANES)])


@instruction(FLOATS, needs_types=True)
def load_quarters(operand_types: Any, builder: Any, pointer: Any, offsets: Any, left: Any) -> Any:
    """Load four values from each of four rows, which start at the offsets."""
    rows = (builder.gep(pointer, [builder.load(builder.gep(offsets, [INT64(at)]))]) for at in range(4))
    a, b, c, d = (_load_run(builder, row, left, 4) for row in rows)
    joined = shuffled(builder, shuffled(builder, a, b, range(8)), shuffled(builder, c, d, range(8)), range(LANES))
    return _widened(builder, operand_types[0].element, joined)


@instruction(_loaded_type, needs_types=True)
def load_every(operand_types: Any, builder: Any, pointer: Any, step: Any, left: Any) -> Any:
    """Load values that lie `step` apart."""
    vector = ir.VectorType(pointer.type.pointee, LANES)

    def one_by_one() -> Any:
        spare = cgutils.alloca_once_value(builder, filled(vector, 0))
        _copy_lanes(builder, builder.bitcast(spare, pointer.type), INT64(1), pointer, step, left)
        return builder.load(spare)

    def apart() -> Any:
        is_still = builder.icmp_signed("==", step, INT64(0))
        return _either(builder, is_still, lambda: repeated(builder, builder.load(pointer)), one_by_one)

    loaded = _either(
        builder, builder.icmp_signed("==", step, INT64(1)), lambda: _load_run(builder, pointer, left), apart
    )
    return _widened(builder, operand_types[0].element, loaded)


@instruction(types.void, needs_types=True)
def store(operand_types: Any, builder: Any, pointer: Any, values: Any, left: Any) -> None:
    """Store consecutive values.

    Floats are rounded to nearest. Words that are stored through a byte pointer keep their low byte.
    """
    _store_run(builder, pointer, _narrowed(builder, operand_types[0].element, pointer, values), left)


@instruction(types.void)
def store_past_cache(builder: Any, pointer: Any, values: Any) -> None:
    """Store a whole, aligned vector without first reading its cache line. Other threads see it after a `fence`."""
    written = builder.store(values, builder.bitcast(pointer, values.type.as_pointer()), align=4 * LANES)
    written.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))


@instruction(types.void)
def fence(builder: Any) -> None:
    """Wait until all of this thread's stores can be seen by the others."""
    builder.fence("seq_cst")


@instruction(types.void, needs_types=True)
def store_every(operand_types: Any, builder: Any, pointer: Any, step: Any, values: Any, left: Any) -> None:
    """Store values `step` apart, converted as by `store`."""
    values = _narrowed(builder, operand_types[0].element, pointer, values)
    with builder.if_else(builder.icmp_signed("==", step, INT64(1)), likely=True) as (together, apart):
        with together:
            _store_run(builder, pointer, values, left)
        with apart:
            spare = builder.bitcast(cgutils.alloca_once_value(builder, values), pointer.type)
            _copy_lanes(builder, pointer, step, spare, INT64(1), left)


@instruction(types.void)
def store_sums(builder: Any, pointer: Any, vectors: Any, factor: Any) -> None:
    """Store the sums of the lanes of four vectors, times a factor. Doing all four together halves the shuffles."""

    def folded(vector: Any, count: int) -> Any:
        while (half := vector.type.count // 2) >= count:
            vector = builder.fadd(*(shuffled(builder, vector, vector, range(at, at + half)) for at in (0, half)))
        return vector

    def joined(first: Any, second: Any) -> Any:
        # In each four lanes, two sums of neighbours from each vector. So nothing crosses 128 bits.
        evens = [lane // 4 * 4 + lane % 2 * 2 + lane // 2 % 2 * 8 for lane in range(8)]
        return builder.fadd(*(shuffled(builder, first, second, [at + odd for at in evens]) for odd in range(2)))

    parts = [folded(builder.load(builder.gep(vectors, [INT64(index)])), 8) for index in range(4)]
    sums = folded(joined(joined(*parts[:2]), joined(*parts[2:])), 4)
    factors = repeated(builder, factor)
    scaled = builder.fmul(sums, shuffled(builder, factors, factors, range(4)))
    builder.store(scaled, builder.bitcast(pointer, sums.type.as_pointer()), align=1)


def _load_run(builder: Any, pointer: Any, left: Any, lanes: int = LANES) -> Any:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    address = builder.bitcast(pointer, vector.as_pointer())

    def some_lanes() -> Any:
        mask = _first_lanes(builder, left)
        operands = address, INT32(1), shuffled(builder, mask, mask, range(lanes)), filled(vector, 0)
        return call(builder, f"llvm.masked.load.{_suffix(vector)}", vector, *operands)

    is_whole = builder.icmp_signed(">=", left, INT64(lanes))
    return _either(builder, is_whole, lambda: builder.load(address, align=1), some_lanes)


def _store_run(builder: Any, pointer: Any, values: Any, left: Any) -> None:
    address = builder.bitcast(pointer, values.type.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", left, INT64(LANES)), likely=True) as (whole, ragged):
        with whole:
            builder.store(values, address, align=1)
        with ragged:
            operands = values, address, INT32(1), _first_lanes(builder, left)
            call(builder, f"llvm.masked.store.{_suffix(values.type)}", ir.VoidType(), *operands)


def _copy_lanes(builder: Any, target: Any, target_step: Any, source: Any, source_step: Any, left: Any) -> None:
    count = builder.select(builder.icmp_signed("<", left, INT64(LANES)), left, INT64(LANES))
    with cgutils.for_range(builder, count) as loop:
        value = builder.load(builder.gep(source, [builder.mul(loop.index, source_step)]))
        builder.store(value, builder.gep(target, [builder.mul(loop.index, target_step)]))


def _either(builder: Any, condition: Any, likely: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Return the value that one of two branches emits."""
    arrivals = []
    with builder.if_else(condition, likely=True) as branches:
        for branch, emit in zip(branches, (likely, otherwise), strict=True):
            with branch:
                arrivals.append((emit(), builder.block))
    joined = builder.phi(arrivals[0][0].type)
    for arrival in arrivals:
        joined.add_incoming(*arrival)
    return joined


def _widened(builder: Any, element: str, loaded: Any) -> Any:
    if loaded.type != _SIXTEEN_BITS:
        return loaded
    words = builder.zext(loaded, WORDS.llvm)
    return widen_halves(builder, words) if element == "float16" else _floats(builder, builder.shl(words, _word(16)))


def _narrowed(builder: Any, element: str, pointer: Any, values: Any) -> Any:
    vector = ir.VectorType(pointer.type.pointee, LANES)
    if vector == _SIXTEEN_BITS:
        values = (_to_halves if element == "float16" else _to_bfloats)(builder, values)
    return values if values.type == vector else builder.trunc(values, vector)


def widen_halves(builder: Any, words: Any) -> Any:
    """Return the low 16 bits of each word, read as an IEEE half."""
    if _converts_halves():
        return builder.fpext(builder.bitcast(builder.trunc(words, _SIXTEEN_BITS), _HALVES), FLOATS.llvm)
    # Moved into a float's fields, a half is 2**112 times too small. That holds for subnormals too.
    magnitude = builder.shl(builder.and_(words, _word(0x7FFF)), _word(13))
    finite = _words(builder, builder.fmul(_floats(builder, magnitude), filled(FLOATS.llvm, 2.0**112)))
    is_special = builder.icmp_signed(">=", magnitude, _word(0x7C00 << 13))
    widened = builder.select(is_special, builder.or_(magnitude, _word(0x7F800000)), finite)
    return _floats(builder, builder.or_(widened, builder.shl(builder.and_(words, _word(0x8000)), _word(16))))


def _to_halves(builder: Any, values: Any) -> Any:
    if _converts_halves():
        return builder.bitcast(builder.fptrunc(values, _HALVES), _SIXTEEN_BITS)
    words = _words(builder, values)
    magnitude = builder.and_(words, _word(0x7FFFFFFF))
    normal = _round_off(builder, builder.sub(magnitude, _word(112 << 23)), 13)
    # Floats just above 0.5 are 2**-24 apart, as subnormal halves are, so the addition does the rounding.
    lifted = builder.fadd(_floats(builder, magnitude), filled(FLOATS.llvm, 0.5))
    half = builder.sub(_words(builder, lifted), _word(0x3F000000))
    for start, beyond in ((113 << 23, normal), (143 << 23, _word(0x7C00)), (0x7F800001, _word(0x7E00))):
        half = builder.select(builder.icmp_signed(">=", magnitude, _word(start)), beyond, half)
    return builder.or_(half, builder.and_(builder.lshr(words, _word(16)), _word(0x8000)))


def _to_bfloats(builder: Any, values: Any) -> Any:
    is_nan = builder.fcmp_unordered("uno", values, values)
    return builder.select(is_nan, _word(0x7FC0), _round_off(builder, _words(builder, values), 16))


def _round_off(builder: Any, words: Any, bits: int) -> Any:
    """Shift right, rounding to nearest and ties to even."""
    is_odd = builder.and_(builder.lshr(words, _word(bits)), _word(1))
    return builder.lshr(builder.add(builder.add(words, _word((1 << bits - 1) - 1)), is_odd), _word(bits))


def _converts_halves() -> bool:
    """Return whether the processor converts halves itself.

    Elsewhere LLVM would call a helper for each value, which the process may not even have.
    """
    target = current_target()
    return target.has("f16c") or target.is_arm


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(WORDS.llvm, list(range(LANES)))
    return builder.icmp_signed("<", lanes, repeated(builder, builder.trunc(count, INT32)))


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}.p0"


def _word(value: int) -> Any:
    return filled(WORDS.llvm, value)


def _words(builder: Any, floats: Any) -> Any:
    return builder.bitcast(floats, WORDS.llvm)


def _floats(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, FLOATS.llvm)
