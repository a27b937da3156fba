"""Compiling for a real chip. Neither compiler needs a GPU or a driver."""

from pathlib import Path
from typing import Any

import torch

from kernels_cuda.launches import LaunchError, RawKernel, TritonLaunch, cached_file

_TRITON_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.uint8: "u8",
}


def compile_raw(kernel: RawKernel, chip: int, folder: Path) -> Path:
    """A cubin, from NVRTC. The source includes nothing, so CuPy's search for headers is not needed."""
    from cupy_backends.cuda.libs import nvrtc

    options = (f"--gpu-architecture=sm_{chip}", "--std=c++17")

    def make(path: Path) -> None:
        program = nvrtc.createProgram(kernel.source, f"{kernel.name}.cu", (), ())
        try:
            nvrtc.compileProgram(program, options)
            path.write_bytes(nvrtc.getCUBIN(program) + b"\0")  # CuPy drops the last byte, as it would from a string
        except nvrtc.NVRTCError as error:
            raise LaunchError(
                f"{kernel.name} does not compile for sm_{chip}: {nvrtc.getProgramLog(program)}"
            ) from error
        finally:
            nvrtc.destroyProgram(program)

    return cached_file(folder, kernel.name, repr((kernel.source, options, nvrtc.getVersion())), ".cubin", make)


def compile_triton(launch: TritonLaunch, chip: int, folder: Path) -> Any:
    """What a launch on that chip would compile, with integers and pointers specialised as Triton does there.

    This cannot run in a process whose Triton interprets.
    """
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function, constants = launch.kernel.load(folder)
    signature, attributes = dict.fromkeys(function.arg_names, "constexpr"), {}
    for index, (name, argument) in enumerate(zip(function.arg_names, launch.arguments, strict=False)):
        if isinstance(argument, torch.Tensor):
            signature[name], argument = f"*{_TRITON_TYPES[argument.dtype]}", argument.data_ptr()
        else:
            signature[name] = "fp32" if isinstance(argument, float) else "i32"
        if isinstance(argument, int) and argument % 16 == 0:
            attributes[index,] = [["tt.divisibility", 16]]
    options = {"num_warps": launch.kernel.warps, "num_stages": launch.kernel.stages}
    return triton.compile(ASTSource(function, signature, constants, attributes), GPUTarget("cuda", chip, 32), options)
