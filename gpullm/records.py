"""Short reprs for the public objects, and JSON for the results among them."""

import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from typing import Any, ClassVar

_LEAST_LOGPROB = -9999.0  # OpenAI's value for minus infinity, which JSON lacks


class _ShortRepr(reprlib.Repr):
    """Cuts long texts and collections, and rounds floats to four digits."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring, self.maxother, self.maxlevel = 160, 240, 3

    def repr_dict(self, x: Mapping[Any, Any], level: int) -> str:
        """Keep the keys in their order, where `reprlib` would sort them."""
        if level <= 0:
            return "{...}"
        items = [f"{key!r}: {self.repr1(x[key], level - 1)}" for key in list(x)[: self.maxdict]]
        return "{" + ", ".join(items + ["..."] * (len(x) > self.maxdict)) + "}"

    repr_mappingproxy = repr_dict

    def repr_float(self, x: float, level: int) -> str:
        return repr(x if x.is_integer() else float(f"{x:.4g}"))


def short_repr(owner: object, /, **values: object) -> str:
    """Return `Class(name=value, ...)`, with each value cut short, and without those that are None."""
    shorten = _ShortRepr().repr
    shown = (f"{name}={shorten(value)}" for name, value in values.items() if value is not None)
    return f"{type(owner).__name__}({', '.join(shown)})"


def changed_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that are not at their defaults."""

    def default(field: Field[Any]) -> object:
        return field.default if field.default_factory is MISSING else field.default_factory()

    return {one.name: value for one in fields(instance) if (value := getattr(instance, one.name)) != default(one)}


class Record:
    """The base of the dataclasses that callers get as results. Its repr leaves out the fields at their defaults."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def to_dict(self) -> dict[str, Any]:
        """Return all its fields in JSON's types. Bytes become lists of numbers, and minus infinity becomes -9999."""
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}

    def to_json(self, *, indent: int | None = None) -> str:
        """Return `to_dict` as JSON text, which without an `indent` is one line."""
        return json.dumps(self.to_dict(), indent=indent)

    def __repr__(self) -> str:
        return short_repr(self, **changed_fields(self))


def _plain(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple | bytes):
        return [_plain(one) for one in value]
    return _LEAST_LOGPROB if value == -math.inf else value
