"""The steps of `gpu_check.py`. Each yields its findings, and raises if it fails."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench import gpu_speed
from bench.shapes import SHAPES
from bench.synthetic import write_for_timing, write_model
from gpullm import LLM
from gpullm.backends import open_backend
from gpullm.backends.cores import usable_cores
from gpullm.backends.cuda import CudaBackend
from gpullm.backends.discovery import simulated_gpus
from gpullm.benchmark import Bench, Workload, measure_ceilings, room_for
from gpullm.benchmark.records import describe, record

Findings = Iterator[tuple[str, Any]]


def device(folder: Path) -> Findings:
    backend = open_backend("cuda")
    assert isinstance(backend, CudaBackend)
    yield "card", backend.device.description
    modules = map(importlib.import_module, ("torch", "triton", "cupy", "numpy"))
    yield "versions", ", ".join(f"{module.__name__} {module.__version__}" for module in modules)


def agreement(folder: Path) -> Findings:
    """Each bucket runs twice, so that its second step is a replay with other inputs than were captured."""
    chunks = np.split(np.random.default_rng(0).integers(0, 300, 240), np.cumsum([70, 90, 20, 30, 9, 12, 3, 2, 1, 1, 1]))
    faults = []
    for dtype, tolerance in (("F32", 3e-3), ("Q4_0", 0.05)):
        path, logits = write_model(folder / f"{dtype}.gguf", SHAPES["tiny"], dtype), {}
        for mode in ("reference", "eager", "replay"):
            with LLM(path, device="reference" if mode == "reference" else "cuda", kv_cache_type="f32") as llm:
                if isinstance(backend := llm._engine.devices.chosen[0], CudaBackend):
                    backend.captures = mode == "replay"
                sequence = llm.sequence()
                logits[mode] = np.concatenate([sequence.append(chunk) for chunk in chunks])
        for other, allowed in (("eager", 0), ("reference", tolerance)):
            errors = np.linalg.norm(logits["replay"] - logits[other], axis=1) / np.linalg.norm(logits[other], axis=1)
            yield f"{dtype}: replay against {other}", float(errors.max())
            faults += [] if errors.max() <= allowed else [f"{dtype} against {other}"]
    if faults:
        raise SystemExit(f"too far apart: {', '.join(faults)}")


def architectures(folder: Path) -> Findings:
    """A tiny model of each against llama.cpp's stored outputs. Between them they use every kernel that models do."""
    from tests.comparing import relative_error
    from tests.models import tiny
    from tests.models.llama_cpp_outputs import expected, run

    faults = []
    for name in tiny.ROWS:
        yield name, (error := float(relative_error(run(name, device="cuda"), expected(name))))
        faults += [] if error <= 3e-3 else [name]
    if faults:
        raise SystemExit(f"too far from llama.cpp: {', '.join(faults)}")


def speed(folder: Path) -> Findings:
    return gpu_speed.findings(folder, rounds=_rounds())


def profile(folder: Path) -> Findings:
    """What `gpullm bench --profile -o json` gives for each target, and for a hybrid and a mixture of experts.

    It avoids the command line, which needs typer.
    """
    work = dict.fromkeys((Workload("decode", 128), Workload("prefill", 512)), 0)
    others = [] if simulated_gpus() else [(shape, "Q4_K_M", work) for shape in ("qwen3.5-0.8b", "qwen3moe-1b")]
    for shape, mix, workloads in (*gpu_speed.model_targets(), *others):
        path = write_for_timing(folder / "model.gguf", SHAPES[shape], mix)
        with LLM(path, device="cuda", gpu_layers=-1, **room_for(list(workloads))) as llm:
            bench = Bench(llm)
            ceilings = {share.device: measure_ceilings(share.device) for share in llm.placement}
            setting = describe(f"{shape} {mix}", llm, ceilings, usable_cores(), usable_cores())
            for workload in workloads:
                measured = bench.measure(workload, _rounds(), is_profiled=True)
                lines = [f"{1e3 * x.seconds:8.3f} ms  {x.calls} x {x.op} {x.operands}" for x in measured.profile]
                yield f"{shape} {mix}, {workload}", lines
                yield f"{shape} {mix}, {workload}, in full", record(setting, measured, ceilings)


def tests(folder: Path) -> Findings:
    workers = ["-n", str(min(8, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    command = [
        sys.executable,
        "-u",
        "-m",
        "pytest",
        "-v",
        "-m",
        "cuda",
        "--tb=short",
        "--continue-on-collection-errors",
    ]
    outcomes: dict[str, str] = {}
    with subprocess.Popen([*command, *workers], stdout=subprocess.PIPE, text=True) as pytest:
        # Counted as they come, so that running out of time loses none.
        for line in pytest.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
            if (name := re.search(r"tests/\S+", line)) and (outcome := re.search("PASSED|FAILED|ERROR|SKIPPED", line)):
                outcomes[name[0]] = outcome[0].lower()
                yield "counts", ", ".join(f"{count} {kind}" for kind, count in Counter(outcomes.values()).items())
                if outcome[0] in ("FAILED", "ERROR"):
                    yield "failed", [test for test, kind in outcomes.items() if kind in ("failed", "error")]
    sys.exit(pytest.returncode)


def _rounds() -> int:
    return 1 if simulated_gpus() else 5


if __name__ == "__main__":
    step = {step.__name__: step for step in (device, agreement, architectures, speed, profile, tests)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        for key, value in step(Path(scratch)):
            print(json.dumps({key: value}), flush=True)
