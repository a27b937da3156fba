"""The compilation of CUDA C and Triton kernels for a real chip."""

from pathlib import Path
from typing import Any

from kernels_cuda.launches import LaunchError, RawKernel, TritonLaunch, cached_file


def compile_raw(kernel: RawKernel, chip: int, folder: Path) -> Path:
    """Return the path of a kernel's cubin.

    NVRTC needs no GPU, and the source includes nothing, so it needs no headers.
    """
    from cupy_backends.cuda.libs import nvrtc

    # Line information changes no code. It puts the PTX in the cubin, for profilers and for the stand-in driver.
    options = (f"--gpu-architecture=sm_{chip}", "--std=c++17", "--generate-line-info")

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


def compile_triton(launch: TritonLaunch, folder: Path) -> Any:
    """Compile a kernel for the device that Triton's driver calls current. The result stays in Triton's own caches."""
    function, options = launch.kernel.load(folder)
    return function.warmup(*launch.arguments, grid=launch.grid, **options)
