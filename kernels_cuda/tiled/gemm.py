"""A plain float16 GEMM of what `expand.py` made with many tokens, with both operands in shared memory."""

import triton
import triton.language as tl

from kernels_cuda.tiled.mmq import finish


@triton.jit(do_not_specialize=["period"])
def gemm(
    output: tl.tensor,
    residual: tl.tensor,
    period: tl.int32,
    halves: tl.tensor,
    x: tl.tensor,
    length: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    stride: tl.int32,
    decode: tl.constexpr,  # None
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Compute one tile of `ROWS` by `TOKENS`. Grid: tokens, rows."""
    token_count, tokens = tl.load(length), tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    if tl.program_id(0) * TOKENS < token_count:
        weight_rows = halves + tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), rows - 1) * columns
        token_rows = x + tl.minimum(tokens, token_count - 1).to(tl.int64) * stride
        totals = tl.zeros((ROWS, TOKENS), tl.float32)
        for first in range(0, columns, 64):
            some = first + tl.arange(0, 64)
            weights = tl.load(weight_rows[:, None] + some[None, :])
            totals = tl.dot(weights, tl.load(token_rows[None, :] + some[:, None]), totals)
        finish(output, residual, period, totals, token_rows + columns, tokens, tokens < token_count, rows)
