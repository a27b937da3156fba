"""Arithmetic on vectors of bytes. It names the instructions that LLVM would not find, so it emits IR.

A lane holds four codes, which meet four activations:

    VNNI, Arm, portable     one instruction adds all four products to the lane's 32-bit sum
    AVX2, AVX-512           `pmaddubsw` gives two 16-bit sums, which are widened only when they could overflow

x86 multiplies unsigned bytes by signed ones. So for VNNI, signed codes are lifted by 128, and without it their signs
move to the activations.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from kernels_cpu import arm
from kernels_cpu.native import call
from kernels_cpu.simd import INT8, INT16, INT32, WORDS, by_registers, filled, pinned, repeated, shuffled
from kernels_cpu.sizes import LANES, bounds_quads
from kernels_cpu.target import current_target

BYTES = ir.VectorType(INT8, 4 * LANES)
_SHORTS = ir.VectorType(INT16, 2 * LANES)


class Codes(NamedTuple):
    """Four bytes in each lane. With `signs`, they are magnitudes, of a negative code wherever that byte is negative."""

    values: Any
    signs: Any = None

    def whole(self, builder: Any) -> Any:
        """Return the codes as words of signed bytes, with any signs applied."""
        values = self.values if self.signs is None else _with_signs(builder, self.values, self.signs)
        return builder.bitcast(values, WORDS.llvm)


class Multiplier:
    """The emitter of dot products of activations with codes of one range."""

    def __init__(self, code_range: tuple[int, int]) -> None:
        lowest, highest = code_range
        self._is_signed = lowest < 0
        self._in_pairs = current_target().sums_in_pairs
        self.lift = 128 * (self._is_signed and not self._in_pairs and not current_target().is_arm)
        """What `prepared` adds to each code."""
        # Each word adds two products to a 16-bit sum. A run is as many words as cannot overflow it.
        safe_words = 32767 // (2 * 127 * max(-lowest, highest))
        self._run = 2 if bounds_quads(code_range) else 1 << safe_words.bit_length() - 1

    def prepared(self, builder: Any, codes: Codes) -> Codes:
        """Return the codes as `dots` takes them."""
        if self._in_pairs:
            return codes
        return Codes(builder.xor(codes.whole(builder), filled(WORDS.llvm, self.lift * 0x01010101)))

    def for_panel(self, builder: Any, words: Iterable[Codes]) -> Iterator[Any]:
        """Yield a slice's words as a panel keeps them."""
        whole = (self.prepared(builder, codes).whole(builder) for codes in words)
        for word in whole:
            yield from arm.transposed(builder, word, next(whole)) if current_target().uses_i8mm else [word]

    def panel_dots(self, builder: Any, words: Iterable[Codes], count: int, tokens: Sequence[Any]) -> list[Any]:
        """Do what `dots` does, for the words of a panel and an even number of tokens."""
        if current_target().uses_i8mm:
            return arm.paired_dots(builder, (codes.values for codes in words), tokens)
        return self.dots(builder, words, count, tokens)

    def dots(self, builder: Any, words: Iterable[Codes], count: int, tokens: Sequence[Any]) -> list[Any]:
        """Return each token's sum over `count` words. A token is the address of its activations, as int32."""
        totals, pairs = [filled(WORDS.llvm, 0)] * len(tokens), [filled(_SHORTS, 0)] * len(tokens)
        for word, codes in zip(range(count), words, strict=True):
            values, signs = builder.bitcast(codes.values, BYTES), codes.signs
            if self._in_pairs and self._is_signed and signs is None:
                values, signs = call(builder, f"llvm.abs.v{BYTES.count}i8", BYTES, values, ir.IntType(1)(0)), values
            for token, address in enumerate(tokens):
                four = builder.load(builder.gep(address, [INT32(word)]))
                activations = builder.bitcast(repeated(builder, four), BYTES)
                if not self._in_pairs:
                    totals[token] = arm.pinned_sums(builder, _add_fours(builder, totals[token], values, activations))
                    continue
                if signs is not None:
                    activations = _with_signs(builder, activations, signs)
                pairs[token] = pinned(builder, _add_pairs(builder, pairs[token], values, activations))
                if (word + 1) % min(self._run, count) == 0:
                    widened = _x86(builder, "pmadd.wd", "pmaddw.d", INT32, pairs[token], filled(_SHORTS, 1))
                    totals[token] = pinned(builder, builder.add(totals[token], widened))
                    pairs[token] = filled(_SHORTS, 0)
        return totals


def multiply_add(builder: Any, totals: Any, codes: Any, activations: Any) -> Any:
    """Emit the step that `dots` repeats, by itself and on words."""
    add, kind = (_add_pairs, _SHORTS) if current_target().sums_in_pairs else (_add_fours, WORDS.llvm)
    operands = builder.bitcast(totals, kind), builder.bitcast(codes, BYTES), builder.bitcast(activations, BYTES)
    return builder.bitcast(add(builder, *operands), WORDS.llvm)


def _add_pairs(builder: Any, pairs: Any, codes: Any, activations: Any) -> Any:
    return builder.add(pairs, _x86(builder, "pmadd.ub.sw", "pmaddubs.w", INT16, codes, activations))


def _add_fours(builder: Any, totals: Any, codes: Any, activations: Any) -> Any:
    target = current_target()

    def on_register(total: Any, *operands: Any) -> Any:
        words = (builder.bitcast(operand, total.type) for operand in operands)
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{target.register_bits}", total.type, total, *words)

    if target.instructions != "portable":
        if target.is_arm:
            return arm.add_fours(builder, totals, codes, activations)
        return by_registers(builder, on_register, totals, codes, activations)
    # Each product fits in 16 bits, where every processor multiplies quickly.
    wide = ir.VectorType(INT16, BYTES.count)
    codes = (builder.sext if target.is_arm else builder.zext)(codes, wide)
    products = builder.mul(codes, builder.sext(activations, wide))
    for byte in range(4):
        chosen = shuffled(builder, products, products, range(byte, BYTES.count, 4))
        totals = builder.add(totals, builder.sext(chosen, WORDS.llvm))
    return totals


def signs_from_bits(builder: Any, bits: Any, start: int) -> Any:
    """Return signs for `Codes`: each lane's four bytes are negative where its four bits from `start` are set."""
    bits = builder.bitcast(bits, BYTES)
    copies = shuffled(builder, bits, bits, [at // 4 * 4 + start // 8 for at in range(BYTES.count)])
    own = builder.and_(copies, ir.Constant(BYTES, [1 << start % 8 + at % 4 for at in range(BYTES.count)]))
    return builder.add(own, filled(BYTES, 127))


def _with_signs(builder: Any, values: Any, signs: Any) -> Any:
    """Negate the bytes whose sign is negative. Where a sign is zero, the result may be too."""
    values = builder.bitcast(values, BYTES)
    if current_target().register_bits == 256:
        return _x86(builder, "psign.b", "", INT8, values, signs)
    return builder.select(builder.icmp_signed("<", signs, filled(BYTES, 0)), builder.neg(values), values)


def look_up_bytes(builder: Any, indexes: Any, table: tuple[int, ...], *, in_matmul: bool) -> Any:
    """Return the byte of the table that each byte of `indexes`, 0 to 15, picks. Only a matmul may use SVE."""
    indexes, tables = builder.bitcast(indexes, BYTES), ir.Constant(BYTES, list(table) * (BYTES.count // 16))
    if current_target().has("avx2"):
        found = _x86(builder, "pshuf.b", "pshuf.b", INT8, tables, indexes)
    elif current_target().is_arm:
        found = arm.look_up(builder, tables, indexes, may_use_sve=in_matmul)
    else:
        found = filled(BYTES, table[0])
        for index, entry in enumerate(table[1:], start=1):
            matches = builder.icmp_unsigned("==", indexes, filled(BYTES, index))
            found = builder.select(matches, filled(BYTES, entry), found)
    return builder.bitcast(found, WORDS.llvm)


def _x86(builder: Any, in_avx2: str, in_avx512: str, element: Any, *operands: Any) -> Any:
    bits = current_target().register_bits
    name = f"llvm.x86.avx512.{in_avx512}.512" if bits == 512 else f"llvm.x86.avx2.{in_avx2}"
    result = ir.VectorType(element, bits // element.width)
    return by_registers(builder, lambda *parts: call(builder, name, result, *parts), *operands)
