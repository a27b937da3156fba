"""The half of the chunked gated delta rule that needs no state, and so runs for all chunks at once.

Token `t` adds `outer(k[t], u[t])` to the state. Its `u[t]` depends on the earlier ones of its chunk through a
triangular system, whose right side is `residual = rate * (v - fade * k @ state)`, with the state from before the chunk
and the fade since then. This kernel solves that system (the WY form), which leaves four matmuls to `delta_scan`:

    result = fade * q @ state + scores @ residual
    state = fade[-1] * state + updates.T @ residual

A chunk is a piece of a tile of CHUNK tokens, which is cut where a run ends and after each token that saves its state.
No chunk loads another's tokens, so a NaN stays in its run. Queries and keys must be no longer than 1, rates within 0
and 1, and decays not positive. Then no score or update exceeds 1, and float16 holds them.
"""

import triton
import triton.language as tl

from kernels_cuda.tiled.words import await_earlier_kernels

WRITTEN = "half_q", "half_k", "scores", "updates", "fades"

GAIN = tl.constexpr(1024.0)  # of the stored scores and updates, so that faded ones keep their digits
STRONGEST_DECAY = tl.constexpr(-30.0)  # it leaves 1e-13 of a state. A stronger one would cost its chunk's sums digits.
_SLICE = tl.constexpr(32)  # of a head. All of it at once, in float32, would spill.


@triton.jit
def long_runs(
    runs: tl.tensor, run_count: tl.tensor, longest: tl.tensor, RUNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each run's first token and its stop, and whether it has over `longest` tokens."""
    indexes = tl.arange(0, RUNS)
    in_use = indexes < tl.load(run_count)
    firsts, stops = tl.load(runs + 3 * indexes, in_use, other=0), tl.load(runs + 3 * indexes + 1, in_use, other=0)
    return firsts, stops, stops - firsts > longest


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return `x` in float16, and what that lost."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _inverse(lower: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the inverse of the identity plus a strictly lower triangle, as the sum of two float16 matrices.

    The inverses of diagonal blocks are joined in pairs. Unlike the triangle's powers, which repeated keys make huge,
    these are all bounded. A Newton step then finds what float16 has lost.
    """
    distance = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]  # its top bit is where two blocks join
    identity = tl.where(distance == 0, 1.0, 0.0)
    high, low = _split(-lower)
    inverse = tl.where(distance == 1, -lower, identity).to(tl.float16)
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        joined = tl.dot(tl.dot(inverse, high).to(tl.float16), inverse)
        inverse = tl.where(distance >> level == 1, joined.to(tl.float16), inverse)
    residue = tl.dot(low, inverse, tl.dot(high, inverse, identity - inverse.to(tl.float32)))
    return inverse, tl.dot(inverse, residue.to(tl.float16)).to(tl.float16)


@triton.jit
def delta_chunks(
    half_q: tl.tensor,
    half_k: tl.tensor,
    scores: tl.tensor,
    updates: tl.tensor,
    fades: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    runs: tl.tensor,
    saves: tl.tensor,
    run_count: tl.tensor,
    longest: tl.int32,
    decode: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Solve the chunks of one tile for the heads that share a key head. Grid: tiles of tokens, key heads."""
    await_earlier_kernels()
    base, kv_head = tl.program_id(0) * CHUNK, tl.program_id(1)
    places, columns, end = tl.arange(0, CHUNK), tl.arange(0, SIZE)[None, :], base + CHUNK
    lag = places[:, None] - places[None, :]
    key_rows = places[:, None] * (KV_HEADS * SIZE)

    firsts, stops, is_long = long_runs(runs, run_count, longest, RUNS)
    first = tl.min(tl.where(is_long & (stops > base), tl.maximum(firsts, base), end))
    while first < end:
        tokens = first + places
        stop = tl.min(tl.where(is_long & (stops > first), tl.minimum(stops, end), end))
        slots = tl.load(saves + tokens, tokens < stop, other=-1)
        stop = tl.min(tl.where(slots >= 0, tokens + 1, stop))
        inside = tokens < stop
        key_start, start = first.to(tl.int64) * KV_HEADS + kv_head, first.to(tl.int64) * HEADS

        overlaps, matches = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        own = tl.zeros((CHUNK,), tl.float32)  # after a strong decay a result is only this match, however small it is
        for column in tl.range(0, SIZE, _SLICE, loop_unroll_factor=1):
            offsets = key_start * SIZE + column + (key_rows + tl.arange(0, _SLICE)[None, :])
            queries, keys = (
                tl.load(q + offsets, inside[:, None], other=0),
                tl.load(k + offsets, inside[:, None], other=0),
            )
            own += tl.sum(queries * keys, 1)
            queries, keys = queries.to(tl.float16), keys.to(tl.float16)
            tl.store(half_q + offsets, queries, inside[:, None])
            tl.store(half_k + offsets, keys, inside[:, None])
            overlaps, matches = tl.dot(keys, tl.trans(keys), overlaps), tl.dot(queries, tl.trans(keys), matches)
        overlaps = tl.where(lag > 0, overlaps, 0.0)
        high, low = _split(tl.where(lag > 0, matches, tl.where(lag == 0, own[:, None], 0.0)))
        # The updates of keys that almost repeat are their small differences, which need both parts.
        high_keys, low_keys = _split(tl.load(k + key_start * SIZE + (key_rows + columns), inside[:, None], other=0))

        for member in tl.range(HEADS // KV_HEADS, disable_licm=True):
            head = (member // GROUP * KV_HEADS + kv_head) * GROUP + member % GROUP
            at, rows = start + head, places * HEADS
            rates = tl.load(rate + at + rows, inside, other=0)
            # The decays factor out of the system, so they are applied last, in float32, and only as differences.
            inverse, rest = _inverse(rates[:, None] * overlaps, CHUNK)
            decays = tl.load(decay + at + rows, inside, other=0)
            decays = tl.where(decays < STRONGEST_DECAY, STRONGEST_DECAY, decays)
            elapsed = tl.cumsum(decays, 0)
            tl.store(fades + at + rows, tl.exp(elapsed), inside)

            mixed = tl.dot(high, inverse, tl.dot(low, inverse, tl.dot(high, rest)))
            mixed *= tl.where(lag >= 0, tl.exp(elapsed[:, None] - elapsed[None, :]) * GAIN, 0.0)
            tl.store(scores + at * CHUNK + (rows[:, None] * CHUNK + places[None, :]), mixed, inside[:, None])
            written = tl.dot(tl.trans(inverse), low_keys, tl.dot(tl.trans(rest), high_keys))
            written = tl.dot(tl.trans(inverse), high_keys, written)
            written *= (tl.exp(tl.sum(decays) - elapsed) * GAIN)[:, None]
            tl.store(updates + at * SIZE + (rows[:, None] * SIZE + columns), written, inside[:, None])
        first = tl.min(tl.where(is_long & (stops > stop), tl.maximum(firsts, stop), end))
