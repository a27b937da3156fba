"""Fixtures that run gpullm's commands, and a small model for them."""

import io
import sys

import pytest

from bench.shapes import Shape
from gpullm.cli import main
from gpullm.conversion.convert import convert, convert_mmproj
from gpullm.conversion.recoding import Options
from gpullm.files.checkpoint import Checkpoint
from gpullm.progress import no_progress
from tests.models.tiny import write_model
from tests.vision.checkpoints import CASES

SHAPE = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=900, context=64)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "model.gguf", SHAPE, "Q8_0")


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Return the file of a tiny Idefics 3, which has its projector beside it."""
    folder = tmp_path_factory.mktemp("vision")
    CASES["idefics3"].save(folder / "checkpoint")
    for write, name in ((convert, "seeing.gguf"), (convert_mmproj, "mmproj-seeing.gguf")):
        write(Checkpoint(folder / "checkpoint"), folder / name, "F32", Options(threads=1), no_progress)
    return folder / "seeing.gguf"


@pytest.fixture
def refusal(command_line):
    """Return a function that runs a command that must fail, and returns its one error line."""

    def run(*arguments, **options):
        status, output, errors = command_line(*arguments, **options)
        errors = errors.replace("Compiling kernels ...\n", "")  # which a test that finds no kernel cached may see
        assert (status in (1, 2), output, errors.count("\n")) == (True, "", 1), errors
        assert errors.startswith("gpullm: error: ")
        return errors

    return run


@pytest.fixture
def command_line(monkeypatch, capfd):
    """Return a function that runs a command, and returns its exit status, output and errors."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["gpullm", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        capfd.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        return (end.value.code or 0, *capfd.readouterr())

    return run
