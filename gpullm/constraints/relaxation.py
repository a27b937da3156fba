"""Relaxations of a JSON Schema that cannot be enforced as it is. Each admits every value that the schema admits."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpullm.constraints.json_schema import MAX_NESTING, rewritten_schema, schema_text
from gpullm.constraints.keywords import resolve
from gpullm.errors import UnsupportedError

_MAPS = "properties", "patternProperties", "$defs", "definitions"
_LISTS = "anyOf", "allOf", "prefixItems"
_SINGLES = "items", "additionalItems", "additionalProperties"
_ANNOTATIONS = "description", "title", "default", "examples"
# What only JSON's notation can enforce, and what llguidance refuses in some combinations.
_COMPLEX = "patternProperties", "minProperties", "maxProperties", "allOf"
_STRUCTURAL = "type", "properties", "required", "items", "additionalProperties"


def relaxations(schema: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the schema without the keywords that fail alone, then without the complex ones, then only its structure."""
    for level in range(3):
        yield _relaxed(schema, schema, level, 0)


def _relaxed(schema: Any, root: Mapping[str, Any], level: int, depth: int) -> Any:
    def inner(part: Any) -> Any:
        return _relaxed(part, root, level, depth + 2)

    if not isinstance(schema, dict) or depth > MAX_NESTING - 10:
        return schema is not False
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        keyword = "anyOf" if keyword == "oneOf" and "anyOf" not in schema else keyword
        if (level > 0 and keyword in _COMPLEX) or (level > 1 and keyword not in _STRUCTURAL):
            continue
        if keyword in _MAPS and isinstance(value, dict):
            kept[keyword] = {name: inner(part) for name, part in value.items()}
        elif keyword in (*_LISTS, "items") and isinstance(value, list):
            kept[keyword] = list(map(inner, value))
        elif keyword in _SINGLES:
            kept[keyword] = inner(value)
        elif keyword not in ("oneOf", "$id", *_ANNOTATIONS) and _can_be_enforced(keyword, value, root):
            kept[keyword] = value
    # What a keyword that was left out had allowed must not be forbidden by the ones that are left.
    if any(
        key in schema and key not in kept for key in ("patternProperties", "allOf", "$ref", "if", "dependentSchemas")
    ):
        kept["additionalProperties"] = True
    if level > 1 and any(key in schema for key in ("anyOf", "oneOf")):
        kept["additionalProperties"] = True
    if "prefixItems" in schema and "prefixItems" not in kept:
        kept.pop("items", None)
    return kept


def _can_be_enforced(keyword: str, value: Any, root: Mapping[str, Any]) -> bool:
    try:
        if keyword == "$ref" and isinstance(value, str):
            resolve(root, value)
        else:
            rewritten_schema(schema_text({keyword: value}))
    except (UnsupportedError, ValueError):
        return False
    return True
