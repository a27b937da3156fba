import csv
import json
import os
import statistics
import sys
from functools import partial

import pytest

import gpullm
from bench.shapes import Shape
from gpullm.benchmark import Ceilings
from tests.models.tiny import write_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=900, context=64)
    return write_model(tmp_path_factory.mktemp("models") / "model.gguf", shape, "Q8_0")


@pytest.fixture
def bench(command_line, monkeypatch, path):
    module = sys.modules["gpullm.cli.bench"]
    monkeypatch.setattr(module, "measure_ceilings", lambda device, threads: Ceilings(threads * 1e9, 2e9, 4e9))
    return partial(command_line, "bench", path, "--device", "cpu", "-r", 3)


def test_every_combination_gets_a_record_that_stands_alone(bench, path):
    status, output, _ = bench("-p", "0,9", "-n", 2, "-n", 3, "-d", "5,0", "-npl", "1,2", "-t", "1,2", "-o", "json")
    records = json.loads(output)
    works = [("prefill", 9, 1), ("decode", 2, 1), ("decode", 3, 1), ("decode", 2, 2), ("decode", 3, 2)]
    assert status == 0
    assert [tuple(one[key] for key in ("threads", "depth", "work", "tokens", "sequences")) for one in records] == [
        (threads, depth, *work) for threads in (1, 2) for depth in (5, 0) for work in works
    ]
    for one in records:
        median, tokens = statistics.median(one["seconds"]), one["tokens"] * one["sequences"]
        assert (one["model"], one["versions"]["gpullm"], one["simulated"]) == (str(path), gpullm.__version__, False)
        assert [(device["name"], device["layers"]) for device in one["devices"]] == [("cpu", 2)]
        assert (len(one["seconds"]), "profile" in one) == (3, False)
        assert one["slowest"] <= one["tokens_per_second"] == pytest.approx(tokens / median)
        assert one["fastest"] == pytest.approx(tokens / min(one["seconds"]))
        assert one["bandwidth_share"] == pytest.approx(one["bytes"] / median / (one["threads"] * 1e9))
        assert one["operations"] / 4e9 < one["matrix_share"] * median < one["operations"] / 2e9


def test_an_interrupt_keeps_the_rows_that_were_finished(bench, monkeypatch):
    module = sys.modules["gpullm.cli.bench"]
    measure = module.Bench.measure

    def interrupted(timer, workload, *arguments, **options):
        if workload.kind == "decode":
            raise KeyboardInterrupt
        return measure(timer, workload, *arguments, **options)

    monkeypatch.setattr(module.Bench, "measure", interrupted)
    status, output, _ = bench("-p", 9, "-n", 2, "-o", "json")
    assert (status, [record["work"] for record in json.loads(output)]) == (130, ["prefill"])


def test_csv_has_one_head_and_a_line_for_each_row(bench):
    rows = list(
        csv.DictReader(bench("-p", 4, "-n", 2, "-t", "1,2", "--cache-type", "f32", "-o", "csv")[1].splitlines())
    )
    assert [(row["work"], row["threads"], row["device_name"], row["cache_type"]) for row in rows] == [
        (work, threads, "cpu", "f32") for threads in "12" for work in ("prefill", "decode")
    ]
    assert all(len(row["seconds"].split(";")) == 3 and "numba" in row["versions"] for row in rows)


def test_the_table_has_its_limits_above_it_and_the_profiles_below(bench):
    status, output, _ = bench("-p", 4, "-n", 2, "-d", 3, "-t", 1, "-tb", 3, "-c", 8, "--profile")
    setting, table, *profiles = output.split("\n\n")
    assert status == 0
    assert "threads: 1 and in batches 3), measured at 3.0 GB/s, 2 GOP/s in float32, 4 in int8" in setting
    assert [line.replace(" ", "").split("|")[1:5] for line in table.splitlines()[2:]] == [
        ["prefill", "4", "3", "1"],
        ["decode", "2", "3", "1"],
    ]
    assert [part.startswith("A ") for part in profiles] == [True, False, True, False]
    assert all("ffn_down Q8_0[64, 96]" in part for part in profiles[1::2])


@pytest.mark.cuda
@pytest.mark.skipif("GPULLM_STANDIN" in os.environ, reason="the CPU would take an hour over a card's probes")
def test_a_simulated_gpu_says_that_its_figures_mean_nothing(command_line, path, monkeypatch):
    monkeypatch.setattr("gpullm.backends.cpu.probes.uncached_bytes", lambda: 1 << 20)
    status, output, _ = command_line("bench", path, "--device", "cuda", "-ngl", 1, "-p", 0, "-n", 1, "-r", 1)
    assert (status, "- cpu (" in output, "GOP/s in float16" in output) == (0, True, True)
    assert ("these figures mean nothing" in output) == ("cuda:0 (simulated" in output)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-p 1-8", "--n-prompt takes numbers from 0 to"),
        ("-n 4,,8", "--n-gen takes numbers"),
        ("-d -1", "--n-depth takes numbers"),
        ("-npl 129", "--sequences takes numbers from 1 to 128"),
        ("-t 0", "--threads takes numbers from 1 to"),
        ("-tb 0", "Invalid value for '-tb'"),
        ("-p 0 -n 0", "nothing to time"),
        ("-n 0 -npl 4", "--sequences is for decoding"),
        ("-r 0", "Invalid value for '-r'"),
        ("-o sql", "Invalid value for '-o'"),
        ("-o csv --profile", "does not fit in CSV"),
        ("-c 512", "needs a context of 513 tokens"),
        ("-m other.gguf", "give one model"),
        ("-pg 4,4", "No such option: -pg"),
        ("-ngl 1,2", "--gpu-layers takes a number"),
        ("-d 16000000 -npl 128", "MiB free"),
        ("-d 16777216 -npl 128", "more tokens than a KV cache can hold"),
    ],
)
def test_a_mistake_is_one_clear_line(bench, flags, message):
    status, output, errors = bench(*flags.split())
    assert (status in (1, 2), output, errors.count("\n")) == (True, "", 1)
    assert errors.startswith("gpullm: error: ")
    assert message in errors
