"""Multi-head latent attention (MLA), for prefill and for decode.

A row of the cache is a latent of LATENT columns, and then ROTATED columns that carry the position. All of it is the
key of every head, and the latent is also their value. So even one token's heads fill the rows of a tensor-core tile. A
program takes up to ROWS heads of one token, and reads each tile of latents once for both matmuls.

Its rows share one span, so nothing is masked but the span's end, and no other token can change a result. With SPLIT,
the span is cut among the programs of the grid's second axis, and `attention_merge.cu` joins what they write.
"""

import triton
import triton.language as tl

from kernels_cuda.tiled.cache_tiles import CODE_RANGE, LOG2_E, halves, inverse, load_columns
from kernels_cuda.tiled.words import await_earlier_kernels

SHORTEST_SPLIT = tl.constexpr(64)  # keys; a shorter one costs more to merge than it saves


@triton.jit
def _queries(
    rows: tl.tensor, in_use: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first SIZE columns of these rows times the scale, as `halves` does."""
    columns = tl.arange(0, PADDED)[None, :]
    return halves(tl.load(rows + columns, in_use & (columns < SIZE), other=0) * scale)


@triton.jit(do_not_specialize=["heads"])
def latent_attention(
    output: tl.tensor,
    q: tl.tensor,
    latents: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    length: tl.tensor,
    heads: tl.int32,
    scale: tl.float32,
    decode: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    LATENT: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    PADDED_ROTATED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Attend with one tile of a token's heads. Grid: tokens, each with all its tiles; then splits.

    With SPLIT, `output` has a row for each head and split: the weighted sum, the largest score, and the weights' sum.
    """
    await_earlier_kernels()
    SIZE: tl.constexpr = LATENT + ROTATED
    UNIT: tl.constexpr = 1.0 if decode is None else CODE_RANGE
    IS_SCALED: tl.constexpr = decode is None and latents.dtype.element_ty != tl.float16  # to fit in float16's range
    # The last tokens see the most keys. They go first, so that the short programs even out the end.
    program, tiles = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(heads, ROWS)
    token, first_head, rows = program // tiles, program % tiles * ROWS, tl.arange(0, ROWS)[:, None]
    if token < tl.load(length):
        start, stop = tl.load(spans + 2 * token), tl.load(spans + 2 * token + 1)
        first_row, in_use = token.to(tl.int64) * heads + first_head, rows < heads - first_head
        own_queries, results, stride = q + first_row * SIZE + rows * SIZE, output + first_row * LATENT, LATENT
        if SPLIT:
            split, splits = tl.program_id(1), tl.num_programs(1)
            split_keys = tl.maximum(SHORTEST_SPLIT, tl.cdiv(stop - start, splits * KEYS) * KEYS)
            start += split * split_keys
            stop = tl.minimum(stop, start + split_keys)
            results, stride = output + (first_row * splits + split) * (LATENT + 2), splits * (LATENT + 2)

        peaks = tl.full((ROWS, 1), -1e30, tl.float32)  # finite, since the difference of two infinities is NaN
        sums = tl.zeros((ROWS, 1), tl.float32)
        if start < stop:
            columns = tl.arange(0, PADDED_LATENT)[None, :]
            scale *= LOG2_E * UNIT
            queries, factors = _queries(own_queries, in_use, scale, LATENT, PADDED_LATENT)
            turned, turned_factors = _queries(own_queries + LATENT, in_use, scale, ROTATED, PADDED_ROTATED)
            if PADDED_LATENT > 128:  # as in `attention.py`, they pass through the output to get into shared memory
                parked = (results + rows * stride).to(tl.pointer_type(tl.float16)) + columns
                tl.store(parked, queries, in_use & (columns < LATENT))
                tl.debug_barrier()
                queries = tl.load(parked, in_use & (columns < LATENT), other=0)

            totals = tl.zeros((ROWS, PADDED_LATENT), tl.float32)
            for first_key in range(start, stop, KEYS):
                indexes = first_key + tl.arange(0, KEYS)
                # Past the span its last key stands in, so that the loads need no masks.
                slots = tl.load(table + tl.minimum(indexes, stop - 1)).to(tl.int64)
                tile = load_columns(latents, slots, 0, decode, BLOCK_BYTES, SIZE, LATENT, PADDED_LATENT)
                ends = load_columns(latents, slots, LATENT, decode, BLOCK_BYTES, SIZE, ROTATED, PADDED_ROTATED)
                latent_units, end_units = factors[:, None], turned_factors[:, None]
                if IS_SCALED:
                    tile, tile_factors = halves(tile)
                    ends, end_factors = halves(ends)
                    latent_units, end_units = latent_units * tile_factors[None, :], end_units * end_factors[None, :]
                scores = tl.dot(queries, tl.trans(tile)) * latent_units + tl.dot(turned, tl.trans(ends)) * end_units
                # The branch also hides from Triton that the dots are a chain, so that it gives each warp some columns.
                if first_key + KEYS > stop:
                    scores = tl.where(indexes[None, :] < stop, scores, float("-inf"))

                new_peaks = tl.maximum(peaks, tl.max(scores, 1, keep_dims=True))
                fade, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks)
                peaks, sums = new_peaks, sums * fade + tl.sum(weights, 1, keep_dims=True)
                if IS_SCALED:
                    weights, units = halves(weights * tile_factors[None, :])
                    totals = tl.dot(weights, tile, totals * (fade * inverse(units)[:, None])) * units[:, None]
                else:
                    totals = tl.dot(weights.to(tl.float16), tile, totals * fade)
            # Rows that seem to depend on this load are not computed early, and so hold no registers during the loop.
            late_rows = rows + (tl.load(length) < 0)
            is_kept = (late_rows < heads - first_head) & (columns < LATENT)
            tl.store(results + late_rows * stride + columns, totals * (UNIT if SPLIT else UNIT / sums), is_kept)
        if SPLIT:
            tl.store(results + rows * stride + LATENT, peaks, in_use)
            tl.store(results + rows * stride + LATENT + 1, sums, in_use)
