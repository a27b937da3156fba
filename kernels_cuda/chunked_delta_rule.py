"""The launchers of the chunked gated delta rule, which takes the runs of over `longest` tokens on the tensor cores."""

from collections.abc import Sequence

import torch

from kernels_cuda.launches import TritonKernel, TritonLaunch
from kernels_cuda.recurrence import Walk
from kernels_cuda.tuning import Target

SIZES = 32, 64, 128
"""The head sizes. Half of a smaller head is too narrow for the tensor cores, and a larger one's state would spill."""

_MAX_COLUMNS, _WARP_COLUMNS = 64, 16  # of a state, in `delta_scan`
_PROGRAMS_PER_SM = 2


def chunks(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    runs: torch.Tensor,
    saves: torch.Tensor,
    run_count: torch.Tensor,
    *,
    group: int,
    longest: int,
) -> TritonLaunch:
    """Return the launch that solves each chunk. `inputs` are q, k, the decay and the rate.

    `outputs` are q and k in float16, the scores, the updates and the fades.
    """
    (tokens, kv_heads, _), chunk = inputs[0].shape, outputs[2].shape[2]
    kernel = TritonKernel("delta_chunks", _sizes(outputs, runs, group), 4, 1, registers=255)
    return TritonLaunch(kernel, (-(-tokens // chunk), kv_heads), (*outputs, *inputs, runs, saves, run_count, longest))


def scan(
    target: Target, output: torch.Tensor, walk: Walk, *inputs: torch.Tensor, group: int, longest: int, stages: int
) -> TritonLaunch:
    """Return the launch that carries the states through the chunks. `inputs` are what `chunks` gave, v and the rate."""
    _, heads, size = output.shape
    columns = min(size, _MAX_COLUMNS)
    constants = *_sizes(inputs, walk.runs, group), ("COLUMNS", columns)
    kernel = TritonKernel("delta_scan", constants, columns // _WARP_COLUMNS, stages, registers=255)
    shares = min(len(walk.runs), -(-_PROGRAMS_PER_SM * target.multiprocessors * columns // (heads * size)))
    return TritonLaunch(kernel, (size // columns, heads, shares), (output, *walk, *inputs, longest))


def _sizes(solved: Sequence[torch.Tensor], runs: torch.Tensor, group: int) -> tuple[tuple[str, int], ...]:
    (_, kv_heads, size), (_, heads, chunk) = solved[0].shape, solved[2].shape
    padded_runs = 1 << (len(runs) - 1).bit_length()
    shape = ("HEADS", heads), ("KV_HEADS", kv_heads), ("GROUP", group), ("SIZE", size)
    return *shape, ("CHUNK", chunk), ("RUNS", padded_runs)
