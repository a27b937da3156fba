"""Launches of matrix products on the tensor cores, and of the kernels that prepare their activations."""

import math

import torch

from kernels_cuda import layout, printing, tuning
from kernels_cuda.launches import RawKernel, RawLaunch, TritonKernel, TritonLaunch
from kernels_cuda.layout import SLICE, Recipe
from kernels_cuda.matrix import Matrix
from kernels_cuda.rows import repeating, whole_warps

_STEP = 4 * SLICE  # the columns that mmq multiplies at a time
_SCALE_HALVES = 64  # room for a token's scale after its halves, which keeps the rows on cache lines


def has_wgmma(chip: int) -> bool:
    return chip == 90


def halves_width(columns: int) -> int:
    """The halves that `stage_halves` writes for a token."""
    return -(-columns // _STEP) * _STEP + _SCALE_HALVES


def stage_halves(output: torch.Tensor, length: torch.Tensor, x: torch.Tensor, *, wgmma: bool) -> RawLaunch:
    inner, columns, stride = math.prod(x.shape[1:-1]), x.shape[-1], output.shape[-1]
    kernel = RawKernel("stage_halves", (("TURN", 2 if wgmma else 4),))
    arguments = output, x, length, inner, columns, stride - _SCALE_HALVES, stride
    return RawLaunch(kernel, (len(x) * inner,), whole_warps(-(-columns // 8)), arguments)


def lookup_table(recipe: Recipe) -> list[int]:
    """The words that mmq takes as its `table`."""
    return [*range(4), *printing.gathered_table(recipe)]


def route_shape(pairs: int, experts: int) -> tuple[int, int]:
    """Of what `route` writes. A tile has room for an expert's fair share, and each expert may leave one part full."""
    capacity = min(128, max(16, 1 << (pairs // experts).bit_length()))
    return pairs // capacity + min(experts, pairs), 1 + capacity


def route(output: torch.Tensor, length: torch.Tensor, ids: torch.Tensor, *, experts: int) -> RawLaunch:
    arguments = output, ids, length, ids.shape[1], experts, len(output), output.shape[1] - 1
    return RawLaunch(RawKernel("route", (("MAX_EXPERTS", tuning.MAX_EXPERTS),)), (1,), 1024, arguments)


def mmq(
    chip: int,
    table: torch.Tensor,
    output: torch.Tensor,
    length: torch.Tensor,
    matrix: Matrix,
    x: torch.Tensor,
    *,
    residual: torch.Tensor | None = None,
    route: torch.Tensor | None = None,
) -> TritonLaunch:
    """`x` is what `stage_halves` gave, and `table` is the format's `lookup_table`, as int32."""
    recipe = matrix.recipe
    if route is None:
        use = tuning.choose(chip, "mmq", tokens=len(output), rows=matrix.rows, fetched=printing.fetched_bytes(recipe))
        schedule, token_tiles = (length, 1), -(-len(output) // use["tokens"])
    else:
        tokens = route.shape[1] - 1
        use = {**tuning.choose(chip, "routed_mmq", tokens=tokens), "tokens": tokens}
        schedule, token_tiles = (route, output.shape[1] // x.shape[1]), len(route)
    kernel = _kernel("mmq", chip, recipe, use, ("ROUTED", int(route is not None)))
    operands = matrix.tiles, table, x, *schedule, matrix.rows, matrix.blocks, x.shape[-1]
    grid = token_tiles, -(-matrix.rows // use["rows"])
    return TritonLaunch(kernel, grid, (output, *repeating(residual, output), *operands))


def _kernel(name: str, chip: int, recipe: Recipe, use: tuning.Settings, *more: tuple[str, int]) -> TritonKernel:
    """A row of a table serves many formats, so it has fewer stages for one whose slices would not fit."""
    weights, activations = use["rows"] * 4 * printing.fetched_bytes(recipe), use["tokens"] * _STEP * 2
    # Each stage but one has a buffer. `wgmma` still reads its activations during the next step, so they have one more.
    buffers = (tuning.shared_memory_bytes(chip) - activations * has_wgmma(chip)) // (weights + activations)
    sizes = ("BLOCK_BYTES", layout.block_bytes(recipe)), ("SLICES", len(recipe.values))
    constants = (*sizes, ("ROWS", use["rows"]), ("TOKENS", use["tokens"]), ("WGMMA", int(has_wgmma(chip))), *more)
    return TritonKernel(name, constants, use["warps"], min(use["stages"], buffers + 1), recipe)
