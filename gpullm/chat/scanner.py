"""An incremental scanner for text that is still being generated.

A parser is a generator, which yields whenever it needs more text than there is. So it reads like a parser of whole
texts, and cannot tell how the text was chunked. Each character is looked at a bounded number of times.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from gpullm.constraints.builder import any_of

_Result = TypeVar("_Result")
Parsing = Generator[None, None, _Result]
Sink = Callable[[str], object]

WHITESPACE = " \t\r\n"
_FIRST_SURROGATE = 0xD800


class MismatchError(Exception):
    """The text is not what the parser expected, or has ended."""


class Scanner:
    """A cursor over streamed text.

    A token that is a marker, or a part of one, arrives as a lone surrogate, which no text holds. Parsers see only its
    spelling.
    """

    def __init__(self, token_markers: Iterable[str]) -> None:
        self.symbols = {marker: chr(_FIRST_SURROGATE + index) for index, marker in enumerate(token_markers)}
        self._spellings = {ord(symbol): marker for marker, symbol in self.symbols.items()}
        self._symbol = functools.cache(functools.partial(_with_symbols, self.symbols, any_of(self.symbols)))
        self._text, self._position, self._is_complete = "", 0, False
        self._recorded: list[str] | None = None

    @property
    def unread(self) -> str:
        """The text that the parser has left, since it may be the start of a marker."""
        return self._text[self._position :].translate(self._spellings)

    def add(self, text: str, *, is_last: bool) -> None:
        """Append newly generated text. `is_last` says that no more will come."""
        self._text, self._position, self._is_complete = self._text[self._position :] + text, 0, is_last

    def record(self, start: str = "") -> None:
        """Keep what is read from here on, in case it turns out to be plain text."""
        self._recorded = [start]

    def recorded(self) -> str:
        """Stop recording, and return what was read since `record`."""
        pieces, self._recorded = self._recorded or [], None
        return "".join(pieces)

    def at_end(self) -> Parsing[bool]:
        """Return whether the text has ended, waiting until that is known."""
        while self._position == len(self._text) and not self._is_complete:
            yield
        return self._position == len(self._text)

    def peek(self, marker: str) -> Parsing[bool]:
        """Return whether the marker comes next, without consuming it."""
        symbol = self._symbol(marker)
        while self._ends_within(symbol) and not self._is_complete:
            yield
        return self._text.startswith(symbol, self._position)

    def take(self, *markers: str) -> Parsing[str]:
        """Consume and return the first of the markers that comes next, or return ""."""
        for marker in markers:
            if (yield from self.peek(marker)):
                self._advance(len(self._symbol(marker)))
                return marker
        return ""

    def drop(self, marker: str) -> Parsing[None]:
        """Skip the marker if it comes next, even if the end of the text truncates it."""
        if not (yield from self.take(marker)) and self._ends_within(self._symbol(marker)):
            self._advance(len(self._text) - self._position)

    def whitespace(self) -> Parsing[str]:
        """Consume and return any whitespace."""
        return self.run(WHITESPACE)

    def run(self, characters: str) -> Parsing[str]:
        """Consume and return any run of these characters."""
        found = []
        while not (yield from self.at_end()) and self._text[self._position] in characters:
            found.append(self._advance(1))
        return "".join(found)

    def expect(self, *markers: str) -> Parsing[None]:
        """Consume each marker in turn, with any whitespace before it, or raise `MismatchError`."""
        for marker in markers:
            yield from self.whitespace()
            if not (yield from self.take(marker)):
                raise MismatchError

    def until(self, sink: Sink, *markers: str, is_expected: bool = False) -> Parsing[str]:
        """Stream text to `sink` up to the first of the markers. Consume and return that marker, or "" at the end.

        With `is_expected`, a partial marker at the very end is dropped.
        """
        symbols = tuple(map(self._symbol, markers))
        beginning = _beginnings(symbols)
        while True:
            found = beginning.search(self._text, self._position)
            if length := (found.start() if found else len(self._text)) - self._position:
                sink(self._advance(length))
            if found and (marker := (yield from self.take(*markers))):
                return marker
            if found and is_expected and any(self._ends_within(symbol) for symbol in symbols):
                self._advance(len(self._text) - self._position)
            elif found:
                sink(self._advance(1))
            elif (yield from self.at_end()):
                return ""

    def collect(self, *markers: str) -> Parsing[tuple[str, str]]:
        """Consume and return the text up to the first of the markers, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(pieces.append, *markers, is_expected=True)
        return "".join(pieces), marker

    def _ends_within(self, symbol: str) -> bool:
        return len(self._text) - self._position < len(symbol) and symbol.startswith(self._text[self._position :])

    def _advance(self, length: int) -> str:
        text = self._text[self._position : self._position + length].translate(self._spellings)
        self._position += length
        if self._recorded is not None:
            self._recorded.append(text)
        return text


def _with_symbols(symbols: dict[str, str], tokens: re.Pattern[str], marker: str) -> str:
    return tokens.sub(lambda token: symbols[token[0]], marker)


@functools.lru_cache(maxsize=256)
def _beginnings(symbols: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(symbol[0]) for symbol in symbols) or "(?!)")
