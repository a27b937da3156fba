import json
import os
import subprocess
import sys

import pytest

from bench import gpu_speed, gpu_steps
from tests.models import llama_cpp_outputs, tiny
from tests.models.llama_cpp_outputs import expected


def test_it_goes_on_past_a_failure_and_keeps_what_it_found(tmp_path):
    command = [sys.executable, "bench/gpu_check.py", tmp_path, "--steps", "tests", "device"]
    environment = os.environ | {"GPULLM_SIMULATE_CUDA": "1", "PYTEST_PLUGINS": "no_such_plugin"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    results = json.loads((tmp_path / "results.json").read_text())
    assert result.returncode == 1
    assert (results["tests"]["outcome"], "no_such_plugin" in results["tests"]["last words"]) == ("failed", True)
    assert (results["device"]["outcome"], results["device"]["card"]) == ("passed", "simulated sm_90")
    assert "simulated sm_90" in result.stdout


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="on a GPU the model is not tiny")
def test_a_profile_survives_being_written_as_json(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULLM_SIMULATE_CUDA", "1")
    targets = [next(gpu_speed.model_targets(["decode"]))]
    monkeypatch.setattr(gpu_speed, "model_targets", lambda: targets)
    (_, dearest), (_, record) = json.loads(json.dumps(list(gpu_steps.profile(tmp_path))))
    assert record["profile"][0]["op"] in dearest[0]
    assert (record["simulated"], {op["device"] for op in record["profile"]}) == (True, {"cuda:0"})


def test_an_architecture_that_is_wrong_is_named_after_the_others_have_run(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "ROWS", dict.fromkeys(("gpt2", "bert")))
    monkeypatch.setattr(llama_cpp_outputs, "run", lambda name, device: expected(name) * (1.01 if name == "gpt2" else 1))
    findings = gpu_steps.architectures(tmp_path)
    assert [next(findings), next(findings)] == [("gpt2", pytest.approx(0.01, rel=1e-3)), ("bert", 0)]
    with pytest.raises(SystemExit, match=r"llama\.cpp: gpt2$"):
        next(findings)
