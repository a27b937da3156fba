"""Launches of the kernels that move or decode values."""

import torch

from kernels_cuda import layout
from kernels_cuda.grids import across, element_types, flat
from kernels_cuda.launches import RawKernel, RawLaunch

_MAX_THREADS_IN_A_ROW = 1 << 20


def copy_rows(
    target: torch.Tensor,
    length: torch.Tensor,
    source: torch.Tensor,
    indexes: torch.Tensor,
    addressing: tuple[int, int, int],
    *,
    scatters: bool,
) -> RawLaunch:
    """The indexes pick the source's rows, or with `scatters` the target's."""
    kernel = RawKernel("copy_rows", (*element_types(target, source), ("SCATTERS", int(scatters))))
    width = (source if scatters else target).numel() // indexes.numel()
    return across(
        kernel, indexes.numel(), min(width, _MAX_THREADS_IN_A_ROW), target, source, indexes, length, *addressing, width
    )


def decode(recipe: layout.Recipe, output: torch.Tensor, length: torch.Tensor, source: torch.Tensor) -> RawLaunch:
    count = source.numel() // layout.block_bytes(recipe) if recipe.codes else source.numel()
    return flat(RawKernel("decode", recipe=recipe), count, output, source, length, count // len(output))
