"""The input items of the Responses API, and their translation to a chat's messages."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, model_validator

from gpullm.server.bodies import FailFastList, RequestBody
from gpullm.server.errors import field_error
from gpullm.server.images import ImageField, InlineImage, message_content
from gpullm.server.opaque import decode_reasoning
from gpullm.server.openai.tools import Tool, custom_call, qualified
from gpullm.server.wire import Json

_CALLS = "function_call", "custom_tool_call"
_RESULTS = "function_call_output", "custom_tool_call_output"
_WITH_TOOLS = "additional_tools", "tool_search_output"
_KNOWN = "message", "reasoning", "item_reference", *_CALLS, *_RESULTS, *_WITH_TOOLS
_TEXTS = "input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal"
_REQUIRED = {
    "message": ("role", "content"),
    "item_reference": ("id",),
    "function_call": ("call_id", "name", "arguments"),
    "custom_tool_call": ("call_id", "name", "input"),
    **dict.fromkeys(_RESULTS, ("output",)),
}


class Part(RequestBody):
    """A part of an item's content."""

    forwarded = frozenset({"annotations", "logprobs"})  # which clients send back, and a listing returns

    type: str
    text: str = ""
    refusal: str = ""
    image_url: ImageField | None = None
    detail: str | None = None

    @model_validator(mode="after")
    def _check_type(self) -> "Part":
        if self.type == "input_image":  # with a `file_id` in place of its data, it fails as it is decoded
            self.image_url = InlineImage(self.image_url and self.image_url.given, self.detail)
        elif self.type not in _TEXTS or self.image_url:
            message = f"input has a part of the type {self.type!r:.60}, and gpullm takes only text and input_image"
            raise field_error("input", message)
        return self


Parts = Annotated[
    FailFastList[Part], BeforeValidator(lambda x: [{"type": "input_text", "text": x}] if isinstance(x, str) else x)
]


class Item(RequestBody):
    """An item of any type. Those of the tools that OpenAI runs itself are skipped, as the tools are."""

    forwarded = frozenset({"status"})

    type: str
    id: str = ""
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: Parts = []
    summary: Parts = []
    encrypted_content: str = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: Parts = []
    tools: FailFastList[Tool] = []

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kind = given.get("type") or ("item_reference" if given.keys() <= {"id", "type"} else "message")
        if kind in _KNOWN:
            if missing := [name for name in _REQUIRED.get(kind, ()) if given.get(name) is None]:
                raise field_error("input", f"an input item of the type {kind} needs {missing[0]}")
            return given | {"type": kind}
        if isinstance(kind, str) and (kind.endswith(("_call", "_output")) or kind.startswith("mcp_")):
            return {"type": kind}
        raise field_error("input", f"input items of the type {kind!r:.60} are not supported")

    @model_validator(mode="after")
    def _check_images(self) -> "Item":
        is_users = self.type == "message" and self.role == "user"
        others = *self.summary, *(() if is_users else self.content), *(() if self.type in _RESULTS else self.output)
        if any(part.image_url for part in others):
            raise field_error("input", "an input_image can only be in a user's message or in a call's output")
        return self

    def ignored_fields(self) -> Iterator[str]:
        return super().ignored_fields() if self.type in _KNOWN else iter([self.type])

    def reasoning(self) -> str:
        """Return the text of a reasoning item, from whichever of its fields the client has kept."""
        summary = "\n\n".join(part.text for part in self.summary)
        return decode_reasoning(self.encrypted_content) or _text(self.content) or summary

    def call(self) -> Json:
        """Return a call item as an entry of a message's `tool_calls`."""
        name = qualified(self.namespace, self.name)
        is_custom = self.type == "custom_tool_call"
        function = custom_call(name, self.input) if is_custom else {"name": name, "arguments": self.arguments}
        return {"id": self.call_id, "function": function}


def messages(items: Sequence[Item]) -> Iterator[Json]:
    """Yield the messages of a conversation. The items of one turn of the assistant's become one message."""
    spoken = (item for item in items if item.type in ("message", "reasoning", *_CALLS, *_RESULTS))
    for is_assistant, run in itertools.groupby(spoken, _is_from_assistant):
        if is_assistant:
            yield from _turn(list(run))
            continue
        for item in run:
            if item.type == "message":
                yield {"role": item.role, "content": _content(item.content)}
            else:
                yield {"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)}


def listed(item: Json) -> Json:
    """Return a stored item with the fields that a listing has and a request may omit."""
    if item.get("role") == "assistant":
        parts = [
            part | {"type": "output_text", "annotations": []} if "text" in part else part for part in item["content"]
        ]
        item = item | {"content": parts}
    elif item.get("type") == "message":
        item = item | {"content": [{"detail": "auto"} | x if "image_url" in x else x for x in item["content"]]}
    return {"status": "completed"} | item


def _is_from_assistant(item: Item) -> bool:
    return item.role == "assistant" if item.type == "message" else item.type not in _RESULTS


def _turn(items: Sequence[Item]) -> Iterator[Json]:
    texts = [_text(item.content) for item in items if item.type == "message"]
    calls = [item.call() for item in items if item.type in _CALLS]
    if texts or calls:  # reasoning that led to nothing, as it was cut off, is left out
        reasoning = "\n\n".join(filter(None, (item.reasoning() for item in items if item.type == "reasoning")))
        content = "\n\n".join(filter(None, texts))
        yield {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def _content(parts: Sequence[Part]) -> str | list[Json]:
    return message_content(part.image_url or part.text + part.refusal for part in parts)


def _text(parts: Sequence[Part]) -> str:
    return "".join(part.text + part.refusal for part in parts)
