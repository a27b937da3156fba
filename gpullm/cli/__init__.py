"""The command line. Generated text or results alone go to standard output; everything else goes to standard error."""

import logging
import re
import signal
import sys
from itertools import pairwise
from typing import Annotated

import typer

import gpullm
from gpullm.cli.bench import bench
from gpullm.cli.convert import convert
from gpullm.cli.info import devices, info
from gpullm.cli.quantize import quantize
from gpullm.cli.run import run

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command()(run)
app.command()(bench)
app.command()(convert)
app.command()(quantize)
app.command()(info)
app.command()(devices)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Run GGUF language models on NVIDIA GPUs and on CPUs."""
    if version:
        print(f"gpullm {gpullm.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _refuse_unknown_words(arguments: list[str]) -> None:
    """llama.cpp has flags such as `-fa`, which the parser would take for `-f a` and then complain of something else."""
    for previous, argument in pairwise(arguments):
        is_word = re.fullmatch("-[a-z]{2,}", argument) and previous not in ("-p", "--prompt", "--stop")
        if is_word and argument not in _flags_of(arguments[0]):
            raise typer.TyperException(f"No such option: {argument}")


def _flags_of(name: str) -> set[str]:
    command = getattr(typer.main.get_command(app), "commands", {}).get(name)
    return {flag for parameter in command.params for flag in parameter.opts} if command else set()


def main() -> None:
    """A user's mistake is one line and a non-zero exit, with no traceback."""
    logging.basicConfig(format="gpullm: warning: %(message)s", level=logging.WARNING)
    # As an exception, so that a half-written file is removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        _refuse_unknown_words(sys.argv[1:])
        sys.exit(app(prog_name="gpullm", standalone_mode=False))
    except (gpullm.Error, ValueError, OSError) as error:
        message, status = str(error), 1
    except typer.TyperException as error:
        message, status = f"{error.format_message()} (see --help)", 2
    print(f"gpullm: error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(status)
