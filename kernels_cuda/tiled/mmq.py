"""A repacked matrix times many tokens, on the tensor cores, for any weight format.

It computes W·xᵀ, since only the first operand of `wgmma` may come from registers. In that operand four neighbouring
threads share a row and take turns, two columns each. So each step decodes one slice from each of four blocks, which
lets a thread keep to its own block, and `stage_halves.cu` has put the activations in that order. (For block formats
Triton 3.7 still passes the decoded tile through shared memory once.)

`decode(blocks, lanes, mask, tables, index)` is generated for the format. `blocks` points at `[rows, 4]` blocks of
tiles and `lanes` is each row's place in its tile. It gives slice `index` of each block as float16, with the 32 values
spread over five last axes of two.
"""

import triton
import triton.language as tl


@triton.jit
def kernel(
    output: tl.tensor,
    residual: tl.tensor,
    period: tl.int32,
    matrix: tl.tensor,
    tables: tl.tensor,
    x: tl.tensor,
    length: tl.tensor,
    rows: tl.int32,
    blocks: tl.int32,
    stride: tl.int32,
    decode: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    SLICES: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token_count = tl.load(length)
    first_token, first_row = tl.program_id(0) * TOKENS, tl.program_id(1) * ROWS
    if first_token < token_count:
        tokens, row_numbers = first_token + tl.arange(0, TOKENS), first_row + tl.arange(0, ROWS)
        # Past the last tile or token the last one stands in, so that the loop needs no mask for either.
        tiles = tl.minimum(row_numbers // 16, (rows - 1) // 16).to(tl.int64)
        starts = matrix + (tiles[:, None] * blocks + tl.arange(0, 4)[None, :]) * (16 * BLOCK_BYTES)
        lanes = (row_numbers % 16)[:, None]
        token_rows = x + tl.minimum(tokens, token_count - 1).to(tl.int64) * stride

        steps = (blocks + 3) // 4 * SLICES
        totals = tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(steps):
            first_block = step // SLICES * 4
            mask = (first_block + tl.arange(0, 4) < blocks)[None, :]
            weights = decode(starts + first_block * (16 * BLOCK_BYTES), lanes, mask, tables, step % SLICES)
            weights = tl.reshape(tl.permute(tl.reshape(weights, (ROWS, 4, 16, 2)), (0, 2, 1, 3)), (ROWS, 128))
            activations = tl.load(token_rows[None, :] + (step * 128 + tl.arange(0, 128))[:, None])
            totals = tl.dot(weights, activations, totals)

        totals *= tl.load((token_rows + steps * 128).to(tl.pointer_type(tl.float32)))[None, :]
        inside = (row_numbers < rows)[:, None] & (tokens < token_count)[None, :]
        if period > 0:
            residual_rows = tl.minimum(tokens, period - 1).to(tl.int64) * rows
            totals += tl.load(residual + residual_rows[None, :] + row_numbers[:, None], inside)
        tl.store(output + (tokens.to(tl.int64) * rows)[None, :] + row_numbers[:, None], totals, inside)
