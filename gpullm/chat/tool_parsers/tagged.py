"""The tool-call parser for arguments between tags, as Qwen 3.5, GLM, MiniMax-M2, DeepSeek V3.2 and Muse write them.

<parameter name="city">Oslo</parameter>
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpullm.chat.markup import first_atom
from gpullm.chat.scanner import MismatchError, Parsing
from gpullm.chat.tool_parsers.base import ReplyContext, as_json, escaped, other_name
from gpullm.chat.tool_parsers.derived import CallFormat, DerivedParser
from gpullm.chat.tool_parsers.pythonic import PythonValueRules, constant_lexeme, from_python
from gpullm.chat.tools import Schema
from gpullm.constraints.builder import ANY_BYTES, ANY_TEXT, either, quoted
from gpullm.constraints.keywords import type_of
from gpullm.constraints.schema_cases import SchemaCase, SchemaCases, members, string_lexeme
from gpullm.constraints.value_rules import JsonValueRules, ValueRules
from gpullm.errors import UnsupportedError


class ValueTags(NamedTuple):
    """The markup between a parameter's name and its value, and that after the value."""

    opener: str
    closer: str

    @property
    def is_on_lines(self) -> bool:
        """Whether the value has lines of its own. Then only a closer on its own line ends it, so it may be XML."""
        return self.opener.endswith("\n") and self.closer.startswith("\n")


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(CallFormat):
    """A format in which strings stand between tags as they are, and other values as JSON.

    Attributes:
        parameter: The markup before a parameter's name.
        values: The tags that a value may have, each with the JSON types that the template writes in them.
        is_python: Whether the template writes lists and objects as Python does.
    """

    parameter: str
    values: Mapping[ValueTags, set[str]]
    is_python: bool

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, self.parameter, *(text for tags in self.values for text in tags)

    def __call__(self, context: ReplyContext) -> "TaggedParser":
        return TaggedParser(self, context)

    def tags_of(self, kind: str) -> list[ValueTags]:
        """Return the tags that a value of one JSON type may have."""
        return [tags for tags, kinds in self.values.items() if kind in kinds]

    def write_arguments(self, arguments: Mapping[str, Any], seal: Callable[[str], str]) -> str:
        text = ""
        for key, value in arguments.items():
            opener, closer = map(seal, self.tags_of(type_of(value))[-1])
            written = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text += seal(self.parameter) + key + opener + written + closer
        return text


class TaggedParser(DerivedParser):
    """A parser that converts tagged parameters to JSON.

    Strings have no quotes, so unless the tags differ by type, only the tool's schema can tell 750 from "750".
    """

    form: TaggedFormat
    writes_json = False

    def read_arguments(self, name: str) -> Parsing[None]:
        scanner, add, form = self.scanner, self.parts.add_arguments, self.form
        if not ((yield from self.is_next(form.parameter)) or (yield from self.is_next(form.tail))):
            raise MismatchError  # the name only begins like a tool's
        self.begin_call(name)
        separator, types_of = "", _types(self.tools.schemas[name])
        tags = {one.opener: one for one in sorted(form.values, key=lambda one: -len(one.opener))}
        while (yield from self.is_next(form.parameter)):
            yield from self.skip(form.parameter)
            key, found = yield from scanner.collect(*tags)
            add(f'{separator}"{escaped(key)}' + '": ' * bool(found))
            if not found or not (yield from self._read_value(tags[found], types_of(key))):
                return
            separator = ", "
        if (yield from self.is_next(form.tail)):
            add("}")
        yield from scanner.drop(first_atom(form.parameter))

    def call_rule(self, name: str, schema: Schema) -> str:
        values = (PythonValueRules if self.form.is_python else JsonValueRules)(self.builder, schema)
        return either(self._object(values, case) for case in values.cases.nonempty(values.cases.root))

    def _read_value(self, tags: ValueTags, types: set[str]) -> Parsing[bool]:
        """Emit a parameter's value as JSON, and return whether it was complete."""
        add, tagged = self.parts.add_arguments, self.form.values[tags]
        if tags.is_on_lines and (yield from self.scanner.take(tags.closer[1:])):  # an empty value, without its line
            add('""')
            return True
        types = types if "string" in tagged and len(tagged) > 1 else tagged
        if types == {"string"}:
            add('"')
            found = yield from self.scanner.until(lambda text: add(escaped(text)), tags.closer, is_expected=True)
            add('"' if found else "")
        else:
            text, found = yield from self.scanner.collect(tags.closer)
            value = from_python(text) if self.form.is_python and text.startswith(("[", "{")) else as_json(text)
            if not found and "string" not in types:
                value = text
            elif value is None or not _fits(json.loads(value), types):
                value = f'"{escaped(text)}' + '"' * bool(found)
            add(value)
        return bool(found)

    def _object(self, values: ValueRules, case: SchemaCase) -> str:
        builder, cases, start = self.builder, values.cases, self.markup_rule(self.form.parameter)
        (listed, others), entries, unlisted = members(case), [], []
        for name, schema, is_required in listed:
            if any(first_atom(tags.opener) in name for tags in self.form.values):
                raise UnsupportedError(f"the name {name!r:.60} cannot be written in a tag")
            if is_required or cases.of(schema):
                entries.append((builder.rule(f"{start} {quoted(name)} {self._value(values, schema)}"), is_required))
        if cases.of(others):
            other = builder.lexeme(other_name(name for name, _, _ in listed))
            unlisted.append(builder.rule(f"{start} {other} {self._value(values, others)}"))
        return builder.any_order(entries, unlisted)

    def _value(self, values: ValueRules, schema: Any) -> str:
        """Return the rule for a value, with its tags.

        One opener may extend another, as with `<![CDATA[`. The lexer never backtracks, so the extension is lexed as
        the start of a string.
        """
        cases, choices = values.cases.nonempty(schema), []
        for tags, kinds in self.form.values.items():
            openers = [other.opener for other in self.form.values]
            shortest = min(filter(tags.opener.startswith, openers), key=len)
            longer = [quoted(x[len(shortest) :]) for x in openers if x != tags.opener and x.startswith(tags.opener)]
            start = f"~({either(longer)} {ANY_BYTES}) &" if longer else ""
            start = quoted(tags.opener[len(shortest) :]) if tags.opener != shortest else start
            if fitting := [case for case in cases if case["type"] in kinds]:
                choices.append(f"{self.builder.literal(shortest)} {self._inside(values, fitting, tags, start)}")
        return either(choices)

    def _inside(self, values: ValueRules, cases: list[SchemaCase], tags: ValueTags, start: str) -> str:
        """Return the rule for a value of some cases, from after its opener. `start` begins a string's lexeme."""
        builder, closer, choices = self.builder, tags.closer, []
        for case in cases:
            if case["type"] == "string":
                if (text := string_lexeme(case)) == ANY_TEXT:  # which subsumes every other choice
                    empty = [builder.marker(closer[1:])] if tags.is_on_lines else []
                    return either([*empty, builder.until(closer, f"{start} {text}".strip())])
                text = _line_value(text, closer) if tags.is_on_lines else text
                choices.append(builder.until(closer, f"{start} {text}"))
            elif case["type"] in ("null", "boolean"):
                choices.append(builder.until(closer, constant_lexeme(case)))
            else:
                choices.append(f"{builder.rule(values.case(case, 0))} {builder.literal(closer)}")
        return either(choices)


def _line_value(text: str, closer: str) -> str:
    """Return a lexeme for the texts that can stand as a value, since no line of theirs would end it."""
    return rf'({text} & ~(({ANY_BYTES} "\n")? {quoted(closer.strip())} ("\n" {ANY_BYTES})?))'


def _types(schema: Schema) -> Callable[[str], set[str]]:
    """Return a function from a parameter's name to the types that it may have.

    If the schema cannot be enforced, only the parameter's `type` is read.
    """

    def declared(key: str) -> set[str]:
        try:
            types = schema["properties"][key]["type"]
            return {types} if isinstance(types, str) else set(types)
        except (KeyError, TypeError):
            return set()

    def derived(key: str) -> set[str]:
        parameters = (one.get("properties", {}).get(key, one.get("additionalProperties", True)) for one in objects)
        try:
            return {case["type"] for parameter in parameters for case in cases.of(parameter)}
        except UnsupportedError:
            return declared(key)

    try:
        cases = SchemaCases(schema)
        objects = cases.of(cases.root)
    except (UnsupportedError, ValueError):
        return declared
    return derived


def _fits(value: object, types: set[str]) -> bool:
    """Return whether a text that parses as this value means that value, and not a string."""
    name = type_of(value)
    return "string" not in types or (name != "string" and name in types) or (name == "integer" and "number" in types)
