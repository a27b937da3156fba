"""JSON Schema's keywords: the value that each takes, which cannot be enforced, and how `$ref` resolves."""

import math
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from gpullm.errors import UnsupportedError

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *(
        "unevaluatedItems",
        "unevaluatedProperties",
        "$dynamicRef",
        "$recursiveRef",
        "divisibleBy",
        "extends",
        "disallow",
    ),
)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_type(value: Any) -> bool:
    return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_VALUES: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("type", f"one or more of {', '.join(_TYPES)}", _is_type),
    ("$ref pattern format", "a string", lambda value: isinstance(value, str)),
    ("enum prefixItems allOf anyOf oneOf", "a list", lambda value: isinstance(value, list)),
    ("properties patternProperties", "an object", lambda value: isinstance(value, dict)),
    ("required", "a list of names", _is_names),
    ("minLength maxLength minItems maxItems minProperties maxProperties", "a whole number, 0 or more", _is_count),
    ("minimum maximum", "a number", _is_number),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: _is_number(value) or isinstance(value, bool)),
    ("multipleOf", "a number above 0", lambda value: _is_number(value) and 0 < value < math.inf),
]
_CHECKS = {keyword: (wanted, check) for keywords, wanted, check in _VALUES for keyword in keywords.split()}


def check_keywords(schema: dict[str, Any], location: str) -> None:
    """Validate one schema's keywords, but not its subschemas.

    Unknown keywords are annotations, as they are to a validator.
    """
    for keyword, value in schema.items():
        if keyword in _CHECKS and not _CHECKS[keyword][1](value):
            raise ValueError(f"json_schema, at {location}: {keyword} must be {_CHECKS[keyword][0]}, not {value!r:.60}")
    for keyword in schema:
        if keyword in _UNSUPPORTED and not _is_no_op(keyword, schema):
            raise UnsupportedError(f"json_schema, at {location}: {keyword} cannot be enforced")


def _is_no_op(keyword: str, schema: dict[str, Any]) -> bool:
    if keyword == "uniqueItems":
        return schema[keyword] is False or schema.get("maxItems", math.inf) <= 1
    return keyword == "propertyNames" and schema[keyword] in (True, {}, {"type": "string"})


def resolve(root: Any, reference: str) -> Any:
    """Return the schema that a `$ref` points to within `root`. Nothing is ever fetched."""
    document, _, pointer = reference.partition("#")
    if document and document != str(root.get("$id", "")).partition("#")[0]:
        raise UnsupportedError(
            f"json_schema refers to {reference[:100]!r}, but only a $ref within the schema is followed"
        )
    if pointer and not pointer.startswith("/"):
        raise UnsupportedError(
            f"json_schema refers to the $anchor {reference[:100]!r}; use a pointer like #/$defs/name"
        )
    target = root
    for step in unquote(pointer).split("/")[1:]:
        children = {str(index): child for index, child in enumerate(target)} if isinstance(target, list) else target
        key = step.replace("~1", "/").replace("~0", "~")
        if not isinstance(children, dict) or key not in children:
            raise ValueError(f"json_schema refers to {reference[:100]!r}, which it does not have")
        target = children[key]
    return target
