"""Compile the CUDA kernels for real chips, with no GPU, and check their machine code.

    python -m bench.cuda_compile [--chips 80 89 90 120] [--formats Q4_0 Q6_K] [--sass FOLDER]

The kernels are those that the back end binds for a layer of Llama-3-8B's shapes and for what other models add to
that, at every bucket, for sampling, and for every public op. Each must fit its chip's shared memory, keep to its
registers, and use the instructions that it was written for.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from bench.real_shapes import MODELS
from bench.recorder import bound_launches
from bench.support_table import examples, zeros
from gpullm.engine.graphs import BUCKETS
from gpullm.graph import Tensor, ops, placeholder, state
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.sampling import pick
from gpullm.quant import CACHE_TYPES, FORMATS
from gpullm.storage import kernel_cache
from kernels_cuda import tuning
from kernels_cuda.compiler import compile_raw, compile_triton
from kernels_cuda.launches import Launch, RawLaunch, TritonLaunch
from kernels_cuda.tensor_cores import has_wgmma

CHIPS = (80, 89, 90, 120)
ONE_BLOCK_TO_A_ROW = (
    "normalize",
    "soft_max",
    "reduce_rows",
    "sort",
    "select_best",
    "pick",
    "stage_halves",
    "route",
)
UNSHOWN = ("BLOCK_BYTES", "OPERANDS", "SLICES", "THREADS", "WGMMA")
HOT_FORMATS = ("Q4_0", "Q4_K", "Q6_K")
SMALL_SPILL = 32  # bytes. On other chips than sm_90, the assembler sometimes trades a few words for occupancy.


class PretendDriver(NamedTuple):
    """All that Triton asks of a driver to compile a launch, so that this takes the same path as on a GPU."""

    chip: int

    def get_current_device(self) -> int:
        return self.chip

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.chip, 32)


def products(tokens: int, formats: Sequence[str], expert_formats: Sequence[str]) -> Iterator[Tensor]:
    """Each has activations of its own, or they would be fused."""
    indexes, ids = placeholder("I32", (tokens,)), placeholder("I32", (tokens, 2))
    for dtype in formats:
        matrix, x = zeros(2048, 4096, dtype=dtype), placeholder("F32", (tokens, 4096))
        yield from (ops.get_rows(matrix, indexes), ops.mul_mat(matrix, x), ops.cpy(matrix, "F32"))
    for dtype in expert_formats:
        yield ops.mul_mat_id(zeros(8, 128, 4096, dtype=dtype), placeholder("F32", (tokens, 4096)), ids)


def expanded_product(chip: int, dtype: str) -> list[Launch]:
    """No table need choose it, but a sweep may."""
    table = tuning.table_of(chip)
    rows = [row._replace(use={**row.use, "expands": 1}) for row in table.rows["mmq"]]
    with tuning.trying(chip, replace(table, rows=table.rows | {"mmq": rows})):
        return bound_launches(chip, [ops.mul_mat(zeros(2048, 4096, dtype=dtype), placeholder("F32", (512, 4096)))])


def attention(tokens: int, cache_types: Sequence[str], head_sizes: Sequence[int]) -> Iterator[Tensor]:
    """For F16, also with every optional part."""
    indexes, spans = placeholder("I32", (tokens,)), placeholder("I32", (tokens, 2))
    for size, dtype in product(head_sizes, cache_types):
        q = placeholder("F32", (tokens, 32, size))
        cache = write_rows(state(dtype, (64, 8, size)), placeholder("F32", (tokens, 8, size)), indexes)
        yield attend(q, cache, cache, indexes, spans, scale=1)
        if dtype == "F16":
            bias = placeholder("F32", (tokens, 32, 64))
            yield attend(q, cache, cache, indexes, spans, scale=1, softcap=50, sinks=zeros(32), bias=bias)


class MachineCode(NamedTuple):
    registers: int
    stack_bytes: int
    shared_bytes: int
    sass: str
    ptx: str


def machine_code(launch: Launch, chip: int, *, disassembles: bool) -> MachineCode:
    """The disassembler takes half a second to start, so it runs only on request."""
    folder = kernel_cache("cuda")
    if isinstance(launch, RawLaunch):
        cubin, ptx, dynamic_bytes = compile_raw(launch.kernel, chip, folder).read_bytes(), "", 0
    else:
        triton.runtime.driver.set_active(PretendDriver(chip))
        compiled = compile_triton(launch, folder)
        cubin, ptx, dynamic_bytes = compiled.asm["cubin"], compiled.asm["ptx"], compiled.metadata.shared
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        command = [tools.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        sass = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL) if disassembles else ""
    registers, stack, shared = (int(re.findall(rf"{name}:(\d+)", usage)[-1]) for name in ("REG", "STACK", "SHARED"))
    return MachineCode(registers, stack, dynamic_bytes or shared, sass, ptx)


def hot_loop(sass: str) -> list[str]:
    """The instructions of the shortest loop that uses the tensor cores, if there is one."""
    instructions: list[str] = []
    labels, loops = {}, []
    for name, instruction in re.findall(r"^(\.L\w+):|/\*[0-9a-f]+\*/ +(.*?) *;", sass, re.MULTILINE):
        if name:
            labels[name] = len(instructions)
        elif (target := re.search(r"BRA.*(\.L\w+)", instruction)) and target[1] in labels:
            loops.append(instructions[labels[target[1]] :])
        else:
            instructions.append(instruction)
    return min((loop for loop in loops if any("MMA." in instruction for instruction in loop)), key=len, default=[])


def examine(launch: Launch, chip: int, *, disassembles: bool = False) -> tuple[MachineCode, list[str]]:
    """The code and its faults. Of Triton's kernels, only those that most time is spent in have their SASS read."""
    if isinstance(launch, RawLaunch):
        is_read = bool(wanted_instructions(launch, chip))
    elif launch.kernel.recipe:
        is_read = launch.kernel.reads_tiles and launch.kernel.recipe.name in HOT_FORMATS
    else:
        is_read = uses_wgmma(launch, chip)
    code = machine_code(launch, chip, disassembles=disassembles or is_read)
    return code, list(faults(launch, chip, code))


def faults(launch: Launch, chip: int, code: MachineCode) -> Iterator[str]:
    name = launch.kernel.name
    if code.shared_bytes > tuning.shared_memory_bytes(chip):
        yield "too much shared memory"
    threads = 1024 if name in ONE_BLOCK_TO_A_ROW else 256
    if isinstance(launch, RawLaunch) and code.registers * threads > 65536:
        yield "too many registers for its largest block"
    # A sine keeps an array for huge angles.
    has_sines = name == "rope_table" or re.search(r"op::(sin|cos)\(", label(launch))
    if code.stack_bytes > (0 if chip == 90 else SMALL_SPILL) and not has_sines:
        yield f"{code.stack_bytes} bytes of stack"
    listing = code.sass if isinstance(launch, RawLaunch) else code.ptx
    yield from (f"no {instruction}" for instruction in wanted_instructions(launch, chip) if instruction not in listing)
    loop = "\n".join(hot_loop(code.sass))
    if loop.count("WARPGROUP.DEPBAR.LE gsb0, 0x0") > 2:  # a loop has at most two dots
        yield "a wait after each wgmma"
    if name != "attention" and launch.kernel.recipe and launch.kernel.recipe.name in HOT_FORMATS:
        if re.search(r"\b(STS|STSM|SHFL)\b", loop):
            yield "decoded weights leave their registers"
        if re.search(r"\bLDG\b", loop):
            yield "weights are not fetched ahead"


def wanted_instructions(launch: Launch, chip: int) -> list[str]:
    """In SASS for a raw kernel. In PTX for Triton's, since the assembler has no choice about the tensor cores."""
    name, recipe = launch.kernel.name, launch.kernel.recipe
    if isinstance(launch, RawLaunch):
        return ["LDG.E.128", *(["IDP.4A"] if recipe and recipe.codes else [])] if name == "mat_vec" else []
    if name == "expand":
        return ["st.global.v4"]
    return ["wgmma.mma_async" if uses_wgmma(launch, chip) else "mma.sync"]


def uses_wgmma(launch: TritonLaunch, chip: int) -> bool:
    """It needs 64 rows, which the smallest attention tile does not have."""
    return has_wgmma(chip) and (launch.kernel.name != "attention" or dict(launch.kernel.constants)["TOKENS"] >= 64)


def distinct(launches: Sequence[Launch]) -> list[Launch]:
    return list({label(launch): launch for launch in launches}.values())


def label(launch: Launch) -> str:
    kernel = launch.kernel
    settings = launch.kernel.defines if isinstance(launch, RawLaunch) else launch.kernel.constants
    shown = [f"{name.lower()}={value}" for name, value in settings if value and name not in UNSHOWN]
    if kernel.name == "attention":  # Triton also compiles it anew for each type of cache
        shown.append(str(getattr(launch.arguments[2], "dtype", None)))
    return " ".join([kernel.name, *([kernel.recipe.name] if kernel.recipe else []), *shown])


def public_ops(chip: int, *, every_variant: bool) -> list[Launch]:
    launches = bound_launches(chip, list(map(ops.cont, examples().values())))
    if every_variant:
        return launches
    return list({launch.kernel.name: launch for launch in launches if isinstance(launch, RawLaunch)}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chips", nargs="+", type=int, default=CHIPS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--expert-formats", nargs="*", choices=FORMATS, help="by default, the same")
    parser.add_argument("--expanded-formats", nargs="*", choices=FORMATS, default=["Q4_0"])
    parser.add_argument("--cache-types", nargs="*", choices=CACHE_TYPES, default=CACHE_TYPES)
    parser.add_argument("--buckets", nargs="+", type=int, default=BUCKETS)
    parser.add_argument("--head-sizes", nargs="*", type=int, default=(64, 128, 256, 512))
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS), help="whose own parts to add")
    parser.add_argument(
        "--public-ops",
        choices=("all", "families", "none"),
        default="all",
        help="families: one variant of each raw kernel",
    )
    parser.add_argument("--sass", type=Path, help="a folder to write each kernel's machine code to")
    arguments = parser.parse_args()

    expert_formats = arguments.formats if arguments.expert_formats is None else arguments.expert_formats
    count = failed = 0
    for chip in arguments.chips:
        outputs = [pick(*(placeholder("F32", shape) for shape in ((1, 128256), (1, 7), (1, 4))))]
        for tokens in arguments.buckets:
            outputs += products(tokens, arguments.formats, expert_formats)
            outputs += attention(tokens, arguments.cache_types, arguments.head_sizes)
            outputs += (part(tokens) for model in arguments.models for part in MODELS[model])
        launches = bound_launches(chip, outputs)
        launches += (launch for dtype in arguments.expanded_formats for launch in expanded_product(chip, dtype))
        if arguments.public_ops != "none":
            launches = public_ops(chip, every_variant=arguments.public_ops == "all") + launches
        for launch in distinct(launches):
            code, found = examine(launch, chip, disassembles=bool(arguments.sass))
            count, failed = count + 1, failed + bool(found)
            usage = f"{code.registers:3} registers {code.stack_bytes:3} stack {code.shared_bytes:6} shared"
            remarks = [f"loop of {len(loop)}"] if (loop := hot_loop(code.sass)) else []
            remarks += [f"FAILED: {fault}" for fault in found]
            print(f"sm_{chip:<3} {usage}", label(launch), *remarks, sep="  ", flush=True)
            if arguments.sass:
                arguments.sass.mkdir(parents=True, exist_ok=True)
                (arguments.sass / f"sm_{chip} {label(launch)}.sass").write_text(code.sass)
    print(f"{count} kernels compiled with Triton {triton.__version__}, {failed} with faults")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
