"""The output and input of the interactive commands, at a terminal or through pipes."""

import re
import shutil
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len, chop_cells

from gpullm.cli.logs import use_colour
from gpullm.cli.reading import is_piped, piped_lines
from gpullm.engine import Chunk

Multiline = Annotated[
    bool,
    typer.Option(
        "-mli", "--multiline-input", help="Make Enter start a new line. A backslash and Enter then sends the input."
    ),
]

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_result(text: str) -> None:
    """Write to standard output as UTF-8, since the locale's encoding may not hold a model's text."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


class Terminal:
    """Writes the model's text to standard output and all else to standard error, and tracks the line they share."""

    def __init__(self) -> None:
        self.line = ""  # what is on the terminal before its cursor

    def write_output(self, text: str) -> None:
        """Write the model's text, with control characters escaped if it goes to a terminal."""
        if sys.stdout.isatty():
            text = self._sanitize(text)
        write_result(text)

    def write_stderr(self, text: str, *, is_dim: bool = False) -> None:
        """Write text that is not a result, such as a prompt or reasoning."""
        if text := self._sanitize(text):
            sys.stderr.write(typer.style(text, dim=True) if is_dim and use_colour() else text)
            sys.stderr.flush()

    def write_reply(self, reply: Generator[Chunk, None, None]) -> Chunk:
        """Write a chat's reply as it streams, with its reasoning on standard error. Return the last chunk."""
        is_reasoning, has_begun = False, False
        try:
            with closing(reply):
                for chunk in reply:
                    self.write_stderr(chunk.reasoning, is_dim=True)
                    is_reasoning, has_begun = is_reasoning or bool(chunk.reasoning), True
                    if chunk.text and is_reasoning:
                        self.end_line()
                        self.write_stderr("\n")
                        is_reasoning = False
                    self.write_output(chunk.text)
        finally:
            if has_begun:
                self.write_output("\n")
            self.end_line()
        return chunk

    def end_line(self) -> None:
        """Start a new line unless the cursor is already at the start of one."""
        if self.line:
            self.write_stderr("\n")

    def redraw(self) -> None:
        """Draw the cursor's row again, after a progress bar has used it."""
        rows = chop_cells(self.line, shutil.get_terminal_size().columns)
        print(*rows[-1:], end="", file=sys.stderr, flush=True)

    def _sanitize(self, text: str) -> str:
        """Escape control characters, so that a model cannot command the terminal, and record the current line."""
        text = _CONTROLS.sub(lambda control: "" if control[0] == "\r" else repr(control[0])[1:-1], text)
        self.line = (self.line + text).rpartition("\n")[2]
        return text


class InputReader:
    """Reads one input after another, from a line editor or a pipe.

    An input goes on after a line that ends in a backslash, or with `is_multiline` after any other line.
    """

    def __init__(
        self, terminal: Terminal, *, is_multiline: bool, history: Path | None = None, commands: Sequence[str] = ()
    ) -> None:
        self._terminal, self._is_multiline, self._lines = terminal, is_multiline, piped_lines()
        self.is_interactive = sys.stdin is not None and not is_piped()
        self._edit = self._editor(history, commands) if self.is_interactive and sys.stderr.isatty() else None

    def read(self) -> str | None:
        """Return the next input, or None at the end."""
        if self._edit:
            return self._edit()
        lines = []
        for line in self._lines:
            lines.append(line.removesuffix("\\"))
            if not self._goes_on(line):
                break
        if self.is_interactive:
            self._terminal.line = ""
        return "\n".join(lines) if lines else None

    def _goes_on(self, line: str) -> bool:
        return line.endswith("\\") != self._is_multiline

    def _editor(self, history: Path | None, commands: Sequence[str]) -> Callable[[], str | None]:
        # Imported here, so that no other command waits for it.
        from prompt_toolkit import PromptSession
        from prompt_toolkit.completion import WordCompleter
        from prompt_toolkit.history import FileHistory
        from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
        from prompt_toolkit.output import create_output

        keys = KeyBindings()

        @keys.add("enter")
        def end_line(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            goes_on = self._goes_on(before := buffer.document.text_before_cursor)
            if before.endswith("\\"):
                buffer.delete_before_cursor()
            if goes_on:
                buffer.insert_text("\n")
            else:
                buffer.validate_and_handle()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        session: PromptSession[str] = PromptSession(
            multiline=True,
            key_bindings=keys,
            history=FileHistory(history) if history else None,
            completer=WordCompleter(list(commands), sentence=True) if commands else None,
            complete_while_typing=False,
            reserve_space_for_menu=0,
            enable_suspend=True,
            output=create_output(sys.stderr),
        )

        def edit() -> str | None:
            # The editor draws its whole line, so it takes over what is there already.
            if cell_len(self._terminal.line) > shutil.get_terminal_size().columns // 2:
                self._terminal.end_line()
            lead, self._terminal.line = self._terminal.line, ""
            print(end="\r", file=sys.stderr, flush=True)
            try:
                return session.prompt(lead)
            except EOFError:
                return None

        return edit
