"""The tool-call parser for arguments in Python's notation, as LFM2 and OLMo 3 write them.

[weather(city="Oslo", days=3, units=['C'], hourly=True)]
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpullm.chat.scanner import Parsing
from gpullm.chat.tool_parsers.base import AS_PYTHON, GAP, ReplyContext, as_json, escaped, other_name
from gpullm.chat.tool_parsers.derived import CallFormat, DerivedParser
from gpullm.chat.tools import Schema
from gpullm.constraints.builder import ANY_TEXT, either, quoted
from gpullm.constraints.schema_cases import SchemaCase, members, string_lexeme
from gpullm.constraints.value_rules import ValueRules
from gpullm.errors import UnsupportedError

_QUOTES = "\"'"
_LITERAL = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|\w+""", re.DOTALL)
_ESCAPE = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})|\\\'|["\\\x00-\x1f]')


@dataclass(frozen=True, kw_only=True)
class PythonicFormat(CallFormat):
    """A format whose arguments are keywords, from after the opening parenthesis up to and with the closing one."""

    def __call__(self, context: ReplyContext) -> "PythonicParser":
        return PythonicParser(self, context)

    def write_arguments(self, arguments: Mapping[str, Any], seal: Callable[[str], str]) -> str:
        values = (json.dumps(x, ensure_ascii=False) if isinstance(x, str) else repr(x) for x in arguments.values())
        return ", ".join(f"{key}={value}" for key, value in zip(arguments, values, strict=True)) + ")"


class PythonicParser(DerivedParser):
    """A parser that converts each keyword argument to JSON when it is complete.

    Templates do not escape a string's quotes, so only a quote before a comma or the parenthesis ends an argument.
    """

    writes_json = False

    def read_arguments(self, name: str) -> Parsing[None]:
        scanner, add, separator, end = self.scanner, self.parts.add_arguments, "", ","
        self.begin_call(name)
        while end == ",":
            key, end = yield from scanner.collect("=", ")")
            if end == "=":
                add(f'{separator}"{escaped(key.strip())}": ')
                yield from scanner.whitespace()
                quote = yield from scanner.take(*_QUOTES)
                value, end = yield from (self._read_quoted(quote) if quote else self._read_literal())
                add(value if end else "")
                separator = ", "
        add("}" if end else "")

    def call_rule(self, name: str, schema: Schema) -> str:
        values = PythonValueRules(self.builder, schema)
        return f'{either(self._object(values, case) for case in values.cases.nonempty(values.cases.root))} ")"'

    def _read_quoted(self, quote: str) -> Parsing[tuple[str, str]]:
        """Return a string argument as JSON, and the sign that ends it."""
        pieces: list[str] = []
        ends = f"{quote},", f"{quote})"
        while (found := (yield from self.scanner.until(pieces.append, *ends, "\\\\", f"\\{quote}"))) not in (*ends, ""):
            pieces.append(found)
        return _json_string("".join(pieces)), found[1:]

    def _read_literal(self) -> Parsing[tuple[str, str]]:
        """Return any other argument as JSON, and the sign that ends it."""
        pieces, depth, quote = list[str](), 0, ""
        while found := (
            yield from self.scanner.until(pieces.append, *((quote, "\\\\", f"\\{quote}") if quote else "\"'[]{},)"))
        ):
            if found in ",)" and depth <= 0:
                break
            pieces.append(found)
            depth += (found in "[{") - (found in "]}")
            quote = ("" if quote else found) if found in _QUOTES else quote
        text = "".join(pieces).strip()
        return from_python(text) or f'"{escaped(text)}"', found

    def _object(self, values: "PythonValueRules", case: SchemaCase) -> str:
        builder, (listed, others) = self.builder, members(case)

        def argument(key: str, schema: Any) -> str:
            return builder.rule(f'{key} "=" {either(map(values.argument, values.cases.nonempty(schema)))}')

        if unwritable := next((name for name, _, _ in listed if re.search(r"[=)]|^\s|\s$", name)), None):
            raise UnsupportedError(f"the name {unwritable!r:.60} cannot be written as a keyword")
        entries = [(argument(quoted(name), x), must) for name, x, must in listed if must or values.cases.of(x)]
        other = builder.lexeme(other_name(name for name, _, _ in listed))
        unlisted = [argument(other, others)] if values.cases.of(others) else []
        return builder.any_order(entries, unlisted, builder.lexeme(f'"," {GAP}'))


class PythonValueRules(ValueRules):
    """The rules for values as JSON or Python spells them."""

    def case(self, case: SchemaCase, depth: int) -> str:
        if case["type"] == "string":
            text = string_lexeme(case)
            single = r"/([^'\\]|\\[^xuU])*/" if text == ANY_TEXT else rf"({text} & /[^'\\]*/)"
            return either([super().case(case, depth), self.builder.lexeme(f""""'" {single} "'" """)])
        if case["type"] in ("null", "boolean"):
            return constant_lexeme(case)
        return super().case(case, depth)

    def argument(self, case: SchemaCase) -> str:
        """Return the rule for a whole argument, in which a free string may have quotes without escapes."""
        if case["type"] != "string" or string_lexeme(case) != ANY_TEXT:
            return self.builder.rule(self.case(case, 0))
        strings = (rf"/{q}([^{q}\\]|{q}*\\(?s:.)|{q}+[^{q}\\,)])*{q}+/" for q in _QUOTES)
        return self.builder.lexeme(either(strings))

    def name(self, name: str) -> str:
        return either([quoted(json.dumps(name, ensure_ascii=False)), *[quoted(f"'{name}'")] * name.isidentifier()])

    def other_name(self, listed: list[str]) -> str:
        name = other_name(listed)
        return self.builder.lexeme(either(f"{quoted(quote)} {name} {quoted(quote)}" for quote in _QUOTES))


def constant_lexeme(case: SchemaCase) -> str:
    """Return a lexeme for the values of a null or boolean case, as JSON or Python spells them."""
    constants = case.get("enum", [None] if case["type"] == "null" else [True, False])
    return either(quoted(word) for value in constants for word in (json.dumps(value), AS_PYTHON[value]))


def from_python(text: str) -> str | None:
    """Return a Python or JSON literal as JSON, or None if the text is neither."""

    def converted(found: re.Match[str]) -> str:
        is_string = len(word := found[0]) > 1 and word[0] in _QUOTES and word[-1] == word[0]
        return _json_string(word[1:-1]) if is_string else as_json(word) or word

    return as_json(_LITERAL.sub(converted, text))


def _json_string(inside: str) -> str:
    """Return a Python string's inside as JSON. As in Python, a backslash that begins no escape stays."""

    def converted(found: re.Match[str]) -> str:
        return found[1] or (f"\\u00{found[2]}" if found[2] else escaped(found[0][-1]))

    return f'"{_ESCAPE.sub(converted, inside)}"'
