"""The float16 tiles of queries and of the KV cache that the attention kernels multiply.

For a quantized cache, `decode(blocks, mask)` is generated for the format. `blocks` points at `[keys, blocks]`. It gives
their codes as eight words of unsigned bytes over three more axes of two, then the code that stands for zero, and then
each word's scale and minimum as float16.
"""

import triton
import triton.language as tl

from kernels_cuda.tiled.words import IS_INTERPRETED, permute

LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in powers of two
CODE_RANGE = tl.constexpr(128.0)  # a quantized cache is decoded in this unit, in which no value overflows float16
_DECODE_PAIR = tl.constexpr("""{
    .reg .b32 pair, scales, minimums;
    mov.b32 scales, {$4, $4};
    mov.b32 minimums, {$5, $5};
    sub.rn.f16x2 pair, $2, $3;
    fma.rn.f16x2 pair, pair, scales, minimums;
    mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def inverse(powers_of_two: tl.tensor) -> tl.tensor:
    """Return the reciprocals exactly, which Triton's division does not promise."""
    return (0x7F000000 - powers_of_two.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def halves(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return rows as float16, and the power of two taken out of each so that it neither overflows nor vanishes."""
    largest = tl.maximum(tl.max(tl.abs(rows), 1), 2.0**-36)
    factors = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
    return (rows * inverse(factors)[:, None]).to(tl.float16), factors


@triton.jit
def _decoded(codes: tl.tensor, zero: tl.tensor, scales: tl.tensor, minimums: tl.tensor) -> tl.tensor:
    """Return `((code - zero) * scale + minimum) / CODE_RANGE` in float16, for each byte, over two more axes.

    Under the byte 0x48, a code is the half `8 + code / 128`. So a pair of values takes three instructions.
    """
    pairs = tl.join(permute(0x48, codes, 0x0504), permute(0x48, codes, 0x0706))
    minimums = (minimums.to(tl.float32) * (1 / CODE_RANGE)).to(tl.float16)
    scales, minimums = tl.join(scales, scales), tl.join(minimums, minimums)
    if IS_INTERPRETED:
        biased = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)
        levels = biased.to(tl.float32) - (8 + zero / CODE_RANGE)
        return (levels * tl.join(scales, scales) + tl.join(minimums, minimums)).to(tl.float16)
    else:
        operands = [pairs, tl.cast((0x4800 + zero) * 0x10001, tl.uint32), scales, minimums]
        low, high = tl.inline_asm_elementwise(
            _DECODE_PAIR, "=h,=h,r,r,h,h", operands, (tl.float16, tl.float16), True, 1
        )
        return tl.join(low, high)


@triton.jit
def load_columns(
    cache: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    decode: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    ROW: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Load SIZE columns from `first` on, of these slots' rows of ROW columns.

    They come in float32 from a float32 or bfloat16 cache, or else in float16. The slot comes last in each address,
    which is then a single multiply-add.
    """
    if decode is None:
        columns = tl.arange(0, PADDED)[None, :]
        pointers = (cache + first + columns) + slots[:, None] * ROW
        loaded = tl.load(pointers) if SIZE == PADDED else tl.load(pointers, columns < SIZE, other=0)
        if loaded.dtype == tl.int16:  # bfloat16, which Triton's interpreter would convert wrongly
            loaded = (loaded.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        return loaded
    else:
        blocks = tl.arange(0, PADDED // 32)[None, :]
        pointers = (cache + first // 32 * BLOCK_BYTES + blocks * BLOCK_BYTES) + slots[:, None] * (
            ROW // 32 * BLOCK_BYTES
        )
        codes, zero, scales, minimums = decode(pointers, blocks < SIZE // 32)
        decoded = tl.reshape(_decoded(codes, zero, scales, minimums), (slots.shape[0], PADDED))
        if not IS_INTERPRETED:  # if Triton sees the joins, it takes an operand layout that `ldmatrix` cannot load
            decoded = tl.inline_asm_elementwise("", "=r,0", [decoded], tl.float16, is_pure=False, pack=2)
        return decoded
