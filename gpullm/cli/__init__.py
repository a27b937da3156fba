"""The command line. Generated text or results alone go to standard output; everything else goes to standard error."""

import logging
import signal
import sys
from typing import Annotated

import typer

import gpullm
from gpullm.cli import logs
from gpullm.cli.batch import batch
from gpullm.cli.bench import bench
from gpullm.cli.chat import chat
from gpullm.cli.command import Command
from gpullm.cli.convert import convert
from gpullm.cli.embed import embed
from gpullm.cli.info import devices, info
from gpullm.cli.models import list_models, pull, rm
from gpullm.cli.perplexity import perplexity
from gpullm.cli.quantize import quantize
from gpullm.cli.run import run
from gpullm.cli.serve import serve
from gpullm.cli.serve_flags import ServeCommand
from gpullm.cli.tokenize import tokenize
from gpullm.cli.tune import tune

logger = logging.getLogger(__name__)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (run, chat, serve, batch, bench, tune, perplexity, embed, tokenize, convert, quantize, info, devices):
    app.command(cls=ServeCommand if command is serve else Command)(command)
for name, command in (("list", list_models), ("pull", pull), ("rm", rm)):
    app.command(name, cls=Command)(command)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Run GGUF language models on NVIDIA GPUs and on CPUs."""
    if version:
        print(f"gpullm {gpullm.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    """Run a command and exit. A user's mistake gives one line and a non-zero status, with no traceback."""
    # As an exception, so that a half-written file is removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with logs.installed():
        try:
            sys.exit(app(prog_name="gpullm", standalone_mode=False))
        except (gpullm.Error, ValueError, OSError) as error:
            logger.debug("the traceback of the error follows", exc_info=True)
            message, status = str(error), 1
        except typer.TyperException as error:
            message, status = f"{error.format_message()} (see --help)", 2
        logger.error("%s", " ".join(message.splitlines()))
    sys.exit(status)
