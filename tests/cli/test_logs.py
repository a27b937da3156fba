import logging
import re
from functools import partial

import pytest

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} "


@pytest.fixture
def gpullm(command_line, small_model):
    """Return a command that warns of its full context."""
    return partial(command_line, "run", small_model, "-dev", "cpu", "-p", "a", "-c", 8, "--ignore-eos")


@pytest.mark.parametrize(
    ("flags", "count"), [("-q", 0), ("-lv 1", 0), ("-lv warning", 1), ("", 2), ("-v", 3), ("--verbosity 4", 3)]
)
def test_each_level_adds_its_lines(gpullm, flags, count):
    errors = gpullm(*flags.split())[2]
    shown = [text in errors for text in ("gpullm: warning: ", "prompt tokens", "gpullm: debug: ")]
    assert shown == [True] * count + [False] * (3 - count)


def test_colour_and_times_are_there_on_request(gpullm):
    assert gpullm("-lv", 2)[2].startswith("gpullm: warning: the context")
    assert gpullm("-lv", 2, "--log-colors", "on")[2].startswith("\x1b[33m")
    assert re.match(TIME + "gpullm: warning", gpullm("-lv", 2, "--log-timestamps")[2])


def test_the_file_gets_times_and_errors_but_no_colour(gpullm, tmp_path):
    flags, handlers = ("-lv", 2, "--log-colors", "on", "--log-file", tmp_path / "log"), [*logging.getLogger().handlers]
    gpullm(*flags)
    gpullm(*flags, "--top-p", 2)
    assert re.fullmatch(f"{TIME}gpullm: warning: .*\n{TIME}gpullm: error: top_p.*\n", (tmp_path / "log").read_text())
    assert logging.getLogger().handlers == handlers


@pytest.mark.parametrize(
    ("flags", "message"), [("-lv loud", "-lv takes"), ("-v -q", "only one"), ("--log-file .", "cannot write the log")]
)
def test_a_mistake_is_one_clear_line(refusal, flags, message):
    assert message in refusal("devices", *flags.split())
