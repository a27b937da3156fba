"""Runs a Triton kernel under Triton's own interpreter, with each load and store checked."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from kernels_cuda.device import UnavailableError
from kernels_cuda.launches import LaunchError, TritonLaunch


def enable() -> None:
    """Triton decides between compiling and interpreting as it is imported, for its own library too."""
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    if not isinstance(tl.sum, InterpretedFunction):
        raise UnavailableError("Triton was imported before the simulator; set TRITON_INTERPRET=1 as well")


def run(launch: TritonLaunch, folder: Path) -> None:
    from triton.runtime.errors import InterpreterError
    from triton.runtime.interpreter import interpreter_builder as builder

    tensors = [argument for argument in launch.arguments if isinstance(argument, torch.Tensor)]
    extents = np.array([(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors], np.uint64)

    def checked(access: Callable[..., Any], mask_at: int, allowed: np.ndarray, what: str) -> Callable[..., Any]:
        def check(pointers: Any, *operands: Any) -> Any:
            size = pointers.get_element_ty().primitive_bitwidth // 8
            addresses = pointers.data[np.broadcast_to(operands[mask_at].data, pointers.data.shape)]
            if (addresses % size).any():
                raise LaunchError("a misaligned access")
            if (
                addresses.size
                and not ((allowed[:, 0] <= addresses.min()) & (addresses.max() + size <= allowed[:, 1])).any()
            ):
                raise LaunchError(f"{what} out of bounds")
            return access(pointers, *operands)

        return check

    function, options = launch.kernel.load(folder)
    loads = checked(builder.create_masked_load, 0, extents, "a read")
    stores = checked(builder.create_masked_store, 1, extents[:1], "a write")  # a kernel writes only its first argument
    try:
        with (
            mock.patch.multiple(builder, create_masked_load=loads, create_masked_store=stores),
            np.errstate(all="ignore"),
        ):
            function[launch.grid](*launch.arguments, **options)
    except InterpreterError as error:
        raise LaunchError(f"{launch.kernel.name}: {error}") from error
