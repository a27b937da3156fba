import pytest
import typer

from gpullm.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_explains_each_flag(command_line, name):
    flags = [flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag.startswith("-")]
    status, output, _ = command_line(name, "--help")
    assert status == 0
    assert {"-lv", "--log-file"} <= set(flags) <= set(output.replace(",", " ").split())
    assert len(set(flags)) == len(flags)
    assert all(parameter.help for parameter in COMMANDS[name].params)


def test_the_help_gives_values_and_defaults(command_line):
    words = " ".join(command_line("run", "-h")[1].split())
    for part in (
        "--top-k N Keep the N likeliest tokens. 0 keeps all. Default: 40.",
        "--log-colors on|off|auto",
        "--file FILE",
    ):
        assert part in words


def test_each_command_s_summary_fits_on_its_line(command_line, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in command_line("--help")[1].partition("Commands:")[2]
