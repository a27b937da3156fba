"""The rewriting of a JSON Schema into one that llguidance enforces faithfully.

The result may admit fewer values than the user's schema, and never more. Each of its schemas is a boolean, or a `$ref`,
`allOf`, `anyOf` or `enum` alone, or else has none of those.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpullm.constraints import formats
from gpullm.constraints.keywords import check_keywords, resolve
from gpullm.constraints.patterns import MAX_COUNT, translate_pattern
from gpullm.constraints.unions import DisjointnessProver
from gpullm.errors import UnsupportedError

# llguidance follows schemas, properties and items by recursion, and a stack overflow would end the process.
MAX_NESTING = 100
MAX_PROPERTIES = 1000
MAX_ITEMS = 2000

# These bound the time to compile.
MAX_SCHEMAS = 20_000
MAX_ONE_OF = 400
_MAX_DIVISOR_DIGITS = 5

# llguidance holds numbers as doubles.
_MAX_SAFE_INTEGER = 2**53 - 1
_COUNTS = {"Length": MAX_COUNT, "Items": MAX_ITEMS, "Properties": MAX_PROPERTIES}
WHITESPACE_PATTERN = r" |\n( {0,32}|\t{0,8})"


def schema_text(schema: object) -> str:
    """Return the schema as JSON text, which is both a snapshot and its cache key."""
    if not isinstance(schema, Mapping | bool):
        raise TypeError(f"json_schema must be a dict or a Pydantic class, not {type(schema).__name__}")

    def as_dict(value: object) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"it holds a {type(value).__name__}")
        return dict(value)

    try:
        return json.dumps(schema, ensure_ascii=False, default=as_dict)
    except RecursionError:
        raise _too_deep() from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None


def rewritten_schema(text: str, *, is_class: bool = False) -> dict[str, Any]:
    """Parse and rewrite a schema. `is_class` says that it comes from a Pydantic class."""
    depth = 0
    for bracket in re.findall(r'"(?:[^"\\]|\\.)*+"|([\[\]{}])', text):
        depth += (bracket in ("[", "{")) - (bracket in ("]", "}"))
        if depth > MAX_NESTING:
            raise _too_deep()
    return _Rewriter(json.loads(text), is_class).rewrite()


def json_lark(rewritten: dict[str, Any]) -> str:
    """Return the body of a Lark rule for a rewritten schema."""
    # With \u, an unlisted property could respell a listed name and replace its value. Few constants need it.
    needs_codes = re.search(r"(?<!\\)\\u|\x7f", json.dumps(rewritten, ensure_ascii=False))
    options = {"whitespace_pattern": WHITESPACE_PATTERN, "json_allowed_escapes": 'nrbtf\\"' + "u" * bool(needs_codes)}
    return "%json " + json.dumps(rewritten | {"x-guidance": options})


def _too_deep() -> UnsupportedError:
    return UnsupportedError(f"json_schema nests more than {MAX_NESTING} levels")


class _Location(NamedTuple):
    """A position in the user's schema, with what the enclosing schemas imply for it."""

    pointer: str = "#"
    depth: int = 0
    is_alone: bool = True
    """No other schema describes this value, so none can ask for a property that this one does not list."""
    tags: tuple[str, ...] = ()
    """The discriminators of the unions that this value is a branch of."""
    is_rebased: bool = False

    def branch(self, *steps: object) -> "_Location":
        pointer = "/".join([self.pointer, *map(str, steps)])
        return self._replace(pointer=pointer if len(pointer) < 120 else "..." + pointer[-117:], depth=self.depth + 1)

    def child(self, *steps: object) -> "_Location":
        return self.branch(*steps)._replace(tags=())

    def refuse(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"json_schema, at {self.pointer}: {reason}")


class _Rewriter:
    def __init__(self, root: Any, is_class: bool) -> None:
        self._root, self._is_class = root, is_class
        self._names: dict[tuple[object, ...], str] = {}
        self._schemas = 0
        self._definitions: dict[str, Any] = {}
        self._exclusive: list[tuple[_Location, Any, list[Any], list[Any]]] = []

    def rewrite(self) -> dict[str, Any]:
        rewritten = {"allOf": [self._schema(self._root, _Location())], "$defs": self._definitions}
        prover = DisjointnessProver(rewritten, self._root if isinstance(self._root, dict) else {})
        for location, shared, branches, originals in self._exclusive:
            if len(branches) > MAX_ONE_OF:
                raise location.refuse(f"oneOf has more than {MAX_ONE_OF} branches; use anyOf or enum")
            for index, branch in enumerate(branches):
                alternatives = originals[:index] + originals[index + 1 :]
                if not all(prover.excludes([shared, branch], other) for other in alternatives):
                    raise location.refuse("the branches of oneOf may overlap; use anyOf, or give each a required const")
        return rewritten

    def _schema(self, schema: Any, location: _Location) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"json_schema, at {location.pointer}: a schema must be an object or a boolean")
        if location.depth > MAX_NESTING:
            raise _too_deep()
        self._schemas += 1
        if self._schemas > MAX_SCHEMAS:
            raise UnsupportedError(f"json_schema has more than {MAX_SCHEMAS:,} parts")
        schema = self._without_property_names(schema)
        check_keywords(schema, location.pointer)
        if schema is not self._root and "$id" in schema and not str(schema["$id"]).startswith("#"):
            location = location._replace(is_rebased=True)
        if _schema_count(schema) > 1:
            location = location._replace(is_alone=False)
        if isinstance(tag := schema.get("discriminator"), dict) and isinstance(tag.get("propertyName"), str):
            location = location._replace(tags=tuple(sorted({*location.tags, tag["propertyName"]})))

        own = self._bounds(schema, location) | self._array(schema, location) | self._object(schema, location)
        if "type" in schema and not self._repeats_type(schema):
            own["type"] = schema["type"]
        is_closed = own.get("additionalProperties") is False and "patternProperties" not in own
        if is_closed and own.get("maxProperties", -1) >= len(own.get("properties", ())):
            del own["maxProperties"]  # which llguidance refuses beside optional properties
        if "pattern" in schema:
            own["pattern"] = translate_pattern(schema["pattern"])
        # The order of the parts decides the order of the properties.
        parts = [own] if own and "properties" not in schema else []
        for keyword, value in schema.items():
            if keyword == "properties":
                parts.append(own)
            elif keyword == "format":
                parts += self._format(value, location)
            elif keyword == "$ref":
                parts.append(self._reference(value, location))
            elif keyword in ("const", "enum"):
                _check_constants(value, location)
                parts.append({"enum": [value] if keyword == "const" else value})
            elif keyword in ("allOf", "anyOf", "oneOf"):
                branches = [self._schema(branch, location.branch(keyword, index)) for index, branch in enumerate(value)]
                parts += branches if keyword == "allOf" else [{"anyOf": branches}]
                if keyword == "oneOf":
                    self._exclusive.append((location, own, branches, value))
        return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True

    def _repeats_type(self, schema: dict[str, Any]) -> bool:
        """Return whether `type` only repeats that of the `$ref`, so that it can be dropped.

        llguidance cannot recurse through a `$ref` that has keywords beside it.
        """
        target = resolve(self._root, schema["$ref"]) if "$ref" in schema else None
        return isinstance(target, dict) and "$ref" not in target and target.get("type") == schema["type"]

    def _reference(self, reference: str, location: _Location) -> dict[str, str]:
        if location.is_rebased:
            raise location.refuse("a $ref under a nested $id cannot be followed")
        target = resolve(self._root, reference)
        key = id(target), location.is_alone, location.tags
        if key not in self._names:
            name = self._names[key] = str(len(self._names))
            inside = location._replace(pointer=reference[-120:], depth=location.depth + 1)
            self._definitions[name] = self._schema(target, inside)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _format(self, name: str, location: _Location) -> list[dict[str, str]]:
        patterns = formats.CLASS_PATTERNS if self._is_class else formats.PATTERNS
        if name in patterns:
            return [{"pattern": translate_pattern(f"^({patterns[name]})$")}]
        if name in formats.BUILT_IN:
            return [{"format": name}]
        # To a validator an unknown format is an annotation, but Pydantic checks its own.
        if self._is_class and name not in formats.FREE_TEXT:
            raise location.refuse(f"the format {name!r:.60} cannot be enforced")
        return []

    def _bounds(self, schema: dict[str, Any], location: _Location) -> dict[str, Any]:
        bounds: dict[str, Any] = {}
        for noun, limit in _COUNTS.items():
            if schema.get(f"min{noun}", 0) > limit:
                raise location.refuse(f"min{noun} is above {limit:,}")
            bounds |= {key: min(int(schema[key]), limit) for key in (f"min{noun}", f"max{noun}") if key in schema}
        for keyword, sign in (("minimum", 1), ("maximum", -1)):
            for key, bound in _range_end(schema, keyword, sign).items():
                if sign * bound > _MAX_SAFE_INTEGER:
                    raise location.refuse(f"the {keyword} is beyond 2**53")
                bounds[key] = max(-_MAX_SAFE_INTEGER, min(bound, _MAX_SAFE_INTEGER))
        if "multipleOf" in schema:
            bounds["multipleOf"] = divisor = schema["multipleOf"]
            if len(str(divisor).partition("e")[0].strip("0.").replace(".", "")) > _MAX_DIVISOR_DIGITS:
                raise location.refuse(f"multipleOf has more than {_MAX_DIVISOR_DIGITS} significant digits")
        return bounds

    def _array(self, schema: dict[str, Any], location: _Location) -> dict[str, Any]:
        first, rest = (
            ("items", "additionalItems") if isinstance(schema.get("items"), list) else ("prefixItems", "items")
        )
        array: dict[str, Any] = {}
        if first in schema:
            if len(schema[first]) > MAX_ITEMS:
                raise location.refuse(f"there are more than {MAX_ITEMS:,} {first}")
            array["prefixItems"] = [
                self._schema(item, location.child(first, at)) for at, item in enumerate(schema[first])
            ]
        if rest in schema:
            array["items"] = self._schema(schema[rest], location.child(rest))
        return array

    def _object(self, schema: dict[str, Any], location: _Location) -> dict[str, Any]:
        listed, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        # Pydantic leaves a discriminator with a default out of `required`, yet cannot read the union without it.
        required = list(dict.fromkeys([*schema.get("required", ()), *(tag for tag in location.tags if tag in listed)]))
        names = {*listed, *required}
        if len(names) > MAX_PROPERTIES or len(patterns) > MAX_NESTING:
            raise location.refuse(f"there are more than {MAX_PROPERTIES:,} properties or {MAX_NESTING} patterns")
        if schema.get("minProperties", 0) > len(required) + 1:
            raise location.refuse("minProperties cannot be enforced, since a model may repeat a name")
        result: dict[str, Any] = {"required": required} if required else {}
        inside = location._replace(is_alone=location.is_alone and not (listed and patterns))
        if "properties" in schema:
            result["properties"] = {
                name: self._schema(value, inside.child("properties", name)) for name, value in listed.items()
            }
        if patterns:
            result["patternProperties"] = {
                translate_pattern(pattern): self._schema(value, inside.child("patternProperties", pattern))
                for pattern, value in patterns.items()
            }
            if len(result["patternProperties"]) < len(patterns):
                raise location.refuse("two patternProperties are the same regex")
        if "additionalProperties" in schema:
            rest = self._schema(schema["additionalProperties"], location.child("additionalProperties"))
            result["additionalProperties"] = rest
        elif location.is_alone and (patterns or "properties" in schema):
            # Whoever lists properties wants those, and a model that may invent more seldom stops.
            needs_others = len(names) > len(listed) if patterns else len(names) < schema.get("minProperties", 0)
            if needs_others:
                return result
            result["properties"] = result.get("properties", {}) | {
                name: True for name in required if name not in listed
            }
            result |= {"type": "object", "additionalProperties": False}
        return result

    def _without_property_names(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Restate a `propertyNames` enum or pattern, as Pydantic writes for a map, with other keywords."""
        names = schema.get("propertyNames")
        if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties"}:
            return schema
        if names.keys() == {"$ref"} and isinstance(names["$ref"], str):
            names = resolve(self._root, names["$ref"])
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return schema
        keywords, values = names.keys() - {"type", "title", "description"}, schema.get("additionalProperties", True)
        check_keywords(names, "propertyNames")
        if keywords == {"enum"}:
            said = {"properties": {name: values for name in names["enum"] if isinstance(name, str)}}
        elif keywords == {"pattern"}:
            said = {"patternProperties": {names["pattern"]: values}}
        else:
            return schema
        return schema | said | {"propertyNames": True, "additionalProperties": False}


def _range_end(schema: dict[str, Any], keyword: str, sign: int) -> dict[str, float]:
    """Return the `minimum` (sign 1) or `maximum` (sign -1), and its exclusive form as a number."""
    exclusive_keyword = f"exclusive{keyword.title()}"
    end = {keyword: schema[keyword]} if keyword in schema else {}
    exclusive = schema.get(exclusive_keyword, False)
    if isinstance(exclusive, bool):  # as in draft 4
        exclusive = end.get(keyword) if exclusive else None
    if exclusive is None:
        return end
    # llguidance admits 1 between an exclusive 1 and 1.5, but not between 1.000001 and 1.5.
    if 0 <= sign * exclusive <= _MAX_SAFE_INTEGER and exclusive % 1 == 0:
        step = max(1e-6, abs(exclusive) * 1e-14) if exclusive else 1e-30
        end[keyword] = sign * max(sign * exclusive + min(step, 1), sign * end.get(keyword, exclusive))
    return end | {exclusive_keyword: exclusive}


def _schema_count(schema: dict[str, Any]) -> int:
    """Count the schemas that apply here and may each describe an object's or array's contents."""
    own = (
        "properties",
        "patternProperties",
        "additionalProperties",
        "required",
        "minProperties",
        "items",
        "prefixItems",
    )
    joined = ("$ref", "anyOf", "oneOf", "const", "enum")
    return any(key in schema for key in own) + sum(key in schema for key in joined) + len(schema.get("allOf", ()))


def _check_constants(value: Any, location: _Location) -> None:
    if isinstance(value, list | dict):
        if len(value) > MAX_PROPERTIES and isinstance(value, dict):
            raise location.refuse(f"a constant has more than {MAX_PROPERTIES:,} properties")
        for child in value.values() if isinstance(value, dict) else value:
            _check_constants(child, location)
    elif isinstance(value, int | float) and not abs(value) <= _MAX_SAFE_INTEGER:
        raise location.refuse(f"the constant {value!r:.60} is beyond 2**53")
