"""A parser for GBNF, llama.cpp's grammar notation."""

import re
import sys
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from gpullm.constraints.patterns import MAX_COUNT
from gpullm.errors import UnsupportedError
from gpullm.tokenizers import Tokenizer

MAX_DEPTH = 256
# llguidance takes quadratic time over a sequence of optional items.
MAX_SEQUENCE = 2000
MAX_ITEMS = 50_000

Ranges = tuple[tuple[int, int], ...]
"""Ranges that are inclusive at both ends."""


@dataclass(frozen=True)
class Text:
    """A string literal."""

    text: str


@dataclass(frozen=True)
class Characters:
    """A character class, as ranges of code points."""

    ranges: Ranges
    is_negated: bool


@dataclass(frozen=True)
class Tokens:
    """A token reference, as ranges of token ids."""

    ranges: Ranges
    is_negated: bool


class Item(NamedTuple):
    """An atom with its repeat counts. A string atom is the name of a rule."""

    atom: str | Text | Characters | Tokens
    min_count: int = 1
    max_count: int | None = 1


Rules = dict[str, list[list[Item]]]
"""The alternatives of each rule. A group is a rule too, with a name that starts with a parenthesis."""

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_OR_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_NAME = re.compile("[A-Za-z0-9_-]+")
_COUNT = re.compile("[0-9]+")
_CHARACTER = re.compile(r'\\(x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})|\\([trn\\"\[\]-])|[^\\]')
_TOKEN_IDS = re.compile(r"<\[([0-9]{1,10}(?:-[0-9]{1,10})?(?:,[0-9]{1,10}(?:-[0-9]{1,10})?)*)\]>")
_TOKEN_TEXT = re.compile(r"<(?!\[)[^>]*>")
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def read_gbnf(text: str, tokenizer: Tokenizer) -> Rules:
    """Parse a grammar to its rules. A syntax error raises `ValueError` with its line."""
    return _Reader(text.removeprefix("\ufeff"), tokenizer).rules()


class _Reader:
    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self._text, self._tokenizer = text, tokenizer
        self._position = self._depth = self._items = 0
        self._rules: Rules = {}
        self._first_uses: dict[str, int] = {}

    def rules(self) -> Rules:
        self._match(_SPACE_OR_LINES)
        while self._next():
            name = (self._match(_NAME) or self._fail("expected the name of a rule"))[0]
            self._skip()
            self._expect("::=")
            self._match(_SPACE_OR_LINES)
            self._rules[name] = self._alternatives()
            if self._next() not in ("", "\r", "\n"):
                self._fail("expected the end of the line")
            self._match(_SPACE_OR_LINES)
        for name, position in self._first_uses.items():
            if name not in self._rules:
                self._position = position
                self._fail(f"the rule {name[:60]} is not defined")
        if "root" not in self._rules:
            raise ValueError("grammar has no rule named root")
        return self._rules

    def _alternatives(self) -> list[list[Item]]:
        alternatives: list[list[Item]] = [[]]
        while True:
            items = alternatives[-1]
            if self._take("|"):
                alternatives.append([])
                self._match(_SPACE_OR_LINES)
            elif self._next() in ("*", "+", "?", "{"):
                if not items:
                    self._fail("there is nothing to repeat")
                atom = items[-1].atom if items[-1][1:] == (1, 1) else self._group([[items[-1]]])
                items[-1] = Item(atom, *self._repeat())
            elif (found := self._atom()) is not None:
                items.append(Item(found))
                self._items += 1
                if len(items) > MAX_SEQUENCE or self._items > MAX_ITEMS:
                    raise UnsupportedError(
                        f"grammar has more than {MAX_SEQUENCE:,} items in a row, or {MAX_ITEMS:,} in all"
                    )
            else:
                return alternatives
            self._skip()

    def _atom(self) -> str | Text | Characters | Tokens | None:
        if name := self._match(_NAME):
            self._first_uses.setdefault(name[0], name.start())
            return name[0]
        if self._take('"'):
            characters = []
            while not self._take('"'):
                characters.append(chr(self._character()))
            return Text("".join(characters))
        if self._take("["):
            return self._class()
        if self._take("."):
            return Characters((), is_negated=True)
        if self._next() in ("<", "!"):
            return self._tokens()
        if not self._take("("):
            return None
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise UnsupportedError(f"grammar nests more than {MAX_DEPTH} groups")
        self._skip()
        alternatives = self._alternatives()
        self._expect(")")
        self._depth -= 1
        return self._group(alternatives)

    def _group(self, alternatives: list[list[Item]]) -> str:
        name = f"({self._position}, {len(self._rules)})"
        self._rules[name] = alternatives
        return name

    def _class(self) -> Text | Characters:
        is_negated, ranges = self._take("^"), []
        while not self._take("]"):
            first = self._character()
            is_range = not self._text.startswith("-]", self._position) and self._take("-")
            ranges.append((first, self._character() if is_range else first))
        return Characters(tuple(ranges), is_negated) if ranges else Text("")

    def _character(self) -> int:
        found = self._match(_CHARACTER) or self._fail("unknown escape" if self._next() else 'a " or [ is not closed')
        if found[1]:
            return min(int(found[1][1:], 16), sys.maxunicode)
        return ord({"t": "\t", "r": "\r", "n": "\n"}.get(found[2], found[0][-1]))

    def _tokens(self) -> Tokens:
        is_negated = self._take("!")
        if ids := self._match(_TOKEN_IDS):
            ranges = tuple((int(part.split("-")[0]), int(part.split("-")[-1])) for part in ids[1].split(","))
            if not all(first <= last < len(self._tokenizer) for first, last in ranges):
                self._position = ids.start()
                self._fail(f"token id ranges must ascend, and lie between 0 and {len(self._tokenizer) - 1}")
            return Tokens(ranges, is_negated)
        text = self._match(_TOKEN_TEXT) or self._fail("expected <token> or <[id]>")
        tokens = self._tokenizer.encode(text[0], add_special=False)
        if len(tokens) != 1:
            self._position = text.start()
            self._fail("this is not one token of the model")
        return Tokens(((tokens[0], tokens[0]),), is_negated)

    def _repeat(self) -> tuple[int, int | None]:
        for sign, counts in _REPEATS.items():
            if self._take(sign):
                return counts
        self._expect("{")
        min_count = self._count()
        if min_count is None:
            self._fail("expected a count")
        max_count = self._count() if self._take(",") else min_count
        if max_count is not None and max_count < min_count:
            self._fail("the second count is below the first")
        self._expect("}")
        return min_count, max_count

    def _count(self) -> int | None:
        self._skip()
        digits = self._match(_COUNT)
        self._skip()
        if digits and (len(digits[0]) > 9 or int(digits[0]) > MAX_COUNT):
            raise UnsupportedError(f"grammar has a count above {MAX_COUNT:,}")
        return int(digits[0]) if digits else None

    def _skip(self) -> None:
        """Skip whitespace and comments, but not line breaks outside parentheses, where they end the rule."""
        self._match(_SPACE_OR_LINES if self._depth else _SPACE)

    def _next(self) -> str:
        return self._text[self._position : self._position + 1]

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._position):
            self._position = found.end()
        return found

    def _take(self, text: str) -> bool:
        is_next = self._text.startswith(text, self._position)
        self._position += len(text) * is_next
        return is_next

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(f"expected {text}")

    def _fail(self, reason: str) -> NoReturn:
        line = self._text.count("\n", 0, self._position) + 1
        rest = self._text[self._position : self._position + 20]
        raise ValueError(f"grammar, line {line}, at {repr(rest) if rest else 'the end'}: {reason}")
