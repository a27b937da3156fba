"""Fifty varied schemas, each bounded so that a small model ends it in a few dozen tokens."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def text(most, **keywords):
    return {"type": "string", "maxLength": most, **keywords}


def whole(least, most, **keywords):
    return {"type": "integer", "minimum": least, "maximum": most, **keywords}


def matching(pattern):
    return {"type": "string", "pattern": pattern}


def formatted(name, **keywords):
    return {"type": "string", "format": name, **keywords}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


FLAG = {"type": "boolean"}
NULL = {"type": "null"}
DIGIT = whole(0, 9)

SCHEMAS: dict[str, dict] = {
    "boolean": FLAG,
    "null": NULL,
    "integer range": whole(-40, 125),
    "negative integer": whole(-999, -100),
    "exclusive bounds": record(die={"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 7}),
    "multiple": record(minutes=whole(15, 240, multipleOf=15)),
    "fraction": record(share={"type": "number", "minimum": 0, "maximum": 1}),
    "quarters": record(hours={"type": "number", "minimum": 0.5, "maximum": 8, "multipleOf": 0.25}),
    "short string": text(12),
    "string lengths": record(code=text(6, minLength=4)),
    "digits": matching(r"^\d{3}-\d{4}$"),
    "word characters": record(user=matching(r"^[a-z]\w{2,7}$")),
    "alternatives in a pattern": record(size=matching(r"^(\d{1,2}(px|em)|auto)$")),
    "unanchored pattern": text(8, pattern=r"\d"),
    "escapes in a pattern": matching(r'^[A-C]:\\"[a-z]{1,4}"$'),
    "date": record(born=formatted("date")),
    "time": formatted("time"),
    "date and time": formatted("date-time"),
    "duration": formatted("duration", maxLength=8),
    "email": formatted("email", maxLength=24),
    "address": record(host=formatted("ipv4")),
    "uuid": formatted("uuid"),
    "enum": {"enum": ["north", "northeast", "south", "west"]},
    "mixed enum": record(value={"enum": [1, 2.5, "three", None, False, [4], {"five": 5}]}),
    "enum beyond ASCII": record(city={"type": "string", "enum": ["Köln", "東京", "São Paulo", "🙂"]}),
    "const": {"const": {"version": 2, "tags": ["a\n", 'say "b"']}},
    "no properties": {"type": "object", "properties": {}},
    "person": record(name=text(12), age=whole(0, 120), member=FLAG),
    "optional properties": {"type": "object", "properties": {"bold": FLAG, "size": whole(8, 72), "font": text(8)}},
    "some required": {**record(id=DIGIT, note=text(8), done=FLAG), "required": ["done"], "additionalProperties": False},
    "awkward names": record(**{"a b": DIGIT, "$ref": FLAG, "größe": DIGIT, 'q"': NULL}),
    "nested objects": record(order=record(item=record(count=DIGIT), paid=FLAG)),
    "map": {"type": "object", "patternProperties": {"^[a-z]{1,5}$": DIGIT}, "minProperties": 1, "maxProperties": 2},
    "map with enum keys": {"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": DIGIT},
    "array of integers": array(whole(1, 99), 2, 4),
    "array of enums": array({"enum": ["red", "green", "blue"]}, 1, 3),
    "array of objects": array(record(x=DIGIT, y=DIGIT), 1, 2),
    "matrix": array(array(whole(0, 1), 2, 2), 2, 2),
    "tuple": {"type": "array", "prefixItems": [text(6), DIGIT, FLAG], "items": False, "minItems": 3},
    "draft 7 tuple": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"const": "move"}],
        "additionalItems": {"$ref": "#/definitions/step"},
        "minItems": 2,
        "maxItems": 3,
        "definitions": {"step": whole(-3, 3)},
    },
    "several types": record(label={"type": ["string", "null"], "maxLength": 8}),
    "any of": array({"anyOf": [DIGIT, text(4), NULL]}, 2, 3),
    "one of by type": {"oneOf": [whole(1, 5), {"enum": ["none", "all"]}, array(DIGIT, 1, 2)]},
    "one of by property": {"oneOf": [record(result=DIGIT), record(error=text(10))]},
    "discriminated union": {
        "oneOf": [{"$ref": "#/$defs/circle"}, {"$ref": "#/$defs/box"}],
        "discriminator": {"propertyName": "shape"},
        "$defs": {
            "circle": record(shape={"const": "circle"}, radius=DIGIT),
            "box": record(shape={"const": "box"}, width=DIGIT, height=DIGIT),
        },
    },
    "all of": {"allOf": [record(id=whole(0, 50)), record(id=whole(40, 99), live=FLAG)], "maxProperties": 2},
    "shared definition": {
        **record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}),
        "$defs": {"point": array(DIGIT, 2, 2)},
    },
    "keywords beside a reference": {"$ref": "#/$defs/score", "maximum": 20, "$defs": {"score": whole(10, 100)}},
    "recursion": array({"anyOf": [DIGIT, FLAG, {"$ref": "#"}]}, 0, 1),
    "tool call": record(
        name={"const": "get_weather"},
        arguments={
            "type": "object",
            "description": "Where, and in which unit",
            "properties": {"city": text(10), "unit": {"enum": ["C", "F"], "default": "C"}},
            "required": ["city"],
        },
    ),
}
