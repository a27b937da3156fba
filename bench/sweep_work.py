"""The work that `bench.tune` times: single ops with the shapes of real models, the most valuable first."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bench.shapes import SHAPES
from bench.synthetic import dequantize, random_matrix
from gpullm import quant
from gpullm.backends import open_backend
from gpullm.engine.graphs import BUCKETS
from gpullm.graph import Tensor, constant, ops, placeholder
from gpullm.graph.ops.attention import attend
from gpullm.runtime import Placement, Program

_DISTINCT_ROWS = 67  # a prime, so that no two tiles are alike, and few, so that the right answer is quickly had
_USED_EXPERTS = 2


class Graph(NamedTuple):
    """The ops to time, and the values of their inputs."""

    outputs: list[Tensor]  # copies of one op that share no memory, and have the same result
    inputs: dict[Tensor, np.ndarray]


class Matmul(NamedTuple):
    """A matmul workload, which is routed if it has `experts`."""

    dtype: str
    tokens: int
    rows: int
    columns: int
    experts: int = 0
    times: int = 1  # how often a layer runs it. With 0 it is not timed, but must still compile well.

    @property
    def tolerance(self) -> float:
        """The largest relative error of a correct result."""
        return 1.5e-2 if self.tokens == 1 else 3e-3  # the activations become int8, or else float16

    @property
    def touched_bytes(self) -> int:
        """The bytes that one op reads and writes."""
        weights = quant.storage_bytes(self.dtype, (max(self.experts, 1) * self.rows, self.columns))
        return weights + 4 * self.tokens * (self.rows + self.columns)

    def graph(self, copies: int) -> Graph:
        """Build `copies` copies of the op."""
        distinct, x, chosen = self._operands()
        data, inputs = distinct[self._row_numbers()], Inputs(self.tokens)
        if self.experts:
            ids = inputs.add(chosen)
            outputs = [ops.mul_mat_id(constant(data, self.dtype), inputs.add(x), ids) for _ in range(copies)]
        else:
            outputs = [ops.mul_mat(constant(data[0], self.dtype), inputs.add(x)) for _ in range(copies)]
        return Graph(outputs, inputs.values)

    def expected(self) -> np.ndarray:
        """Compute the correct result with NumPy."""
        distinct, x, chosen = self._operands()
        outputs, row_numbers = x @ dequantize(distinct, self.dtype).T, self._row_numbers()[chosen]
        return np.take_along_axis(outputs, row_numbers.reshape(self.tokens, -1), axis=1)

    def _operands(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        shape = self.tokens, _USED_EXPERTS if self.experts else 1
        chosen = random.integers(max(self.experts, 1), size=shape, dtype=np.int32)
        x = random.standard_normal((self.tokens, self.columns), np.float32)
        return random_matrix(random, self.dtype, _DISTINCT_ROWS, self.columns), x, chosen

    def _row_numbers(self) -> np.ndarray:
        return np.arange(max(self.experts, 1) * self.rows).reshape(-1, self.rows) % _DISTINCT_ROWS


class Attention(NamedTuple):
    """A causal attention workload. Each sequence has `depth` tokens in its KV cache before its new ones."""

    dtype: str
    tokens: int
    depth: int
    sequences: int = 1
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    is_biased: bool = False
    times: int = 1

    @property
    def tolerance(self) -> float:
        """The largest relative error of a correct result."""
        return 3e-3

    @property
    def touched_bytes(self) -> int:
        """The bytes that one op reads and writes."""
        cache = quant.storage_bytes(self.dtype, (self._slots, self.kv_heads, self.size))
        return 2 * cache + 8 * self.sequences * self.tokens * self.heads * self.size

    def graph(self, copies: int) -> Graph:
        """Build `copies` copies of the op."""
        random, length = np.random.default_rng(0), self.depth + self.tokens
        inputs = Inputs(tokens := self.sequences * self.tokens)
        distinct = random_matrix(random, self.dtype, _DISTINCT_ROWS, self.size)
        keys, values = distinct[random.integers(_DISTINCT_ROWS, size=(2, self._slots, self.kv_heads))]
        q = random.standard_normal((tokens, self.heads, self.size), np.float32)
        starts = np.arange(0, self._slots, length, dtype=np.int32).repeat(self.tokens)
        stops = starts + np.tile(np.arange(self.depth + 1, length + 1, dtype=np.int32), self.sequences)
        table, spans = constant(np.arange(self._slots, dtype=np.int32)), inputs.add(np.stack([starts, stops], axis=1))
        bias = inputs.add(random.standard_normal((tokens, 1, length), np.float32)) if self.is_biased else None

        def attended() -> Tensor:
            operands = inputs.add(q), constant(keys, self.dtype), constant(values, self.dtype), table, spans
            return attend(*operands, scale=self.size**-0.5, bias=bias, is_decode_batch=self.sequences > 1)

        return Graph([attended() for _ in range(copies)], inputs.values)

    def expected(self) -> np.ndarray:
        """Compute the correct result on the reference back end."""
        outputs, inputs = self.graph(1)
        return Program(outputs, Placement(open_backend("reference"))).run(inputs)[0]

    @property
    def _slots(self) -> int:
        return self.sequences * (self.depth + self.tokens)


Work = Matmul | Attention


class Inputs:
    """The inputs of a graph, in the bucket that the engine would use, since that chooses the kernels."""

    def __init__(self, tokens: int) -> None:
        self._capacity, self._length = min(bucket for bucket in BUCKETS if bucket >= tokens), placeholder("I32", (1,))
        self.values: dict[Tensor, np.ndarray] = {self._length: np.array([tokens], np.int32)}

    def add(self, values: np.ndarray) -> Tensor:
        """Return a new per-token input that has these values."""
        dtype = "I32" if values.dtype == np.int32 else "F32"
        tensor = placeholder(dtype, (self._capacity, *values.shape[1:]), length=self._length)
        self.values[tensor] = values
        return tensor


def layer(shape_name: str, dtype: str, tokens: int) -> list[Matmul]:
    """Return the matmuls of one layer. For one token, Q, K and V are one launch, and so are gate and up."""
    shape = SHAPES[shape_name]
    hidden_size, kv_size, intermediate = shape.width, shape.width // shape.heads * shape.kv_heads, shape.feed_forward
    if tokens == 1:
        matrices = [
            (hidden_size + 2 * kv_size, hidden_size, 1),
            (hidden_size, hidden_size, 1),
            (2 * intermediate, hidden_size, 1),
        ]
    else:
        matrices = [(hidden_size, hidden_size, 2), (intermediate, hidden_size, 2), (kv_size, hidden_size, 2)]
    return [
        Matmul(dtype, tokens, rows, columns, times=times)
        for rows, columns, times in [*matrices, (hidden_size, intermediate, 1)]
    ]


def real_work() -> Iterator[Work]:
    """Yield the workloads by priority.

    A row of the tuning table is swept when its first workload comes up, and is timed on all workloads that use it.
    """
    yield from layer("llama-2-7b", "Q4_0", 1) + layer("llama-2-7b", "Q4_0", 512)
    yield from layer("llama-3-8b", "Q4_K", 32) + layer("llama-3-8b", "Q4_K", 1)
    yield from (Attention("F16", 1, 1024, sequences=32), Attention("F16", 1, 256, kv_heads=32))
    yield from (Attention("F16", 1, 4096), Attention("F16", 512, 0), Attention("F16", 512, 1024))
    yield from (Matmul("Q6_K", tokens, 4096, 14336) for tokens in (32, 1))
    yield from layer("llama-3-8b", "Q4_K", 512) + layer("llama-3-8b", "Q4_K", 8)
    yield from layer("llama-2-7b", "Q4_0", 32) + layer("llama-2-7b", "Q4_0", 8)
    yield from (Matmul("Q6_K", 512, 4096, 14336), Matmul("Q4_K", 64, 14336, 4096), Matmul("Q4_0", 64, 11008, 4096))
    yield from (Matmul(dtype, tokens, 14336, 4096) for dtype in ("Q8_0", "F16") for tokens in (1, 512))
    yield from (Matmul("Q4_K", tokens, 2048, 4096, experts=8) for tokens in (512, 32))
    yield from (Attention("F16", 512, 512, size=64), Attention("F16", 512, 512, heads=8, kv_heads=4, size=256))
    yield from (Attention("Q8_0", 512, 512), Attention("F16", 16, 1024), Attention("Q8_0", 16, 1024))
    yield from (Matmul(dtype, 100, 11008, 4096) for dtype in ("Q4_0", "Q4_K"))  # short prompts have the same bucket
    # These ask the most of registers and shared memory.
    yield from (Matmul("F32", tokens, 4096, 256, times=0) for tokens in (1, 8, 32, 512))
    for tokens in (16, 512):
        yield from (Attention("F32", tokens, 0, times=0), Attention("F16", tokens, 0, is_biased=True, times=0))
