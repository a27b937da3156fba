"""The launcher that quantizes float32 to blocks of 32 values."""

from collections.abc import Iterable
from typing import Any

import torch

from kernels_cuda.launches import Defines, RawKernel, RawLaunch

_WARP = 32  # and the values in a block


def encode(encoding: Any, output: torch.Tensor, length: torch.Tensor, x: torch.Tensor) -> RawLaunch:
    """Return the launch that quantizes `x`, with one warp for each block."""
    blocks, kernel = x.numel() // _WARP, RawKernel("encode", encoder_defines(encoding))
    return RawLaunch(kernel, (blocks,), _WARP, (output, x, length, blocks // len(x)))


def encoder_defines(encoding: Any) -> Defines:
    """Return the macros that describe a format to the encoder.

    `encoding` is an entry of `gpullm.quant.encodings`, for a format that is laid out as `encode.cuh` draws it.
    """
    levels = encoding.levels
    defines = {
        "ANCHOR": encoding.anchor.upper(),
        "BLOCK_BYTES": len(encoding.packing),
        "CODE_BITS": (len(levels) - 1).bit_length(),
        "TARGETS": _listed(second for _, second in encoding.targets),
    }
    if encoding.searches:
        defines |= {"LEVELS": _listed(levels)}
    else:
        defines |= {"LOWEST_LEVEL": levels[0], "HIGHEST_LEVEL": levels[-1], "FIRST_CODE": encoding.codes[0]}
        defines |= {"ROUNDING": _listed(encoding.rounding)}
    return tuple(defines.items())


def _listed(numbers: Iterable[float]) -> str:
    return ",".join(f"{number:.9g}" for number in numbers)  # nine digits give back any float32
