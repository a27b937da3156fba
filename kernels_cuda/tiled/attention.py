"""Flash attention for many tokens, through a slot table. A program takes one head of a tile of tokens.

The tile may hold the ends of several sequences, whose spans lie far apart in the table. So it walks the runs that any
of its tokens sees, and within a run masks each token to its own span.
"""

import triton
import triton.language as tl


@triton.jit
def _load_halves(pointers: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile as float16, and the factor by which it had to shrink so as not to overflow."""
    loaded = tl.load(pointers, mask, other=0)
    if loaded.dtype == tl.float16:
        return loaded, 1.0
    else:
        if loaded.dtype == tl.int16:  # bfloat16, which Triton's interpreter would convert wrongly
            loaded = (loaded.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        factor = tl.maximum(tl.max(tl.abs(loaded)) / 32768, 1.0)
        return (loaded * (1 / factor)).to(tl.float16), factor


@triton.jit
def kernel(
    output: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    length: tl.tensor,
    scale: tl.float32,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token_count = tl.load(length)
    # The last tokens see the most keys. They go first, so that the short programs even out the end.
    first_token, head = (tl.num_programs(1) - 1 - tl.program_id(1)) * TOKENS, tl.program_id(0)
    if first_token < token_count:
        tokens, columns = first_token + tl.arange(0, TOKENS), tl.arange(0, PADDED)
        in_use, in_head = tokens < token_count, (columns < SIZE)[None, :]
        starts = tl.load(spans + 2 * tokens, in_use, other=0)
        stops = tl.load(spans + 2 * tokens + 1, in_use, other=0)
        offsets = ((tokens.to(tl.int64) * HEADS + head) * SIZE)[:, None] + columns[None, :]
        queries, query_factor = _load_halves(q + offsets, in_use[:, None] & in_head)
        score_factor = query_factor * scale * 1.4426950408889634  # in powers of two
        key_columns = head // (HEADS // KEY_HEADS) * SIZE + columns[None, :]

        peaks = tl.full((TOKENS,), -1e30, tl.float32)  # finite, since the difference of two infinities is NaN
        sums = tl.zeros((TOKENS,), tl.float32)
        totals = tl.zeros((TOKENS, PADDED), tl.float32)
        end = tl.max(stops)
        run_stop = end * 0
        while run_stop < end:
            run_start = tl.min(tl.where(stops > run_stop, tl.maximum(starts, run_stop), end))
            run_stop = tl.max(tl.where(starts <= run_start, stops, 0))
            for first_key in range(run_start, run_stop, KEYS):
                indexes = first_key + tl.arange(0, KEYS)
                in_run = indexes < run_stop
                slots = tl.load(table + indexes, in_run, other=0).to(tl.int64)
                rows, mask = (slots * (KEY_HEADS * SIZE))[:, None] + key_columns, in_run[:, None] & in_head
                key_tile, key_factor = _load_halves(keys + rows, mask)
                scores = tl.dot(queries, tl.trans(key_tile)) * (score_factor * key_factor)
                sees = (starts[:, None] <= indexes[None, :]) & (indexes[None, :] < tl.minimum(stops, run_stop)[:, None])
                scores = tl.where(sees, scores, float("-inf"))

                new_peaks = tl.maximum(peaks, tl.max(scores, axis=1))
                fade, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks[:, None])
                peaks, sums = new_peaks, sums * fade + tl.sum(weights, axis=1)
                value_tile, value_factor = _load_halves(values + rows, mask)
                totals = tl.dot(weights.to(tl.float16), value_tile, totals * (fade / value_factor)[:, None])
                totals *= value_factor
        tl.store(output + offsets, totals / tl.where(in_use, sums, 1.0)[:, None], in_use[:, None] & in_head)
