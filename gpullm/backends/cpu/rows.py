"""The CPU's launchers for the kernels that map, move, reduce, sort or scan values."""

import numpy as np

from gpullm.backends import lowering
from gpullm.backends.cpu.operands import FEW_THREADS, array, entry_size, length, repeating, row_layout, tasks
from gpullm.backends.protocol import Operand
from gpullm.graph.ops.indexing import row_addressing
from gpullm.quant import FORMATS
from kernels_cpu import sizes
from kernels_cpu.team import Arguments, Launch


def elementwise(threads: int, output: Operand, x: Operand, y: Operand | None = None, **numbers: float) -> Launch:
    """Return the launch of one element-wise op or copy, on operands with any strides."""
    node, operands = output.tensor, (output, x, y or x)
    axes, counts, strides = lowering.geometry(node.shape, [operand.tensor for operand in operands])
    geometry = np.concatenate([(axes, counts[-1]), counts, *strides], dtype=np.int64)
    # Integers are moved as the floats with the same bits.
    arrays = [operand.memory.view(np.float32) if node.dtype == "I32" else array(operand) for operand in operands]
    op = "to_floats" if (node.op, arrays[1].dtype) == ("cpy", np.int32) else node.op
    first, second = *numbers.values(), *[0.0] * (2 - len(numbers))  # the kernel has room for no more
    arguments = *arrays, length(output), geometry, first, second
    return Launch("elementwise.apply", arguments, tasks(threads, node.size), (op,))


def decode(threads: int, output: Operand, source: Operand) -> Launch:
    """Return the launch that dequantizes a tensor that is not repacked."""
    node, recipe = output.tensor, FORMATS[source.tensor.dtype].recipe
    kernel = "copying.decode_blocks" if recipe.codes else "copying.decode_floats"
    arguments = array(output), source.memory, length(output), entry_size(output)
    return Launch(kernel, arguments, tasks(threads, node.size), (recipe,), 4 * sizes.LANES)


def indexed(
    scatters: bool, threads: int, output: Operand, source: Operand, indexes: Operand, batch_axes: int
) -> Launch:
    """Return the launch that gathers rows by index, or with `scatters` writes them."""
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
    """Return the launch of a norm, with the multiplication by its weight if that was fused."""
    arguments = array(output), array(x), *repeating(weight, x), *row_layout(x), epsilon
    return Launch("rows.normalize", arguments, tasks(threads, x.tensor.size), (output.tensor.definition.unfused,))


def soft_max(threads: int, output: Operand, x: Operand, mask: Operand | None = None, *, scale: float) -> Launch:
    """Return the launch of a softmax of each row, whose mask's rows repeat."""
    arguments = array(output), array(x), *repeating(mask, x), *row_layout(x), scale
    return Launch("rows.soft_max", arguments, tasks(threads, x.tensor.size))


def hadamard(threads: int, output: Operand, x: Operand, signs: Operand, *, block_size: int) -> Launch:
    """Return the launch of a Walsh-Hadamard transform."""
    arguments: Arguments = *map(array, (output, x, signs)), *row_layout(x), block_size
    return Launch("hadamard.transform", arguments, tasks(threads, x.tensor.size))


def relative_bias(threads: int, output: Operand, x: Operand, *others: Operand) -> Launch:
    """Return the launch that computes attention's bias by distance."""
    arguments: Arguments = *map(array, (output, x, *others)), *row_layout(x), output.tensor.width
    return Launch("rows.relative_bias", arguments, tasks(threads, output.tensor.size))


def depth_attention(
    threads: int, output: Operand, x: Operand, blocks: Operand, query: Operand, *, epsilon: float
) -> Launch:
    """Return the launch of attention over each token's own earlier states."""
    arguments: Arguments = *map(array, (output, x, blocks, query)), *row_layout(blocks), epsilon
    count, scratch_bytes = min(x.tensor.rows, tasks(threads, blocks.tensor.size)), 8 * (blocks.tensor.shape[1] + 1)
    return Launch("rows.depth_attention", arguments, count, scratch_bytes=scratch_bytes)


def streams(threads: int, output: Operand, x: Operand, *others: Operand) -> Launch:
    """Return the launch of `mix_streams` or `add_to_streams`."""
    arguments: Arguments = *map(array, (output, x, *others)), *row_layout(x)
    return Launch(f"streams.{output.tensor.op}", arguments, tasks(threads, x.tensor.size))


def reduce(threads: int, output: Operand, x: Operand, **factor: float) -> Launch:
    """Return the launch of `sum_rows` or `max_rows`."""
    arguments: Arguments = array(output), array(x), *row_layout(x), *factor.values()
    return Launch(f"rows.{output.tensor.op}", arguments, tasks(threads, x.tensor.size))


def sort(threads: int, output: Operand, x: Operand, *, descending: bool) -> Launch:
    """Return the launch that finds as many of each row's sorted indexes as the output has room for."""
    count = output.tensor.width
    arguments = array(output), x.memory.view(np.int32), *row_layout(x), count, -1 if descending else 1
    return Launch("sorting.first_in_order", arguments, tasks(threads, 8 * x.tensor.size), scratch_bytes=8 * count)


def sample(threads: int, output: Operand, logits: Operand, *tables: Operand) -> list[Launch]:
    """Return the launch that samples a token from each row of logits, or two if the rows would leave threads idle."""
    rows, width = logits.tensor.shape
    is_split, prepared = threads > max(FEW_THREADS, 8 * rows), width + -(-width // sizes.LOGIT_BLOCK)
    shared = np.empty(rows * prepared * is_split, np.float32)
    arguments: Arguments = array(output), shared, *map(array, (logits, *tables)), length(logits), width
    stages = {sizes.PREPARE | sizes.DRAW: min(rows, 2 * threads)}
    if is_split:
        stages = {sizes.PREPARE: min(threads, tasks(threads, rows * width)), sizes.DRAW: rows}
    return [
        Launch("sampling.sample", (*arguments, stage), count, scratch_bytes=8 * width + 4 * prepared, written=2)
        for stage, count in stages.items()
    ]


def recurrent(threads: int, output: Operand, *operands: Operand, **options: int) -> Launch:
    """Return the launch of a recurrent op, which writes both its output and its states."""
    node, (*inputs, states, runs, saves) = output.tensor, operands
    heads, rows, columns = (1, *states.tensor.shape[1:])[-3:]
    walk: Arguments = *map(array, (output, states, runs, saves)), length(runs)
    if node.op == "ssm_conv":
        # Few tasks, so that each streams long rows.
        arguments, count = (*walk, columns, *map(array, inputs)), min(threads, tasks(threads, node.size * rows))
        return Launch("recurrence.ssm_conv", arguments, count, (rows + 1,), 4 * (columns + sizes.LANES), written=2)
    kv_heads = inputs[0].tensor.shape[1:2] if node.op == "gated_delta_net" else ()
    arguments = *walk, heads, rows, columns, *map(array, inputs), *kv_heads, *options.values()
    strip = sizes.strip_columns()
    count = min(tasks(threads, node.size * rows), heads * -(-columns // strip))
    return Launch(f"recurrence.{node.op}", arguments, count, (columns % strip > 0,), 4 * rows * strip, written=2)
