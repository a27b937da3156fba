import json
import os
import subprocess
import sys

import numpy as np
import pytest

from bench import gpu_check, gpu_speed, gpu_steps
from bench.recorder import Recorder
from gpullm.backends import open_backend
from gpullm.backends.cuda.tuned_file import TunedFile
from kernels_cuda.tuning import Query
from tests.models import llama_cpp_outputs, tiny
from tests.models.llama_cpp_outputs import expected


@pytest.mark.slow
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
    monkeypatch.setattr(gpu_steps, "TIMED_MODELS", ["llama-2-7b"])
    monkeypatch.setitem(gpu_speed.MODELS, "llama-2-7b", ("Q4_0", ["decode"]))
    (_, dearest), (_, record) = json.loads(json.dumps(list(gpu_steps.profile(tmp_path))))
    assert record["profile"][0]["op"] in dearest[0]
    assert (record["simulated"], {op["device"] for op in record["profile"]}) == (True, {"cuda:0"})


def test_the_tuned_settings_come_back_in_the_results(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULLM_CACHE", str(tmp_path))
    TunedFile(Recorder(89), "llama", "shapes").write({Query("matmul", (("tokens", 4),)): {"method": "int8"}})
    (title, lines), (_, whole) = gpu_steps.tuned(tmp_path)
    assert title.startswith("recorder with 128 SMs, llama")
    assert lines == ["matmul {'tokens': 4}: {'method': 'int8'}"]
    assert whole["tuned"][0]["use"] == {"method": "int8"}


def test_an_architecture_that_is_wrong_is_named_after_the_others_have_run(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "ROWS", dict.fromkeys(("gpt2", "bert")))
    monkeypatch.setattr(llama_cpp_outputs, "run", lambda name, device: expected(name) * (1.01 if name == "gpt2" else 1))
    findings = gpu_steps.architectures(tmp_path)
    assert [next(findings), next(findings)] == [("gpt2", pytest.approx(0.01, rel=1e-3)), ("bert", 0)]
    with pytest.raises(SystemExit, match=r"llama\.cpp: gpt2$"):
        next(findings)


def check(monkeypatch, folder, *arguments):
    """Return how it exits, in this process."""
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", str(folder), *arguments])
    with pytest.raises(SystemExit) as ending:
        gpu_check.main()
    return ending.value.code


def test_it_prints_its_versions_and_says_what_to_bring_before_any_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(gpu_check.REQUIRED, "no_such_module", "no-such-wheel")
    assert "pip download --no-deps no-such-wheel`" in check(monkeypatch, tmp_path / "results")
    assert f"numpy {np.__version__}" in capsys.readouterr().out
    assert not (tmp_path / "results").exists()


def test_its_time_limits_come_from_its_flags(tmp_path, monkeypatch, capsys):
    def outcomes(*limits):
        assert check(monkeypatch, tmp_path, "--steps", "device", "rtx", *limits)
        results = json.loads((tmp_path / "results.json").read_text())
        return [results[step]["outcome"] for step in ("device", "rtx")]

    assert outcomes("--limit", "0.01") == outcomes("--limit", "rtx=0.01", "--limit", "device=0.01") == ["timed out"] * 2
    assert outcomes("--minutes", "0.001") == ["timed out", "not run"]
    assert check(monkeypatch, tmp_path, "--limit", "speedy=3") == 2
    assert "there is no step speedy" in capsys.readouterr().err


@pytest.mark.parametrize(("spoilt_runs", "finding"), [((2,), "1 of 3 runs differ"), ((0, 1, 2), "0 of 3 runs differ")])
def test_one_wrong_value_fails_the_check_at_full_size(tmp_path, monkeypatch, spoilt_runs, finding):
    runs = gpu_steps._matmul_runs

    def spoilt(*arguments):
        for at, result in enumerate(runs(*arguments)):
            result[1, 7] += 0.01 * (at in spoilt_runs)
            yield result

    sizes = {"FULL_SIZE": (32, 256), "FULL_SIZE_FORMATS": ["Q4_K"], "FULL_SIZE_TOKENS": [8], "FULL_SIZE_ATTENTION": []}
    for name, value in (
        sizes | {"_matmul_runs": spoilt, "open_backend": lambda name: open_backend("reference")}
    ).items():
        monkeypatch.setattr(gpu_steps, name, value)
    findings = gpu_steps.full_size(tmp_path, repeats=3)
    assert finding in next(findings)[1]
    with pytest.raises(SystemExit, match="wrong results: Q4_K, 8 tokens"):
        next(findings)


@pytest.mark.slow
def test_tests_that_need_an_absent_package_are_skipped():
    hidden = ("fastapi", "jsonschema", "llguidance", "pexpect", "prompt_toolkit", "pydantic", "uvicorn")
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({hidden})); sys.exit(pytest.main(sys.argv[1:]))"
    chosen = "-k", "test_gbnf or test_storage"  # after collecting them all
    result = subprocess.run([sys.executable, "-c", script, "-rs", *chosen], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:]
    assert all(f"{name} is not installed" in result.stdout for name in ("pexpect", "llguidance"))
