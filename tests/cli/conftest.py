import io
import sys

import pytest

from gpullm.cli import main


@pytest.fixture
def command_line(monkeypatch, capfd):
    """Gives the exit status, the output and the errors."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["gpullm", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        capfd.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        return (end.value.code or 0, *capfd.readouterr())

    return run
