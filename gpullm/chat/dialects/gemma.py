"""Gemma 4. Its notation is JSON with bare names and a token for the quote, so with no escapes.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import re

from gpullm.chat.dialects.dialect import Dialect
from gpullm.chat.dialects.literals import NAME, as_json, escaped, other_name
from gpullm.chat.scanner import Reading
from gpullm.chat.tools import Schema
from gpullm.constraints.frames import either, quoted
from gpullm.constraints.shapes import Shape, string_lexeme
from gpullm.constraints.values import Values

_CLOSER, _QUOTE = "<tool_call|>", '<|"|>'


class Gemma(Dialect):
    opener = "<|tool_call>"
    signs = opener, _QUOTE
    markers = opener, _CLOSER, _QUOTE

    def read_call(self, opener: str) -> Reading[None]:
        scanner, add = self.scanner, self.parts.add_arguments
        yield from self.read_head("call:", "{")
        depth, found = 1, "{"
        while depth and found not in ("", _CLOSER):
            word, found = yield from scanner.word(_QUOTE, _CLOSER, *"{}[],:")
            word = word.strip()
            if word := word.strip("\"'") if found == ":" else word:
                add((found != ":" and as_json(word)) or f'"{escaped(word)}' + '"' * bool(found))
            if found == _QUOTE:
                add('"')
                found = yield from scanner.until(lambda text: add(escaped(text)), _QUOTE, is_due=True)
                add('"' if found else "")
            elif found != _CLOSER:
                add(found + " " * (found in (",", ":")))
                depth += (found in ("{", "[")) - (found in ("}", "]"))
        yield from scanner.drop(_CLOSER)

    def call_rule(self, name: str, schema: Schema) -> str:
        return f"{quoted(f'call:{name}')} {_GemmaValues(self.frame, schema).rule()} {self.frame.marker(_CLOSER)}"


class _GemmaValues(Values):
    def shape(self, shape: Shape, depth: int) -> str:
        return self._string(string_lexeme(shape)) if shape["type"] == "string" else super().shape(shape, depth)

    def name(self, name: str) -> str:
        """The model sometimes puts a name in quotes, of any kind."""
        plain = [quoted(f"{quote}{name}{quote}") for quote in ("", '"', "'") if re.fullmatch(NAME, name)]
        return either([*plain, self._string(quoted(name))])

    def other_name(self, listed: list[str]) -> str:
        return self.frame.lexeme(other_name(listed))

    def _string(self, lexeme: str) -> str:
        return f"{self.frame.marker(_QUOTE)} {self.frame.until(_QUOTE, lexeme)}"
