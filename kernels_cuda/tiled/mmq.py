"""A repacked matrix times many tokens, on the tensor cores, for any weight format.

It computes W·xᵀ, since only the first operand of `wgmma` may come from registers. In that operand four neighbouring
threads share a row and take turns, two columns each. So each step decodes one slice from each of four blocks, which
lets a thread keep to its own block, and `stage_halves.cu` has put the activations in that order. (For block formats
Triton 3.7 still passes the decoded tile through shared memory once.)

`decode(blocks, lanes, mask, table, index)` is generated for the format. `blocks` points at `[rows, 4]` blocks of
tiles and `lanes` is each row's place in its tile. It gives slice `index` of each block as float16, with the 32 values
spread over five last axes of two.

If ROUTED, the matrix is a stack of experts, and `schedule` is what `route.cu` made: a program's tokens are pairs of one
expert, of which `sharing` have the same row of `x`. Otherwise `schedule` is the number of tokens.
"""

import triton
import triton.language as tl


@triton.jit
def kernel(
    output: tl.tensor,
    residual: tl.tensor,
    period: tl.int32,
    matrix: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    schedule: tl.tensor,
    sharing: tl.int32,
    rows: tl.int32,
    blocks: tl.int32,
    stride: tl.int32,
    decode: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    SLICES: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROUTED: tl.constexpr,
) -> None:
    if ROUTED:
        expert = tl.load(schedule + tl.program_id(0) * (TOKENS + 1))
        tokens = tl.load(schedule + tl.program_id(0) * (TOKENS + 1) + 1 + tl.arange(0, TOKENS))
        is_needed, in_use, x_rows = expert >= 0, tokens >= 0, tl.maximum(tokens, 0) // sharing
    else:
        expert, token_count = 0, tl.load(schedule)
        tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
        is_needed, in_use = tl.program_id(0) * TOKENS < token_count, tokens < token_count
        x_rows = tl.minimum(tokens, token_count - 1)
    if is_needed:
        # Past the last tile or token another one stands in, so that the loop needs no mask for either.
        row_numbers, tile_count = tl.program_id(1) * ROWS + tl.arange(0, ROWS), (rows + 15) // 16
        tiles = (expert * tile_count + tl.minimum(row_numbers // 16, tile_count - 1)).to(tl.int64)
        starts = matrix + (tiles[:, None] * blocks + tl.arange(0, 4)[None, :]) * (16 * BLOCK_BYTES)
        lanes = (row_numbers % 16)[:, None]
        token_rows = x + x_rows.to(tl.int64) * stride

        steps = (blocks + 3) // 4 * SLICES
        totals = tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(steps):
            first_block = step // SLICES * 4
            mask = (first_block + tl.arange(0, 4) < blocks)[None, :]
            weights = decode(starts + first_block * (16 * BLOCK_BYTES), lanes, mask, table, step % SLICES)
            weights = tl.reshape(tl.permute(tl.reshape(weights, (ROWS, 4, 16, 2)), (0, 2, 1, 3)), (ROWS, 128))
            activations = tl.load(token_rows[None, :] + (step * 128 + tl.arange(0, 128))[:, None])
            totals = tl.dot(weights, activations, totals)

        totals *= tl.load((token_rows + steps * 128).to(tl.pointer_type(tl.float32)))[None, :]
        inside = (row_numbers < rows)[:, None] & in_use[None, :]
        if period > 0:
            residual_rows = tl.minimum(tokens, period - 1).to(tl.int64) * rows
            totals += tl.load(residual + residual_rows[None, :] + row_numbers[:, None], inside)
        tl.store(output + (tokens.to(tl.int64) * rows)[None, :] + row_numbers[:, None], totals, inside)
