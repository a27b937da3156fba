"""Launches of the attention kernels. `operands` are the keys, the values, the slot table and the spans."""

import torch

from kernels_cuda import tuning
from kernels_cuda.launches import C_TYPES, Argument, RawKernel, RawLaunch, TritonKernel, TritonLaunch
from kernels_cuda.rows import whole_warps

_SPLIT_THREADS = 128
_MOST_HEADS_IN_A_BUNDLE = 8  # each takes 18 registers


def split_count(key_heads: int) -> int:
    """About two blocks for each multiprocessor of a large chip. The merge has one lane for each split."""
    return min(32, -(-256 // key_heads))


def splits(
    output: torch.Tensor, length: torch.Tensor, q: torch.Tensor, *operands: torch.Tensor, scale: float
) -> RawLaunch:
    (tokens, heads, size), key_heads = q.shape, operands[0].shape[1]
    bundle = max(count for count in range(1, _MOST_HEADS_IN_A_BUNDLE + 1) if heads // key_heads % count == 0)
    defines = ("CACHE", C_TYPES[operands[0].dtype]), ("SIZE", size), ("HEADS", bundle), ("THREADS", _SPLIT_THREADS)
    grid = output.shape[2], heads // bundle, tokens
    arguments: tuple[Argument, ...] = output, q, *operands, length, heads, key_heads, scale
    return RawLaunch(RawKernel("attention_splits", defines), grid, _SPLIT_THREADS, arguments)


def merge(output: torch.Tensor, length: torch.Tensor, parts: torch.Tensor) -> RawLaunch:
    tokens, heads, size = output.shape
    arguments = output, parts, parts.shape[2], length, heads, size
    return RawLaunch(RawKernel("attention_merge"), (tokens * heads,), whole_warps(size), arguments)


def many_tokens(
    chip: int, output: torch.Tensor, length: torch.Tensor, q: torch.Tensor, *operands: torch.Tensor, scale: float
) -> TritonLaunch:
    (tokens, heads, size), keys = q.shape, operands[0]
    padded = max(16, 1 << (size - 1).bit_length())
    tile = tuning.attention_tile(chip, tokens, padded, keys.dtype == torch.float16)
    shape = ("HEADS", heads), ("KEY_HEADS", keys.shape[1]), ("SIZE", size), ("PADDED", padded)
    constants = (*shape, ("TOKENS", tile.tokens), ("KEYS", tile.other))
    kernel = TritonKernel("attention", constants, tile.warps, tile.stages, registers=255)
    pointers = (operand.view(torch.int16) if operand.dtype == torch.bfloat16 else operand for operand in operands)
    return TritonLaunch(kernel, (heads, -(-tokens // tile.tokens)), (output, q, *pointers, length, scale))
