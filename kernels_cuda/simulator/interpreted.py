"""The simulation of Triton kernels, under Triton's own interpreter, with each load and store checked."""

import dataclasses
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kernels_cuda.device import UnavailableError
from kernels_cuda.launches import LaunchError, TritonLaunch

Extent = tuple[int, int]  # the addresses at which a tensor starts and stops


def enable() -> None:
    """Make Triton interpret its kernels.

    Triton decides between compiling and interpreting as it is imported, for its own library too.
    """
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    if not isinstance(tl.sum, InterpretedFunction):
        raise UnavailableError("Triton was imported before the simulator; set TRITON_INTERPRET=1 as well")


def run(launch: TritonLaunch, folder: Path) -> None:
    """Interpret a launch, and raise a `LaunchError` for an access that is misaligned or out of bounds."""
    from triton.runtime.errors import InterpreterError

    builder = _builder()
    tensors = [argument for argument in launch.arguments if isinstance(argument, torch.Tensor)]
    extents = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]

    def checked(access: Callable[..., Any], mask_at: int, allowed: list[Extent], what: str) -> Callable[..., Any]:
        def check(pointers: Any, *operands: Any) -> Any:
            size = pointers.get_element_ty().primitive_bitwidth // 8
            if (addresses := pointers.data[operands[mask_at].data != 0]).size:
                if np.bitwise_or.reduce(addresses) % size:
                    raise LaunchError("a misaligned access")
                first, end = int(addresses.min()), int(addresses.max()) + size
                if not any(start <= first and end <= stop for start, stop in allowed):
                    raise LaunchError(f"{what} out of bounds")
            return access(pointers, *operands)

        return check

    function, options = launch.kernel.load(folder)
    # A kernel writes only its first argument, unless its module names several first ones in `WRITTEN`.
    written = len(function.fn.__globals__.get("WRITTEN", ["output"]))
    builder.create_masked_load = checked(builder.create_masked_load, 0, extents, "a read")
    builder.create_masked_store = checked(builder.create_masked_store, 1, extents[:written], "a write")
    try:
        with np.errstate(all="ignore"):
            function[launch.grid](*launch.arguments, **options)
    except InterpreterError as error:
        raise LaunchError(f"{launch.kernel.name}: {error}") from error
    finally:
        del builder.create_masked_load, builder.create_masked_store


@cache
def _builder() -> Any:
    """Return the interpreter's builder, after making the interpreter exact and quick for the rest of the process."""
    from triton.runtime import interpreter

    from kernels_cuda.simulator.tracing import traced

    builder = interpreter.interpreter_builder
    builder.create_dot = _dot
    # Triton would repeat each integer operation in 64 bits, for an assertion that the interpreter then drops.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_attr = lambda owner, name, builtin, _, scope: scope.set_attr(owner, name, traced(builtin))
    interpreter._patch_lang = _once_for_each_module(interpreter._patch_lang, interpreter._LangPatchScope())
    interpreter._get_np_dtype = _once_for_each_type(interpreter._get_np_dtype)
    return builder


def _dot(left: Any, right: Any, sums: Any, *options: Any) -> Any:
    """Return a dot that is rounded only once, so that no sum depends on the shape of its tile, as on the tensor cores.

    The interpreter's own is NumPy's in float32, which picks its order of sums by the shape.
    """
    exact = np.matmul(left.data, right.data, dtype=np.float64) + sums.data
    return type(sums)(exact.astype(sums.data.dtype), sums.dtype.scalar)


def _once_for_each_module(patch_language: Callable[[Any], Any], nothing_to_undo: Any) -> Callable[[Any], Any]:
    """Make Triton's patches last. At each call of a function, it would search its whole language for what to patch."""
    patched: set[str] = set()

    def patch(function: Any) -> Any:
        if function.__module__ not in patched:
            patch_language(function)
            patched.add(function.__module__)
        return nothing_to_undo

    return patch


def _once_for_each_type(numpy_type: Callable[[Any], np.dtype]) -> Callable[[Any], np.dtype]:
    """Cache the NumPy type of each of Triton's by name, since not all of them can be hashed."""
    known: dict[str, np.dtype] = {}
    return lambda kind: known[kind.name] if kind.name in known else known.setdefault(kind.name, numpy_type(kind))
