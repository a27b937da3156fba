"""Arm's instructions on bytes, emitted for NEON or for SVE.

SVE is compiled for this processor's one width, at which LLVM keeps plain vectors in SVE registers. A scalable type is
then only how an intrinsic is spelled, and converting to it costs nothing.

i8mm's `smmla` multiplies, in each 128 bits, two rows of 8 codes by two tokens of 8 activations. A word has 4 codes of
four rows, so `transposed` turns two words into its operands, and turns its results back into one word for each token:

    words      a0 b0 c0 d0, a1 b1 c1 d1     the rows a to d, with their first and their next 4 codes
    operands   a0 a1 c0 c1, b0 b1 d0 d1
    results    as at cs ct, bs bt ds dt     the sums for the tokens s and t
    words      as bs cs ds, at bt ct dt
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

from kernels_cpu.native import call
from kernels_cpu.simd import INT8, INT32, INT64, WORDS, by_registers, filled, pinned, shuffled
from kernels_cpu.sizes import LANES
from kernels_cpu.target import current_target

_BYTES = ir.VectorType(INT8, 4 * LANES)


class _ScalableType(ir.Type):
    """The type of an SVE register, which llvmlite lacks."""

    def __init__(self, element: Any) -> None:
        self.element, self.count = element, 128 // element.width

    def _to_string(self) -> str:
        return f"<vscale x {self.count} x {self.element}>"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


def _suffix(vector: Any) -> str:
    return f"{'nx' * isinstance(vector, _ScalableType)}v{vector.count}{vector.element}"


def _by_sve_registers(builder: Any, emit: Callable[..., Any], *operands: Any) -> Any:
    """Do what `by_registers` does, for something that takes scalable vectors and returns the first one's type."""

    def scalable(part: Any) -> Any:
        kind = _ScalableType(part.type.element)
        name = f"llvm.vector.insert.{_suffix(kind)}.{_suffix(part.type)}"
        return call(builder, name, kind, ir.Constant(kind, ir.Undefined), part, INT64(0))

    def on_register(*parts: Any) -> Any:
        result, kind = emit(*map(scalable, parts)), parts[0].type
        return call(builder, f"llvm.vector.extract.{_suffix(kind)}.{_suffix(result.type)}", kind, result, INT64(0))

    return by_registers(builder, on_register, *operands, bits=current_target().sve_bits)


def _apply(builder: Any, in_neon: str, in_sve: str, *operands: Any, may_use_sve: bool = True) -> Any:
    if may_use_sve and current_target().uses_sve:
        name, each = f"llvm.aarch64.sve.{in_sve}", _by_sve_registers
    else:
        name, each = f"llvm.aarch64.neon.{in_neon}", by_registers
    return each(builder, lambda *parts: call(builder, name, parts[0].type, *parts), *operands)


def pinned_sums(builder: Any, totals: Any) -> Any:
    """Return `simd.pinned(totals)`, but in SVE's registers where those are used."""

    def pin(part: Any) -> Any:
        return builder.asm(ir.FunctionType(part.type, [part.type]), "", "=w,0", [part], side_effect=True)

    return _by_sve_registers(builder, pin, totals) if current_target().uses_sve else pinned(builder, totals)


def add_fours(builder: Any, totals: Any, codes: Any, activations: Any) -> Any:
    """Add the four products of signed bytes in each lane to its total."""
    return _apply(builder, "sdot.v4i32.v16i8", "sdot.nxv4i32", totals, codes, activations)


def add_eights(builder: Any, totals: Any, codes: Any, activations: Any) -> Any:
    """Add the products of two rows and two tokens in each 128 bits to their four totals."""
    return _apply(builder, "smmla.v4i32.v16i8", "smmla.nxv4i32", totals, codes, activations)


def look_up(builder: Any, tables: Any, indexes: Any, *, may_use_sve: bool) -> Any:
    """Return the bytes that indexes of 0 to 15 pick from a table, which each 128 bits of `tables` repeat."""
    return _apply(builder, "tbl1.v16i8", "tbl.nxv16i8", tables, indexes, may_use_sve=may_use_sve)


def transposed(builder: Any, first: Any, second: Any) -> list[Any]:
    """Return two words with each pair of neighbouring lanes transposed, as a 2 by 2 matrix."""
    lanes = [lane // 2 * 2 + lane % 2 * LANES for lane in range(LANES)]
    return [shuffled(builder, first, second, [lane + side for lane in lanes]) for side in range(2)]


def paired_dots(builder: Any, operands: Iterable[Any], tokens: Sequence[Any]) -> list[Any]:
    """Do what `Multiplier.dots` does, for an even number of tokens, and words that were `transposed` two by two."""
    totals = [filled(WORDS.llvm, 0)] * len(tokens)
    for step, pair in enumerate(zip(*[iter(operands)] * 2, strict=True)):
        for first in range(0, len(tokens), 2):
            activations = _two_tokens(builder, tokens[first : first + 2], step)
            for at, codes in enumerate(pair, start=first):
                added = add_eights(builder, totals[at], builder.bitcast(codes, _BYTES), activations)
                totals[at] = pinned_sums(builder, added)
    return [total for at in range(0, len(tokens), 2) for total in transposed(builder, *totals[at : at + 2])]


def _two_tokens(builder: Any, tokens: Sequence[Any], step: int) -> Any:
    """Load 8 activations of each of two tokens, side by side in each 128 bits."""
    empty, longs = ir.Constant(ir.VectorType(INT64, LANES // 2), ir.Undefined), []
    for address in tokens:
        eight = builder.load(builder.gep(builder.bitcast(address, INT64.as_pointer()), [INT32(step)]))
        longs.append(shuffled(builder, builder.insert_element(empty, eight, INT32(0)), empty, [0] * empty.type.count))

    def joined(first: Any, second: Any) -> Any:
        return call(builder, "llvm.aarch64.sve.trn1.nxv2i64", first.type, first, second)

    if current_target().uses_sve:
        return builder.bitcast(_by_sve_registers(builder, joined, *longs), _BYTES)
    return builder.bitcast(shuffled(builder, longs[0], longs[1], [0, LANES // 2] * (LANES // 4)), _BYTES)
