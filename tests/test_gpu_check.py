import json
import os
import subprocess
import sys


def test_it_goes_on_past_a_failure_and_keeps_what_it_found(tmp_path):
    command = [sys.executable, "bench/gpu_check.py", tmp_path, "--steps", "speed", "device", "--shape", "no-such-shape"]
    environment = os.environ | {"GPULLM_SIMULATE_CUDA": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    results = json.loads((tmp_path / "results.json").read_text())
    assert result.returncode == 1
    assert (results["speed"]["outcome"], results["speed"]["last words"]) == ("failed", "KeyError: 'no-such-shape'")
    assert (results["device"]["outcome"], results["device"]["card"]) == ("passed", "simulated sm_90")
    assert "simulated sm_90" in result.stdout
