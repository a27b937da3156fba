"""The sweep from end to end: the compilers are real, the simulator gives the results, and the times are made up."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from bench import tune
from bench.sweep_work import Attention, Matmul
from kernels_cuda import tuning
from kernels_cuda.tuning import Row, Table

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the candidates are chosen for sm_90"),
    pytest.mark.parametrize("device", ["cuda"]),
]

MAT_VEC, ATTENTION = Matmul("Q4_0", 1, 40, 4096), Attention("F16", 1, 150, heads=4, kv_heads=2, size=64)


@pytest.fixture(scope="module")
def pool():
    with tune.compilers(1) as opened:
        yield opened


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sm_90.toml"


def drop_the_wait():
    os.environ.pop("TRITON_INTERPRET")
    import triton  # only now, so that it compiles

    from kernels_cuda.tiled import mmq

    mmq.awaited = triton.jit(unchanged)


def unchanged(totals):
    return totals


def timed_rows(path):
    return {kernel: row for kernel, rows in Table.read(path).rows.items() for row in rows if row.microseconds}


def test_the_quickest_tile_wins_unless_it_spills_does_not_compile_or_is_wrong(backend, pool, path, monkeypatch, capsys):
    start = {"tokens": 128, "rows": 128, "warps": 8, "stages": 3, "expands": 0}
    spilling, wrong, quicker = start | {"tokens": 256}, start | {"stages": 4}, start | {"stages": 2}
    monkeypatch.setattr(tune, "neighbours", lambda use: [spilling, wrong, quicker, start | {"rows": 48}])
    usual = Table("another card", tuning.table_of(90).rows | {"mmq": [Row({}, start, 1.0)]})
    path.write_text(usual.text())
    prepare = backend.device.prepare

    def prepare_one_that_writes_nothing(launch):
        return (lambda: None) if getattr(launch.kernel, "stages", None) == wrong["stages"] else prepare(launch)

    def timer(backend, calls):
        use = tuning.choose(90, "mmq")
        return 30e-6 if use == start else 20e-6 if use == quicker else 1e-6

    monkeypatch.setattr(backend.device, "prepare", prepare_one_that_writes_nothing)
    assert tune.Sweep(backend, path, pool, timer, lambda: False).run([Matmul("Q4_0", 65, 48, 256, times=2)]) == []
    assert Table.read(path) == Table("simulated sm_90", usual.rows | {"mmq": [Row({}, quicker, 40.0)]})
    verdicts = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert [verdicts[0], verdicts[2], verdicts[3]] == ["60.0 us", "WRONG RESULTS", "40.0 us"]
    assert "bytes of stack" in verdicts[1]
    assert "CompilationError" in verdicts[4]


@pytest.mark.slow
def test_a_tile_that_races_with_its_wgmma_is_never_timed(backend, path, monkeypatch, capsys):
    """Its results may well be right, as they are here."""
    monkeypatch.setattr(tune, "neighbours", lambda use: [])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=drop_the_wait) as racy:
        sweep = tune.Sweep(backend, path, racy, lambda *timed: 1e-6, lambda: False)
        assert sweep.run([Matmul("Q4_0", 16, 48, 1024)]) == [("small_batch", 0)]
    assert "registers of a running wgmma" in capsys.readouterr().out


def test_a_sweep_that_runs_out_of_time_has_saved_its_work_and_the_next_goes_on(backend, pool, path, monkeypatch):
    monkeypatch.setattr(tune, "neighbours", lambda use: [])
    timings = []

    def timer(backend, calls):
        timings.append(calls)
        return 1e-3

    tune.Sweep(backend, path, pool, timer, lambda: bool(timings)).run([MAT_VEC, ATTENTION])
    assert list(timed_rows(path)) == ["mat_vec"]
    tune.Sweep(backend, path, pool, timer, lambda: False).run([MAT_VEC, ATTENTION])
    assert list(timed_rows(path)) == ["mat_vec", "attention_splits"]
    assert len(timings) == 2


def test_a_row_with_no_right_result_is_reported_and_stays_untimed(backend, pool, path, monkeypatch):
    monkeypatch.setattr(tune, "neighbours", lambda use: [])
    monkeypatch.setattr(Matmul, "tolerance", 0)
    assert tune.Sweep(backend, path, pool, tune.graph_seconds, lambda: False).run([MAT_VEC]) == [("mat_vec", 0)]
    assert not path.exists()


def test_a_sweep_climbs_for_as_long_as_it_gains_more_than_noise(backend, pool, path, monkeypatch):
    monkeypatch.setattr(tune, "neighbours", lambda use: [{**use, "blocks": use["blocks"] // 2}])
    start = tuning.choose(90, "attention_splits", tokens=1)["blocks"]
    times = {start: 4e-3, start // 2: 3e-3, start // 4: 2e-3, start // 8: 1.99e-3}

    def timer(backend, calls):
        assert tune.graph_seconds(backend, calls) > 0
        return times[tuning.choose(90, "attention_splits", tokens=1)["blocks"]]

    tune.Sweep(backend, path, pool, timer, lambda: False).run([ATTENTION])
    assert timed_rows(path)["attention_splits"].use["blocks"] == start // 4
    assert ("replay", 1) in backend.device.log


def test_every_setting_of_every_row_has_a_neighbour(device):
    for chip in (80, 89, 90, 120):
        for row in (row for rows in tuning.table_of(chip).rows.values() for row in rows):
            varied = {name for use in tune.neighbours(row.use) for name in use if use[name] != row.use[name]}
            assert varied == row.use.keys()
