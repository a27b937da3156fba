"""The command line's logging: its level, format and destinations."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpullm.storage import user_path

_option = partial(typer.Option, rich_help_panel="Logging")

_LEVELS = {
    **dict.fromkeys(("error", "0", "1"), logging.ERROR),
    **dict.fromkeys(("warning", "2"), logging.WARNING),
    **dict.fromkeys(("info", "3"), logging.INFO),
    **dict.fromkeys(("debug", "4", "5"), logging.DEBUG),
}
_COLOURS = {logging.DEBUG: "bright_black", logging.WARNING: "yellow", logging.ERROR: "red", logging.CRITICAL: "red"}


class _Formatter(logging.Formatter):
    """Formats lines as `gpullm: warning: ...`. Lines at the info level have no label."""

    default_msec_format = "%s.%03d"

    def __init__(self, *, has_time: bool = False, has_colour: bool = False) -> None:
        super().__init__()
        self._has_time, self._has_colour = has_time, has_colour

    def format(self, record: logging.LogRecord) -> str:
        label = "" if record.levelno == logging.INFO else f"gpullm: {record.levelname.lower()}: "
        if label and self._has_colour:
            label = typer.style(label, fg=_COLOURS.get(record.levelno), bold=True)
        return (f"{self.formatTime(record)} " if self._has_time else "") + label + super().format(record)


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a progress bar replaces to keep log lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


_console = _StderrHandler()


@dataclass(frozen=True)
class LogOptions:
    """The logging options, which every command has."""

    verbosity: Annotated[
        str,
        _option(
            "-lv",
            "--verbosity",
            "--log-verbosity",
            metavar="LEVEL",
            help="Log at this level: error, warning, info or debug, or 1 to 4. Progress and timings are info.",
        ),
    ] = "info"
    verbose: Annotated[bool, _option("-v", "--verbose", help="Log everything, like -lv debug.")] = False
    log_disable: Annotated[bool, _option("-q", "--log-disable", help="Log only errors, like -lv error.")] = False
    log_colors: Annotated[Literal["on", "off", "auto"], _option(help="Colour the log. auto does so on a terminal.")] = (
        "auto"
    )
    log_timestamps: Annotated[bool, _option("--log-timestamps", help="Start each line with the time.")] = False
    log_file: Annotated[Path | None, _option(help="Also append the log to this file, with times.")] = None

    def apply(self) -> None:
        """Set the log level and format, and open the log file."""
        if self.verbose + self.log_disable + (self.verbosity != "info") > 1:
            raise typer.BadParameter("give only one of -lv, -v and --log-disable")
        name = "debug" if self.verbose else "error" if self.log_disable else self.verbosity.lower()
        if name not in _LEVELS:
            raise typer.BadParameter(f"-lv takes error, warning, info, debug or 1 to 4, not {self.verbosity!r}")
        logging.getLogger("gpullm").setLevel(_LEVELS[name])
        logging.getLogger().setLevel(max(_LEVELS[name], logging.WARNING))  # numba's debugging runs to megabytes
        has_colour = use_colour() if self.log_colors == "auto" else self.log_colors == "on"
        _console.setFormatter(_Formatter(has_time=self.log_timestamps, has_colour=has_colour))
        if self.log_file:
            try:
                file = logging.FileHandler(user_path(self.log_file), encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                raise ValueError(f"cannot write the log to {self.log_file}: {error.strerror}") from None
            file.setFormatter(_Formatter(has_time=True))
            logging.getLogger().addHandler(file)


def use_colour() -> bool:
    """Return whether standard error is a terminal that should get colour."""
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


@contextmanager
def installed() -> Iterator[None]:
    """Install the default logging for the length of a `with` block, and then restore what was there.

    The defaults report the mistakes that come before a command's flags are read.
    """
    root, ours = logging.getLogger(), logging.getLogger("gpullm")
    handlers, levels = set(root.handlers), {logger: logger.level for logger in (root, ours)}
    root.addHandler(_console)
    LogOptions().apply()
    try:
        yield
    finally:
        for handler in set(root.handlers) - handlers:
            root.removeHandler(handler)
            handler.close()
        for logger, level in levels.items():
            logger.setLevel(level)
