"""Launches of the kernels that map, move, reduce or sort values."""

import numpy as np

from gpullm.backends import lowering
from gpullm.backends.cpu.operands import array, entry_size, length, repeating, row_layout, tasks
from gpullm.backends.protocol import Operand
from gpullm.graph.ops.indexing import row_addressing
from gpullm.quant import FORMATS
from kernels_cpu import sizes
from kernels_cpu.team import Arguments, Launch


def elementwise(threads: int, output: Operand, x: Operand, y: Operand | None = None, **numbers: float) -> Launch:
    node, operands = output.tensor, (output, x, y or x)
    axes, counts, strides = lowering.geometry(node.shape, [operand.tensor for operand in operands])
    geometry = np.concatenate([(axes, counts[-1]), counts, *strides], dtype=np.int64)
    # Integers are moved as the floats with the same bits.
    arrays = [operand.memory.view(np.float32) if node.dtype == "I32" else array(operand) for operand in operands]
    op = "to_floats" if (node.op, arrays[1].dtype) == ("cpy", np.int32) else node.op
    arguments = *arrays, length(output), geometry, *(*numbers.values(), 0.0, 0.0)[:2]
    return Launch("elementwise.apply", arguments, tasks(threads, node.size), (op,))


def decode(threads: int, output: Operand, source: Operand) -> Launch:
    node, recipe = output.tensor, FORMATS[source.tensor.dtype].recipe
    kernel = "copying.decode_blocks" if recipe.codes else "copying.decode_floats"
    arguments = array(output), source.memory, length(output), entry_size(output)
    return Launch(kernel, arguments, tasks(threads, node.size), (recipe,), 4 * sizes.LANES)


def indexed(
    scatters: bool, threads: int, output: Operand, source: Operand, indexes: Operand, batch_axes: int
) -> Launch:
    (table, rows), converts = (
        (output, source) if scatters else (source, output),
        output.tensor.dtype != source.tensor.dtype,
    )
    width = (rows.tensor.size if converts else rows.tensor.nbytes) // indexes.tensor.size
    pointers = (array(output), array(source)) if converts else (output.memory, source.memory)
    addressing = row_addressing(table.tensor, indexes.tensor, batch_axes)
    arguments: Arguments = *pointers, array(indexes), length(indexes), *addressing, width
    return Launch("copying.indexed", arguments, tasks(threads, rows.tensor.size), (scatters, converts))


def normalize(threads: int, output: Operand, x: Operand, weight: Operand | None = None, *, epsilon: float) -> Launch:
    arguments = array(output), array(x), *repeating(weight, x), *row_layout(x), epsilon
    return Launch("rows.normalize", arguments, tasks(threads, x.tensor.size), (output.tensor.definition.unfused,))


def soft_max(threads: int, output: Operand, x: Operand, mask: Operand | None = None, *, scale: float) -> Launch:
    arguments = array(output), array(x), *repeating(mask, x), *row_layout(x), scale
    return Launch("rows.soft_max", arguments, tasks(threads, x.tensor.size))


def mix_experts(
    threads: int, output: Operand, results: Operand, scores: Operand, ids: Operand, addend: Operand | None = None
) -> Launch:
    _, used, width = results.tensor.shape
    operands: Arguments = *map(array, (output, results, scores, ids)), *repeating(addend, scores)
    arguments, count = (
        (*operands, length(output), scores.tensor.width, used, width),
        tasks(threads, results.tensor.size),
    )
    return Launch("rows.mix_experts", arguments, count, scratch_bytes=4 * used)


def reduce(threads: int, output: Operand, x: Operand, **factor: float) -> Launch:
    arguments: Arguments = array(output), array(x), *row_layout(x), *factor.values()
    return Launch(f"rows.{output.tensor.op}", arguments, tasks(threads, x.tensor.size))


def sort(threads: int, output: Operand, x: Operand, *, descending: bool) -> Launch:
    count = output.tensor.width
    arguments = array(output), x.memory.view(np.int32), *row_layout(x), count, -1 if descending else 1
    return Launch("sorting.first_in_order", arguments, tasks(threads, 8 * x.tensor.size), scratch_bytes=8 * count)


def sample(threads: int, output: Operand, logits: Operand, *tables: Operand) -> Launch:
    rows, width = logits.tensor.shape
    arguments: Arguments = *map(array, (output, logits, *tables)), length(logits), width
    return Launch("sampling.sample", arguments, min(rows, 2 * threads), scratch_bytes=12 * width)
