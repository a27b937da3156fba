"""Checkpoints whose matrices are FP8, with a scale for each block, for each row or for the whole matrix.

transformers' `fp8` method and compressed-tensors differ only in what they call things. Such a matrix is converted as
float32, since no GGUF format has these blocks.
"""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import ModelError
from gpullm.files.checkpoint import Checkpoint

Shape = tuple[int, ...]

FP8 = "F8_E4M3"
FP8_SCALES = r"(weight|_proj)_scale(_inv)?$|[._](input|activation|k|v)_scale$"
"""Those of a matrix are read with it. The others are for rounding activations, which a GGUF file does not ask for."""

_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def is_fp8(quantization: Mapping[str, Any]) -> bool:
    """Return whether config.json's `quantization_config` describes such a checkpoint."""
    method = quantization.get("quant_method")
    return method == "fp8" or (method, quantization.get("format")) == ("compressed-tensors", "float-quantized")


def dequantized(checkpoint: Checkpoint, name: str, quantization: Mapping[str, Any], *, transposed: bool) -> LazyTensor:
    """Return an FP8 matrix or stack of matrices, times its scales. Despite its name, a `scale_inv` multiplies too."""
    codes = LazyTensor.stored(checkpoint, name, transposed=transposed)
    codes.require(len(codes.shape) > 1, "a matrix")
    scales_name = f"{name}_scale" if f"{name}_scale" in checkpoint.shapes else f"{name}_scale_inv"
    checkpoint.require(scales_name, "F32", "F16", "BF16", "F8_E8M0")
    shape, stored_grid = checkpoint.shapes[name], checkpoint.shapes[scales_name]
    if not (blocks := _blocks(shape, stored_grid, quantization)):
        raise ModelError(f"{scales_name} has the shape {list(stored_grid)}, which suits no blocks of {list(shape)}")
    grid, (height, width) = blocks[0], blocks[1][::-1] if transposed else blocks[1]

    def read(rows: np.ndarray) -> np.ndarray:
        matrices, within = np.divmod(rows, codes.outputs)
        with checkpoint.reading(scales_name, 0, math.prod(stored_grid)) as stored:
            scales = stored.reshape(-1, *grid).swapaxes(1, 1 + transposed)
            factors = scales[matrices, within // height].astype(np.float32)
        return _VALUES[codes.read(rows).view(np.uint8)] * factors.repeat(width, axis=1)[:, : codes.shape[-1]]

    return LazyTensor(name, "F32", codes.shape, read)


def _blocks(shape: Shape, scales: Shape, quantization: Mapping[str, Any]) -> tuple[Shape, Shape] | None:
    """Return how many blocks lie down and across a matrix with scales of this shape, and the size of one."""
    *stack, rows, columns = shape
    declared = [group["weights"].get("block_structure") for group in quantization.get("config_groups", {}).values()]
    declared.append(quantization.get("weight_block_size", (128, 128)))
    for height, width in (*filter(None, declared), (1, columns), (rows, 1), (rows, columns)):
        grid = -(-rows // height), -(-columns // width)
        is_alike = len(scales) < len(shape) or scales[-2:] == grid  # axes of size 1 may be left out
        if is_alike and math.prod(scales) == math.prod([*stack, *grid]):
            return grid, (height, width)
    return None
