"""The tool-call parser for Gemma 4, whose notation is JSON with bare names, a token for the quote, and no escapes.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import re

from gpullm.chat.scanner import Parsing
from gpullm.chat.tool_parsers.base import NAME, ToolCallParser, as_json, escaped, other_name
from gpullm.chat.tools import Schema
from gpullm.constraints.builder import either, quoted
from gpullm.constraints.schema_cases import SchemaCase, string_lexeme
from gpullm.constraints.value_rules import ValueRules

_CLOSER, _QUOTE = "<tool_call|>", '<|"|>'


class GemmaParser(ToolCallParser):
    """A parser that converts Gemma 4's arguments to JSON as they stream."""

    opener = "<|tool_call>"
    template_markers = opener, _QUOTE
    markers = opener, _CLOSER, _QUOTE

    def read_call(self, opener: str) -> Parsing[None]:
        scanner, add = self.scanner, self.parts.add_arguments
        yield from self.read_head("call:", "{")
        depth, found = 1, "{"
        while depth and found not in ("", _CLOSER):
            word, found = yield from scanner.collect(_QUOTE, _CLOSER, *"{}[],:")
            word = word.strip()
            if word := word.strip("\"'") if found == ":" else word:
                add((found != ":" and as_json(word)) or f'"{escaped(word)}' + '"' * bool(found))
            if found == _QUOTE:
                add('"')
                found = yield from scanner.until(lambda text: add(escaped(text)), _QUOTE, is_expected=True)
                add('"' if found else "")
            elif found != _CLOSER:
                add(found + " " * (found in (",", ":")))
                depth += (found in ("{", "[")) - (found in ("}", "]"))
        yield from scanner.drop(_CLOSER)

    def call_rule(self, name: str, schema: Schema) -> str:
        return (
            f"{quoted(f'call:{name}')} {_GemmaValueRules(self.builder, schema).rule()} {self.builder.marker(_CLOSER)}"
        )


class _GemmaValueRules(ValueRules):
    def case(self, case: SchemaCase, depth: int) -> str:
        return self._string(string_lexeme(case)) if case["type"] == "string" else super().case(case, depth)

    def name(self, name: str) -> str:
        """Return the rule for a property name. The model sometimes puts a name in quotes, of any kind."""
        plain = [quoted(f"{quote}{name}{quote}") for quote in ("", '"', "'") if re.fullmatch(NAME, name)]
        return either([*plain, self._string(quoted(name))])

    def other_name(self, listed: list[str]) -> str:
        return self.builder.lexeme(other_name(listed))

    def _string(self, lexeme: str) -> str:
        return f"{self.builder.marker(_QUOTE)} {self.builder.until(_QUOTE, lexeme)}"
