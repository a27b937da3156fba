"""The tools that a request allows the model to call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

Schema = Mapping[str, Any]

# These would end a name early in at least one tool-call format.
_UNWRITABLE = re.compile(r'["\\<>{}\[\]\x00-\x1f]|^\s|\s$')


@dataclass(frozen=True)
class ToolSet:
    """A request's tools, with its `tool_choice` applied.

    `schemas` has the parameters of each tool that may be called. Under "none" there are only `names`.
    """

    names: Sequence[str]
    schemas: Mapping[str, Schema]
    is_forced: bool
    is_parallel: bool

    @classmethod
    def of(cls, tools: Sequence[Mapping[str, Any]], choice: str | Mapping[str, Any], is_parallel: bool) -> Self:
        """Build the set from a `Chat`'s validated fields. A tool that is chosen by name is called once."""
        names = [tool["function"]["name"] for tool in tools]
        if unwritable := next(filter(_UNWRITABLE.search, names), None):
            raise ValueError(f"the tool name {unwritable!r:.80} has a quote, bracket or space that no call can hold")
        schemas = {tool["function"]["name"]: _parameters(tool["function"]) for tool in tools if choice != "none"}
        if isinstance(choice, str):
            return cls(names, schemas, choice == "required", is_parallel)
        name = choice["function"]["name"]
        return cls(names, {name: schemas[name]}, is_forced=True, is_parallel=False)


def _parameters(function: Mapping[str, Any]) -> Schema:
    """Return a tool's parameter schema. A tool that does not describe its arguments takes none."""
    schema = function.get("parameters") or {}
    if schema.keys() <= {"type", "title", "description", "required", "$schema"}:
        return {"properties": {}, **schema, "type": "object"}
    return {**schema, "type": "object"}
