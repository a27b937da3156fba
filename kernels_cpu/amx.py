"""The mat-mat of quantized matrices on Intel's AMX.

A panel's words are already AMX's second operand, and 16 tokens' records are its first. Scales change with each group
of 16 or 32 columns, so one `tdpbsud` gives a group's integer sums, and AVX-512 scales them with the mat-vec's own code.
The results are therefore the same bit for bit.

Tile registers are not renamed, and their instructions are slow to finish. So two sets of them take turns, and one turn
of the loop starts on one slice, stores the sums of the slice two before that, and scales the one before that again.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kernels_cpu.matrix import Destination, Members, place_of, write
from kernels_cpu.native import Pointer, call, copy_bytes, inline, instruction, local_array, prefetch
from kernels_cpu.simd import INT8, INT64, splat
from kernels_cpu.sizes import LANES, RECORD_BYTES, SLICE, TOKEN_BLOCK, Recipe
from kernels_cpu.slices import add_from_panel, panel_stride

_ROW_BYTES = 4 * LANES
_TOKENS, _WEIGHTS = 4, 6  # each set's register for an operand; those before them hold the sums of each set and group
_SLICES_AHEAD = 3
_MOST_FOR_VECTORS = 8  # tokens, which VNNI multiplies in about the time that a tile takes
_CACHE_WAY = 4096  # rows that lie a multiple of it apart share a set of the L1 cache, which has room for only 12

_new_totals = local_array(TOKEN_BLOCK)


def _emit(builder: Any, name: str, *operands: Any) -> None:
    """Emit an instruction. A Python integer among its operands is a tile register."""
    values = (INT8(operand) if isinstance(operand, int) else operand for operand in operands)
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *values)


def _configuration(columns: int) -> bytearray:
    """Return the operand of `ldtilecfg`, for groups of so many columns."""
    shapes = [(TOKEN_BLOCK, _ROW_BYTES)] * 4 + [(TOKEN_BLOCK, columns)] * 2 + [(columns // 4, _ROW_BYTES)] * 2
    content = bytearray(64)
    content[0] = 1  # the palette
    for register, (rows, row_bytes) in enumerate(shapes):
        content[48 + register], content[16 + 2 * register] = rows, row_bytes
    return content


@instruction(types.void)
def _release(builder: Any) -> None:
    _emit(builder, "tilerelease")


def _pass(recipe: Recipe) -> Any:
    """Return the function that multiplies a panel by 16 rows of records, which lie `stride` bytes apart."""
    groups, columns, slice_bytes = recipe.groups, SLICE // recipe.groups, 4 * panel_stride(recipe)
    new_sums = local_array(2 * groups * TOKEN_BLOCK)

    def sums_of(builder: Any, sums: Any, side: Any, group: int) -> Any:
        return builder.gep(
            sums, [builder.add(builder.mul(side, INT64(groups * TOKEN_BLOCK)), INT64(group * TOKEN_BLOCK))]
        )

    def turn_of(side: int) -> Any:
        @instruction(types.void)
        def turn(builder: Any, sums: Any, weights: Any, records: Any, stride: Any, has_slice: Any) -> None:
            """Store a set's sums, and start it on the next slice if there is one."""
            for group in range(groups):
                place = builder.bitcast(sums_of(builder, sums, INT64(side), group), cgutils.voidptr_t)
                _emit(builder, "tilestored64", 2 * side + group, place, INT64(_ROW_BYTES))
            with builder.if_then(has_slice, likely=True):
                for group in range(groups):
                    total, own = 2 * side + group, (side * groups + group) % 2
                    codes = builder.gep(weights, [INT64(group * columns // 4 * _ROW_BYTES)])
                    _emit(builder, "tilezero", total)
                    _emit(builder, "tileloadd64", _TOKENS + own, builder.gep(records, [INT64(group * columns)]), stride)
                    _emit(builder, "tileloadd64", _WEIGHTS + own, codes, INT64(_ROW_BYTES))
                    _emit(builder, "tdpbsud", total, _TOKENS + own, _WEIGHTS + own)

        return turn

    @instruction(types.void)
    def add(builder: Any, totals: Any, weights: Any, record: Any, stride: Any, sums: Any, side: Any) -> None:
        def dots(group: int) -> Any:
            first = sums_of(builder, sums, side, group)
            return (builder.load(builder.gep(first, [INT64(token)])) for token in range(TOKEN_BLOCK))

        rows = cgutils.alloca_once(builder, record.type, TOKEN_BLOCK)
        # Left alone, LLVM would keep 16 offsets for the whole loop, and load most of them from the stack.
        stride = builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [stride], side_effect=True)
        for token in range(TOKEN_BLOCK):
            builder.store(builder.gep(record, [builder.mul(stride, INT64(token))]), builder.gep(rows, [INT64(token)]))
        add_from_panel(builder, recipe, TOKEN_BLOCK, totals, weights, rows, INT64(0), dots)

    even_turn, odd_turn = turn_of(0), turn_of(1)

    @inline
    def turn(sums: Pointer, panel: Pointer, slices: int, records: Pointer, stride: int, index: int) -> None:
        if index % 2:
            odd_turn(sums, panel + index * slice_bytes, records + index * RECORD_BYTES, stride, index < slices)
        else:
            even_turn(sums, panel + index * slice_bytes, records + index * RECORD_BYTES, stride, index < slices)

    @inline
    def run(
        totals: Pointer, panel: Pointer, slices: int, records: Pointer, stride: int, coming: Pointer, pace: int
    ) -> None:
        sums = new_sums(splat(0))
        for index in range(_SLICES_AHEAD):
            turn(sums, panel, slices, records, stride, index)
        for index in range(slices):
            turn(sums, panel, slices, records, stride, index + _SLICES_AHEAD)
            offset = 0
            while offset < pace:
                prefetch(coming + index * pace + offset)
                offset += 64
            add(totals, panel + index * slice_bytes, records + index * RECORD_BYTES, stride, sums, index % 2)

    return run


def multiplier(recipe: Recipe, with_vectors: Any) -> Any:
    """Return a function like that of `matrix.panel_multiplier`, which leaves only a few tokens to `with_vectors`."""
    run, panel_bytes = _pass(recipe), 4 * panel_stride(recipe)

    @instruction(types.void)
    def configure(builder: Any) -> None:
        content = _configuration(SLICE // recipe.groups)
        stored = cgutils.global_constant(builder, f"tiles_{recipe.groups}", cgutils.make_bytearray(content))
        _emit(builder, "ldtilecfg", builder.bitcast(stored, cgutils.voidptr_t))

    @inline
    def multiply(
        destination: Destination, tile: int, members: Members, operands: Any, coming: Pointer, slice_bytes: int
    ) -> None:
        panel, columns, x, width = operands
        odd, slices = members.total % TOKEN_BLOCK, columns // SLICE
        few = odd if odd <= _MOST_FOR_VECTORS else 0
        with_vectors(destination, tile, Members(members.places, few, members.is_routed), operands, coming, slice_bytes)
        if few == members.total:
            return
        # The thread may be the caller's, on which other libraries configure tiles too. So nothing is assumed or left.
        configure()
        spare, is_crowded = panel + slices * panel_bytes, width % _CACHE_WAY == 0
        for first in range(few, members.total, TOKEN_BLOCK):
            count, totals = min(TOKEN_BLOCK, members.total - first), _new_totals(splat(0.0))
            records, stride = x + first * width, width
            if members.is_routed or count < TOKEN_BLOCK or is_crowded:
                records, stride = spare, width + 64 * is_crowded
                for token in range(TOKEN_BLOCK):  # past the last member, that one stands in
                    row = place_of(members, first + min(token, count - 1), 0)
                    copy_bytes(records + token * stride, x + row * width, width)
            run(totals, panel, slices, records, stride, coming, 0 if first else slice_bytes)
            for token in range(count):
                write(destination, place_of(members, first + token, 1), tile, totals[token])
        _release()

    return multiply
