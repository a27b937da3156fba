"""Rules for the values of a JSON Schema in which an object's properties may come in any order.

llguidance's own compiler keeps the schema's order. A model that calls a tool does not, and would then lose the optional
arguments that it has passed over.
"""

import json
from typing import Any

from gpullm.constraints.frames import Frame, either, quoted
from gpullm.constraints.json_schema import MAX_NESTING, WHITE_SPACE
from gpullm.constraints.shapes import Shape, Shapes, members
from gpullm.errors import UnsupportedError

_SPACE = f"/{WHITE_SPACE}/?"
_ANY_NAME = r"""/"([^"\\\x00-\x1f\x7f]|\\[nrbtf\\"])*"/"""


class Values:
    """Writes the rules for one schema's objects and arrays. A subclass is a notation, and writes names and scalars."""

    def __init__(self, frame: Frame, schema: object) -> None:
        self.frame, self.shapes = frame, Shapes(schema)
        self._rules: dict[str, str] = {}
        self._comma = frame.lexeme(f'"," {_SPACE}')

    def rule(self, schema: Any = None, depth: int = 0) -> str:
        """Return the rule for a schema inside the root, or by default for the root."""
        schema = self.shapes.root if schema is None else schema
        if (key := repr(schema)) not in self._rules:
            if depth > MAX_NESTING:
                raise UnsupportedError(f"the schema nests more than {MAX_NESTING} levels")
            self._rules[key] = self.frame.declare()
            self.frame.define(self._rules[key], self.body(schema, depth + 1))
        return self._rules[key]

    def body(self, schema: Any, depth: int) -> str:
        return either([self.shape(shape, depth) for shape in self.shapes.some(schema)])

    def shape(self, shape: Shape, depth: int) -> str:
        if shape["type"] == "object":
            return self._enclosed("{", self._members(shape, depth), "}")
        if shape["type"] == "array":
            return self._enclosed("[", self._items(shape, depth), "]")
        return self.frame.rule(self.shapes.as_json(shape))

    def name(self, name: str) -> str:
        raise NotImplementedError

    def other_name(self, listed: list[str]) -> str:
        raise NotImplementedError

    def _enclosed(self, opener: str, inside: str, closer: str) -> str:
        start, end = map(self.frame.lexeme, (f"{quoted(opener)} {_SPACE}", f"{_SPACE} {quoted(closer)}"))
        return f"{start} {inside} {end}"

    def _members(self, shape: Shape, depth: int) -> str:
        (listed, others), colon = members(shape), self.frame.lexeme(f'" "? ":" {_SPACE}')

        def member(name: str, schema: Any) -> str:
            return self.frame.rule(f"{name} {colon} {self.rule(schema, depth)}")

        entries = [(member(self.name(name), x), is_due) for name, x, is_due in listed if is_due or self._admits_any(x)]
        unlisted = (
            [member(self.other_name([name for name, _, _ in listed]), others)] if self._admits_any(others) else []
        )
        return self.frame.any_order(entries, unlisted, self._comma)

    def _items(self, shape: Shape, depth: int) -> str:
        comma = f" {self._comma} "
        if "enum" in shape:
            return comma.join(self.rule({"enum": [value]}, depth) for value in shape["enum"][0])
        least, most, rest = shape.get("minItems", 0), shape.get("maxItems"), shape.get("items", True)
        items = [self.rule(schema, depth) for schema in shape.get("prefixItems", [])[:most]]
        may_be_empty = not least and not items
        if most == len(items) or not self._admits_any(rest):
            return comma.join(items)
        items = items or [self.rule(rest, depth)]
        if most != len(items):
            count = f"{{{max(0, least - len(items))},{'' if most is None else most - len(items)}}}"
            items[-1] += f" ({comma}{self.rule(rest, depth)}){count}"
        return f"({comma.join(items)})" + "?" * may_be_empty

    def _admits_any(self, schema: Any) -> bool:
        try:
            return bool(self.shapes.of(schema))
        except UnsupportedError:  # which writing its rule will raise, if the notation cannot enforce it
            return True


class JsonValues(Values):
    """JSON. Where there is no order to free, or only llguidance's compiler can enforce a schema, that is used."""

    def body(self, schema: Any, depth: int) -> str:
        try:
            shapes = self.shapes.some(schema)
            if any(_may_list_properties(shape) for shape in shapes):
                return either([self.shape(shape, depth) for shape in shapes])
        except UnsupportedError:
            if depth > MAX_NESTING:
                raise
        return self.shapes.as_json(schema)

    def shape(self, shape: Shape, depth: int) -> str:
        return (
            super().shape(shape, depth) if _may_list_properties(shape) else self.frame.rule(self.shapes.as_json(shape))
        )

    def name(self, name: str) -> str:
        return quoted(json.dumps(name, ensure_ascii=False))

    def other_name(self, listed: list[str]) -> str:
        return self.frame.lexeme(f"{_ANY_NAME} & ~{either(map(self.name, listed))}" if listed else _ANY_NAME)


def _may_list_properties(shape: Shape) -> bool:
    """Whether the shape, or a schema inside it, may be of an object that names its properties."""
    is_container = shape["type"] in ("object", "array") and "enum" not in shape
    return is_container and any(f"'{keyword}'" in repr(shape) for keyword in ("properties", "required", "$ref"))
