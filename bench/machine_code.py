"""Compiles a launch for a real chip, with no GPU, and finds faults in its machine code."""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from bench.disassembly import disassemble
from bench.sass import before_the_wait, hot_loop, wgmma_hazards
from gpullm.storage import kernel_cache
from kernels_cuda import tuning
from kernels_cuda.compiler import compile_raw, compile_triton
from kernels_cuda.launches import CublasLaunch, Launch, RawLaunch, TritonLaunch
from kernels_cuda.tuning import has_wgmma

BLOCK_PER_ROW_KERNELS = (
    "normalize",
    "soft_max",
    "reduce_rows",
    "sort",
    "select_best",
    "select_experts",
    "sample",
    "stage_halves",
    "route",
)
CHAIN_KERNELS = ("elementwise", "normalize")  # whose many variants all start alike, and are read only on request
HIDDEN_SETTINGS = (
    "BLOCK_BYTES",
    "VALUE_BLOCK_BYTES",
    "OPERANDS",
    "SLICES",
    "THREADS",
    "WGMMA",
    "SHARED_BYTES",
    "FACTORS",
)
ATTENTION_KERNELS = ("attention", "latent_attention")
HOT_FORMATS = ("Q4_0", "Q4_K", "Q6_K")
MAX_SPILL_BYTES = 32  # Except on sm_90, the assembler sometimes trades a few words for occupancy.


class StubDriver(NamedTuple):
    """The part of a driver that Triton needs to compile a launch, so that it takes the same path as on a GPU."""

    chip: int

    def get_current_device(self) -> int:
        """Return the chip as the device number, so that each chip counts as a device of its own."""
        return self.chip

    def get_current_stream(self, device: int) -> int:
        """Return the default stream."""
        return 0

    def get_current_target(self) -> GPUTarget:
        """Return the chip to compile for."""
        return GPUTarget("cuda", self.chip, 32)


class MachineCode(NamedTuple):
    """A compiled kernel's resource use and listings."""

    registers: int
    stack_bytes: int
    shared_bytes: int
    sass: str
    ptx: str


def machine_code(launch: Launch, chip: int, *, disassembles: bool) -> MachineCode:
    """Compile a launch. The disassembler is slow, so it runs only on request or for `wgmma`."""
    return _machine_codes([(launch, disassembles)], chip)[0]


def examine(launch: Launch, chip: int, *, disassembles: bool = False) -> tuple[MachineCode, list[str]]:
    """Return a launch's machine code and its faults."""
    return examine_all([launch], chip, disassembles=disassembles)[0]


def examine_all(
    launches: Sequence[Launch], chip: int, *, disassembles: bool = False
) -> list[tuple[MachineCode, list[str]]]:
    """Do what `examine` does for each launch, with one run of the disassembler."""
    codes = _machine_codes([(launch, disassembles or _is_read(launch, chip)) for launch in launches], chip)
    return [(code, list(faults(launch, chip, code))) for launch, code in zip(launches, codes, strict=True)]


def _machine_codes(wanted: Sequence[tuple[Launch, bool]], chip: int) -> list[MachineCode]:
    """Compile launches, each of which comes with whether to disassemble it."""
    codes, cubins = [], {}
    for at, (launch, disassembles) in enumerate(wanted):
        cubin, code = _compiled(launch, chip)
        codes.append(code)
        if disassembles or "wgmma.mma_async" in (launch.kernel.source if isinstance(launch, RawLaunch) else code.ptx):
            cubins[at] = cubin
    listings = dict(zip(cubins, disassemble(list(cubins.values()), chip), strict=True))
    return [code._replace(sass=listings.get(at, "")) for at, code in enumerate(codes)]


def _compiled(launch: Launch, chip: int) -> tuple[bytes, MachineCode]:
    """Return a launch's cubin, and all but its SASS."""
    folder = kernel_cache("cuda")
    if isinstance(launch, RawLaunch):
        cubin = compile_raw(launch.kernel, chip, folder).read_bytes()
        ptx, dynamic_bytes = "", launch.kernel.shared_bytes
    else:
        assert isinstance(launch, TritonLaunch), "`distinct` gives the kernels around a cuBLAS call"
        triton.runtime.driver.set_active(StubDriver(chip))
        compiled = compile_triton(launch, folder)
        cubin, ptx, dynamic_bytes = compiled.asm["cubin"], compiled.asm["ptx"], compiled.metadata.shared
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack, shared = (int(re.findall(rf"{name}:(\d+)", usage)[-1]) for name in ("REG", "STACK", "SHARED"))
    return cubin, MachineCode(registers, stack, dynamic_bytes or shared, "", ptx)


def _is_read(launch: Launch, chip: int) -> bool:
    """Return whether `faults` looks for anything in a launch's SASS, apart from `wgmma`."""
    if launch.kernel.is_dependent(chip) and launch.kernel.name not in CHAIN_KERNELS:
        return True
    if isinstance(launch, RawLaunch):
        return bool(wanted_instructions(launch, chip))
    recipe = launch.kernel.recipe
    return recipe is not None and launch.kernel.reads_tiles and recipe.name in HOT_FORMATS


def faults(launch: Launch, chip: int, code: MachineCode) -> Iterator[str]:
    """Yield each way in which a kernel exceeds its chip's limits, or was not compiled as it was written to be."""
    name = launch.kernel.name
    if code.shared_bytes > tuning.shared_memory_bytes(chip):
        yield "too much shared memory"
    threads = 1024 if name in BLOCK_PER_ROW_KERNELS else 256
    if isinstance(launch, RawLaunch) and code.registers * threads > 65536:
        yield "too many registers for its largest block"
    # A sine keeps an array for huge angles.
    has_sines = name == "rope_table" or re.search(r"op::(sin|cos)\(", label(launch))
    if code.stack_bytes > (0 if chip == 90 or name == "int8_matmul" else MAX_SPILL_BYTES) and not has_sines:
        yield f"{code.stack_bytes} bytes of stack"
    listing = code.sass if isinstance(launch, RawLaunch) else code.ptx
    yield from (f"no {instruction}" for instruction in wanted_instructions(launch, chip) if instruction not in listing)
    if hazards := wgmma_hazards(code.sass):
        yield f"{len(hazards)} instructions use the registers of a running wgmma"
    if launch.kernel.is_dependent(chip) and (early := before_the_wait(code.sass)):
        yield f"`{early[0]}` comes before the wait for the earlier kernel"
    loop = "\n".join(hot_loop(code.sass))
    if name == "int8_matmul" and "IMMA" not in loop:
        yield "no IMMA in its inner loop"
    if loop.count("WARPGROUP.DEPBAR.LE gsb0, 0x0") > (7 if name == "delta_scan" else 2):  # the most dots in a loop
        yield "a wait after each wgmma"
    if name not in ATTENTION_KERNELS and launch.kernel.recipe and launch.kernel.recipe.name in HOT_FORMATS:
        if re.search(r"\b(STS|STSM|SHFL)\b", loop):
            yield "decoded weights leave their registers"
        if re.search(r"\bLDG\b", loop):
            yield "weights are not fetched ahead"


def wanted_instructions(launch: Launch, chip: int) -> list[str]:
    """Return the instructions that a kernel must contain.

    They are SASS for a raw kernel, and PTX for Triton's, since the assembler has no choice about the tensor cores.
    """
    name, recipe = launch.kernel.name, launch.kernel.recipe
    if name == "int8_matmul":
        return ["LDG.E.128", "LDGSTS", "LDSM", "IMMA"]
    if isinstance(launch, RawLaunch):
        return ["LDG.E.128", *(["IDP.4A"] if recipe and recipe.codes else [])] if name == "mat_vec" else []
    if name == "expand":
        return ["st.global.v4"]
    if name == "delta_chunks":  # whose matrices may be too small for `wgmma`
        return ["mma"]
    return ["wgmma.mma_async" if uses_wgmma(launch, chip) else "mma.sync"]


def uses_wgmma(launch: TritonLaunch | CublasLaunch, chip: int) -> bool:
    """Return whether a launch should use `wgmma`. That needs 64 rows, which the smallest attention tile lacks."""
    return has_wgmma(chip) and (
        launch.kernel.name not in ATTENTION_KERNELS or dict(launch.kernel.constants)["ROWS"] >= 64
    )


def distinct(launches: Iterable[Launch]) -> Iterator[Launch]:
    """Yield the first launch of each kernel. Two with one label may differ in their warps or hidden settings."""
    seen: set[tuple[object, str]] = set()
    for whole in launches:
        for launch in (whole.expansion, whole.scaling) if isinstance(whole, CublasLaunch) else (whole,):
            if (key := (launch.kernel, label(launch))) not in seen:
                seen.add(key)
                yield launch


def label(launch: Launch) -> str:
    """Return a kernel's name with its format and main settings."""
    kernel = launch.kernel
    settings = launch.kernel.defines if isinstance(launch, RawLaunch) else launch.kernel.constants
    shown = [f"{name.lower()}={value}" for name, value in settings if value and name not in HIDDEN_SETTINGS]
    if kernel.name in ATTENTION_KERNELS:  # Triton also compiles them anew for each type of cache
        shown += dict.fromkeys(
            str(getattr(cache, "dtype", None)) for cache in launch.arguments[2 : 4 if kernel.name == "attention" else 3]
        )
    return " ".join([kernel.name, *([kernel.recipe.name] if kernel.recipe else []), *shown])
