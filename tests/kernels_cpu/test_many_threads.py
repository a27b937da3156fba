"""Work divides evenly over many threads, and how it is divided changes no bit."""

import os
from contextlib import closing

import numpy as np
import pytest

from bench.cpu_tasks import STEPS, divisions, hollow_model, overall
from bench.shapes import SHAPES
from bench.synthetic import random_matrix
from gpullm import ops
from gpullm.backends.cpu import CpuBackend
from gpullm.graph.ops.sampling import sample
from kernels_cpu.team import Team
from tests.backends.op_cases import CASES
from tests.backends.test_ops import build
from tests.comparing import compute


@pytest.mark.parametrize(("name", "least"), [("llama-3-8b", 45), ("qwen3.5-0.8b", 42), ("qwen3-30b-a3b", 42)])
def test_every_step_of_a_real_shape_divides_over_64_threads(name, least):
    with hollow_model(shape := SHAPES[name]) as model:
        for step, key in STEPS.items():
            found = divisions(model, shape.layers, key, 64, depth=4096)
            whole = overall(found)
            assert whole.speed_up > least, step
            assert [op for op, one in found.items() if one.tasks < 32 and one.together > 0.1 * whole.together] == []


@pytest.fixture
def one(monkeypatch):
    """A back end of one thread. The tasks of any other run on two, which is enough to try how they were cut."""
    monkeypatch.setattr("gpullm.backends.cpu.Team", lambda threads, *others: Team(min(threads, 2), *others))
    schedule = Team.schedule
    monkeypatch.setattr(Team, "schedule", lambda team, launches, threads: schedule(team, launches))
    with closing(CpuBackend(1, 1)) as backend:
        yield backend


def many(nodes):
    return closing(CpuBackend(64, 64, nodes=(frozenset(os.sched_getaffinity(0)),) * nodes))


@pytest.mark.parametrize("nodes", [0, 3])
@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("rows", [20, 203])
def test_a_matmul_has_the_same_bits_in_any_bands_and_chunks(one, rows, tokens, nodes):
    random = np.random.default_rng(rows)
    stack = ops.constant(random_matrix(random, "Q4_0", 6 * rows, 96).reshape(6, rows, -1), "Q4_0")
    matrix = ops.constant(random_matrix(random, "Q4_0", rows, 96), "Q4_0")
    x, residual, bias = (
        ops.constant(random.standard_normal(shape, np.float32)) for shape in ((tokens, 96), (tokens, rows), rows)
    )
    ids = ops.constant(np.argsort(random.random((tokens, 6)))[:, :2].astype(np.int32))
    experts = ops.mul_mat_id(stack, ops.reshape(x, tokens, 1, 96), ids)
    with many(nodes) as backend:
        for output in (ops.mul_mat(matrix, x) + residual, ops.mul_mat(matrix, x) + bias, experts):
            assert np.array_equal(compute(output, backend), compute(output, one))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("attention-F16-6-2-64-")])
def test_attention_has_the_same_bits_with_its_groups_cut_up(one, name):
    output, inputs, _ = build(name)
    with many(0) as backend:
        assert np.array_equal(compute(output, backend, inputs), compute(output, one, inputs))


@pytest.mark.parametrize("width", [100, 40007])
def test_sampling_gives_the_same_tokens_with_its_rows_cut_up(one, width):
    random = np.random.default_rng(width)
    with many(0) as backend:
        for top_k, top_p, min_p, temperature in ((0, 1, 0, 0), (40, 0.95, 0.05, 0.8), (0, 0.9, 0, 1), (300, 1, 0, 2)):
            logits = np.round(random.standard_normal((4, width), np.float32) * 3, 1)  # with ties
            logits[3, -1] = np.nan
            adjustments = [(token, 9, 1.1, 0.5) for token in random.choice(width, 20, replace=False)]
            settings = [
                (top_k, top_p, min_p, temperature, random.random(), 5 * row, 5, row % 2 - 1) for row in range(4)
            ]
            bitmasks = random.integers(-(2**31), 2**31, (1, -(-width // 32)), np.int32)
            output = sample(*map(ops.constant, (logits, np.float32(settings), np.float32(adjustments), bitmasks)))
            assert np.array_equal(tokens := compute(output, backend), compute(output, one))
            assert np.array_equal(tokens, compute(output))
