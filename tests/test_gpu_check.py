import json
import os
import subprocess
import sys

import pytest

from bench import gpu_speed, gpu_steps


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
