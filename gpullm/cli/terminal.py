"""A person at a terminal, or a pipe in their place: what is shown to them, and what they type."""

import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len, chop_cells

from gpullm.cli.logs import shows_colour
from gpullm.cli.reading import is_piped, piped_lines

Multiline = Annotated[
    bool,
    typer.Option(
        "-mli", "--multiline-input", help="Enter starts a new line of input, and a backslash and Enter sends it."
    ),
]

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_result(text: str) -> None:
    """As UTF-8, since a model may say what the locale's encoding cannot."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


class Screen:
    """The model's words go to standard output, and all else to standard error. On a terminal they share lines."""

    def __init__(self) -> None:
        self.line = ""  # what is on the terminal before its cursor

    def say(self, text: str) -> None:
        if sys.stdout.isatty():
            text = self._noted(text)
        write_result(text)

    def aside(self, text: str, *, is_dim: bool = False) -> None:
        if text := self._noted(text):
            sys.stderr.write(typer.style(text, dim=True) if is_dim and shows_colour() else text)
            sys.stderr.flush()

    def end_line(self) -> None:
        if self.line:
            self.aside("\n")

    def redraw(self) -> None:
        """The cursor's row, after something else has used it."""
        rows = chop_cells(self.line, shutil.get_terminal_size().columns)
        print(*rows[-1:], end="", file=sys.stderr, flush=True)

    def _noted(self, text: str) -> str:
        """A model's text must not move the cursor, or give the terminal other orders."""
        text = _CONTROLS.sub(lambda control: "" if control[0] == "\r" else repr(control[0])[1:-1], text)
        self.line = (self.line + text).rpartition("\n")[2]
        return text


class Keyboard:
    """Gives one input after another. A line that ends in a backslash goes on, or with `is_multiline` any other does."""

    def __init__(
        self, screen: Screen, *, is_multiline: bool, history: Path | None = None, commands: Sequence[str] = ()
    ) -> None:
        self._screen, self._is_multiline, self._lines = screen, is_multiline, piped_lines()
        self.is_person = sys.stdin is not None and not is_piped()
        self._edit = self._editor(history, commands) if self.is_person and sys.stderr.isatty() else None

    def read(self) -> str | None:
        """None at the end of the input."""
        if self._edit:
            return self._edit()
        lines = []
        for line in self._lines:
            lines.append(line.removesuffix("\\"))
            if not self._goes_on(line):
                break
        if self.is_person:
            self._screen.line = ""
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
            if cell_len(self._screen.line) > shutil.get_terminal_size().columns // 2:
                self._screen.end_line()
            lead, self._screen.line = self._screen.line, ""
            print(end="\r", file=sys.stderr, flush=True)
            try:
                return session.prompt(lead)
            except EOFError:
                return None

        return edit
