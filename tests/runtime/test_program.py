"""Tests of how Programs are planned, placed and run."""

from dataclasses import replace

import numpy as np
import pytest

from bench.recorder import Recorder
from bench.shapes import Shape
from bench.synthetic import random_matrix
from gpullm.backends import open_backend
from gpullm.backends.cuda import CudaBackend
from gpullm.files import ModelFile
from gpullm.graph import constant, ops, placeholder
from gpullm.kv_cache import FULL, CacheTypes, CausalBatch, KVCache
from gpullm.models import load_model
from gpullm.runtime import Placement, Program
from tests.backends.guards import address
from tests.comparing import compute, relative_error
from tests.models.tiny import write_model

SHAPE = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=300, context=64, tied=True)


def model_program(path, backend, layers):
    file = ModelFile(write_model(path, replace(SHAPE, layers=layers), "Q8_0"))
    logits = load_model(file).forward(CausalBatch(KVCache(CacheTypes(), {FULL: 64}, row_length=64), 16, 1)).logits
    return Program([logits], Placement(backend))


def test_the_arena_does_not_grow_with_the_layers(tmp_path, backend):
    few, many = (model_program(tmp_path / f"{layers}.gguf", backend, layers) for layers in (3, 12))
    assert few.bindings[backend].arena_bytes == many.bindings[backend].arena_bytes


def test_a_layer_is_fused_and_shares_what_it_can(tmp_path, backend):
    program = model_program(tmp_path / "model.gguf", backend, 3)
    names = [call.output.tensor.op for call in program.calls[0]]
    assert not {"add", "mul", "rms_norm"} & set(names)
    assert names.count("rope_table") == 1
    # CUDA quantizes only the embedding and attention's output by itself. After the last attention one token is left.
    assert names.count("quantize") == (4 * 3 + 1 if backend.name == "cpu" else 1 + 2)
    embeddings = [x.memory for call in program.calls[0] for x in call.inputs if x.tensor.name == "token_embd.weight"]
    assert embeddings[0] is embeddings[1]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_survive_fusion_and_reuse_of_memory(seed, backend):
    random = np.random.default_rng(seed)
    x = placeholder("F32", (3, 32))
    matrix, nodes = constant(random_matrix(random, "F32", 32, 32, 0.2), "F32"), [x]
    makers = [
        lambda a, b: a + b,
        lambda a, b: ops.rms_norm(a, epsilon=1) * b,
        lambda a, b: b + ops.mul_mat(matrix, a),
        lambda a, b: ops.rms_norm(a, epsilon=1),
        lambda a, b: ops.mul_mat(matrix, a),
        lambda a, b: ops.reshape(ops.soft_max(ops.reshape(a, 3, 2, 16)), 3, 32),
        lambda a, b: ops.tanh(a[::-1]) - b[:1],
        lambda a, b: ops.concat([ops.tanh(a[:, 20:]), ops.sigmoid(b)[:, :20]], 1),
    ]
    for _ in range(30):
        first, second = (nodes[-min(len(nodes), random.geometric(0.4))] for _ in range(2))
        nodes.append(makers[random.integers(len(makers))](first, second))
    outputs = [nodes[-1], nodes[-2], nodes[15]]
    program = Program(outputs, Placement(backend))
    for _ in range(3):  # on CUDA, all but the first are replays
        inputs = {x: random.standard_normal((3, 32), np.float32)}
        for output, result in zip(outputs, program.run(inputs), strict=True):
            assert relative_error(result, compute(output, inputs=inputs)) < 1e-4


def test_a_graph_deeper_than_the_stack_is_planned():
    x = one = constant(np.ones((1, 1), np.float32))
    for _ in range(3000):
        x = x + one
    assert compute(x, open_backend("cpu")) == 3001


@pytest.mark.parametrize("seed", range(20))
def test_live_tensors_never_overlap_however_a_graph_is_split(seed):
    """Each arena is replayed in the abstract: whatever a node reads must still be what its input wrote there."""
    random, cpu = np.random.default_rng(seed), open_backend("cpu")
    nodes = [placeholder("F32", (3, 32))]
    makers = [
        lambda a, b, weight: a + b,
        lambda a, b, weight: ops.rms_norm(a) * weight,
        lambda a, b, weight: a[::-1] * b,
        lambda a, b, weight: ops.concat([a[:, 9:], b[:, :9]], 1) + weight,
        lambda a, b, weight: ops.pad(ops.mean(a), [0, (0, 31)]) - b,
    ]
    for _ in range(60):
        first, second = (nodes[-min(len(nodes), random.geometric(0.3))] for _ in range(2))
        weight = constant(np.ones(32, np.float32), layer=int(random.integers(3)))
        nodes.append(makers[random.integers(len(makers))](first, second, weight))
    layers = {0: cpu, 1: CudaBackend("first", Recorder(90)), 2: CudaBackend("second", Recorder(90))}
    program = Program(nodes[-5:], Placement(cpu, layers=layers))
    writers = {backend: np.full(bindings.arena_bytes, None) for backend, bindings in program.bindings.items()}

    def cells(backend, node):
        bindings = program.bindings[backend]
        start = address(bindings._buffers[node]) - address(bindings._persistent.arena(backend.buffer_type, 0))
        return writers[backend][start : start + node.nbytes]

    def check_inputs(backend, node):
        for owner in {x.owner for x in node.inputs if x.owner.op not in ("input", "constant")}:
            assert all(writer is owner for writer in cells(backend, owner))

    for backend, steps, sends in program.segments:
        for node in (node for node in steps if node.is_computed):
            check_inputs(backend, node)
            cells(backend, node).fill(node)
        for node, destination in sends:
            check_inputs(backend, node)
            if destination:
                cells(*destination).fill(destination[1])
    assert len(program.segments) > 1
