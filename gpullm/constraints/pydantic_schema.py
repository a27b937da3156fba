"""The JSON Schema of a Pydantic class, tightened where Pydantic checks more than its schema says."""

import functools
import inspect
from typing import Any

from gpullm.constraints.formats import LOCAL_DATE_TIME

_MAX_PLACES = 6


def class_schema(model: Any) -> Any:
    """Return the tightened JSON Schema of a Pydantic class."""
    # The signature leads to Pydantic's generator without an import of Pydantic.
    parameter = inspect.signature(model.model_json_schema).parameters.get("schema_generator")
    try:
        if parameter is None or not isinstance(parameter.default, type):
            return model.model_json_schema()
        return model.model_json_schema(schema_generator=_generator(parameter.default))
    except (TypeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{model.__name__} has no JSON Schema: {cause}") from error


@functools.cache
def _generator(base: Any) -> type:
    class Generator(base):
        def decimal_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
            """Describe a decimal as a number only, since a string would have to contain one."""
            keywords = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
            keywords["multiple_of"] = "multipleOf"
            parts = [{keyword: float(schema[key]) for key, keyword in keywords.items() if schema.get(key) is not None}]
            digits, places = schema.get("max_digits"), schema.get("decimal_places")
            if digits is not None:
                places = digits // 2 if places is None else places
                parts.append(
                    {"exclusiveMinimum": -(10 ** (digits - places)), "exclusiveMaximum": 10 ** (digits - places)}
                )
            if places is not None:
                parts.append({"multipleOf": float(f"1e-{min(places, _MAX_PLACES)}")})
            return {"type": "number", "allOf": parts}

        def datetime_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
            if schema.get("tz_constraint") == "naive":
                return {"type": "string", "pattern": f"^({LOCAL_DATE_TIME})$"}
            return super().datetime_schema(schema)

        def dict_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
            described = super().dict_schema(schema)
            if schema.get("keys_schema", {}).get("type") == "int":
                described["propertyNames"] = {"pattern": r"^(0|-?[1-9]\d{0,17})$"}
            return described

    return Generator
