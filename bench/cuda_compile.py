"""Compile the CUDA kernels for real chips, with no GPU, and check their machine code.

    python -m bench.cuda_compile [--chips 80 89 90 120] [--formats Q4_0 Q6_K] [--sass FOLDER]

The kernels are those that the back end binds for a layer of Llama-3-8B's shapes, at every bucket. Each must fit its
chip's shared memory, keep to its registers, and use the instructions that it was written for.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from gpullm.backends.cuda import CudaBackend
from gpullm.engine.engine import BUCKETS
from gpullm.graph import Tensor, constant, ops, placeholder, state
from gpullm.quant import FLOAT_TYPES, FORMATS, storage_bytes
from gpullm.runtime import Placement, Program
from gpullm.storage import kernel_cache
from kernels_cuda import tuning
from kernels_cuda.compiler import compile_raw, compile_triton
from kernels_cuda.launches import Launch, RawLaunch

CHIPS = (80, 89, 90, 120)
SMALL_SPILL = 32  # bytes. On other chips than sm_90, the assembler sometimes trades a few words for occupancy.


class Recorder:
    """A device that only collects the launches that are bound on it."""

    description = "recorder"

    def __init__(self, chip: int) -> None:
        self.chip = chip
        self.launches: dict[str, Launch] = {}

    def free_bytes(self) -> int:
        return 1 << 40

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)

    @contextmanager
    def writing(self, buffer: torch.Tensor) -> Iterator[np.ndarray]:
        yield buffer.numpy()

    def read(self, buffer: torch.Tensor) -> np.ndarray:
        raise NotImplementedError("nothing runs on a recorder")

    def prepare(self, launch: Launch) -> Callable[[], None]:
        launch.check()
        self.launches[label(launch)] = launch
        return self.close

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        raise NotImplementedError("nothing runs on a recorder")

    def close(self) -> None:
        """Nothing is held."""


class PretendDriver(NamedTuple):
    """All that Triton asks of a driver to compile a launch, so that this takes the same path as on a GPU."""

    chip: int

    def get_current_device(self) -> int:
        return self.chip

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.chip, 32)


def every_op(tokens: int, formats: Sequence[str], head_sizes: Sequence[int]) -> Iterator[Tensor]:
    x, indexes = placeholder("F32", (tokens, 4096)), placeholder("I32", (tokens,))
    weight = constant(np.ones(4096, np.float32))
    yield from (ops.swiglu(x + x, x * x), ops.soft_max(x), ops.rms_norm(x, epsilon=1e-5) * weight)
    yield from (ops.get_rows(x, indexes), ops.set_rows(state("I32", (64,)), indexes, indexes))
    for dtype in formats:
        matrix = constant(np.zeros((128, storage_bytes(dtype, [4096])), np.uint8), dtype)
        yield from (ops.get_rows(matrix, indexes), ops.mul_mat(matrix, x))
    for size in head_sizes:
        q = ops.rope(placeholder("F32", (tokens, 32, size)), indexes, constant(np.ones(size // 2, np.float32)))
        for dtype in {"F16", *(dtype for dtype in formats if dtype in FLOAT_TYPES)}:
            cache = ops.set_rows(state(dtype, (64, 8, size)), placeholder("F32", (tokens, 8, size)), indexes)
            spans = placeholder("I32", (tokens, 2))
            yield from (ops.flash_attn_ext(q, cache, cache, indexes, spans, scale=1), ops.cpy(ops.cpy(x, dtype), "F32"))


class MachineCode(NamedTuple):
    registers: int
    stack_bytes: int
    shared_bytes: int
    sass: str


def machine_code(launch: Launch, chip: int) -> MachineCode:
    folder = kernel_cache("cuda")
    if isinstance(launch, RawLaunch):
        cubin, dynamic_bytes = compile_raw(launch.kernel, chip, folder).read_bytes(), 0
    else:
        compiled = compile_triton(launch, folder)
        cubin, dynamic_bytes = compiled.asm["cubin"], compiled.metadata.shared
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = subprocess.check_output([tools.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL)
    registers, stack, shared = (int(re.findall(rf"{name}:(\d+)", usage)[-1]) for name in ("REG", "STACK", "SHARED"))
    return MachineCode(registers, stack, dynamic_bytes or shared, sass)


def faults(launch: Launch, chip: int, code: MachineCode) -> Iterator[str]:
    name, recipe = launch.kernel.name, launch.kernel.recipe
    if code.shared_bytes > tuning.shared_memory_bytes(chip):
        yield "too much shared memory"
    threads = 1024 if name in ("rms_norm", "soft_max", "stage_halves") else 256
    if isinstance(launch, RawLaunch) and code.registers * threads > 65536:
        yield "too many registers for its largest block"
    # sincosf keeps an array for huge angles, and runs once a step.
    if code.stack_bytes > (0 if chip == 90 else SMALL_SPILL) and name != "rope_table":
        yield f"{code.stack_bytes} bytes of stack"
    wanted = {"mat_vec": ["LDG.E.128", *(["IDP.4A"] if recipe and recipe.codes else [])]}.get(name, [])
    if not isinstance(launch, RawLaunch):
        # wgmma needs 64 rows, which the smallest attention tile does not have.
        has_64_rows = name == "mmq" or dict(launch.kernel.constants)["TOKENS"] >= 64
        wanted = ["HGMMA" if chip == 90 and has_64_rows else "HMMA"]
    yield from (f"no {instruction}" for instruction in wanted if instruction not in code.sass)


def label(launch: Launch) -> str:
    kernel = launch.kernel
    settings = launch.kernel.defines if isinstance(launch, RawLaunch) else launch.kernel.constants
    shown = [f"{name.lower()}={value}" for name, value in settings if name not in ("BLOCK_BYTES", "SLICES", "THREADS")]
    if kernel.name == "attention":  # Triton also compiles it anew for each type of cache
        shown.append(str(getattr(launch.arguments[2], "dtype", None)))
    return " ".join([kernel.name, *([kernel.recipe.name] if kernel.recipe else []), *shown])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chips", nargs="+", type=int, default=CHIPS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--buckets", nargs="+", type=int, default=BUCKETS)
    parser.add_argument("--head-sizes", nargs="*", type=int, default=(64, 128, 256))
    parser.add_argument("--sass", type=Path, help="a folder to write each kernel's machine code to")
    arguments = parser.parse_args()

    count = failed = 0
    for chip in arguments.chips:
        recorder = Recorder(chip)
        triton.runtime.driver.set_active(PretendDriver(chip))
        placement = Placement(CudaBackend("recorder", recorder))
        for tokens in arguments.buckets:
            Program(list(every_op(tokens, arguments.formats, arguments.head_sizes)), placement)
        for launch in recorder.launches.values():
            code = machine_code(launch, chip)
            found = ", ".join(faults(launch, chip, code))
            count, failed = count + 1, failed + bool(found)
            usage = f"{code.registers:3} registers {code.stack_bytes:3} stack {code.shared_bytes:6} shared"
            print(f"sm_{chip:<3} {usage}  {label(launch)}{f'  FAILED: {found}' if found else ''}", flush=True)
            if arguments.sass:
                arguments.sass.mkdir(parents=True, exist_ok=True)
                (arguments.sass / f"sm_{chip} {label(launch)}.sass").write_text(code.sass)
    print(f"{count} kernels compiled with Triton {triton.__version__}, {failed} with faults")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
