"""Flash attention for many tokens, through a slot table. A program takes one head of a tile of tokens.

The tile may hold the ends of several sequences, whose spans lie far apart in the table. So it joins the spans that
overlap into runs, and takes each run afresh, which also keeps one sequence's NaN from another. Within a run it masks
each token to its own span, but only in those tiles of keys that some token sees in part.

For a quantized cache, `decode(blocks, mask)` is generated for the format. `blocks` points at `[keys, blocks]`, and it
gives their 32 values as float32, spread over five last axes of two.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in powers of two


@triton.jit
def _halves(loaded: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile as float16, and the power of two taken out of it so that it neither overflows nor vanishes.

    With an axis of 1 each row has its own, and with None the whole tile has one.
    """
    if loaded.dtype == tl.float16:
        return loaded, 1.0
    else:
        if loaded.dtype == tl.int16:  # bfloat16, which Triton's interpreter would convert wrongly
            loaded = (loaded.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        largest = tl.maximum(tl.max(tl.abs(loaded), AXIS, keep_dims=True), 2.0**-36)
        factor = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
        return (loaded * (1 / factor)).to(tl.float16), factor


@triton.jit
def _load_heads(
    cache: tl.tensor,
    slots: tl.tensor,
    kv_head: tl.tensor,
    decode: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Load one KV head of these slots. The slot comes last in each address, which is then a single multiply-add."""
    if decode is None:
        columns = tl.arange(0, PADDED)[None, :]
        pointers = (cache + kv_head * SIZE + columns) + slots[:, None] * (KV_HEADS * SIZE)
        return tl.load(pointers) if SIZE == PADDED else tl.load(pointers, columns < SIZE, other=0)
    else:
        blocks, head_bytes = tl.arange(0, PADDED // 32)[None, :], SIZE // 32 * BLOCK_BYTES
        pointers = (cache + kv_head * head_bytes + blocks * BLOCK_BYTES) + slots[:, None] * (KV_HEADS * head_bytes)
        return tl.reshape(decode(pointers, blocks < SIZE // 32), (slots.shape[0], PADDED))


@triton.jit
def _sees(starts: tl.tensor, stops: tl.tensor, indexes: tl.tensor) -> tl.tensor:
    return (starts[:, None] <= indexes[None, :]) & (indexes[None, :] < stops[:, None])


@triton.jit
def _capped(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Return `cap * tanh(scores / cap)`. Near zero the series takes over, since the difference has lost its digits."""
    x = scores * (1 / cap)
    series = scores * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
    return tl.where(tl.abs(x) < 0.125, series, cap * (2 / (1 + tl.exp2(x * (-2 * LOG2_E))) - 1))


@triton.jit
def attention(
    output: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    spans: tl.tensor,
    length: tl.tensor,
    scale: tl.float32,
    softcap: tl.float32,
    sinks: tl.tensor,
    bias: tl.tensor,
    bias_heads: tl.int32,
    bias_width: tl.int32,
    decode: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    BIASED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend with one head of a tile of tokens. Grid: heads, tiles of tokens."""
    token_count = tl.load(length)
    # The last tokens see the most keys. They go first, so that the short programs even out the end.
    first_token, head = (tl.num_programs(1) - 1 - tl.program_id(1)) * TOKENS, tl.program_id(0)
    if first_token < token_count:
        tokens, columns = first_token + tl.arange(0, TOKENS), tl.arange(0, PADDED)
        in_use, in_head = tokens < token_count, (columns < SIZE)[None, :]
        starts = tl.load(spans + 2 * tokens, in_use, other=0)
        stops = tl.load(spans + 2 * tokens + 1, in_use, other=0)
        offsets = ((tokens.to(tl.int64) * HEADS + head) * SIZE)[:, None] + columns[None, :]
        queries, query_factor = _halves(tl.load(q + offsets, in_use[:, None] & in_head, other=0), 1)
        # A factor above zero can wait until the largest score is known, and then shares its instruction with that.
        queries, score_factor = tl.where(scale < 0, -queries, queries), query_factor * tl.abs(scale) * LOG2_E
        kv_head = head // (HEADS // KV_HEADS)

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

            peaks = tl.full((TOKENS, 1), -1e30, tl.float32)  # finite, since the difference of two infinities is NaN
            sums = tl.zeros((TOKENS, 1), tl.float32)
            if SINKS:
                peaks, sums = tl.maximum(peaks, tl.load(sinks + head) * LOG2_E), sums + 1
            totals = tl.zeros((TOKENS, PADDED), tl.float32)
            for first_key in range(run_start, run_stop, KEYS):
                indexes = first_key + tl.arange(0, KEYS)
                # Past the run's end its last key stands in, so that the loads need no masks.
                slots = tl.load(table + tl.minimum(indexes, run_stop - 1)).to(tl.int64)
                key_tile = _load_heads(keys, slots, kv_head, decode, BLOCK_BYTES, KV_HEADS, SIZE, PADDED)
                key_tile, key_factor = _halves(key_tile, None)
                if PADDED > 256:  # as the first operand, such wide queries would hold half the registers
                    scores = tl.trans(tl.dot(key_tile, tl.trans(queries)))
                else:
                    scores = tl.dot(queries, tl.trans(key_tile))
                factor = tl.maximum(score_factor * key_factor, 2.0**-126)
                if CAPPED:
                    scores, factor = _capped(scores * factor, softcap * LOG2_E), 1.0
                if BIASED:
                    bias_rows = (tokens.to(tl.int64) * bias_heads + head % bias_heads) * bias_width - starts
                    biases = tl.load(bias + bias_rows[:, None] + indexes[None, :], _sees(starts, stops, indexes), 0)
                    scores, factor = scores * factor + biases * LOG2_E, 1.0
                # If KEYS is PADDED, this branch has the assembler wait after each `wgmma`, so the tables avoid that.
                if (first_key < common_start) | (first_key + KEYS > common_stop):
                    scores = tl.where(_sees(starts, stops, indexes), scores, float("-inf"))

                new_peaks = tl.maximum(peaks, tl.max(scores, 1, keep_dims=True) * factor)
                fade, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores * factor - new_peaks)
                peaks, sums = new_peaks, sums * fade + tl.sum(weights, 1, keep_dims=True)
                value_tile = _load_heads(values, slots, kv_head, decode, BLOCK_BYTES, KV_HEADS, SIZE, PADDED)
                value_tile, value_factor = _halves(value_tile, None)
                totals = tl.dot(weights.to(tl.float16), value_tile, totals * (fade / value_factor))
                totals *= value_factor
            divisors = tl.where(sums == 0, 1.0, sums)  # a token that sees no key gets zeros
            # Addresses that depend on the run are not computed early, and so hold no registers during it.
            results = output + (tl.where(is_done, tokens, 0).to(tl.int64) * HEADS + head) * SIZE
            tl.store(results[:, None] + columns[None, :], totals / divisors, is_done[:, None] & in_head)
