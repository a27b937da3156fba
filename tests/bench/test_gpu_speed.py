"""As much of the GPU's benchmark as can run without one."""

import math
import os
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from bench import gpu_speed, torch_peers
from bench.gpu_speed import Contest, Entry
from bench.shapes import SHAPES
from bench.turns import AbsentError
from gpullm import LLM
from gpullm.benchmark import Workload
from tests.models.tiny import write_model

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="on a GPU, run the benchmark itself")


@pytest.fixture(autouse=True)
def simulator(cuda_or_simulator, monkeypatch):
    monkeypatch.setenv("GPULLM_SIMULATE_CUDA", "1")


LLAMA_CPP = """#!{python}
import json, sys
from pathlib import Path

if sys.argv[1:] == ["--list-devices"]:
    sys.exit(print("Available devices:\\n  {device}"))
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
print("ggml_cuda_init: found 1 CUDA devices", file=sys.stderr)
if not Path(flags["-m"]).exists():
    sys.exit("main: error: failed to load model")
if "-npl" in flags:
    pp, tg = int(flags["-npp"]), int(flags["-ntg"])
    print()
    for at, pl in enumerate(map(int, flags["-npl"].split(","))):
        if pl * (pp + tg) <= int(flags["-c"]) and flags["--output-format"] == "jsonl":
            speed = "1000.000000" if pp else "-nan"
            print('{{"pp": %d, "tg": %d, "pl": %d, "speed_pp": %s, "t_tg": %f}}' % (pp, tg, pl, speed, (9, 0.6)[at]))
elif flags["-o"] == "jsonl":
    for ub in map(int, flags["-ub"].split(",")):
        samples = [int(seconds * 1e9 * 512 / ub) for seconds in (0.9, 0.5, 0.4)]
        sizes = {{"n_prompt": int(flags["-p"]), "n_gen": int(flags["-n"]), "n_depth": int(flags["-d"])}}
        print(json.dumps({{"backends": "CUDA", "n_ubatch": ub, **sizes, "samples_ns": samples}}))
"""


def install_llama_cpp(folder, device="CUDA0: NVIDIA GeForce RTX 4090 (24080 MiB, 23685 MiB free)"):
    """Write scripts that take the flags of llama.cpp's two benchmarks, and print in their formats."""
    for name in ("llama-bench", "llama-batched-bench"):
        (folder / name).write_text(LLAMA_CPP.format(python=sys.executable, device=device))
        (folder / name).chmod(0o755)


class InThisProcess(gpu_speed.Turns):
    def contest(self, contenders, rounds):
        def times(contender):
            try:
                return [contender()() for _ in range(rounds)]
            except AbsentError as error:
                return f"absent: {error}"

        return {name: times(pickle.loads(pickle.dumps(one))) for name, one in contenders.items()}


@pytest.mark.slow
def test_every_contender_runs_and_every_target_is_judged(tmp_path, monkeypatch):
    install_llama_cpp(tmp_path)
    monkeypatch.setattr(gpu_speed, "Turns", InThisProcess)
    models = ["llama-2-7b", "llama-3-8b", "qwen3-30b-a3b"]
    (_, (_, note)), *contests = gpu_speed.findings(tmp_path, models=models, rounds=1, programs=tmp_path)
    gpu_speed._loaded.cache_clear()
    assert "mean nothing" in note
    targets = [lines[0].split()[1] for _, lines in contests if lines[0] != "no target"]
    assert targets == ["70", "0.8", "500", "1.15", "30,000", "5,000"]
    assert [line[:6] for line in contests.pop(3)[1][1:]] == ["skew 0", "skew 1", "skew 2"]
    assert all("no cache" in lines[2] for _, lines in contests[-2:])
    assert "llama.cpp    1.20" in contests.pop(5)[1]
    assert all(line.endswith("times as fast") for _, lines in contests for line in lines[2:])
    assert not list(tmp_path.glob("*.gguf"))


def test_llama_cpps_programs_are_found_on_the_path_and_timed_at_their_best(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "bench.peer", SimpleNamespace(HAS_GPU=False, VERSION="its package"))
    monkeypatch.delattr("bench.peer", raising=False)
    decode, prefill, batch = Workload("decode", 128), Workload("prefill", 2048), Workload("decode", 128, 1024, 32)
    with pytest.raises(AbsentError, match="llama-bench is not in PATH, and its package was built without CUDA"):
        gpu_speed.llama_cpp(None, tmp_path, decode)
    install_llama_cpp(tmp_path, "(none)")
    with pytest.raises(AbsentError, match=r"llama-batched-bench finds no CUDA device$"):
        gpu_speed.llama_cpp(tmp_path, tmp_path, batch)
    install_llama_cpp(tmp_path)
    assert [gpu_speed.llama_cpp(None, tmp_path, one)() for one in (decode, prefill, batch)] == [0.5, 0.125, 0.6]
    with pytest.raises(RuntimeError, match="status 1: main: error: failed to load model"):
        gpu_speed.llama_cpp(None, tmp_path / "missing.gguf", decode)()


@pytest.mark.parametrize(
    ("description", "card"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H100 80GB HBM3 as sm_89", None),
        ("NVIDIA GeForce RTX 3090", None),
    ],
)
def test_only_two_cards_have_targets(description, card, monkeypatch):
    monkeypatch.delenv("GPULLM_SIMULATE_CUDA")
    assert gpu_speed.card_with_targets(description) == card


@pytest.mark.parametrize(
    ("card_bytes", "disk_bytes", "place"), [(16e9, 1e12, "the card has 16"), (24e9, 9e9, "the disk")]
)
def test_a_model_that_does_not_fit_is_skipped(card_bytes, disk_bytes, place, tmp_path, monkeypatch):
    monkeypatch.delenv("GPULLM_SIMULATE_CUDA")
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=disk_bytes))
    referee = gpu_speed.Referee(card_bytes, 1)
    ((title, (line,)),) = gpu_speed._model_findings(referee, tmp_path / "a.gguf", "qwen3.5-27b", ["decode"], {}, None)
    assert (title, line.startswith("skipped: it needs about"), place in line) == ("qwen3.5-27b Q4_K_M", True, True)
    assert round(sum(map(math.prod, SHAPES["qwen3.5-27b"].tensors().values())) / 1e9, 1) == 26.9


def test_contenders_that_do_not_fit_together_run_in_heats(monkeypatch):
    events = []
    turns = SimpleNamespace(
        contest=lambda contenders, rounds: events.append((*contenders, rounds)) or {x: [1.0] for x in contenders},
        close=lambda: events.append("freed"),
    )
    monkeypatch.setattr(gpu_speed, "Turns", lambda timeout: turns)
    entries = {name: Entry(None, 1, size) for name, size in {"gpullm": 9e9, "a": 9e9, "b": 3e10, "c": 2e10}.items()}
    results, (_, lines) = gpu_speed.Referee(24e9, 3).run(Contest("Work", "things/s", entries))
    assert events == [("gpullm", 0), ("gpullm", "a", 3), "freed", ("c", 3), "freed"]
    assert results["b"] == "absent: it needs about 30 GB, and the card has 24 free"
    assert lines[-1] == "for lack of memory, in heats: gpullm with a; then c"


@pytest.mark.parametrize(
    ("few", "verdict"), [([1.1], "met, with 1.10"), ([1.2], "MISSED, with 1.20"), ("failed", "not measured")]
)
def test_a_step_of_a_few_tokens_may_take_little_longer_than_a_step_of_one(few, verdict):
    assert next(gpu_speed.step_ratio_lines({"gpullm": few}, {"gpullm": [1.0]}, 1.15)).endswith(verdict)


@pytest.mark.parametrize(
    ("ours", "peer", "verdict"),
    [
        ([1.0, 2.0, 9.0], [1.8], "met, with 0.90"),
        ([2.0], [1.0], "MISSED, with 0.50"),
        ([2.0], "failed: why", "not measured"),
        ("failed: why", [1.0], "not measured"),
    ],
)
def test_a_target_may_be_relative_to_a_peer(ours, peer, verdict):
    contest = Contest("Work", "things/s", dict.fromkeys(("gpullm", "SDPA"), Entry(None, 18)), 0.8, "SDPA")
    first, *others = gpu_speed.lines(contest, {"gpullm": ours, "SDPA": peer})
    assert first == f"target 0.8 of SDPA: {verdict}"
    assert any("9.0 things/s (" in line for line in others) == isinstance(ours, list)


def test_the_torch_llama_computes_what_gpullm_does(tmp_path):
    torch.manual_seed(0)
    shape, tokens = SHAPES["tiny"], [5, 17, 300, 41, 8]
    model = torch_peers.Llama(shape, sequences=1, context=len(tokens))
    weights = {"token_embd": model.embedding, "output": model.output, "output_norm": torch.ones(shape.width)}
    for index, (qkv, attention_output, gate_up, down) in enumerate(model.layers):
        names = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "attn_norm", "ffn_norm"
        parts = *qkv.split([128, 64, 64]), attention_output, *gate_up.chunk(2), down, *torch.ones(2, shape.width)
        weights |= {f"blk.{index}.{name}": part for name, part in zip(names, parts, strict=True)}
    tensors = {f"{name}.weight": weight.float().numpy() for name, weight in weights.items()}
    with LLM(write_model(tmp_path / "model.gguf", shape, "F32", tensors=tensors), device="reference") as llm:
        expected = llm.sequence().append(tokens, all_logits=True)[-2:]
    logits = torch.cat([model.logits(torch.tensor([tokens[:4]]), 0), model.logits(torch.tensor([tokens[4:]]), 4)])
    assert np.linalg.norm(logits.float().numpy() - expected) < 0.03 * np.linalg.norm(expected)


def test_the_int4_matmul_for_cuda_passes_torchs_own_checks():
    with FakeTensorMode():
        matmul = torch_peers.int4_matmul(torch.empty(3, 4096, dtype=torch.bfloat16, device="meta"), 14336)
        _, packed, _, scales_and_zeros = matmul.args
        assert (matmul().shape, packed.nbytes + scales_and_zeros.nbytes) == (
            (3, 14336),
            torch_peers.int4_bytes(14336, 4096),
        )
