"""The steps of `gpu_check.py`. Each yields its findings, and raises if it fails."""

import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.synthetic import SHAPES, write_llama
from gpullm import LLM, SamplingParams
from gpullm.backends import open_backend
from gpullm.backends.cuda import CudaBackend
from gpullm.backends.discovery import simulated_gpus
from gpullm.progress import no_progress

Findings = Iterator[tuple[str, Any]]


def device(folder: Path, shape: str) -> Findings:
    backend = open_backend("cuda")
    assert isinstance(backend, CudaBackend)
    yield "card", backend.device.description
    modules = map(importlib.import_module, ("torch", "triton", "cupy", "numpy"))
    yield "versions", ", ".join(f"{module.__name__} {module.__version__}" for module in modules)
    if not simulated_gpus():
        source, target = torch.zeros((2, 1 << 30), dtype=torch.uint8, device="cuda")
        yield "copy, GB/s read and written", 2 * len(source) / _seconds(lambda: target.copy_(source), 20) / 1e9


def agreement(folder: Path, shape: str) -> Findings:
    """Each bucket runs twice, so that its second step is a replay with other inputs than were captured."""
    chunks = np.split(np.random.default_rng(0).integers(0, 300, 240), np.cumsum([70, 90, 20, 30, 9, 12, 3, 2, 1, 1, 1]))
    faults = []
    for dtype, tolerance in (("F32", 3e-3), ("Q4_0", 0.05)):
        path, logits = write_llama(folder / f"{dtype}.gguf", SHAPES["tiny"], dtype), {}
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


def speed(folder: Path, shape: str) -> Findings:
    """Medians, through the public interface. In the simulator this only shows that the step works."""
    prefill, decode, rounds = (20, 3, 1) if simulated_gpus() else (512, 128, 5)
    path = write_llama(folder / "model.gguf", SHAPES[shape], "Q4_0")
    yield "model", f"synthetic {shape} Q4_0" + (", SIMULATED: these are no GPU's figures" if simulated_gpus() else "")
    start = time.perf_counter()
    with LLM(path, device="cuda", context_length=prefill + decode, max_sequences=1) as llm:
        yield "load, s", time.perf_counter() - start
        params = SamplingParams(max_tokens=decode, temperature=0, ignore_eos=True)
        yield (
            f"decode of {decode}, sampled, tokens/s",
            decode / _seconds(lambda: llm.generate([1], params), rounds),
        )
        yield "decode, ms by op", _profile(llm, rounds)
        tokens = np.random.default_rng(0).integers(0, len(llm.tokenizer), prefill)
        yield f"prefill of {prefill}, tokens/s", prefill / _seconds(lambda: llm.sequence().append(tokens), rounds)
        yield "prefill, ms by op", _profile(llm, rounds)


def tests(folder: Path, shape: str) -> Findings:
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


def _seconds(work: Callable[[], object], rounds: int) -> float:
    """The median, after one round that compiles and captures."""
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        work()
        if not simulated_gpus():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _profile(llm: LLM, rounds: int) -> dict[str, float]:
    """The calls of the last step, sorted by op and shape, with each sort replayed as a graph of its own."""
    calls = defaultdict(list)
    for call in next(reversed(llm._engine.runner.programs.values())).program.calls[0]:
        calls[f"{call.output.tensor.op} {list(call.inputs[0].tensor.shape)}"].append(call)
    bind = partial(llm._engine.devices.chosen[0].bind, progress=no_progress)
    return {f"{len(group)} x {name}": 1e3 * _seconds(bind(group), rounds) for name, group in calls.items()}


if __name__ == "__main__":
    step = {step.__name__: step for step in (device, agreement, speed, tests)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        for key, value in step(Path(scratch), sys.argv[2]):
            print(json.dumps({key: value}), flush=True)
