"""Rules for the values of a JSON Schema in which an object's properties may come in any order.

llguidance's own compiler keeps the schema's order. A model that calls a tool does not, and would then lose the optional
arguments that it has passed over.
"""

import json
from typing import Any

from gpullm.constraints.builder import GrammarBuilder, either, quoted
from gpullm.constraints.json_schema import MAX_NESTING, WHITESPACE_PATTERN
from gpullm.constraints.schema_cases import SchemaCase, SchemaCases, members
from gpullm.errors import UnsupportedError

_SPACE = f"/{WHITESPACE_PATTERN}/?"
_ANY_NAME = r"""/"([^"\\\x00-\x1f\x7f]|\\[nrbtf\\"])*"/"""


class ValueRules:
    """A builder of the rules for one schema's objects and arrays.

    A subclass is a notation, and writes names and scalars.
    """

    def __init__(self, builder: GrammarBuilder, schema: object) -> None:
        self.builder, self.cases = builder, SchemaCases(schema)
        self._rules: dict[str, str] = {}
        self._comma = builder.lexeme(f'"," {_SPACE}')

    def rule(self, schema: Any = None, depth: int = 0) -> str:
        """Return the rule for a schema inside the root, or by default for the root."""
        schema = self.cases.root if schema is None else schema
        if (key := repr(schema)) not in self._rules:
            if depth > MAX_NESTING:
                raise UnsupportedError(f"the schema nests more than {MAX_NESTING} levels")
            self._rules[key] = self.builder.declare()
            self.builder.define(self._rules[key], self.body(schema, depth + 1))
        return self._rules[key]

    def body(self, schema: Any, depth: int) -> str:
        """Return the body of a schema's rule: the alternation of its cases."""
        return either([self.case(case, depth) for case in self.cases.nonempty(schema)])

    def case(self, case: SchemaCase, depth: int) -> str:
        """Return the rule for one case of a schema."""
        if case["type"] == "object":
            return self._enclosed("{", self._members(case, depth), "}")
        if case["type"] == "array":
            return self._enclosed("[", self._items(case, depth), "]")
        return self.builder.rule(self.cases.as_json(case))

    def name(self, name: str) -> str:
        """Return the rule for a listed property name."""
        raise NotImplementedError

    def other_name(self, listed: list[str]) -> str:
        """Return the rule for any property name but the listed ones."""
        raise NotImplementedError

    def _enclosed(self, opener: str, inside: str, closer: str) -> str:
        start, end = map(self.builder.lexeme, (f"{quoted(opener)} {_SPACE}", f"{_SPACE} {quoted(closer)}"))
        return f"{start} {inside} {end}"

    def _members(self, case: SchemaCase, depth: int) -> str:
        (listed, others), colon = members(case), self.builder.lexeme(f'" "? ":" {_SPACE}')

        def member(name: str, schema: Any) -> str:
            return self.builder.rule(f"{name} {colon} {self.rule(schema, depth)}")

        entries = [
            (member(self.name(name), x), is_required)
            for name, x, is_required in listed
            if is_required or self._admits_any(x)
        ]
        unlisted = (
            [member(self.other_name([name for name, _, _ in listed]), others)] if self._admits_any(others) else []
        )
        return self.builder.any_order(entries, unlisted, self._comma)

    def _items(self, case: SchemaCase, depth: int) -> str:
        comma = f" {self._comma} "
        if "enum" in case:
            return comma.join(self.rule({"enum": [value]}, depth) for value in case["enum"][0])
        min_count, max_count, rest = case.get("minItems", 0), case.get("maxItems"), case.get("items", True)
        items = [self.rule(schema, depth) for schema in case.get("prefixItems", [])[:max_count]]
        may_be_empty = not min_count and not items
        if max_count == len(items) or not self._admits_any(rest):
            return comma.join(items)
        items = items or [self.rule(rest, depth)]
        if max_count != len(items):
            count = f"{{{max(0, min_count - len(items))},{'' if max_count is None else max_count - len(items)}}}"
            items[-1] += f" ({comma}{self.rule(rest, depth)}){count}"
        return f"({comma.join(items)})" + "?" * may_be_empty

    def _admits_any(self, schema: Any) -> bool:
        try:
            return bool(self.cases.of(schema))
        except UnsupportedError:  # which writing its rule will raise, if the notation cannot enforce it
            return True


class JsonValueRules(ValueRules):
    """The rules for JSON notation.

    llguidance's own compiler is used where there are no properties to reorder, or where only it can enforce a schema.
    """

    def body(self, schema: Any, depth: int) -> str:
        try:
            cases = self.cases.nonempty(schema)
            if any(_may_list_properties(case) for case in cases):
                return either([self.case(case, depth) for case in cases])
        except UnsupportedError:
            if depth > MAX_NESTING:
                raise
        return self.cases.as_json(schema)

    def case(self, case: SchemaCase, depth: int) -> str:
        return super().case(case, depth) if _may_list_properties(case) else self.builder.rule(self.cases.as_json(case))

    def name(self, name: str) -> str:
        return quoted(json.dumps(name, ensure_ascii=False))

    def other_name(self, listed: list[str]) -> str:
        return self.builder.lexeme(f"{_ANY_NAME} & ~{either(map(self.name, listed))}" if listed else _ANY_NAME)


def _may_list_properties(case: SchemaCase) -> bool:
    """Return whether the case, or a schema inside it, may describe an object that names its properties."""
    is_container = case["type"] in ("object", "array") and "enum" not in case
    return is_container and any(f"'{keyword}'" in repr(case) for keyword in ("properties", "required", "$ref"))
