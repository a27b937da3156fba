"""Launches of the attention kernels. `operands` are the keys, the values, the slot table and the spans."""

from typing import NamedTuple

import torch

from kernels_cuda import layout, tuning
from kernels_cuda.launches import C_TYPES, Argument, Defines, RawKernel, RawLaunch, TritonKernel, TritonLaunch
from kernels_cuda.rows import whole_warps

_SPLIT_THREADS = 128
_MOST_COLUMNS_IN_A_BUNDLE = 64  # for one lane, over all its heads; each takes two registers


class Scoring(NamedTuple):
    """How products of queries and keys become scores. Kernels are compiled without the parts that are absent."""

    scale: float
    softcap: float = 0.0
    sinks: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    @property
    def switches(self) -> tuple[tuple[str, int], ...]:
        present = {"CAPPED": self.softcap > 0, "SINKS": self.sinks is not None, "BIASED": self.bias is not None}
        return tuple((name, int(is_present)) for name, is_present in present.items())

    def arguments(self, stand_in: torch.Tensor) -> tuple[Argument, ...]:
        sinks, bias = (stand_in if x is None else x for x in (self.sinks, self.bias))
        return self.scale, self.softcap, sinks, bias, *bias.shape[1:]


def split_count(tokens: int, key_heads: int) -> int:
    """About two blocks for each multiprocessor of a large chip, even for one token. Many tokens need fewer splits.

    The merge has one lane for each split.
    """
    return min(32, -(-256 // key_heads), -(-256 // tokens))


def splits(
    recipe: layout.Recipe | None,
    scoring: Scoring,
    output: torch.Tensor,
    length: torch.Tensor,
    q: torch.Tensor,
    *operands: torch.Tensor,
) -> RawLaunch:
    """With a recipe, the keys and values are the bytes of that format."""
    (tokens, heads, size), key_heads = q.shape, operands[0].shape[1]
    most_heads = _MOST_COLUMNS_IN_A_BUNDLE // (8 if size <= 256 else 16)
    bundle = max(count for count in range(1, most_heads + 1) if heads // key_heads % count == 0)
    cache_type, is_quantized = ("CACHE", C_TYPES[operands[0].dtype]), ("QUANTIZED", int(recipe is not None))
    defines: Defines = (
        cache_type,
        is_quantized,
        ("SIZE", size),
        ("HEADS", bundle),
        ("THREADS", _SPLIT_THREADS),
        *scoring.switches,
    )
    grid = output.shape[2], heads // bundle, tokens
    arguments: tuple[Argument, ...] = output, q, *operands, length, heads, key_heads, *scoring.arguments(q)
    return RawLaunch(RawKernel("attention_splits", defines, recipe), grid, _SPLIT_THREADS, arguments)


def merge(output: torch.Tensor, length: torch.Tensor, parts: torch.Tensor) -> RawLaunch:
    tokens, heads, size = output.shape
    arguments = output, parts, parts.shape[2], length, heads, size
    return RawLaunch(RawKernel("attention_merge"), (tokens * heads,), whole_warps(size), arguments)


def many_tokens(
    chip: int,
    recipe: layout.Recipe | None,
    scoring: Scoring,
    output: torch.Tensor,
    length: torch.Tensor,
    q: torch.Tensor,
    *operands: torch.Tensor,
) -> TritonLaunch:
    (tokens, heads, size), keys = q.shape, operands[0]
    padded = max(16, 1 << (size - 1).bit_length())
    tile = tuning.attention_tile(chip, tokens, padded, keys.dtype == torch.float16, scoring.bias is not None)
    shape = ("HEADS", heads), ("KEY_HEADS", keys.shape[1]), ("SIZE", size), ("PADDED", padded)
    block_bytes = ("BLOCK_BYTES", layout.block_bytes(recipe) if recipe else 0)
    constants = (*shape, ("TOKENS", tile.tokens), ("KEYS", tile.other), block_bytes, *scoring.switches)
    kernel = TritonKernel("attention", constants, tile.warps, tile.stages, recipe, registers=255, reads_tiles=False)
    pointers = (operand.view(torch.int16) if operand.dtype == torch.bfloat16 else operand for operand in operands)
    arguments = output, q, *pointers, length, *scoring.arguments(q)
    return TritonLaunch(kernel, (heads, -(-tokens // tile.tokens)), arguments)
