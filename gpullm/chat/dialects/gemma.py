"""Gemma 4. Its notation is JSON with bare names, in sorted order, and a token for the quote, so with no escapes.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import re
from typing import Any

from gpullm.chat.dialects.dialect import Dialect
from gpullm.chat.dialects.literals import NAME, as_json, escaped, other_name
from gpullm.chat.scanner import Reading
from gpullm.chat.tools import Schema
from gpullm.constraints.frames import Frame, either, quoted
from gpullm.constraints.shapes import Shape, Shapes, members, string_lexeme
from gpullm.errors import UnsupportedError

_CLOSER, _QUOTE = "<tool_call|>", '<|"|>'
# An object's rule grows with the square of its optional properties, and llguidance follows rules by recursion.
_MAX_PROPERTIES = 200
_MAX_DEPTH = 100


class Gemma(Dialect):
    opener = "<|tool_call>"
    signs = opener, _QUOTE
    markers = opener, _CLOSER, _QUOTE

    def read_call(self) -> Reading[None]:
        scanner, add = self.scanner, self.parts.add_arguments
        yield from self.read_head("call:", "{")
        depth, found = 1, "{"
        while depth and found not in ("", _CLOSER):
            word, found = yield from scanner.word(_QUOTE, _CLOSER, *"{}[],:")
            if word := word.strip():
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
        shapes = Shapes(schema)
        arguments = _Values(self.frame, shapes).rule(shapes.root, 0)
        return f"{quoted(f'call:{name}')} {arguments} {self.frame.marker(_CLOSER)}"


class _Values:
    """The rules for the values of one schema."""

    def __init__(self, frame: Frame, shapes: Shapes) -> None:
        self._frame, self._shapes, self._quote = frame, shapes, frame.marker(_QUOTE)
        self._rules: dict[str, str] = {}

    def rule(self, schema: Any, depth: int) -> str:
        if (key := repr(schema)) in self._rules:
            return self._rules[key]
        if depth > _MAX_DEPTH:
            raise UnsupportedError(f"the schema nests more than {_MAX_DEPTH} levels")
        name = self._rules[key] = self._frame.declare()
        return self._frame.define(name, either([self._shape(shape, depth + 1) for shape in self._shapes.some(schema)]))

    def _shape(self, shape: Shape, depth: int) -> str:
        if shape["type"] == "string":
            return self._string(string_lexeme(shape))
        if shape["type"] == "object":
            return f'"{{" {self._members(shape, depth)} "}}"'
        if shape["type"] == "array":
            return f'"[" {self._items(shape, depth)} "]"'
        return self._frame.rule(self._shapes.as_json(shape))

    def _string(self, lexeme: str) -> str:
        return f"{self._quote} {self._frame.until(_QUOTE, lexeme)}"

    def _members(self, shape: Shape, depth: int) -> str:
        listed, others = members(shape)
        if len(listed) > _MAX_PROPERTIES:
            raise UnsupportedError(f"an object has more than {_MAX_PROPERTIES} properties")
        entries = []
        for name, schema, is_required in sorted(listed, key=lambda member: member[0].lower()):
            if is_required or self._shapes.of(schema):
                key = quoted(name) if re.fullmatch(NAME, name) else self._string(quoted(name))
                entries.append((self._frame.rule(f'{key} ":" {self.rule(schema, depth)}'), "" if is_required else "?"))
        if self._shapes.of(others):
            key = self._frame.lexeme(other_name(name for name, _, _ in listed))
            entries.append((self._frame.rule(f'{key} ":" {self.rule(others, depth)}'), "*"))
        later = [self._frame.rule(f'("," {entry}){repeat}') for entry, repeat in entries]
        choices = []
        for index, (entry, repeat) in enumerate(entries):  # whichever comes first has no comma
            choices.append(" ".join([entry, *later[index + (repeat != "*") :]]))
            if not repeat:
                return either(choices)
        return either([*choices, '""'])

    def _items(self, shape: Shape, depth: int) -> str:
        if "enum" in shape:
            return ' "," '.join(self.rule({"enum": [value]}, depth) for value in shape["enum"][0])
        least, most, rest = shape.get("minItems", 0), shape.get("maxItems"), shape.get("items", True)
        items = [self.rule(schema, depth) for schema in shape.get("prefixItems", [])[:most]]
        may_be_empty = not least and not items
        if most == len(items) or not self._shapes.of(rest):
            return ' "," '.join(items)
        items = items or [self.rule(rest, depth)]
        if most != len(items):
            count = f"{{{max(0, least - len(items))},{'' if most is None else most - len(items)}}}"
            items[-1] += f' ("," {self.rule(rest, depth)}){count}'
        return "(" + ' "," '.join(items) + ")" + "?" * may_be_empty
