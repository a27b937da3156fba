"""Qwen 3 Coder and Qwen 3.5. Strings have no quotes, so only the tool's schema can tell 750 from "750".

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import json
from collections.abc import Callable
from typing import Any

from gpullm.chat.dialects.dialect import GAP, Dialect
from gpullm.chat.dialects.literals import as_json, escaped, other_name
from gpullm.chat.scanner import Reading
from gpullm.chat.tools import Schema
from gpullm.constraints.frames import ANY_TEXT, either, excluding, quoted
from gpullm.constraints.shapes import Shape, Shapes, members, string_lexeme, type_of
from gpullm.errors import UnsupportedError

_CLOSER, _PARAMETER, _END = "</tool_call>", "<parameter=", "</parameter>"
_ENDS = "\n" + _END, _END
_AS_PYTHON = {True: "True", False: "False", None: "None"}  # which is how the templates write them


class QwenXml(Dialect):
    opener = "<tool_call>"
    signs = opener, "<function=", _PARAMETER
    markers = opener, _CLOSER

    def read_call(self) -> Reading[None]:
        scanner, add = self.scanner, self.parts.add_arguments
        name = yield from self.read_head("<function=", ">")
        separator, types_of = "", _types(self.offer.schemas[name])
        yield from scanner.blanks()
        while (yield from scanner.take(_PARAMETER)):
            key, found = yield from scanner.word(">")
            add(f'{separator}"{escaped(key)}' + '": ' * bool(found))
            if not found or not (yield from self._read_value(types_of(key))):
                return
            separator = ", "
            yield from scanner.blanks()
        if (yield from scanner.take("</function>")):
            add("}")
            yield from scanner.blanks()
        for marker in (_CLOSER, "</function>", _PARAMETER):
            yield from scanner.drop(marker)

    def _read_value(self, types: set[str]) -> Reading[bool]:
        """Whether it was whole."""
        add = self.parts.add_arguments
        yield from self.scanner.take("\n")
        if types == {"string"}:
            add('"')
            found = yield from self.scanner.until(lambda text: add(escaped(text)), *_ENDS, is_due=True)
            add('"' if found else "")
        else:
            text, found = yield from self.scanner.word(*_ENDS)
            value = as_json(text)
            if not found and "string" not in types:
                value = text
            elif value is None or not _fits(json.loads(value), types):
                value = f'"{escaped(text)}' + '"' * bool(found)
            add(value)
        return bool(found)

    def any_call_rule(self) -> str:
        call = super().any_call_rule()
        return self.frame.rule(f'{GAP} {call} "</function>" {GAP} {self.frame.marker(_CLOSER)}')

    def call_rule(self, name: str, schema: Schema) -> str:
        shapes = Shapes(schema)
        objects = either(self._object(shapes, shape) for shape in shapes.some(shapes.root))
        return quoted(f"<function={name}>\n") + objects

    def _object(self, shapes: Shapes, shape: Shape) -> str:
        listed, others = members(shape)
        parameters = ['""']
        for name, schema, is_required in listed:
            if ">" in name:
                raise UnsupportedError(f"the name {name!r:.60} cannot be written in a tag")
            if is_required or shapes.of(schema):
                head = quoted(f"{_PARAMETER}{name}>\n")
                parameters.append(f"({head} {self._value(shapes, schema)})" + "?" * (not is_required))
        if shapes.of(others):
            head = self.frame.lexeme(rf'"{_PARAMETER}" {other_name(name for name, _, _ in listed)} ">\n"')
            parameters.append(f"({head} {self._value(shapes, others)})*")
        return " ".join(parameters)

    def _value(self, shapes: Shapes, schema: Any) -> str:
        frame, end = self.frame, quoted("\n" + _END)
        choices = []
        for shape in shapes.some(schema):
            if shape["type"] == "string":
                text = string_lexeme(shape)
                if text == ANY_TEXT:  # which takes in every other choice
                    choices = [frame.until(_END)]
                    break
                choices.append(frame.lazy(f"{excluding(text, _END)} {end}"))
            elif shape["type"] in ("null", "boolean"):
                values = shape.get("enum", [None] if shape["type"] == "null" else [True, False])
                words = (quoted(word) for value in values for word in (json.dumps(value), _AS_PYTHON[value]))
                choices.append(frame.lazy(f"{either(words)} {end}"))
            else:
                choices.append(f"{frame.rule(shapes.as_json(shape))} {end}")
        return rf'{either(choices)} "\n"'


def _types(schema: Schema) -> Callable[[str], set[str]]:
    """Those that each parameter may have. Of a schema that cannot be enforced, only the parameter's `type` is read."""

    def declared(key: str) -> set[str]:
        try:
            types = schema["properties"][key]["type"]
            return {types} if isinstance(types, str) else set(types)
        except (KeyError, TypeError):
            return set()

    def derived(key: str) -> set[str]:
        parameters = (one.get("properties", {}).get(key, one.get("additionalProperties", True)) for one in objects)
        try:
            return {shape["type"] for parameter in parameters for shape in shapes.of(parameter)}
        except UnsupportedError:
            return declared(key)

    try:
        shapes = Shapes(schema)
        objects = shapes.of(shapes.root)
    except (UnsupportedError, ValueError):
        return declared
    return derived


def _fits(value: object, types: set[str]) -> bool:
    """Whether a text that reads as this value is meant as that, and not as a string."""
    name = type_of(value)
    return "string" not in types or (name != "string" and name in types) or (name == "integer" and "number" in types)
