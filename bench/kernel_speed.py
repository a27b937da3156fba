"""Time matmuls in each format, and attention with each KV cache type, on the CPU or a GPU.

    python -m bench.kernel_speed [--device cuda] [--formats Q4_0 Q4_K] [--tokens 1 8 512] [--caches F16 Q8_0]

A time is that of a whole op, so a matmul includes preparing its activations. Weights and KV caches come from memory:
the op cycles through more copies than any cache can hold. A percentage is of the device's peak, measured in this run.
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from bench.synthetic import random_chunks
from bench.turns import Timer
from gpullm import Error, quant
from gpullm.backends import Backend, is_gpu, open_backend
from gpullm.backends.discovery import simulated_gpus
from gpullm.benchmark import Ceilings, measure_ceilings
from gpullm.benchmark.ceilings import seconds
from gpullm.benchmark.profiling import blocking_runner
from gpullm.engine.graphs import BUCKETS
from gpullm.graph import Tensor, constant, ops, placeholder
from gpullm.graph.ops.attention import attend
from gpullm.runtime import Placement, Program

_MIN_ROUND_SECONDS = 0.01  # long compared with a GPU launch and the wait for it
_MAX_MEMORY_BOUND_TOKENS = 16  # beyond this, fewer copies do, and keep a round short


class Matmuls:
    """Times the matmul of one weight matrix with any number of tokens."""

    def __init__(self, backend: Backend, dtype: str, rows: int, columns: int) -> None:
        if columns % quant.block_values(dtype):
            raise ValueError(f"{columns} columns are not a multiple of {dtype}'s block size")
        data = _random_rows(dtype, rows, columns)
        self.bytes, self._placement = data.nbytes, Placement(backend)
        self._copies = [constant(data, dtype) for _ in range(copies_to_outgrow_caches(backend.name, data.nbytes))]

    def timer(self, tokens: int) -> Timer:
        """Return the timer of one matmul with `tokens` tokens."""
        matrices = self._copies[: math.ceil(len(self._copies) * min(1, _MAX_MEMORY_BOUND_TOKENS / tokens))]
        # Each has an input of its own, so that no back end can fuse the matmuls, or share a part of the work.
        xs, inputs = _activations(len(matrices), tokens, matrices[0].width)
        return _timer(list(map(ops.mul_mat, matrices, xs)), inputs, self._placement)


class Attention(NamedTuple):
    """A causal attention workload, with Llama-3-8B's heads by default. Each sequence has `depth` tokens cached."""

    tokens: int
    depth: int = 0
    sequences: int = 1
    heads: int = 32
    kv_heads: int = 8
    size: int = 128

    @property
    def operations(self) -> int:
        """The number of floating-point operations. A multiply-add counts as two."""
        pairs = self.tokens * self.depth + self.tokens * (self.tokens + 1) // 2
        return 4 * self.sequences * pairs * self.heads * self.size

    def cache_bytes(self, dtype: str) -> int:
        """Return the size of the keys and values in a KV cache of this type."""
        return 2 * quant.storage_bytes(dtype, (self.sequences * (self.depth + self.tokens), self.kv_heads, self.size))

    def timer(self, backend: Backend, dtype: str) -> Timer:
        """Return the timer of one attention op over a KV cache of this type."""
        length, is_decoding = self.depth + self.tokens, self.tokens == 1
        slots, tokens = self.sequences * length, self.sequences * self.tokens
        cache = _random_rows(dtype, slots * self.kv_heads, self.size).reshape(slots, self.kv_heads, -1)
        count = copies_to_outgrow_caches(backend.name, self.cache_bytes(dtype)) if is_decoding else 1
        queries, inputs = _activations(count, tokens, self.heads, self.size)
        spans = placeholder("I32", (queries[0].shape[0], 2), length=queries[0].length)
        places = [(start, start + at) for start in range(0, slots, length) for at in range(self.depth + 1, length + 1)]
        table = constant(np.arange(slots, dtype=np.int32))
        is_decode_batch = is_decoding and tokens > BUCKETS[1]
        outputs = [
            attend(
                q,
                constant(cache, dtype),
                constant(cache, dtype),
                table,
                spans,
                scale=self.size**-0.5,
                is_decode_batch=is_decode_batch,
            )
            for q in queries
        ]
        return _timer(outputs, inputs | {spans: np.array(places, np.int32)}, Placement(backend))


ATTENTIONS = {
    "Decode at 4,096": Attention(1, 4096),
    "32 sequences at 1,024": Attention(1, 1024, sequences=32),
    "Prefill of 512": Attention(512),
    "Prefill of 512 at 3,584": Attention(512, 3584),
}


def copies_to_outgrow_caches(device: str, size: int) -> int:
    """Return how many copies of `size` bytes are too large for the device's caches."""
    if device == "cpu":
        from gpullm.backends.cpu import probes as cpu

        return math.ceil(cpu.uncached_bytes() / size)
    from gpullm.backends.cuda import probes as cuda

    return math.ceil(cuda.uncached_bytes(device) / size)


def repeats_to_fill_a_round(once: float) -> int:
    """Return how often work that takes `once` seconds must repeat to be timed accurately."""
    return math.ceil(_MIN_ROUND_SECONDS / once)


def _random_rows(dtype: str, rows: int, columns: int) -> np.ndarray:
    return np.concatenate([*random_chunks(np.random.default_rng(0), dtype, rows * columns, 1.0)]).reshape(rows, -1)


def _activations(count: int, tokens: int, *row: int) -> tuple[list[Tensor], dict[Tensor, np.ndarray]]:
    """Return `count` inputs and their values, in the bucket that the engine would use, which chooses the kernels."""
    length, capacity = placeholder("I32", (1,)), next((bucket for bucket in BUCKETS if bucket >= tokens), tokens)
    tensors = [placeholder("F32", (capacity, *row), length=length) for _ in range(count)]
    values = np.random.default_rng(0).standard_normal((tokens, *row), np.float32)
    return tensors, {length: np.array([tokens], np.int32), **dict.fromkeys(tensors, values)}


def _timer(outputs: Sequence[Tensor], inputs: Mapping[Tensor, np.ndarray], placement: Placement) -> Timer:
    program = Program(outputs, placement)
    program.run(inputs, fetched=[0] * len(outputs))
    ((backend, _, _),), (calls,) = program.segments, program.calls
    run = blocking_runner(backend, calls)
    if (repeats := repeats_to_fill_a_round(seconds(run))) > 1:
        run = blocking_runner(backend, calls * repeats)
    return lambda: seconds(run) / repeats / len(outputs)


def matmul_rows(backend: Backend, ceilings: Ceilings, arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Yield the header and the rows of the matmul table."""
    yield ["Format", *("Mat-vec, GB/s" if count == 1 else f"{count} tokens, GOP/s" for count in arguments.tokens)]
    for dtype in arguments.formats:
        matmuls, cells = Matmuls(backend, dtype, arguments.rows, arguments.columns), [dtype]
        limit = ceilings.integer_operations if quant.FORMATS[dtype].recipe.codes else ceilings.float_operations
        for count in arguments.tokens:
            operations = 2 * count * arguments.rows * arguments.columns
            amount, ceiling = (matmuls.bytes, ceilings.bytes) if count == 1 else (operations, limit)
            cells.append(_cell(matmuls.timer(count), amount, ceiling, arguments.rounds))
        yield cells


def attention_rows(backend: Backend, ceilings: Ceilings, arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Yield the header and the rows of the attention table."""
    yield ["Cache", *(f"{name}, {'GB/s' if work.tokens == 1 else 'GOP/s'}" for name, work in ATTENTIONS.items())]
    for dtype in arguments.caches:
        cells = [dtype]
        for work in ATTENTIONS.values():
            reading, computing = (work.cache_bytes(dtype), ceilings.bytes), (work.operations, ceilings.float_operations)
            amount, ceiling = reading if work.tokens == 1 else computing
            cells.append(_cell(work.timer(backend, dtype), amount, ceiling, arguments.rounds))
        yield cells


def _cell(timer: Timer, amount: int, ceiling: float, rounds: int) -> str:
    rate = amount / statistics.median(timer() for _ in range(rounds))
    return f"{rate / 1e9:,.1f} ({rate / ceiling:.0%})"


def _report(backend: Backend, arguments: argparse.Namespace) -> None:
    ceilings = measure_ceilings(backend.name, arguments.threads)
    limits = ", ".join(f"{rate / 1e9:,.1f} G {name.replace('_', ' ')}" for name, rate in ceilings._asdict().items())
    print(f"{backend.name}, measured in a second: {limits}")
    print(f"Medians of {arguments.rounds}. Matrices are {arguments.rows} x {arguments.columns}.")
    if is_gpu(backend) and simulated_gpus():
        print("The GPU is SIMULATED, so these figures mean nothing.")
    for table in [matmul_rows] * bool(arguments.formats) + [attention_rows] * bool(arguments.caches):
        print()
        for number, cells in enumerate(table(backend, ceilings, arguments)):
            print(f"| {' | '.join(cells)} |" + ("" if number else "\n|" + " --- |" * len(cells)), flush=True)


def positive(text: str) -> int:
    """Parse a command-line integer that must be at least 1."""
    if (number := int(text)) < 1:
        raise ValueError
    return number


def main() -> None:
    """Print the matmul and attention tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="The device: cpu, cuda or cuda:N.")
    parser.add_argument("--threads", type=positive)
    parser.add_argument(
        "--formats", nargs="*", choices=quant.FORMATS, default=list(quant.FORMATS), help="Give none to skip matmuls."
    )
    parser.add_argument(
        "--caches", nargs="*", choices=quant.CACHE_TYPES, default=["F16", "Q8_0"], help="Give none to skip attention."
    )
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 4, 8, 32, 512])
    parser.add_argument("--rows", type=positive, default=14336)
    parser.add_argument("--columns", type=positive, default=4096)
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    if arguments.device == "reference":
        parser.error("the reference has no kernels")
    try:
        with closing(open_backend(arguments.device, threads=arguments.threads)) as backend:
            _report(backend, arguments)
    except (Error, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
