"""From a request's bytes to its checked fields."""

import asyncio
import codecs
import math
from collections.abc import Mapping, Set
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from gpullm.sampling.params import SAMPLER_PARAMETERS
from gpullm.server import limits
from gpullm.server.failures import Failure, mistake

_SAMPLING = {*SAMPLER_PARAMETERS, "seed", "stop", "ignore_eos", "cache_prompt", "draft_tokens"}
CONSTRAINTS = {"json_schema", "grammar", "regex"}
ANY_OBJECT = {"type": "object"}

Item = TypeVar("Item")
Neutral = Mapping[str, tuple[object, ...]]

# Without `fail_fast`, a list of a million wrong items would make a million complaints.
Many = Annotated[list[Item], Field(fail_fast=True)]
Texts = Annotated[Many[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


class Fields(BaseModel):
    """A JSON object in which null means unset, and an unknown field is refused, since it may be meant to matter.

    Attributes:
        harmless: The fields that have no bearing on the result, whatever they hold.
        unsupported: For each field that gpullm cannot honour, the values that ask for nothing.
        passed_on: The fields that are checked by what takes them.
    """

    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())
    harmless: ClassVar[Set[str]] = frozenset()
    unsupported: ClassVar[Neutral] = {}
    passed_on: ClassVar[Set[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _meaningful(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kept, known = {}, {field.alias or name for name, field in cls.model_fields.items()}.union(cls.passed_on)
        for name, value in given.items():
            if value is None or name in cls.harmless or value in cls.unsupported.get(name, ()):
                continue
            if name not in known:
                verdict = "is not supported" if name in cls.unsupported else "is not a field that gpullm knows"
                raise mistake(name, f"{name} {verdict}")
            kept[name] = value
        return kept


class Sampling(Fields):
    """Also takes the fields of `SamplingParams` that are the same in every API."""

    passed_on = _SAMPLING | CONSTRAINTS

    def sampling(self) -> dict[str, Any]:
        """Some clients send an empty string for no constraint, or for no stop."""
        given = dict(self.model_extra or {})
        for name in (*CONSTRAINTS, "stop"):
            if given.get(name) == "":
                del given[name]
        if type(seed := given.get("seed")) is int and seed < -1:
            given["seed"] = seed % 2**64
        return given


def parsed(kind: type[Fields]) -> Any:
    """A dependency that gives the body. Its content type is not looked at, as `curl -d` sends the wrong one."""

    async def parse(request: Request) -> Fields:
        data: bytes = request.state.body
        # A short one takes less time than a thread would.
        return _parse(kind, data) if len(data) < 4096 else await asyncio.to_thread(_parse, kind, data)

    return Depends(parse)


def token_limit(name: str, count: int | None) -> dict[str, int | None]:
    """For `SamplingParams`. Clients ask for no limit with -1, or with -2 for a full context, which is the same here."""
    if count is not None and count < -2:
        raise mistake(name, f"{name} must be at least 0, or -1 for no limit, not {count}")
    return {} if count is None else {"max_tokens": None if count < 0 else count}


def with_schema(given: dict[str, Any], field: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """For `SamplingParams`, from an API's own field for a schema."""
    if others := sorted(CONSTRAINTS & given.keys()):
        raise mistake(field, f"{field} and {others[0]} cannot be used together")
    return {**given, "json_schema": schema}


def _parse(kind: type[Fields], data: bytes) -> Fields:
    try:
        value = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise Failure(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Failure(400, "the body must be a JSON object")
    _check_bounds(value)
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise _first_mistake(error) from None


def _check_bounds(value: object) -> None:
    level = [value]
    for _ in range(limits.NESTING + 1):
        if any(abs(item) > 2**64 if type(item) is int else type(item) is float and math.isinf(item) for item in level):
            raise Failure(400, "the body has a number that does not fit in 64 bits")
        if not (containers := [item for item in level if isinstance(item, dict | list)]):
            return
        level = [item for held in containers for item in (held.values() if isinstance(held, dict) else held)]
    raise Failure(400, f"the body is nested more than {limits.NESTING} levels deep")


def _first_mistake(error: ValidationError) -> Failure:
    first = error.errors(include_url=False, include_input=False, include_context=False)[0]
    field = ".".join(map(str, first["loc"]))
    return mistake(field, f"{field} is required" if first["type"] == "missing" else f"{field} is wrong: {first['msg']}")
