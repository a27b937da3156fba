"""Kernels that do nothing useful, as fast as the processor can. A benchmark holds the real ones against them."""

from typing import Any

from numba import types
from numba.core import cgutils

from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, inline, instruction, pick, prefetch, share, unrolled
from kernels_cpu.simd import Floats, Shorts, Words, splat, sum_shorts, unsigned_products, zero_shorts
from kernels_cpu.sizes import LANES


@inline
def read(task: Task, output: Pointer, words: Pointer, vectors: int, streams: int, ahead: int) -> None:
    """Sum the words. A task walks so many streams side by side, and asks for the word that is so far ahead in each."""
    total, length = splat(0), vectors // streams
    for index in share(task, length):
        for stream in range(streams):
            here = words + (stream * length + index) * LANES
            prefetch(here + ahead)
            total += load(here, LANES)
    store(output + task.number * LANES, total, LANES)


@inline
def _float_step(total: Floats, operand: Floats) -> Floats:
    return total * operand + operand


@inline
def _integer_step(total: Shorts, operand: Words) -> Shorts:
    return total + unsigned_products(total, operand)


def float_products(chains: int) -> Any:
    """A round is one multiply-add in each lane of each chain."""
    run = _chained(_float_step, chains)

    @inline
    def kernel(task: Task, output: Pointer, operands: Pointer, rounds: int) -> None:
        store(as_floats(output) + task.number * LANES, run(splat(0.0), as_floats(operands), rounds), LANES)

    return kernel


def integer_products(chains: int) -> Any:
    """A round is four multiply-adds of bytes in each lane of each chain."""
    run = _chained(_integer_step, chains)

    @inline
    def kernel(task: Task, output: Pointer, operands: Pointer, rounds: int) -> None:
        store(output + task.number * LANES, sum_shorts(run(zero_shorts(), operands, rounds)), LANES)

    return kernel


def _chained(step: Any, chains: int) -> Any:
    """Independent totals in registers, each of which feeds its own next step, so that none can leave the loop."""

    @instruction(lambda vector: types.UniTuple(vector, chains))
    def copies(builder: Any, vector: Any) -> Any:
        return cgutils.pack_array(builder, [vector] * chains)

    @inline
    def advance(totals: Any, operand: Any, chain: int) -> Any:
        return totals[1:] + (step(totals[0], operand),)  # noqa: RUF005

    @inline
    def begin(totals: Any, operands: Pointer, chain: int) -> Any:
        # Chains that began alike would be compiled to one.
        return advance(totals, load(operands + chain * LANES, LANES), chain)

    @inline
    def gather(total: Any, totals: Any, chain: int) -> Any:
        return total + pick(totals, chain)

    begin_all, advance_all, gather_all = (unrolled(part, chains) for part in (begin, advance, gather))

    @inline
    def run(start: Any, operands: Pointer, rounds: int) -> Any:
        totals, operand = begin_all(copies(start), operands), load(operands, LANES)
        for _ in range(rounds):
            totals = advance_all(totals, operand)
        return gather_all(start, totals)

    return run
