"""What a request allows the model to call."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gpullm.errors import UnsupportedError

logger = logging.getLogger(__name__)

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Offer:
    """`schemas` has the parameters of each tool that may be called. Under "none" there are only `names`."""

    names: Sequence[str]
    schemas: Mapping[str, Schema]
    is_forced: bool
    is_parallel: bool

    @classmethod
    def of(cls, tools: Sequence[Mapping[str, Any]], choice: str | Mapping[str, Any], is_parallel: bool) -> Self:
        """From what a `Chat` has checked. A tool that is asked for by name is called once."""
        names = [tool["function"]["name"] for tool in tools]
        schemas = {tool["function"]["name"]: _parameters(tool["function"]) for tool in tools if choice != "none"}
        if isinstance(choice, str):
            return cls(names, schemas, choice == "required", is_parallel)
        name = choice["function"]["name"]
        return cls(names, {name: schemas[name]}, is_forced=True, is_parallel=False)

    def rules(self, write: Callable[[str, Schema], str]) -> list[str]:
        """One for each tool. A schema that is wrong or cannot be enforced is an error only if the call is forced."""
        rules = []
        for name, schema in self.schemas.items():
            try:
                rules.append(write(name, schema))
            except (UnsupportedError, ValueError) as error:
                if self.is_forced:
                    raise type(error)(f"the parameters of the tool {name!r:.80}: {error}") from None
                logger.warning("the arguments of the tool %.80r are not held to its schema: %s", name, error)
                rules.append(write(name, {"type": "object"}))
        return rules


def _parameters(function: Mapping[str, Any]) -> Schema:
    """A tool that says nothing of its arguments takes none."""
    schema = function.get("parameters") or {}
    if schema.keys() <= {"type", "title", "description", "required", "$schema"}:
        return {"properties": {}, **schema, "type": "object"}
    return {**schema, "type": "object"}
