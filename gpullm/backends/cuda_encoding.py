"""Encoding on a GPU, which is for the formats that a cache may have."""

import torch

from gpullm.errors import UnsupportedError
from gpullm.quant import CACHE_TYPES
from gpullm.quant.encodings import ENCODINGS
from kernels_cuda import encoding
from kernels_cuda.launches import Launch

ENCODABLE = tuple(dtype for dtype in CACHE_TYPES if dtype in ENCODINGS)


def encode(dtype: str, output: torch.Tensor, length: torch.Tensor, x: torch.Tensor) -> Launch:
    """float32 `[entries, ..., values]` to uint8 `[entries, ..., bytes]`."""
    if dtype not in ENCODABLE:
        raise UnsupportedError(f"CUDA cannot encode {dtype}; the choices are {', '.join(ENCODABLE)}")
    return encoding.encode(ENCODINGS[dtype], output, length, x)
