"""Flash attention for many tokens, through a slot table.

A row is one query head of one token. A program takes a tile of the rows that share a KV head, so it reads and decodes
each key once for a whole GQA group.

The tile may hold the ends of several sequences, whose spans lie far apart in the table. So it joins the spans that
overlap into runs, and takes each run afresh, which also keeps one sequence's NaN from another. Within a run it masks
each row to its own span: if it BRANCHES, only in those tiles of keys that some row sees in part.

A row's result does not depend on the other rows, bit for bit. Tiles of keys lie at fixed places in a sequence, one that
a row does not see leaves its sums as they are, and no factor is shared between rows or between keys.

The values may have another type than the keys, and so have `decode_values` beside the `decode` of `cache_tiles.py`.
"""

import triton
import triton.language as tl

from kernels_cuda.tiled.cache_tiles import CODE_RANGE, LOG2_E, halves, inverse, load_columns
from kernels_cuda.tiled.words import await_earlier_kernels


@triton.jit
def _rows(
    first_row: tl.tensor, stop_row: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the token and the query head of each row of a tile, and whether that row is in use."""
    rows = (first_row + tl.arange(0, ROWS)).to(tl.uint32)
    return (rows // GROUP).to(tl.int32), kv_head * GROUP + (rows % GROUP).to(tl.int32), rows.to(tl.int32) < stop_row


@triton.jit
def _sees(starts: tl.tensor, stops: tl.tensor, indexes: tl.tensor) -> tl.tensor:
    return (indexes[None, :] - starts[:, None]).to(tl.uint32) < (stops - starts)[:, None].to(tl.uint32)


@triton.jit
def _capped(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Return `cap * tanh(scores / cap)`. Near zero the series takes over, since the difference has lost its digits."""
    x = scores * (1 / cap)
    series = scores * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
    return tl.where(tl.abs(x) < 0.125, series, cap * (2 / (1 + tl.exp2(x * (-2 * LOG2_E))) - 1))


@triton.jit(do_not_specialize=["tile_rows", "row_length"])
def attention(
    output: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    length: tl.tensor,
    tile_rows: tl.int32,
    row_length: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    sinks: tl.tensor,
    bias: tl.tensor,
    bias_heads: tl.int32,
    bias_width: tl.int32,
    decode: tl.constexpr,
    decode_values: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    VALUE_BLOCK_BYTES: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    BIASED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BRANCHES: tl.constexpr,
) -> None:
    """Attend with `tile_rows` rows, of the ROWS that a tile has. Grid: tiles, each with all KV heads.

    A sequence starts at a multiple of `row_length` in the table. If that is 1, tiles of keys count from a run's start.
    """
    await_earlier_kernels()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    KEY_UNIT: tl.constexpr = 1.0 if decode is None else CODE_RANGE
    VALUE_UNIT: tl.constexpr = 1.0 if decode_values is None else CODE_RANGE
    SCALES_KEYS: tl.constexpr = decode is None and keys.dtype.element_ty != tl.float16  # to fit in float16's range
    SCALES_VALUES: tl.constexpr = decode_values is None and values.dtype.element_ty != tl.float16
    # The last tokens see the most keys. They go first, so that the short programs even out the end.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    first_row, kv_head, row_count = program // KV_HEADS * tile_rows, program % KV_HEADS, tl.load(length) * GROUP
    if first_row < row_count:
        stop_row = tl.minimum(row_count, first_row + tile_rows)
        tokens, heads, in_use = _rows(first_row, stop_row, kv_head, GROUP, ROWS)
        starts = tl.load(spans + 2 * tokens, in_use, other=0)
        stops = tl.load(spans + 2 * tokens + 1, in_use, other=0)
        columns = tl.arange(0, PADDED)[None, :]
        offsets = ((tokens.to(tl.int64) * HEADS + heads) * SIZE)[:, None]
        is_query = in_use[:, None] & (columns < SIZE)
        # What is left of the scale is a power of two. It waits until the largest score is known, and then shares its
        # instruction with that. Any other factor would round that score differently there, which overflows huge ones.
        queries = tl.load(q + offsets + columns, is_query, other=0) * (scale * (LOG2_E * KEY_UNIT))
        queries, query_factors = halves(queries)
        if PADDED > 128:
            # Triton lets `wgmma` read an operand from shared memory only if it comes from a load. In registers these
            # would leave too few for the sums, so they pass through the output's rows, which nothing needs yet.
            parked = output.to(tl.pointer_type(tl.float16)) + 2 * offsets + columns
            tl.store(parked, queries, is_query)
            tl.debug_barrier()
            queries = tl.load(parked, is_query, other=0)

        end = tl.max(stops)
        run_stop = end * 0
        while run_stop < end:
            run_start = tl.min(tl.where(stops > run_stop, starts, end))
            reach = run_start + 1
            while reach > run_stop:
                run_stop = reach
                reach = tl.max(tl.where(starts < run_stop, stops, 0))

            is_done = (run_start < stops) & (stops <= run_stop)
            common_start, common_stop = tl.max(tl.where(is_done, starts, 0)), tl.min(tl.where(is_done, stops, end))

            peaks = tl.full((ROWS, 1), -1e30, tl.float32)  # finite, since the difference of two infinities is NaN
            sums = tl.zeros((ROWS, 1), tl.float32)
            if SINKS:
                peaks, sums = tl.maximum(peaks, tl.load(sinks + heads)[:, None] * LOG2_E), sums + 1
            totals = tl.zeros((ROWS, PADDED), tl.float32)
            for first_key in range(run_start - run_start % row_length % KEYS, run_stop, KEYS):
                indexes = first_key + tl.arange(0, KEYS)
                # Outside the run its nearest key stands in, so that the loads need no masks.
                slots = tl.load(table + tl.minimum(tl.maximum(indexes, run_start), run_stop - 1)).to(tl.int64)
                key_tile = load_columns(keys, slots, kv_head * SIZE, decode, BLOCK_BYTES, KV_HEADS * SIZE, SIZE, PADDED)
                value_tile = load_columns(
                    values, slots, kv_head * SIZE, decode_values, VALUE_BLOCK_BYTES, KV_HEADS * SIZE, SIZE, PADDED
                )
                if SCALES_KEYS:
                    key_tile, key_factors = halves(key_tile)
                if SCALES_VALUES:
                    value_tile, value_factors = halves(value_tile)
                scores = tl.dot(queries, tl.trans(key_tile))
                if SCALES_KEYS:
                    scores *= key_factors[None, :]
                factors = query_factors[:, None]
                if CAPPED:
                    scores, factors = _capped(scores * factors, softcap * LOG2_E), 1.0
                if BIASED:
                    bias_rows = (tokens.to(tl.int64) * bias_heads + heads % bias_heads) * bias_width
                    places = tl.maximum(indexes[None, :] - tl.maximum(starts, stops - bias_width)[:, None], 0)
                    biases = tl.load(bias + bias_rows[:, None] + places, _sees(starts, stops, indexes), 0)
                    scores, factors = scores * factors + biases * LOG2_E, 1.0
                # The branch also hides from Triton that the dots are a chain. Triton then splits the columns among the
                # warps too, which wide heads need. If KEYS is PADDED, the assembler waits after each `wgmma`.
                if not BRANCHES or (first_key < common_start) | (first_key + KEYS > common_stop):
                    scores = tl.where(_sees(starts, stops, indexes), scores, float("-inf"))

                new_peaks = tl.maximum(peaks, tl.max(scores, 1, keep_dims=True) * factors)
                fade, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores * factors - new_peaks)
                peaks, sums = new_peaks, sums * fade + tl.sum(weights, 1, keep_dims=True)
                if SCALES_VALUES:
                    weights, units = halves(weights * value_factors[None, :])
                    totals = tl.dot(weights, value_tile, totals * (fade * inverse(units)[:, None])) * units[:, None]
                else:
                    totals = tl.dot(weights.to(tl.float16), value_tile, totals * fade)
            totals *= VALUE_UNIT / tl.where(sums == 0, 1.0, sums)  # a token that sees no key gets zeros
            # Rows that seem to depend on the run are not computed early, and so hold no registers during it.
            tokens_again, heads_again, is_kept = _rows(first_row if run_stop > 0 else 0, stop_row, kv_head, GROUP, ROWS)
            stops_again = tl.load(spans + 2 * tokens_again + 1, is_kept, other=0)
            is_kept = (run_start < stops_again) & (stops_again <= run_stop)
            results = output + (tokens_again.to(tl.int64) * HEADS + heads_again) * SIZE
            tl.store(results[:, None] + columns, totals, is_kept[:, None] & (columns < SIZE))
