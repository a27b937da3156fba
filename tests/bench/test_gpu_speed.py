"""As much of the GPU's benchmark as can run without one."""

import os
import pickle

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from bench import gpu_speed, torch_peers
from bench.gpu_speed import Contest, Entry
from bench.shapes import SHAPES
from bench.turns import AbsentError
from gpullm import LLM
from tests.models.tiny import write_model

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="on a GPU, run the benchmark itself")


@pytest.fixture(autouse=True)
def simulator(cuda_or_simulator, monkeypatch):
    monkeypatch.setenv("GPULLM_SIMULATE_CUDA", "1")


def test_every_contender_runs_and_every_target_is_judged(tmp_path, monkeypatch):
    class InThisProcess(gpu_speed.Turns):
        def contest(self, contenders, rounds):
            return {name: times(pickle.loads(pickle.dumps(one))) for name, one in contenders.items()}

    def times(contender):
        try:
            return [contender()()]
        except AbsentError as error:
            return f"absent: {error}"

    monkeypatch.setattr(gpu_speed, "Turns", InThisProcess)
    (_, (_, note)), *contests = gpu_speed.findings(tmp_path)
    gpu_speed._loaded.cache_clear()
    assert "mean nothing" in note
    assert [lines[0].split()[1] for _, lines in contests] == ["70", "target", "0.8", "420", "22,000", "340", "4,000"]
    assert all(line.endswith(" ms") or line.startswith("llama.cpp") for _, lines in contests for line in lines[1:])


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
