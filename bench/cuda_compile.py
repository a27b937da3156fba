"""Compile the CUDA kernels for real chips, with no GPU, and check their machine code.

    python -m bench.cuda_compile [--chips 80 89 90 120] [--formats Q4_0 Q6_K] [--sass FOLDER]

The kernels are those that the back end binds for a layer of Llama-3-8B's shapes and for what other models add to
that, at every bucket, for sampling, and for every public op. Each must fit its chip's shared memory, keep to its
registers, use the instructions that it was written for, and leave the registers of a running `wgmma` alone.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path

import triton

from bench.machine_code import HOT_FORMATS, MachineCode, distinct, examine_all, label
from bench.op_examples import examples, zeros
from bench.real_shapes import MODELS
from bench.recorder import Recorder, bound_launches
from bench.sass import hot_loop
from gpullm.backends.cuda import CudaBackend
from gpullm.backends.protocol import ExpertMoves
from gpullm.engine.graphs import BUCKETS
from gpullm.graph import Tensor, ops, placeholder, state
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.sampling import SETTINGS, sample
from gpullm.quant import CACHE_TYPES, FORMATS, block_values
from kernels_cuda import tuning
from kernels_cuda.launches import Launch, RawLaunch

CHIPS = (80, 89, 90, 120)
METHODS = ("int8", "float16")

_BATCH = 24  # launches that are disassembled together


def matmuls(tokens: int, formats: Sequence[str], expert_formats: Sequence[str]) -> Iterator[Tensor]:
    """Yield each format's matmul, lookup and dequantization. No two share activations, or they would be fused."""
    indexes, ids = placeholder("I32", (tokens,)), placeholder("I32", (tokens, 2))
    for dtype in formats:
        matrix, x = zeros(2048, 4096, dtype=dtype), placeholder("F32", (tokens, 4096))
        yield from (ops.get_rows(matrix, indexes), ops.mul_mat(matrix, x), ops.cpy(matrix, "F32"))
    for dtype in expert_formats:
        yield ops.mul_mat_id(zeros(8, 128, 4096, dtype=dtype), placeholder("F32", (tokens, 4096)), ids)


def fused(tokens: int, formats: Sequence[str]) -> Iterator[Tensor]:
    """Yield a gated pair of matmuls in each of the hot formats, and Q, K and V as Q4_K_M mixes them."""
    for dtype in (dtype for dtype in formats if dtype in HOT_FORMATS):
        x = placeholder("F32", (tokens, 256))
        yield ops.swiglu(*(ops.mul_mat(zeros(14336, 256, dtype=dtype), x) for _ in range(2)))
    if "Q4_K" in formats:
        x = placeholder("F32", (tokens, 2048))
        for rows, dtype in (4096, "Q4_K"), (1024, "Q4_K"), (1024, "Q6_K"):
            yield ops.mul_mat(zeros(rows, 2048, dtype=dtype), x)


def as_if_tuned(method: str, tokens: int) -> dict[tuning.Query, tuning.Settings]:
    """Return tuning results that give this method every matmul of several tokens whose format has integer codes."""
    coded = [dtype for dtype in FORMATS if FORMATS[dtype].recipe.codes and tokens > 1]
    return {
        tuning.Query("matmul", (("coded", 1), ("format", dtype), ("routed", is_routed), ("tokens", tokens))): {
            "method": method
        }
        for dtype, is_routed in product(coded, (False, True))
    }


def expanded_matmul(chip: int, dtype: str) -> list[Launch]:
    """Return the launch of a matmul by cuBLAS, which the tuner may choose on any chip."""
    facts: dict[str, int | str] = {"coded": block_values(dtype) > 1, "format": dtype, "routed": False, "tokens": 512}
    output = ops.mul_mat(zeros(2048, 4096, dtype=dtype), placeholder("F32", (512, 4096)))
    return bound_launches(chip, [output], tuned={tuning.Query("matmul", tuple(facts.items())): {"method": "cublas"}})


def attention(tokens: int, cache_types: Sequence[str], head_sizes: Sequence[int]) -> Iterator[Tensor]:
    """Yield attention for each head size and KV cache type.

    F16 also comes with a soft cap, sinks and a bias, and Q8_0 also with values in F16.
    """
    indexes, spans = placeholder("I32", (tokens,)), placeholder("I32", (tokens, 2))
    for size, dtype in product(head_sizes, cache_types):
        q = placeholder("F32", (tokens, 32, size))
        cache = write_rows(state(dtype, (64, 8, size)), placeholder("F32", (tokens, 8, size)), indexes)
        yield attend(q, cache, cache, indexes, spans, scale=1)
        if dtype == "F16":
            bias = placeholder("F32", (tokens, 32, 64))
            yield attend(q, cache, cache, indexes, spans, scale=1, softcap=50, sinks=zeros(32), bias=bias)
        if dtype == "Q8_0":
            values = write_rows(state("F16", cache.shape), placeholder("F32", (tokens, 8, size)), indexes)
            yield attend(q, cache, values, indexes, spans, scale=1)


def public_ops(chip: int, *, every_variant: bool) -> list[Launch]:
    """Return the launches of all public ops, or without `every_variant` one launch of each raw kernel."""
    bound = bound_launches(chip, list(map(ops.cont, examples().values())))
    if every_variant:
        return bound
    return list({launch.kernel.name: launch for launch in bound if isinstance(launch, RawLaunch)}.values())


def offloaded_experts(chip: int) -> Iterator[Launch]:
    """Yield the launches of the kernels that only an expert cache has."""
    gpu = CudaBackend("recorder", recorder := Recorder(chip))
    stack = zeros(2, 16, 32, dtype="Q8_0")
    gpu.expert_mover(stack, gpu.buffer_type, ExpertMoves(*map(recorder.allocate, [*[stack.nbytes] * 3, 12])))
    yield from recorder.launches
    hits, places = placeholder("F32", (1, 8, 2048)), placeholder("I32", (1, 8))
    yield from bound_launches(chip, [Tensor("merge_experts", "F32", hits.shape, (hits, places, hits))])


def launches(chip: int, arguments: argparse.Namespace) -> Iterator[Launch]:
    """Yield the launches to compile. They are bound lazily, since each bucket's hold gigabytes of weights."""
    expert_formats = arguments.formats if arguments.expert_formats is None else arguments.expert_formats
    for tokens in sorted(arguments.buckets, reverse=True):
        for model in arguments.models:
            yield from bound_launches(chip, [part(tokens) for part in MODELS[model]])
        for method in arguments.methods:
            outputs = list(matmuls(tokens, arguments.formats, expert_formats))
            yield from bound_launches(chip, outputs, tuned=as_if_tuned(method, tokens))
        if "int8" in arguments.methods and tokens > 1:
            yield from bound_launches(chip, list(fused(tokens, arguments.formats)), tuned=as_if_tuned("int8", tokens))
        if outputs := list(attention(tokens, arguments.cache_types, arguments.head_sizes)):
            yield from bound_launches(chip, outputs)
    for dtype in arguments.expanded_formats:
        yield from expanded_matmul(chip, dtype)
    logits, settings, adjustments = (placeholder("F32", (1, width)) for width in (128256, len(SETTINGS), 4))
    yield from bound_launches(chip, [sample(logits, settings, adjustments, placeholder("I32", (1, 128256 // 32)))])
    if arguments.public_ops != "none":
        yield from offloaded_experts(chip)
        yield from public_ops(chip, every_variant=arguments.public_ops == "all")


def examined(
    launches: Iterator[Launch], chip: int, disassembles: bool
) -> Iterator[tuple[Launch, tuple[MachineCode, list[str]]]]:
    """Yield each launch with its machine code and its faults."""
    while batch := list(islice(launches, _BATCH)):
        yield from zip(batch, examine_all(batch, chip, disassembles=disassembles), strict=True)


def main() -> None:
    """Compile each distinct kernel, print its resource use, and exit with 1 if any has a fault."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chips", nargs="+", type=int, default=CHIPS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--expert-formats", nargs="*", choices=FORMATS, help="The default is --formats.")
    parser.add_argument("--expanded-formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="For quantized matmuls.")
    parser.add_argument("--cache-types", nargs="*", choices=CACHE_TYPES, default=CACHE_TYPES)
    parser.add_argument("--buckets", nargs="+", type=int, default=(*BUCKETS, 2048))
    parser.add_argument("--head-sizes", nargs="*", type=int, default=(64, 128, 256, 512))
    parser.add_argument(
        "--models", nargs="*", choices=MODELS, default=list(MODELS), help="Also compile these models' ops."
    )
    parser.add_argument(
        "--public-ops",
        choices=("all", "families", "none"),
        default="all",
        help="Which kernels of the public ops to compile. `families` means one variant of each raw kernel.",
    )
    parser.add_argument("--sass", type=Path, help="A folder to write each kernel's machine code to.")
    arguments = parser.parse_args()

    count = failed = 0
    for chip in arguments.chips:
        for launch, (code, found) in examined(distinct(launches(chip, arguments)), chip, bool(arguments.sass)):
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
