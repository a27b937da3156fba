"""The parsing and validation of request bodies."""

import asyncio
import codecs
import math
from collections.abc import Iterator, Mapping, Set
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from fastapi import Depends, Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from gpullm.sampling.params import SAMPLER_PARAMETERS
from gpullm.server import limits
from gpullm.server.errors import ApiError, field_error
from gpullm.server.images import Images, encoded_size, find_images

_SAMPLING = {*SAMPLER_PARAMETERS, "seed", "stop", "ignore_eos", "cache_prompt", "draft_tokens", "reasoning_budget"}
CONSTRAINTS = {"json_schema", "grammar", "regex"}
ANY_OBJECT = {"type": "object"}

Item = TypeVar("Item")
NeutralValues = Mapping[str, tuple[object, ...]]

# Without `fail_fast`, a list of a million wrong items would make a million errors.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]
Texts = Annotated[FailFastList[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


class RequestBody(BaseModel):
    """A JSON object in which null means unset, and `8192.0` is an integer.

    A field that is not declared is ignored, as the products that we stand in for do. The gateway names it in the log
    and in a header of the response. So declare only what takes effect.

    Attributes:
        unsupported: The fields that the original honours, that change the result, and that gpullm cannot honour. Each
            has the values that ask for nothing. Any other value is a 400.
        spellings: Other common names of fields. The field's own name wins if both are there.
        forwarded: The fields that are checked by what takes them.
    """

    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())
    unsupported: ClassVar[NeutralValues] = {}
    spellings: ClassVar[Mapping[str, str]] = {}
    forwarded: ClassVar[Set[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or value in cls.unsupported.get(name, ()):
                continue
            if name in cls.unsupported:
                raise field_error(name, f"{name} is not supported")
            own = cls.spellings[name] if name in cls.spellings and given.get(cls.spellings[name]) is None else name
            kept[own] = int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
        return kept

    @cached_property
    def inline_images(self) -> Images:
        """The images anywhere in it. `Models.read_images` decodes them."""
        return dict(find_images(self))

    def ignored_fields(self) -> Iterator[str]:
        """Yield the path of each field that has no effect, such as `options.num_gpu`."""
        yield from (name for name in self.model_extra or () if name not in self.forwarded)
        for name, value in vars(self).items():
            parts = value if isinstance(value, list) else [value]
            for part in (part for part in parts if isinstance(part, RequestBody)):
                yield from (f"{name}.{inner}" for inner in part.ignored_fields())


class SamplingBody(RequestBody):
    """A body that also takes the fields of `SamplingParams` that are the same in every API."""

    forwarded = _SAMPLING | CONSTRAINTS
    spellings: ClassVar[Mapping[str, str]] = {
        "repetition_penalty": "repeat_penalty",
        **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), "reasoning_budget"),
    }

    def sampling(self) -> dict[str, Any]:
        """Return those fields as keyword arguments.

        An empty string, which some clients send, means no constraint or stop.
        """
        given = {name: value for name, value in (self.model_extra or {}).items() if name in self.forwarded}
        for name in (*CONSTRAINTS, "stop"):
            if given.get(name) == "":
                del given[name]
        if given.get("reasoning_budget") == -1:  # which in llama-server leaves the server's own
            del given["reasoning_budget"]
        if (self.model_extra or {}).get("reasoning_budget_message"):
            raise field_error("reasoning_budget_message", "reasoning_budget_message is not supported")
        if type(seed := given.get("seed")) is int and seed < -1:
            given["seed"] = seed % 2**64
        return given


def parsed_body(kind: type[RequestBody], *, list_field: str = "") -> Any:
    """Return a dependency that parses the body. The content type is ignored, since `curl -d` sends the wrong one.

    With `list_field`, the body is a bare list, which becomes that field.
    """

    async def parse(request: Request) -> RequestBody:
        data, request.state.body = request.state.body, None  # which may be large, and is not needed again
        parsed = partial(_parse, kind, data, list_field)
        # A short one takes less time than a thread would.
        body, ignored = parsed() if len(data) < 4096 else await asyncio.to_thread(parsed)
        request.state.ignored_fields.extend(ignored)
        return body

    return Depends(parse)


def token_limit(name: str, count: int | None) -> dict[str, int | None]:
    """Return `max_tokens` for `SamplingParams`, if `count` is set.

    Clients ask for no limit with -1, or with -2 for a full context, which is the same here.
    """
    if count is not None and count < -2:
        raise field_error(name, f"{name} must be at least 0, or -1 for no limit, not {count}")
    return {} if count is None else {"max_tokens": None if count < 0 else count}


def template_options(
    chat_template_kwargs: Mapping[str, Any], switch: bool | None, effort: str | None
) -> dict[str, Any]:
    """Return the `reasoning` and `template_variables` of a `Chat`. `switch` and `effort` are an API's own fields."""
    variables = dict(chat_template_kwargs)
    # The parser of the reply must know of these too, so they are not left to the template.
    switch = variables.pop("enable_thinking", switch)
    usual_effort = variables.pop("reasoning_effort", None)
    if not isinstance(switch, bool | None):
        raise field_error("chat_template_kwargs", "enable_thinking must be true or false")
    effort = effort or usual_effort
    reasoning = False if switch is False or effort == "none" else effort or switch
    return {"reasoning": reasoning, "template_variables": variables or None}


def with_schema(given: dict[str, Any], field: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Add the schema from an API's own field to the arguments for `SamplingParams`, unless they have a constraint."""
    if others := sorted(CONSTRAINTS & given.keys()):
        raise field_error(field, f"{field} and {others[0]} cannot be used together")
    return {**given, "json_schema": schema}


def _parse(kind: type[RequestBody], data: bytearray, list_field: str) -> tuple[RequestBody, list[str]]:
    """Return a body, and the paths of its ignored fields."""
    is_large = len(data) > limits.MAX_TEXT_BYTES
    if is_large:  # small values take many times their size once they are parsed
        _require_text_size(2 * _separator_count(data))
    if data.startswith(codecs.BOM_UTF8):
        del data[: len(codecs.BOM_UTF8)]
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if list_field:
        value = {list_field: value}
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    _check_bounds(value)
    try:
        body = kind.model_validate(value)
    except ValidationError as error:
        raise _first_error(error) from None
    image_size = encoded_size(body.inline_images)
    if is_large:
        _require_text_size(_characters(value) - image_size)
    return body, list(dict.fromkeys(body.ignored_fields()))


def _separator_count(data: bytearray) -> int:
    """Return an upper bound on the values in some JSON. Unlike `bytes.count`, numpy lets the event loop go on."""
    blocks = np.array_split(np.frombuffer(data, np.uint8), 1 + len(data) // 2**20)
    return sum(int(np.count_nonzero(block == separator)) for block in blocks for separator in b",[{")


def _characters(value: object) -> int:
    """Return the length of all the strings in a JSON value."""
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0


def _require_text_size(size: int) -> None:
    if size > limits.MAX_TEXT_BYTES:
        raise ApiError(413, f"apart from images, the body is larger than the limit of {limits.MAX_TEXT_BYTES:,} bytes")


def _check_bounds(value: object) -> None:
    level = [value]
    for _ in range(limits.MAX_NESTING + 1):
        if any(abs(item) > 2**64 if type(item) is int else type(item) is float and math.isinf(item) for item in level):
            raise ApiError(400, "the body has a number that does not fit in 64 bits")
        if not (containers := [item for item in level if isinstance(item, dict | list)]):
            return
        level = [item for held in containers for item in (held.values() if isinstance(held, dict) else held)]
    raise ApiError(400, f"the body is nested more than {limits.MAX_NESTING} levels deep")


def _first_error(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False, include_context=False)[0]
    field = ".".join(map(str, first["loc"]))
    return field_error(
        field, f"{field} is required" if first["type"] == "missing" else f"{field} is wrong: {first['msg']}"
    )
