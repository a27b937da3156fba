"""ggml's ops, on any device. Make tensors with `constant`, combine them, and get the result with `compute`.

    w = ops.constant(blocks, "Q4_K")
    ops.compute(ops.mul_mat(w, ops.constant(x)), device="cuda")

Ops only describe work, and check their arguments at once. None changes its inputs.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gpullm import graph, quant
from gpullm.arguments import checked_int, from_dlpack, number_array
from gpullm.backends import MAX_THREADS, Devices
from gpullm.graph import MAX_AXES, Tensor
from gpullm.graph import ops as _graph_ops
from gpullm.graph.ops import *  # noqa: F403
from gpullm.graph.ops import checks, cont
from gpullm.graph.ops.views import type_name
from gpullm.runtime import Placement, Program

__all__ = ["Tensor", "compute", "compute_all", "constant"]
__all__ += _graph_ops.__all__

# ml_dtypes' names for the formats that NumPy has no type for.
_NARROW_TYPES = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}


def constant(array: Any, dtype: str | None = None) -> Tensor:
    """Return a tensor with a copy of the values of a NumPy array, any DLPack array, a list or a number.

    Integers become I32 and float64 becomes F32. With a `dtype`, a uint8 array is `[..., bytes per row]` in that
    format, as `gguf.quants` has them, and any other array is converted to it.
    """
    dtype = None if dtype is None else type_name("constant", dtype)
    values, stored = _host_array(array)
    if not values.size or values.ndim > MAX_AXES:
        raise ValueError(f"constant: a tensor has at most {MAX_AXES} axes, none empty, not {list(values.shape)}")
    if stored is None and dtype and values.dtype == np.uint8:
        stored = dtype
    elif stored is None:
        values = _in_kernel_type(values)
    leaf = graph.constant(np.array(values, order="C", ndmin=1), stored)
    if dtype not in (None, leaf.dtype):
        return constant(_converted(leaf, str(dtype)), dtype)
    return replace(leaf, options={"exceeds_float16": True}) if _exceeds_float16(leaf) else leaf


def compute(tensor: Tensor, *, device: str = "auto", threads: int | None = None) -> np.ndarray:
    """Return a tensor's values, computed on `"cpu"`, `"cuda"`, `"cuda:1"`, `"reference"` (NumPy) or `"auto"`.

    F32, F16 and I32 come back as they are, and BF16 as float32. Any other format comes back as its bytes, in the form
    that `constant` takes. What a GPU lacks runs on the CPU, with a warning.
    """
    return compute_all([tensor], device=device, threads=threads)[0]


def compute_all(tensors: Sequence[Tensor], *, device: str = "auto", threads: int | None = None) -> list[np.ndarray]:
    """Return the values of several tensors, as `compute` does. What they share is computed once."""
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"compute_all takes a list of tensors, not {type(tensors).__name__}")
    if not isinstance(device, str):
        raise TypeError(f"device must be a string, not {type(device).__name__}")
    outputs = [cont(checks.tensor("compute", tensor)) for tensor in tensors]
    with closing(Devices(device, threads=checked_int("threads", threads, 1, MAX_THREADS))) as devices:
        return Program(outputs, Placement(devices.chosen[0], cpu=devices.cpu)).run({})


def _host_array(array: Any) -> tuple[np.ndarray, str | None]:
    """Return the values, or the bytes and the format of values that NumPy has no type for."""
    if isinstance(array, Tensor):
        raise TypeError(f"constant takes an array, and {array} is a tensor already")
    values = number_array(array) if isinstance(array, list | tuple) else np.asarray(from_dlpack(array))
    if stored := _NARROW_TYPES.get(values.dtype.name):
        return np.ascontiguousarray(values).view(np.uint8), stored
    return values, None


def _in_kernel_type(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.astype(np.float16 if values.itemsize == 2 else np.float32, copy=False)
    if values.dtype.kind not in "iu":
        raise TypeError(f"constant takes floats or integers, not {values.dtype}")
    if not -(2**31) <= int(values.min()) <= int(values.max()) < 2**31:
        raise ValueError(f"constant: integers from {values.min()} to {values.max()} do not fit in I32")
    return values.astype(np.int32, copy=False)


def _exceeds_float16(leaf: Tensor) -> bool:
    """Return whether a row's largest value is too large or too small for a matmul that rounds its matrix to float16."""
    if leaf.dtype not in ("F32", "BF16") or len(leaf.shape) < 2:
        return False
    peaks, limits = np.abs(quant.decode(leaf.read(), leaf.dtype)).max(-1), np.finfo(np.float16)
    return bool(((peaks > limits.max) | ((peaks > 0) & (peaks < limits.smallest_normal))).any())


def _converted(leaf: Tensor, dtype: str) -> np.ndarray:
    """Return a constant's bytes in another type, converted by the reference's rules."""
    values = compute(_graph_ops.cpy(leaf, dtype), device="reference")
    return values if values.dtype == np.uint8 else quant.encode(values, dtype)
