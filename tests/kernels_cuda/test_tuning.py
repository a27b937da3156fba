"""Tests of the tuning tables."""

import pytest

from kernels_cuda import tuning
from kernels_cuda.tuning import Row, Table

PATHS = sorted(tuning.TABLES.glob("*.toml"))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_table_is_as_the_sweep_would_write_it_and_has_a_row_for_any_launch(path):
    table, hopper = Table.read(path), tuning.table_of(90)
    assert table.text() == path.read_text()
    assert table.rows.keys() == hopper.rows.keys()
    for kernel, rows in table.rows.items():
        assert not rows[-1].up_to
        assert all(row.use.keys() == hopper.rows[kernel][0].use.keys() for row in rows)
    is_timed = any(row.microseconds for rows in table.rows.values() for row in rows)
    assert is_timed == (table.timed_on != tuning.UNTIMED)


def test_a_launch_takes_the_first_row_whose_bounds_all_hold():
    rows = [Row({"tokens": 4, "routed": 0}, {"warps": 1}), Row({"tokens": 16}, {"warps": 2}), Row({}, {"warps": 4})]
    usual = tuning.table_of(90)
    with tuning.trying(90, Table("a card", {"kernel": rows})):
        launches = (4, False), (4, True), (5, False), (17, False)
        chosen = [tuning.choose(90, "kernel", tokens=tokens, routed=routed)["warps"] for tokens, routed in launches]
    assert chosen == [1, 2, 2, 4]
    assert tuning.table_of(90) is usual


@pytest.mark.parametrize(("chip", "stand_in"), [(80, 80), (86, 89), (87, 80), (90, 90), (100, 80), (121, 120)])
def test_a_chip_without_a_table_takes_one_that_fits_it(chip, stand_in):
    assert tuning.table_path(chip).name == f"sm_{stand_in}.toml"
    assert tuning.shared_memory_bytes(stand_in) <= tuning.shared_memory_bytes(chip)
