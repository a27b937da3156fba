"""The command line on several ranks, mostly under torchrun itself."""

import io
import json
import re
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.cli.conftest import SHAPE
from tests.models.tiny import write_model
from tests.ranks.cluster import run_command

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("commands") / "model.gguf", SHAPE, "F32"))


@pytest.mark.slow
def test_run_gives_the_same_text_once(model, monkeypatch, capfd):
    arguments = "run", model, "-n", "12", "--temp", "0", "--ignore-eos", "-t", "1", "-dev", "cpu"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"from a pipe"))))
    run_command(arguments)
    command = *TORCHRUN, "-m", "gpullm", *arguments, "-sm", "layer"
    finished = subprocess.run(command, input="from a pipe", capture_output=True, text=True, timeout=200, check=False)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout == capfd.readouterr().out != "\n"


@pytest.mark.slow
def test_bench_loads_the_model_for_each_count_of_threads(cluster, model, monkeypatch, capfd):
    arguments = "bench", model, "-p", "8", "-n", "0", "-r", "1", "-t", "1,2", "-dev", "cpu", "-o", "json", "-sm", "row"
    cluster.launch(monkeypatch, run_command, [{"arguments": arguments}])
    run_command(arguments)
    assert cluster.endings() == ["returned"]
    records = json.loads(capfd.readouterr().out)
    assert [(one["threads"], one["split_mode"], one["bandwidth_share"]) for one in records] == [
        (threads, "row", None) for threads in (1, 2)
    ]
    assert [device["rank"] for device in records[0]["devices"]] == [0, 1]


@pytest.mark.slow
def test_a_server_answers_and_ends_when_a_rank_is_killed(model):
    command = *TORCHRUN, "-m", "gpullm", "serve", model, "--port", "0", "-t", "1", "-dev", "cpu", "-sm", "row"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            address = next(found[0] for line in launcher.stderr if (found := re.search(r"http://\S+", line)))
            request = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
            reply = httpx.post(f"{address}/v1/completions", json=request, timeout=200, trust_env=False)
            assert reply.json()["usage"]["completion_tokens"] == 3
            ranks = {child.environ().get("RANK"): child for child in psutil.Process(launcher.pid).children()}
            ranks["1"].kill()
            errors = launcher.communicate(timeout=60)[1]
        finally:
            launcher.terminate()
    assert launcher.returncode
    assert errors.count("gpullm: error: rank 1 has died, or its connection is lost\n") == 1
    assert not ranks["0"].is_running()
