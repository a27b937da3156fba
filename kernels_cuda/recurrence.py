"""The launcher of the recurrent ops."""

from collections.abc import Sequence

import torch

from kernels_cuda.launches import Argument, RawKernel, RawLaunch

_MAX_REACH = 16
_MAX_ROWS = 256  # beyond it, a state's columns do not fit in a warp's registers
_GROUPS = _BLOCK_COLUMNS = 16  # as in state_tile.cuh

_ENOUGH_BLOCKS = 2048  # to fill any chip. More would only be started for nothing when a step has few runs.
_SHORTEST_STRETCH, _MAX_STRETCHES = 16, 8


def fits(op: str, rows: int, columns: int) -> bool:
    """Return whether there is a kernel for states that end in these axes."""
    if op == "ssm_conv":
        return rows < _MAX_REACH
    return rows <= _MAX_ROWS and rows % _GROUPS == columns % _BLOCK_COLUMNS == 0


def launch(op: str, output: torch.Tensor, walk: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> RawLaunch:
    """Return the launch of a recurrent op.

    `walk` is the states, the runs, the slots to save to, and the run count.
    """
    states, runs, *_ = walk
    rows, width = states.shape[-2], output[0].numel()
    if op == "ssm_conv":
        kernel, blocks = RawKernel(op, (("REACH", rows + 1),)), -(-width // 32)
        warps = min(_MAX_STRETCHES, -(-len(output) // _SHORTEST_STRETCH))
    else:
        kernel, blocks, warps = RawKernel(op, (("SIZE", rows),)), width // _BLOCK_COLUMNS, 2
    kv_heads = inputs[0].shape[1:2] if op == "gated_delta_net" else ()
    arguments: tuple[Argument, ...] = output, *walk, output.shape[1], *inputs, *kv_heads
    return RawLaunch(kernel, (blocks, min(len(runs), -(-_ENOUGH_BLOCKS // blocks))), 32 * warps, arguments)
