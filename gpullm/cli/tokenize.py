"""`gpullm tokenize`: show the tokens of a text."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gpullm.cli import options, reading
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.terminal import write_result
from gpullm.conversion.sources import read_metadata
from gpullm.tokenizers import Tokenizer


@options.with_shared
def tokenize(
    naming: options.Naming,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The text.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the text from a file.")] = None,
    stdin: Annotated[bool, Option("--stdin", help="Read it from standard input, even at a terminal.")] = False,
    ids: Annotated[bool, Option("--ids", help="Only the ids, as a JSON list.")] = False,
    bos: Annotated[bool, Option(help="Add the tokens that the model wants around a text.")] = True,
    parse_special: Annotated[bool, Option(help="Find control tokens in the text.")] = True,
    show_count: Annotated[bool, Option("--show-count", help="End with the number of tokens.")] = False,
) -> None:
    """Show the tokens of a text.

    It comes from -p, from -f or on standard input. By default they are the tokens that `gpullm run` would use. No
    weights are loaded.
    """
    name, overrides = naming.name(), naming.overrides()
    if stdin and (prompt is not None or file):
        raise typer.BadParameter("give the text with only one of -p, -f and --stdin")
    text = reading.read_text(None) if stdin else reading.required_text(prompt, file)
    with ProgressDisplay() as progress:
        tokenizer = Tokenizer(read_metadata(name, progress).overridden(overrides))
    tokens = tokenizer.encode(text, add_special=bos, parse_special=parse_special)
    lines = [str(tokens)] if ids else [f"{token:6} -> {_spelled(tokenizer, token)}" for token in tokens]
    write_result("".join(f"{line}\n" for line in lines + [f"Total number of tokens: {len(tokens)}"] * show_count))


def _spelled(tokenizer: Tokenizer, token: int) -> str:
    """On one line, and as bytes if it is only a part of a character."""
    data = tokenizer.token_bytes(token, special=True)
    try:
        return repr(data.decode())
    except UnicodeDecodeError:
        return repr(data)
