"""The command line. Generated text or results alone go to standard output; everything else goes to standard error."""

import logging
import re
import signal
import sys
from typing import Annotated

import typer

import gpullm
from gpullm.cli import logs
from gpullm.cli.bench import bench
from gpullm.cli.chat import chat
from gpullm.cli.convert import convert
from gpullm.cli.embed import embed
from gpullm.cli.info import devices, info
from gpullm.cli.perplexity import perplexity
from gpullm.cli.quantize import quantize
from gpullm.cli.run import run
from gpullm.cli.tokenize import tokenize

logger = logging.getLogger(__name__)

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command()(run)
app.command()(chat)
app.command()(bench)
app.command()(perplexity)
app.command()(embed)
app.command()(tokenize)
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


def _refuse_unknown_words(name: str, arguments: list[str]) -> None:
    """llama.cpp has flags such as `-fa`, which the parser would take for `-f a` and then complain of something else."""
    if not (command := getattr(typer.main.get_command(app), "commands", {}).get(name)):
        return
    takes_value = {flag: not getattr(one, "is_flag", False) for one in command.params for flag in one.opts}
    words = iter(arguments)
    for word in words:
        if word.startswith("-") and takes_value.get(word):
            next(words, None)
        elif re.fullmatch("-[a-z][-a-z]+", word) and word not in takes_value:
            raise typer.TyperException(f"No such option: {word}")


def main() -> None:
    """A user's mistake is one line and a non-zero exit, with no traceback."""
    # As an exception, so that a half-written file is removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with logs.installed():
        try:
            _refuse_unknown_words("".join(sys.argv[1:2]), sys.argv[2:])
            sys.exit(app(prog_name="gpullm", standalone_mode=False))
        except (gpullm.Error, ValueError, OSError) as error:
            logger.debug("this is where it failed", exc_info=True)
            message, status = str(error), 1
        except typer.TyperException as error:
            message, status = f"{error.format_message()} (see --help)", 2
        logger.error("%s", " ".join(message.splitlines()))
    sys.exit(status)
