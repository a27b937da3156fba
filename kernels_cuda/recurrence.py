"""The launchers of the recurrent ops that take a run's tokens in turn."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernels_cuda.launches import Argument, Defines, RawKernel, RawLaunch
from kernels_cuda.tuning import Target

_MAX_REACH = 16
_MAX_ROWS = 256  # beyond it, a state's columns do not fit in a warp's registers
_GROUPS, _WARP_COLUMNS = 16, 8  # as in state_tile.cuh
_BLOCK_COLUMNS = 16
_MAX_NORMED_SIZE = 128  # beyond it, a head's state does not fit in a block's registers

_ENOUGH_WARPS = 32  # to fill a multiprocessor. More would only be started for nothing when a step has few runs.
_SHORTEST_STRETCH, _MAX_STRETCHES = 16, 8
_FUSED_STRETCH, _FUSED_WARPS, _MAX_FUSED_REACH = 8, 4, 4  # `delta_inputs` keeps a stretch in registers


class Walk(NamedTuple):
    """The states of a recurrent op, and the runs of tokens that start from them and save to them."""

    states: torch.Tensor
    runs: torch.Tensor
    saves: torch.Tensor
    run_count: torch.Tensor


class GatedNorm(NamedTuple):
    """The RMS norm of each head of the delta rule's result, and the SwiGLU after it."""

    weight: torch.Tensor
    gate: torch.Tensor
    epsilon: float


def fits(op: str, rows: int, columns: int) -> bool:
    """Return whether there is a kernel for states that end in these axes."""
    if op == "ssm_conv":
        return rows < _MAX_REACH
    return rows <= _MAX_ROWS and rows % _GROUPS == columns % _BLOCK_COLUMNS == 0


def fuses_inputs(size: int, reach: int) -> bool:
    """Return whether `delta_inputs` takes heads of this size and a convolution of this reach."""
    return size % 32 == 0 and reach <= _MAX_FUSED_REACH


def fuses_norm(size: int) -> bool:
    """Return whether `gated_delta_net` takes a `GatedNorm` for heads of this size."""
    return size % 32 == 0 and size <= _MAX_NORMED_SIZE


def convolution(target: Target, output: torch.Tensor, walk: Walk, x: torch.Tensor, taps: torch.Tensor) -> RawLaunch:
    """Return the launch of a causal convolution."""
    (tokens, channels), kernel = x.shape, RawKernel("ssm_conv", (("REACH", len(taps)),))
    blocks, warps = -(-channels // 32), min(_MAX_STRETCHES, -(-tokens // _SHORTEST_STRETCH))
    grid = blocks, _shares(target, len(walk.runs), blocks * warps)
    return RawLaunch(kernel, grid, 32 * warps, (output, *walk, channels, x, taps))


def scan(target: Target, op: str, output: torch.Tensor, walk: Walk, *inputs: torch.Tensor) -> RawLaunch:
    """Return the launch of Mamba's or RWKV's scan."""
    return _over_state_tiles(target, op, (), _BLOCK_COLUMNS, output, walk, inputs)


def ssd_scan(target: Target, output: torch.Tensor, walk: Walk, *inputs: torch.Tensor, groups: int) -> RawLaunch:
    """Return the launch of Mamba-2's scan."""
    return _over_state_tiles(target, "ssd_scan", (), _BLOCK_COLUMNS, output, walk, (output.shape[2], groups, *inputs))


def delta_inputs(
    target: Target, outputs: Sequence[torch.Tensor], walk: Walk, *inputs: torch.Tensor, epsilon: float
) -> RawLaunch:
    """Return the launch that makes q, k, v, the decay and the rate from a Gated DeltaNet's projections."""
    (tokens, heads, size), kv_heads = outputs[2].shape, outputs[0].shape[1]
    defines = ("SIZE", size), ("REACH", walk.states.shape[1] + 1), ("STRETCH", _FUSED_STRETCH)
    all_heads, later_stretches = 2 * kv_heads + heads, (tokens - 1) // _FUSED_STRETCH
    stretches = len(walk.runs) + later_stretches
    warps = min(stretches, _FUSED_WARPS)
    grid = all_heads, _shares(target, -(-stretches // warps), all_heads * warps)
    arguments: tuple[Argument, ...] = *outputs, *walk, *inputs, later_stretches, heads, kv_heads, epsilon
    return RawLaunch(RawKernel("delta_inputs", defines), grid, 32 * warps, arguments)


def gated_delta_net(
    target: Target,
    output: torch.Tensor,
    walk: Walk,
    *inputs: torch.Tensor,
    group: int,
    norm: GatedNorm | None = None,
    longest: int | None = None,
) -> RawLaunch:
    """Return the launch of the gated delta rule, for all runs or for those of up to `longest` tokens."""
    q = inputs[0]
    longest = len(q) if longest is None else longest
    arguments: tuple[Argument, ...] = *inputs, q.shape[1], group, longest, *(norm or GatedNorm(q, q, 0.0))
    defines, columns = (("NORMED", int(norm is not None)),), q.shape[2] if norm else _BLOCK_COLUMNS
    return _over_state_tiles(target, "gated_delta_net", defines, columns, output, walk, arguments)


def _over_state_tiles(
    target: Target,
    name: str,
    defines: Defines,
    block_columns: int,
    output: torch.Tensor,
    walk: Walk,
    arguments: Sequence[Argument],
) -> RawLaunch:
    blocks, warps = output[0].numel() // block_columns, block_columns // _WARP_COLUMNS
    kernel = RawKernel(name, (("SIZE", walk.states.shape[-2]), ("THREADS", 32 * warps), *defines))
    grid = blocks, _shares(target, len(walk.runs), blocks * warps)
    return RawLaunch(kernel, grid, 32 * warps, (output, *walk, output.shape[1], *arguments))


def _shares(target: Target, jobs: int, warps: int) -> int:
    """Return how many of these jobs a grid takes side by side, if each has so many warps."""
    return min(jobs, -(-_ENOUGH_WARPS * target.multiprocessors // warps))
