"""Baselines in plain torch, replayed as CUDA graphs on a GPU. With the simulator, the same code runs on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from bench.kernel_speed import Attention, copies_to_outgrow_caches, repeats_to_fill_a_round
from bench.shapes import Shape
from bench.turns import Timer
from gpullm.backends.cuda.probes import torch_device
from gpullm.benchmark import Workload
from gpullm.benchmark.ceilings import seconds

DEVICE = "cuda:0"

_INT4_GROUP = 32  # the weights that share a scale, as in Q4_0
_INT4_INNER_TILES = 8


class Llama:
    """A Llama with random bfloat16 weights, a fused QKV matrix and a fused gate-up matrix."""

    def __init__(self, shape: Shape, sequences: int, context: int) -> None:
        self._shape, self._head_size = shape, shape.width // shape.heads
        hidden_size, kv_size = shape.width, self._head_size * shape.kv_heads
        self.embedding, self.output = _random(shape.vocabulary, hidden_size), _matrix(shape.vocabulary, hidden_size)
        sizes = (
            (hidden_size + 2 * kv_size, hidden_size),
            (hidden_size, hidden_size),
            (2 * shape.feed_forward, hidden_size),
            (hidden_size, shape.feed_forward),
        )
        self.layers = [[_matrix(*size) for size in sizes] for _ in range(shape.layers)]
        self._norm = torch.ones_like(self.output[0])
        self._caches = _random(shape.layers, 2, sequences, shape.kv_heads, context, self._head_size)
        frequencies = 10000.0 ** -(torch.arange(0, self._head_size, 2) / self._head_size)
        angles = torch.outer(torch.arange(context).float(), frequencies)
        self._rotations = torch.polar(torch.ones_like(angles), angles).to(self.output.device)

    def logits(self, tokens: torch.Tensor, start: int) -> torch.Tensor:
        """Return the last logits of each row of `[sequences, count]` tokens: a whole prefill, or one decode step."""
        shape, count = self._shape, tokens.shape[1]
        x, new = functional.embedding(tokens, self.embedding), slice(start, start + count)
        for (qkv, attention_output, gate_up, down), (keys, values) in zip(self.layers, self._caches, strict=True):
            heads = functional.linear(self._normalized(x), qkv).unflatten(-1, (-1, self._head_size)).transpose(1, 2)
            qk, v = heads.split([shape.heads + shape.kv_heads, shape.kv_heads], dim=1)
            pairs = torch.view_as_complex(qk.float().unflatten(-1, (-1, 2))) * self._rotations[new]
            q, k = torch.view_as_real(pairs).flatten(-2).to(x.dtype).split([shape.heads, shape.kv_heads], dim=1)
            keys[:, :, new], values[:, :, new] = k, v
            attended = _attend(q, keys[:, :, : new.stop], values[:, :, : new.stop])
            x = x + functional.linear(attended.transpose(1, 2).flatten(2), attention_output)
            gate, up = functional.linear(self._normalized(x), gate_up).chunk(2, dim=-1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(self._normalized(x[:, -1]), self.output)

    def _normalized(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self._norm.shape, self._norm, eps=1e-5)


def llama(shape: Shape, workload: Workload) -> Timer:
    """Return the timer of a workload on `Llama`.

    A CUDA graph's shapes are fixed, so every step of a decode repeats the middle one, which needs no mask.
    """
    steps = workload.tokens // workload.prompt
    start = workload.depth + steps // 2
    model = Llama(shape, workload.sequences, start + workload.prompt)
    tokens = torch.randint(shape.vocabulary, (workload.sequences, workload.prompt), device=model.output.device)
    run = _replaying(lambda: tokens[:, -1].copy_(model.logits(tokens, start).argmax(dim=-1)))
    return partial(seconds, partial(run, steps))


def cublas(rows: int, columns: int, tokens: int) -> Timer:
    """Return the timer of a bfloat16 matmul."""
    x, copies = _random(tokens, columns), copies_to_outgrow_caches(DEVICE, 2 * rows * columns)
    return _timer([partial(functional.linear, x, _matrix(rows, columns)) for _ in range(copies)])


def int4_bytes(rows: int, columns: int) -> int:
    """Return the size of an int4 matrix, in which each group has a bfloat16 scale and zero point."""
    return rows * columns // 2 + rows * columns // _INT4_GROUP * 4


def int4(rows: int, columns: int, tokens: int) -> Timer:
    """Return the timer of torch's weight-only int4 matmul."""
    x, copies = _random(tokens, columns), copies_to_outgrow_caches(DEVICE, int4_bytes(rows, columns))
    return _timer([int4_matmul(x, rows) for _ in range(copies)])


def int4_matmul(x: torch.Tensor, rows: int) -> Callable[[], torch.Tensor]:
    """Return a function that multiplies `x` by random int4 weights.

    The CPU has its own ops, which pack from one code per int32 rather than two per byte.
    """
    columns, aten = x.shape[1], torch.ops.aten
    scales_and_zeros = torch.randn(columns // _INT4_GROUP, rows, 2, dtype=x.dtype, device=x.device)
    if x.is_cpu:
        packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (rows, columns), dtype=torch.int32), 1)
        return partial(aten._weight_int4pack_mm_for_cpu, x, packed, _INT4_GROUP, scales_and_zeros)
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=x.device)
    packed = aten._convert_weight_to_int4pack(codes, _INT4_INNER_TILES)
    return partial(aten._weight_int4pack_mm, x, packed, _INT4_GROUP, scales_and_zeros)


def sdpa(work: Attention) -> Timer:
    """Return the timer of a prefill's attention from an empty KV cache, with whichever kernel torch chooses."""
    assert not work.depth
    counts = work.heads, work.kv_heads, work.kv_heads
    q, k, v = (_random(work.sequences, heads, work.tokens, work.size).half() for heads in counts)
    return _timer([partial(_attend, q, k, v)])


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    # torch aligns a causal mask with the first key, so a single token would see only that one.
    is_causal, is_grouped = q.shape[2] > 1, q.shape[1] != k.shape[1]
    return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=is_grouped)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=torch_device(DEVICE))


def _matrix(rows: int, columns: int) -> torch.Tensor:
    return _random(rows, columns).mul_(columns**-0.5)


def _timer(pieces: Sequence[Callable[[], object]]) -> Timer:
    def round_of(repeats: int) -> Callable[[], None]:
        def work() -> None:
            for piece in [*pieces] * repeats:
                piece()

        return partial(_replaying(work), 1)

    repeats = repeats_to_fill_a_round(seconds(round_of(1)))
    run = round_of(repeats)
    return lambda: seconds(run) / repeats / len(pieces)


def _replaying(work: Callable[[], object]) -> Callable[[int], None]:
    """Return a function that runs `work` a given number of times, and waits for it."""
    replay, is_on_gpu = work, torch_device(DEVICE).type == "cuda"
    if is_on_gpu:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # cuBLAS and cuDNN set themselves up for a stream, which capture forbids
            work()
        with torch.cuda.graph(graph, stream=stream):
            work()
        replay = graph.replay

    def run(times: int, _keep_alive: object = work) -> None:
        for _ in range(times):
            replay()
        if is_on_gpu:
            torch.cuda.synchronize()

    run(1)
    return run
