"""Count the tasks of each op on many CPU threads, and estimate how evenly they divide. No kernel runs.

    python -m bench.cpu_tasks [SHAPE ...] [--threads N] [--depth TOKENS] [--ops]

It plans real steps of Q4_K_M models, gives each task the units of work that its kernel would, and lets the first free
thread take the next task, as the scheduler does. A unit's cost is a rough count of cycles. Memory bandwidth and the
latency of barriers are left out, so a speed-up is an upper bound that says only how well the work divides.
"""

import argparse
import heapq
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gguf
import numpy as np

from bench.shapes import SHAPES, Shape
from bench.synthetic import finish, start_writer
from gpullm import quant
from gpullm.backends import BufferType, Call
from gpullm.backends.cpu import CpuBackend
from gpullm.conversion import mixes
from gpullm.engine.graphs import StepKey, outputs_of
from gpullm.engine.sampler import SamplerTables
from gpullm.files import GgufFile, Metadata, ModelFile, writer
from gpullm.graph import ordered
from gpullm.kv_cache import CacheTypes, KVCache
from gpullm.models import Model, load_model
from gpullm.runtime import Placement, Program
from gpullm.runtime.placement import layers_of
from kernels_cpu import sizes
from kernels_cpu.team import Launch, barriers

STEPS = {
    "decode": StepKey(1, 1),
    "4 drafts": StepKey(4, 4),
    "16 sequences": StepKey(16, 16, is_decode=True),
    "prefill 16": StepKey(16, 1),
    "prefill 512": StepKey(512, 1),
}

_LAYERS = 4  # that are planned, and stand for all
_CYCLES_PER_VALUE = {"sort": 4, "select_experts": 6, "route": 8, "rope_table": 20}  # and otherwise a half


@dataclass
class Division:
    """How one kind of op divides in a step: the most tasks with work in one call, and its cycles in all."""

    tasks: int = 0
    alone: float = 0.0  # on one thread
    together: float = 0.0

    @property
    def speed_up(self) -> float:
        return self.alone / self.together


class _Planned(NamedTuple):
    name: str
    costs: np.ndarray  # of each task
    barrier: int
    repeats: float


@contextmanager
def hollow_model(shape: Shape) -> Iterator[Model]:
    """Lend the first layers of a model, whose weights are a hole in a file."""
    shape = replace(shape, layers=_LAYERS)
    metadata = {key: value for key, value in replace(shape, vocabulary=0).metadata().items() if "tokenizer" not in key}
    metadata[f"{shape.architecture}.vocab_size"], tensors = shape.vocabulary, shape.tensors()
    types = {name: one.dtype for name, one in mixes.choose_types("Q4_K_M", tensors, Metadata(metadata)).items()}
    streams = [writer.TensorStream(name, types.get(name, "F32"), tensors[name], []) for name in tensors]
    with tempfile.TemporaryDirectory() as folder:
        finish(start_writer(path := Path(folder) / "model.gguf", metadata))
        writer.write(path, GgufFile(path).entries(), streams, alignment := gguf.GGUF_DEFAULT_ALIGNMENT)
        os.truncate(path, path.stat().st_size + sum(quant.storage_bytes(x.dtype, x.shape) + alignment for x in streams))
        with closing(ModelFile(path)) as file:
            yield load_model(file)


def divisions(model: Model, layers: int, key: StepKey, threads: int, depth: int) -> dict[str, Division]:
    """Return how each kind of op divides in a step after `depth` tokens, in a model of so many layers."""
    found: dict[str, Division] = defaultdict(Division)
    for call in _plan(model, layers, key, 1, depth):
        found[call.name].alone += call.costs.sum() * call.repeats
    for _, group in groupby(_plan(model, layers, key, threads, depth), lambda call: call.barrier):
        calls, clocks = list(group), [0.0] * threads
        for cost in (costs := np.concatenate([call.costs for call in calls])).tolist():
            heapq.heapreplace(clocks, clocks[0] + cost)
        for call in calls:  # which overlap, and share their time as they share the work
            found[call.name].together += max(clocks) * call.costs.sum() / costs.sum() * call.repeats
            found[call.name].tasks = max(found[call.name].tasks, int(np.count_nonzero(call.costs)))
    return found


def overall(ops: dict[str, Division]) -> Division:
    """Return the division of a whole step."""
    return Division(0, sum(op.alone for op in ops.values()), sum(op.together for op in ops.values()))


def _plan(model: Model, layers: int, key: StepKey, threads: int, depth: int) -> list[_Planned]:
    outputs = outputs_of(
        key, model, KVCache(CacheTypes(), {}, row_length=depth + key.tokens), SamplerTables(model.vocabulary)
    )
    with (
        closing(CpuBackend(threads, threads)) as backend,
        mock.patch.object(BufferType, "store"),
        mock.patch.object(backend, "bind"),
    ):
        (calls,) = Program(outputs, Placement(backend)).calls
    pairs = [(call, launch) for call in calls for launch in backend.launches(call, threads)]
    layer_of = layers_of(ordered([output.tensor for output, _ in calls]))
    return [
        _Planned(
            "attention" if launch.function.startswith("attention") else launch.function.removeprefix("matrix_"),
            _task_costs(call, launch, depth),
            barrier,
            layers / _LAYERS if layer_of[call.output.tensor] in range(_LAYERS) else 1,
        )
        for (call, launch), barrier in zip(pairs, barriers([launch for _, launch in pairs]), strict=True)
    ]


def _shares(tasks: int, total: int) -> np.ndarray:
    """Return the length of each task's `native.share`."""
    return np.diff(total * np.arange(tasks + 1) // tasks)


def _task_costs(call: Call, launch: Launch, depth: int) -> np.ndarray:
    node, inputs = call.output.tensor, [operand.tensor for operand in call.inputs]
    if node.definition.is_matmul:
        return _matmul_costs(call, launch)
    if node.op in ("flash_attn_ext", "attention_splits"):
        return _attention_costs(call, launch, depth)
    if node.op == "sample":  # drawing looks at about a fifth of the blocks
        stages, (rows, width) = launch.arguments[-1], inputs[0].shape
        units = rows * width if stages == sizes.PREPARE else rows
        return _shares(launch.tasks, units) * rows * width / units * (0.1 if stages == sizes.DRAW else 0.6)
    moved = min(inputs[0].size, inputs[1].size) if node.op == "set_rows" else max(node.size, inputs[0].size)
    rows = inputs[1].shape[0] if node.op == "set_rows" else node.rows
    if node.op in ("gather", "get_rows"):
        moved, rows = node.size, inputs[1].size
    elif node.op == "route":
        rows = 1
    elif node.op == "ssm_conv":
        moved, rows = 4 * node.size, node.width // sizes.LANES
    elif node.definition.is_recurrent:
        heads, height, width = (1, *inputs[-3].shape[1:])[-3:]
        moved, rows = node.size * height, heads * -(-width // sizes.strip_columns())
    elif node.op == "quantize":
        rows = inputs[0].size // sizes.SLICE
    elif node.definition.is_elementwise or node.op.startswith("mix_experts"):
        rows = -(-node.size // sizes.LANES)
    return _shares(launch.tasks, rows) * (moved / rows * _CYCLES_PER_VALUE.get(node.op, 0.5))


def _matmul_costs(call: Call, launch: Launch) -> np.ndarray:
    node, matrix = call.output.tensor, call.inputs[0].tensor
    tiles, tokens = -(-node.width // sizes.LANES), node.rows
    per_token = matrix.width * (0.5 if launch.function.startswith("matrix_integer") else 1.5)
    if launch.function.endswith("mat_vec"):
        streams = launch.constants[2]
        return _shares(launch.tasks, tokens * -(-tiles // streams)) * streams * 8 * per_token
    if node.definition.is_expert_matmul:  # with an even routing
        each = tokens / matrix.shape[0] + sizes.TOKENS_TO_UNPACK
        return _shares(launch.tasks, matrix.shape[0] * tiles) * each * per_token
    chunks: Any = launch.arguments[-1]
    members = np.minimum(tokens, _shares(chunks, -(-tokens // sizes.TOKEN_BLOCK)) * sizes.TOKEN_BLOCK)
    return np.outer(members + sizes.TOKENS_TO_UNPACK, _shares(launch.tasks // chunks, tiles)).ravel() * per_token


def _attention_costs(call: Call, launch: Launch, depth: int) -> np.ndarray:
    """Count a cycle to read each column of a key and its value, and a sixth of one for each query that meets it."""
    tokens, heads, size = call.inputs[0].tensor.shape
    numbers: Sequence[Any] = launch.arguments
    kv_heads, group = numbers[7:9]
    if call.output.tensor.op == "attention_splits":
        splits = min(sizes.SPLITS, -(-depth // (4 * sizes.BLOCK_KEYS)))
        return _shares(launch.tasks, tokens * kv_heads * splits) * depth / splits * size * (1 + group / 6)
    width = min(tokens, numbers[-1])
    keys = depth + np.arange(tokens, 0, -width)
    return np.repeat(keys * size * (1 + group * width / 6), heads // group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--depth", type=int, default=4096, help="the tokens before the step")
    parser.add_argument("--ops", action="store_true", help="list each op that takes 1%% of a step or more")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - SHAPES.keys():
        parser.error(f"there is no shape {unknown.pop()}")
    print(f"{'':18}", *(f"{name:>13}" for name in STEPS))
    for name in arguments.shapes or [name for name in SHAPES if name != "tiny"]:
        with hollow_model(shape := SHAPES[name]) as model:
            steps = [divisions(model, shape.layers, key, arguments.threads, arguments.depth) for key in STEPS.values()]
        print(f"{name:18}", *(f"{overall(ops).speed_up:13.1f}" for ops in steps))
        for step, ops in zip(STEPS, steps, strict=True) if arguments.ops else ():
            for op, one in sorted(ops.items(), key=lambda item: -item[1].together):
                if (part := one.together / overall(ops).together) >= 0.01:
                    print(f"  {step:13} {op:30} {one.tasks:5} tasks {one.speed_up:6.1f} times {part:5.0%} of the step")


if __name__ == "__main__":
    main()
