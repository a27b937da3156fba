"""The half of the chunked gated delta rule that carries the state, through the chunks that `delta_chunks` solved.

A program keeps some columns of one head's state in float32 registers. All is transposed, so that the state and the
residuals are the first operand of each matmul: a warp then owns 16 columns, and exchanges nothing with the others. The
state is held as two halves by key, since Triton would split one that is wider than it is tall across the warps.
"""

import triton
import triton.language as tl

from kernels_cuda.tiled.delta_chunks import GAIN, long_runs
from kernels_cuda.tiled.words import await_earlier_kernels

WRITTEN = "output", "states"

_SEARCHED = tl.constexpr(512)  # tokens at a time, for the next that saves


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    """Return for each row the power of two that, taken out of it, puts its largest value at the top of float16."""
    largest = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 2.0**-100)
    return (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14


@triton.jit
def _stop_after_a_save(saves: tl.tensor, first: tl.tensor, run_stop: tl.tensor) -> tl.tensor:
    """Return the stop of the shortest stretch from `first` that ends in a token that saves, or with its run."""
    stop = run_stop
    for base in range(first, run_stop, _SEARCHED):
        tokens = base + tl.arange(0, _SEARCHED)
        slots = tl.load(saves + tokens, tokens < stop, other=-1)
        stop = tl.min(tl.where(slots >= 0, tokens + 1, stop))
    return stop


@triton.jit
def _times_state(low: tl.tensor, high: tl.tensor, pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Return the matmul of a chunk's queries or keys with the state. `pointers` are to their first halves."""
    first_half = tl.dot(low, tl.trans(tl.load(pointers, inside[:, None], other=0)))
    return tl.dot(high, tl.trans(tl.load(pointers + low.shape[1], inside[:, None], other=0)), first_half)


@triton.jit
def delta_scan(
    output: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    saves: tl.tensor,
    run_count: tl.tensor,
    half_q: tl.tensor,
    half_k: tl.tensor,
    scores: tl.tensor,
    updates: tl.tensor,
    fades: tl.tensor,
    v: tl.tensor,
    rate: tl.tensor,
    longest: tl.int32,
    decode: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carry some columns of one head's state through runs. Grid: blocks of columns, heads, shares of the long runs."""
    await_earlier_kernels()
    HALF: tl.constexpr = SIZE // 2
    columns, head = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[:, None], tl.program_id(1)
    places, halves = tl.arange(0, CHUNK), tl.arange(0, HALF)[None, :]
    rows = places * HEADS

    total = tl.sum(long_runs(runs, run_count, longest, RUNS)[2].to(tl.int32))
    # Whatever was computed once for all runs would spill.
    for earlier in tl.range(tl.program_id(2), total, tl.num_programs(2), disable_licm=True):
        counts = tl.cumsum(long_runs(runs, run_count, longest, RUNS)[2].to(tl.int32), 0)
        run = runs + 3 * tl.sum((counts <= earlier).to(tl.int32))
        first, run_stop, slot = tl.load(run), tl.load(run + 1), tl.load(run + 2)
        cells = states + ((slot.to(tl.int64) * HEADS + head) * SIZE + halves) * SIZE + columns
        low, high = tl.load(cells, slot >= 0, other=0), tl.load(cells + HALF * SIZE, slot >= 0, other=0)

        while first < run_stop:
            stop, offsets = _stop_after_a_save(saves, first, run_stop), rows[None, :] * SIZE + columns
            # The values are fetched a chunk ahead by hand. Triton would transpose them by copying one at a time.
            ahead = v + (first.to(tl.int64) * HEADS + head) * SIZE
            values = tl.load(ahead + offsets, (first + places < stop)[None, :], other=0)
            for base in range(first // CHUNK * CHUNK, stop, CHUNK):
                start = tl.maximum(base, first)
                count = tl.minimum(base + CHUNK, stop) - start
                inside, start = places < count, start.to(tl.int64)
                at, key_at = start * HEADS + head, (start * KV_HEADS + head // GROUP % KV_HEADS) * SIZE
                key_offsets = places[:, None] * (KV_HEADS * SIZE) + halves
                fade = tl.load(fades + at + (count - 1) * HEADS)

                unit = _unit(tl.maximum(tl.abs(low), tl.abs(high)))
                half_low, half_high = (low * (1 / unit)).to(tl.float16), (high * (1 / unit)).to(tl.float16)
                faded = tl.load(fades + at + rows, inside, other=0)[None, :] * unit
                recalled = _times_state(half_low, half_high, half_k + key_at + key_offsets, inside) * faded
                answers = _times_state(half_low, half_high, half_q + key_at + key_offsets, inside) * faded

                residuals = tl.load(rate + at + rows, inside, other=0)[None, :] * (values - recalled)
                is_ahead = base + CHUNK + places < stop
                values = tl.load(v + (at + count * HEADS) * SIZE + offsets, is_ahead[None, :], other=0)
                unit = tl.maximum(_unit(residuals), unit * 2.0**-60)  # the state must fit float32 in this unit
                residuals, unit = (residuals * (1 / unit)).to(tl.float16), unit * (1 / GAIN)
                mixed = scores + at * CHUNK + (rows[:, None] * CHUNK + places[None, :])
                answers += tl.dot(residuals, tl.trans(tl.load(mixed, inside[:, None], other=0))) * unit
                tl.store(output + at * SIZE + offsets, answers * SIZE**-0.5, inside[None, :])

                written, kept = updates + at * SIZE + (rows[:, None] * SIZE + halves), fade / unit
                low = tl.dot(residuals, tl.load(written, inside[:, None], other=0), low * kept) * unit
                high = tl.dot(residuals, tl.load(written + HALF, inside[:, None], other=0), high * kept) * unit

            first, slot = stop, tl.load(saves + stop - 1)
            cells = states + ((slot.to(tl.int64) * HEADS + head) * SIZE + halves) * SIZE + columns
            tl.store(cells, low, slot >= 0)
            tl.store(cells + HALF * SIZE, high, slot >= 0)
