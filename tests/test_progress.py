"""The progress bar of library calls."""

import pytest

from gpullm import CancelledError
from gpullm.conversion import locate
from gpullm.progress import reporting


def finished_bars(text):
    """Return each line as a terminal would leave it, without the bar itself and the times."""
    lines = [line.rpartition("\r")[2] for line in text.split("\n")[:-1]]
    return [(line.partition(":")[0], line.rpartition("| ")[2].partition(" ")[0]) for line in lines]


def test_each_stage_gets_one_bar(capsys):
    download = [("Downloading", done, 2_000_000) for done in (0, 500_000, 2_000_000, 2_000_000)]
    twice = [("Compiling", done, 2) for done in (0, 1, 2)] * 2
    with reporting(True) as progress:
        for report in (("Waiting", 0, 1), ("Waiting", 0, 1), *download, *twice):
            progress(*report)
    output, errors = capsys.readouterr()
    assert not output
    assert finished_bars(errors) == [("Waiting", "0/1"), ("Downloading", "2.00M/2.00M"), *[("Compiling", "2/2")] * 2]


def test_a_download_s_bar_stays_on_its_line(hub, capsys):
    with reporting(True) as progress:
        locate("owner/tiny", progress)
    assert "\x1b" not in (errors := capsys.readouterr().err)
    assert [stage for stage, _ in finished_bars(errors)] == [
        "Downloading tiny.Q4_K_M.gguf",
        "Checking tiny.Q4_K_M.gguf",
    ]


def test_an_interrupted_bar_is_ended_where_it_stood(capsys):
    with pytest.raises(KeyboardInterrupt), reporting(True) as progress:
        progress("Generating", 3, 10)
        raise KeyboardInterrupt
    assert finished_bars(capsys.readouterr().err) == [("Generating", "3/10")]


@pytest.mark.parametrize("option", [None, False])
def test_without_a_bar_nothing_is_printed(option, capsys):
    with reporting(option) as progress:
        progress("Generating", 3, 10)
    assert capsys.readouterr() == ("", "")


def test_a_callback_cancels_by_returning_false_and_anything_else_is_refused():
    with pytest.raises(CancelledError, match="Generating, at 3 of 10"), reporting(lambda *report: False) as progress:
        progress("Generating", 3, 10)
    with pytest.raises(TypeError, match="True, False or a callable, not str"), reporting("bar"):
        pass
