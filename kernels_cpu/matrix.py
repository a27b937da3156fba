"""The parts that the matmul kernels share: their loops, which tokens meet which expert, and where results go.

A plain matrix and a stack of experts run the same kernels. A pair is one token with one of its experts, and has one
row of the output. For a stack, any residual has a row for each expert. A mat-vec reads each pair's expert from `ids`.
A mat-mat reads a route, in int32:

    | where each expert's pairs start, and where the last one's end | the row of x and of the output for each pair |

Each matrix's tiles are cut into equal `bands`, one for each NUMA node, and so are the tasks, in the same order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, inline, local_array, prefetch, share
from kernels_cpu.simd import Floats, splat
from kernels_cpu.sizes import LANES, SLICE, TOKEN_BLOCK, TOKENS_TO_UNPACK
from kernels_cpu.target import current_target

Destination = tuple[Pointer, Pointer, int, int]
"""The output `[pairs, rows]`, a residual to add, the rows of that residual (0, 1 or `pairs`), and `rows`."""

AHEAD = current_target().reading.ahead


class Members(NamedTuple):
    """The pairs of one expert. Without a route, they are simply the tokens."""

    places: Pointer
    total: int
    is_routed: bool


@inline
def slice_count(columns: int) -> int:
    return (columns + SLICE - 1) // SLICE


@inline
def tile_count(rows: int) -> int:
    return (rows + LANES - 1) // LANES


@inline
def _subdivide(task: Task, groups: int, total: int) -> tuple[Task, int, int]:
    """Cut the tasks into equal groups. Return this one's place in its group, and the group's run of `range(total)`."""
    each = task.parts // groups
    own = share(Task(task.number // each, groups, task.scratch), total)
    return Task(task.number % each, each, task.scratch), own.start, own.stop


@inline
def _destination(output: Pointer, residual: Pointer, period: int, rows: int, expert: int, is_stack: int) -> Destination:
    return output, residual + expert * rows, min(period, 1) if is_stack else period, rows


@inline
def write(destination: Destination, token: int, tile: int, totals: Floats) -> None:
    """Store one tile of a token's results, plus any residual."""
    output, residual, period, rows = destination
    left = rows - tile * LANES
    if period:
        totals += load(residual + min(token, period - 1) * rows + tile * LANES, left)
    store(output + token * rows + tile * LANES, totals, left)


def streaming_kernel(tile_products: Any, streams: int, slice_bytes: int, x_width: Any, tokens: int = 1) -> Any:
    """Return a mat-vec kernel. `tile_products(totals, starts, x, apart, columns)` multiplies a tile from each stream.

    A tile has `slice_bytes` for each 32 columns, and a row of `x` has `x_width(columns)` elements. For a plain matrix
    it may take two `tokens` at once, which lie `apart` elements from each other, and each have a total for each stream.
    """
    new_totals, new_starts = local_array(streams * tokens), local_array(streams)

    @inline
    def kernel(
        task: Task, output: Pointer, residual: Pointer, period: int, matrix: Pointer, x: Pointer, length: Pointer,
        rows: int, columns: int, expert_bytes: int, ids: Pointer, used: int, sharing: int, bands: int,
    ) -> None:  # fmt: skip
        tiles, tile_bytes = tile_count(rows), columns * slice_bytes // SLICE
        in_band, low, high = _subdivide(task, bands, tiles)
        run = (high - low + streams - 1) // streams
        pairs = length[0] * max(used, 1)
        for unit in share(in_band, (pairs + tokens - 1) // tokens * run):
            pair, tile = unit // run * tokens, low + unit % run
            expert, totals, starts = ids[pair] if used else 0, new_totals(splat(0.0)), new_starts(matrix)
            for stream in range(streams):  # past the last tile, that one stands in
                starts[stream] = matrix + expert * expert_bytes + min(tile + stream * run, high - 1) * tile_bytes
            apart = x_width(columns) if pair + 1 < pairs else 0  # and so does the last token
            tile_products(totals, starts, x + pair // sharing * x_width(columns), apart, columns)
            destination = _destination(output, residual, period, rows, expert, used)
            for stream in range(streams):
                for token in range(tokens):
                    if tile + stream * run < high and pair + token < pairs:
                        write(destination, pair + token, tile + stream * run, totals[stream * tokens + token])

    return kernel


def panel_kernel(unpack: Any, multiply: Any, slice_bytes: int, x_width: Any) -> Any:
    """Return a mat-mat kernel, for a function that `panel_multiplier` gave.

    `unpack(panel, weights, columns)` decodes a tile into scratch, once for all the tokens. Where a plain matrix has
    too few tiles for the threads, its tokens are cut into `chunks` too, and each of those unpacks every tile.
    """

    @inline
    def kernel(
        task: Task, output: Pointer, residual: Pointer, period: int, matrix: Pointer, x: Pointer, length: Pointer,
        rows: int, columns: int, expert_bytes: int, route: Pointer, experts: int, bands: int, chunks: int,
    ) -> None:  # fmt: skip
        tiles, tile_bytes = tile_count(rows), columns * slice_bytes // SLICE
        in_band, low, high = _subdivide(task, bands, tiles)
        in_chunk, first, stop = _subdivide(in_band, chunks, (length[0] + TOKEN_BLOCK - 1) // TOKEN_BLOCK)
        first, tokens, band = first * TOKEN_BLOCK, min(stop * TOKEN_BLOCK, length[0]) - first * TOKEN_BLOCK, high - low
        results, addend = output + first * rows, residual + (first * rows if period > 1 else 0)
        # All tiles lie on one line, each as long as it takes, and a task has those that start in its share of that.
        line = 0
        for expert in range(max(experts, 1)):
            line += band * _tile_cost(members_of(route, experts, expert, tokens))
        own, start = share(in_chunk, line), 0
        for expert in range(max(experts, 1)):
            members = members_of(route, experts, expert, tokens)
            cost, destination = _tile_cost(members), _destination(results, addend, period, rows, expert, experts)
            if cost and start < own.stop and start + band * cost > own.start:
                begin, end = max(0, -((start - own.start) // cost)), min(band, -((start - own.stop) // cost))
                for tile in range(low + begin, low + end):
                    weights = matrix + expert * expert_bytes + tile * tile_bytes
                    unpack(task.scratch, weights, columns)
                    operands = task.scratch, columns, x + first * x_width(columns), x_width(columns)
                    multiply(destination, tile, members, operands, weights + tile_bytes, slice_bytes)
            start += band * cost

    return kernel


@inline
def _tile_cost(members: Members) -> int:
    return members.total + TOKENS_TO_UNPACK if members.total else 0


def panel_multiplier(product: Callable[[int], Any], widest: int) -> Any:
    """Return a function that multiplies a panel by all the members, up to `widest` in one pass.

    `product(tokens)` gives `add(totals, panel, rows, index, columns)`, which adds one slice for so many rows of `x`.
    The first two passes also fetch the weights that are `coming`, so that reading overlaps with computing.
    """

    def one_pass(tokens: int) -> Any:
        add, new_array = product(tokens), local_array(tokens)

        @inline
        def run(
            destination: Destination, tile: int, members: Members, first: int, operands: Any, coming: Pointer, pace: int
        ) -> None:
            panel, columns, x, x_width = operands
            totals, rows = new_array(splat(0.0)), new_array(x)
            for token in range(tokens):  # past the last member, that one stands in
                rows[token] = x + place_of(members, min(first + token, members.total - 1), 0) * x_width
            for index in range(slice_count(columns)):
                offset = 0
                while offset < pace:
                    prefetch(coming + index * pace + offset)
                    offset += 64
                add(totals, panel, rows, index, columns)
            for token in range(min(tokens, members.total - first)):
                write(destination, place_of(members, first + token, 1), tile, totals[token])

        return run

    wide, narrow = one_pass(widest), one_pass(2)

    @inline
    def multiply(
        destination: Destination, tile: int, members: Members, operands: Any, coming: Pointer, slice_bytes: int
    ) -> None:
        first, unfetched = 0, slice_bytes
        while first < members.total:
            count = widest if members.total - first > widest // 2 else 2
            pace = slice_bytes // 2 if first == 0 and count < members.total else unfetched
            if count > 2:
                wide(destination, tile, members, first, operands, coming, pace)
            else:
                narrow(destination, tile, members, first, operands, coming, pace)
            first, unfetched, coming = first + count, unfetched - pace, coming + slice_count(operands[1]) * pace

    return multiply


@inline
def place_of(members: Members, member: int, side: int) -> int:
    """Return a member's row of x, or with a `side` of 1 its row of the output."""
    return members.places[2 * member + side] if members.is_routed else member


@inline
def members_of(route: Pointer, experts: int, expert: int, tokens: int) -> Members:
    """Return an expert's pairs. No experts mean a plain matrix, and that the route is not read."""
    start, stop = (route[expert], route[expert + 1]) if experts else (0, tokens)
    return Members(route + experts + 1 + 2 * start, stop - start, experts > 0)


@inline
def route(task: Task, output: Pointer, ids: Pointer, length: Pointer, used: int, sharing: int, experts: int) -> None:
    """Sort the pairs by expert, with a counting sort in one task. `sharing` pairs have the same row of x."""
    pairs, places = length[0] * used, output + experts + 1
    for expert in range(experts + 1):
        output[expert] = 0
    for pair in range(pairs):
        output[ids[pair]] += 1
    for expert in range(experts):
        output[expert + 1] += output[expert]
    for pair in range(pairs - 1, -1, -1):  # each end moves down to its start
        output[ids[pair]] -= 1
        places[2 * output[ids[pair]]] = pair // sharing
        places[2 * output[ids[pair]] + 1] = pair
