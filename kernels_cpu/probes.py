"""Kernels that do nothing useful, as fast as the processor can. A benchmark holds the real ones against them."""

from typing import Any

from kernels_cpu.integers import multiply_add
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, instruction, local_array, prefetch, share
from kernels_cpu.simd import WORDS, splat
from kernels_cpu.sizes import LANES

_multiply_add = instruction(WORDS)(multiply_add)


@inline
def read(task: Task, output: Pointer, words: Pointer, vectors: int, streams: int, ahead: int) -> None:
    """Sum the words. A task walks so many streams side by side, and asks for the word that is so far ahead, if any."""
    total, length = splat(0), vectors // streams
    for index in share(task, length):
        for stream in range(streams):
            here = words + (stream * length + index) * LANES
            if ahead:
                prefetch(here + ahead)
            total += load(here, LANES)
    store(output + task.number * LANES, total, LANES)


def float_products(chains: int) -> Any:
    """Return the probe of float throughput. A round is one multiply-add in each lane of each chain."""
    return _chained(inline(lambda total, operand: total * operand + operand), as_floats, chains)


def integer_products(chains: int) -> Any:
    """Return the probe of int8 throughput. A round is four multiply-adds of bytes in each lane of each chain."""
    return _chained(inline(lambda total, operand: _multiply_add(total, total, operand)), as_words, chains)


def _chained(step: Any, as_elements: Any, chains: int) -> Any:
    """Return a kernel with independent totals in registers.

    Each feeds its own next step, so that none can leave the loop.
    """
    new_array = local_array(chains)

    @inline
    def kernel(task: Task, output: Pointer, operands: Pointer, rounds: int) -> None:
        operand = load(as_elements(operands), LANES)
        totals = new_array(operand)
        for chain in range(chains):  # chains that began alike would be compiled to one
            totals[chain] = load(as_elements(operands) + chain * LANES, LANES)
        for _ in range(rounds):
            for chain in range(chains):
                totals[chain] = step(totals[chain], operand)
        for chain in range(1, chains):
            totals[0] += totals[chain]
        store(as_elements(output) + task.number * LANES, totals[0], LANES)

    return kernel
