"""Every kernel in the source has its PTX executed on the stand-in's chip, in a case that checks its results."""

from pathlib import Path

import numpy as np
import pytest

import kernels_cuda
from bench.offloaded_experts import SMALL, Mixtures, skewed_ids
from bench.recorder import bound_launches
from bench.single_ops import Matmul
from gpullm.backends import open_backend
from gpullm.graph import constant, ops
from gpullm.runtime import Placement, Program
from tests.backends.cuda_kernels import settle
from tests.backends.op_cases import CASES
from tests.backends.test_ops import build, tolerance
from tests.comparing import compute, relative_error
from tests.models.llama_cpp_outputs import expected, run

pytestmark = pytest.mark.standin

WITHOUT_KERNELS = {"__init__", "words", "cache_tiles"}
SOURCES = Path(kernels_cuda.__file__).parent
FAMILIES = {path.stem for path in (*SOURCES.glob("source/*.cu"), *SOURCES.glob("tiled/*.py"))} - WITHOUT_KERNELS


def test_every_family_of_kernels_gives_right_results(card, monkeypatch):
    executed, execute = set(), card.execute
    monkeypatch.setattr(card, "execute", lambda launch: executed.add(launch.entry.name) or execute(launch))
    assert relative_error(run("llama", device="cuda"), expected("llama")) < 3e-3
    assert {"mat_vec", "small_batch", "attention", "attention_splits", "rotate_and_store", "sample"} <= executed

    # What a Llama does not use is checked against the reference.
    backend = open_backend("cuda")
    for name in CASES:
        output, inputs, _ = build(name)
        if {launch.kernel.name for launch in bound_launches(card.chip, [ops.cont(output)])} - executed:
            assert relative_error(compute(output, backend, inputs), compute(output, inputs=inputs)) <= tolerance(
                name, "cuda"
            )
    rows = ops.cpy(ops.cpy(constant(np.random.default_rng(0).standard_normal((3, 64), np.float32)), "Q4_0"), "F32")
    assert np.array_equal(compute(rows, backend), compute(rows))
    step = np.ones((1, SMALL.hidden_size), np.float32), skewed_ids(np.random.default_rng(0), SMALL, 1, 0)
    offloaded, cpu = Mixtures(SMALL, backend, open_backend("cpu")), Mixtures(SMALL, open_backend("cpu"))
    assert all(relative_error(offloaded.run(*step), cpu.run(*step)) < 0.05 for _ in range(3))
    settle(monkeypatch, "matmul", method="cublas")
    outputs, inputs = (work := Matmul("Q4_K", 100, 200, 512)).graph(1)
    assert relative_error(Program(outputs, Placement(backend)).run(inputs)[0], work.expected()) <= work.tolerance
    assert FAMILIES - executed <= {"plain_matmul"}  # which runs only until the self-check's verdicts are cached
