from dataclasses import replace

import numpy as np
import pytest

from bench.synthetic import Shape, random_matrix, write_llama
from gpullm.backends import open_backend
from gpullm.files import GgufFile
from gpullm.graph import constant, ops, placeholder
from gpullm.memory import CachedStep, KeyValueCache
from gpullm.models import load_model
from gpullm.runtime import Placement, Program
from tests.comparing import compute, relative_error

SHAPE = Shape(2, 64, 96, heads=4, key_heads=2, vocabulary=300, context=64, tied=True)


def model_program(path, backend, layers):
    file = GgufFile(write_llama(path, replace(SHAPE, layers=layers), "Q8_0"))
    logits = load_model(file, file.metadata).logits(CachedStep(KeyValueCache("F16", 64, 64), 16, 1))
    return Program([logits], Placement(backend))


def test_the_arena_does_not_grow_with_the_layers(tmp_path, backend):
    few, many = (model_program(tmp_path / f"{layers}.gguf", backend, layers) for layers in (3, 12))
    assert few.arena_bytes == many.arena_bytes


def test_a_layer_is_fused_and_shares_what_it_can(tmp_path, backend):
    program = model_program(tmp_path / "model.gguf", backend, 3)
    names = [call.output.tensor.op for call in program.calls]
    assert not {"add", "mul", "rms_norm"} & set(names)
    assert names.count("rope_table") == 1
    assert names.count("quantize") + names.count("stage_halves") == 4 * 3 + 1
    embeddings = [x.memory for call in program.calls for x in call.inputs if x.tensor.name == "token_embd.weight"]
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
        lambda a, b: ops.reshape(ops.soft_max(ops.reshape(a, 2, 16)), 32),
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
