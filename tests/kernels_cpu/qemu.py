"""A stand-in for the thread team, which compiles each kernel for Arm and runs it under QEMU.

A launch travels in a file: its tasks, its scratch bytes, a bit for each argument that is an offset in the file, the
arguments, and then the arrays.
"""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from kernels_cpu.team import Team, _cell

QEMU, COMPILER = "qemu-aarch64", "aarch64-linux-gnu-gcc"
HEADER_BYTES = MARGIN = 4096


def run_kernels_under_qemu(cpu, object_code):
    """From now on, run `object_code(kernel)` on QEMU's processor of this name."""
    folder = tempfile.TemporaryDirectory()

    @functools.cache
    def program(kernel):
        path = Path(folder.name) / f"kernel{program.cache_info().currsize}"
        path.with_suffix(".o").write_bytes(object_code(kernel))
        sources = Path(__file__).with_name("qemu_driver.c"), path.with_suffix(".o")
        subprocess.run([COMPILER, "-static", "-o", path, *sources, "-lm"], check=True)
        return path

    def run(launch):
        arrays = {at: value for at, value in enumerate(launch.arguments) if isinstance(value, np.ndarray)}
        ends = np.cumsum([HEADER_BYTES, *(array.nbytes // 64 * 64 + MARGIN for array in arrays.values())]).tolist()
        starts, path = dict(zip(arrays, ends, strict=False)), Path(folder.name) / "launch"
        content = np.memmap(path, np.uint8, "w+", shape=ends[-1])
        cells = [starts.get(at) or _cell(value) for at, value in enumerate(launch.arguments)]
        header = [launch.tasks, launch.scratch_bytes, sum(1 << at for at in arrays), *cells]
        content.view(np.int64)[: len(header)] = header
        copies = [np.ndarray(array.shape, array.dtype, content, starts[at]) for at, array in arrays.items()]
        for copy, array in zip(copies, arrays.values(), strict=True):
            copy[...] = array
        subprocess.run([QEMU, "-cpu", cpu, program(launch.kernel), path], check=True)
        for copy, array in zip(copies[: launch.written], arrays.values(), strict=False):
            array[...] = copy

    Team.schedule = lambda team, launches, threads=None: lambda: list(map(run, launches))
