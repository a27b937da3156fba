"""Launches of the recurrent ops."""

from gpullm.backends.cpu.operands import array, length, tasks
from gpullm.backends.protocol import Operand
from kernels_cpu import sizes
from kernels_cpu.team import Arguments, Launch


def carry(threads: int, output: Operand, *operands: Operand) -> Launch:
    node, (*inputs, states, runs, saves) = output.tensor, operands
    heads, rows, columns = (1, *states.tensor.shape[1:])[-3:]
    walk: Arguments = *map(array, (output, states, runs, saves)), length(runs)
    if node.op == "ssm_conv":
        # Few tasks, so that each streams long rows.
        arguments, count = (*walk, columns, *map(array, inputs)), min(threads, tasks(threads, node.size * rows))
        return Launch("recurrence.ssm_conv", arguments, count, (rows + 1,), 4 * (columns + sizes.LANES), written=2)
    kv_heads = inputs[0].tensor.shape[1:2] if node.op == "gated_delta_net" else ()
    arguments, strip = (*walk, heads, rows, columns, *map(array, inputs), *kv_heads), sizes.strip_columns()
    count = min(tasks(threads, node.size * rows), heads * -(-columns // strip))
    return Launch(f"recurrence.{node.op}", arguments, count, (columns % strip > 0,), 4 * rows * strip, written=2)
