"""The one place where the command line decodes a user's file or pipe, whichever editor or shell wrote it."""

import fcntl
import io
import json
import logging
import os
import shlex
import sys
import termios
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

import typer

from gpullm.images import InputImage
from gpullm.storage import user_path

logger = logging.getLogger(__name__)

_STANDARD_INPUT = "standard input"


def read_text(path: Path | None) -> str:
    """Return the text of a file, or of standard input for None, without the final newline that editors add."""
    with _open_text(path) as stream:
        return _refuse_nul(stream.read(), path).removesuffix("\n")


def read_image(path: Path) -> InputImage:
    """Return the image in a file."""
    try:
        return InputImage(path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def pasted_path(text: str) -> Path:
    """Return the file that a user has named, or has dropped on a terminal, which may quote it or make it a URL."""
    if not os.path.lexists(user_path(text)):
        with suppress(ValueError):  # it has a lone quote, or several words
            (text,) = shlex.split(text)
        if text.startswith("file://"):
            text = unquote(text.removeprefix("file://"), errors="surrogateescape")
    return Path(text)


def piped_lines() -> Iterator[str]:
    """Yield each line of standard input as soon as it arrives, without its newline."""
    with _open_text(None) as stream:
        for line in stream:
            yield _refuse_nul(line, None).removesuffix("\n")


def lines(path: Path, max_characters: int) -> Generator[str, None, None]:
    """Yield each line of a file, with its newline. No more than one is in memory."""
    with _open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(max_characters + 1), ""), 1):
            if len(line) > max_characters:
                raise ValueError(f"line {number} of {path} is longer than the limit of {max_characters:,} characters")
            yield _refuse_nul(line, path)


def text_or_file(text: str | None, path: Path | None, flags: str) -> str | None:
    """Return the text from one of a pair of options, such as `--grammar or --grammar-file`, or None."""
    if text is not None and path is not None:
        raise typer.BadParameter(f"give {flags}, not both")
    return text if path is None else read_text(path)


def required_text(text: str | None, path: Path | None) -> str:
    """Return the text from `-p`, `-f` or a pipe."""
    if (given := text_or_file(text, path, "-p or -f")) is not None:
        if _has_input_waiting():
            logger.warning("%s is not read, since -p or -f gives the text", _STANDARD_INPUT)
        return given
    if not is_piped():
        raise typer.BadParameter("give the text with -p, with -f or on standard input")
    return read_text(None)


def is_piped() -> bool:
    """Return whether standard input is open and is not a terminal."""
    return sys.stdin is not None and not sys.stdin.isatty()


def json_object(text: str, source: object) -> dict[str, Any]:
    """Parse a JSON object. Errors name `source`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source} must be a JSON object, in braces")
    return value


def _has_input_waiting() -> bool:
    """Return whether a pipe has bytes, without reading it: scripts often leave an empty one open for ever."""
    try:
        return is_piped() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except (OSError, ValueError):
        return False


@contextmanager
def _open_text(path: Path | None) -> Iterator[io.TextIOWrapper]:
    if path is None and sys.stdin is None:
        raise ValueError(f"{_STANDARD_INPUT} is closed")
    try:
        binary = user_path(path).open("rb") if path else cast(io.BufferedReader, sys.stdin.buffer)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    # Three bytes hold a BOM. Given four, `detect_encoding` would also guess at UTF-32, and at UTF-16 without a BOM.
    stream = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(3)[:3]))
    try:
        yield stream
    except UnicodeDecodeError as error:
        excerpt = error.object[max(0, error.start - 20) : error.end]
        raise _undecodable(path, f"see the end of {excerpt!r}") from None
    finally:
        stream.close() if path or binary.closed else stream.detach()


def _refuse_nul(text: str, path: Path | None) -> str:
    """Return `text` unless it has a NUL. UTF-16 without its BOM is often valid UTF-8, with one after each letter."""
    if "\0" in text:
        raise _undecodable(path, "it has zero bytes")
    return text


def _undecodable(path: Path | None, reason: str) -> ValueError:
    return ValueError(f"{path or _STANDARD_INPUT} is neither UTF-8 nor UTF-16 with a BOM ({reason}); save it as UTF-8")
