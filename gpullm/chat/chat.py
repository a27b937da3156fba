"""The `Chat` prompt type, which validates messages and tools into one canonical form. It depends on no model."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gpullm.arguments import flag, require_unicode
from gpullm.images import InputImage, data_url_bytes
from gpullm.records import changed_fields, short_repr

Message = dict[str, Any]

MAX_DEPTH = 64
MAX_IMAGES = 500
MAX_CHAT_PIXELS = 2_000_000_000  # of all images together
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # with their keys
_OWN_KEYS = "tool_calls", "function_call", "tool_call_id", "refusal", "reasoning", "reasoning_content"
_OWN_VARIABLES = "messages", "tools", "add_generation_prompt"


@dataclass(frozen=True)
class Chat:
    """A prompt that the model's chat template renders. No text in it can become a control token.

    Attributes:
        messages: As OpenAI's: dicts with a `role` and a `content`, which is a string, a list of parts or None.
            The user's and a tool's parts may be images: `{"type": "image", "image": PIL image, path or bytes}`, or
            `image_url` with a `data:` address. They are read and checked at once.
            The assistant's may have `reasoning_content` and `tool_calls`, and a tool's a `tool_call_id`.
        tools: As OpenAI's: `{"type": "function", "function": {"name", "description", "parameters"}}`.
        tool_choice: `"auto"`, `"none"`, `"required"`, or `{"type": "function", "function": {"name": ...}}`.
        parallel_tool_calls: Allow several calls in one reply.
        reasoning: Whether the model thinks first, or how hard, such as `"low"`. By default as the template has it.
        continues: The last message is the assistant's, and the model goes on with it.
        template_variables: Further variables for the template.
    """

    messages: Sequence[Mapping[str, Any]]
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: bool | str | None = None
    continues: bool = False
    template_variables: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        _require_list("messages", self.messages)
        messages = [_message(f"messages[{at}]", one) for at, one in enumerate(self.messages or ())]
        tools = [_tool(f"tools[{at}]", one) for at, one in enumerate(_list("tools", self.tools))]
        if not messages:
            raise ValueError("messages is empty")
        if flag("continues", self.continues) and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            raise ValueError("continues requires the last message to be an assistant message without tool calls")
        if not isinstance(self.reasoning, bool | None) and self.reasoning not in EFFORTS:
            raise ValueError(f"reasoning must be True, False or one of {', '.join(EFFORTS)}, not {self.reasoning!r}")
        variables = _dict("template_variables", _plain("template_variables", self.template_variables or {}))
        if taken := [name for name in _OWN_VARIABLES if name in variables]:
            raise ValueError(f"template_variables cannot set {taken[0]}")
        checked = {
            "messages": messages,
            "tools": tools or None,
            "tool_choice": _choice(self.tool_choice, [tool["function"]["name"] for tool in tools]),
            "parallel_tool_calls": flag("parallel_tool_calls", self.parallel_tool_calls),
            "template_variables": variables or None,
        }
        _open_images(list(_image_parts(messages)))
        vars(self).update(checked)

    @property
    def images(self) -> list[InputImage]:
        """The images of all its messages, in order."""
        return [part["image"] for part in _image_parts(self.messages)]

    def __repr__(self) -> str:
        return short_repr(self, **changed_fields(self))


def unchecked(chat: Chat, **changes: object) -> Chat:
    """Return a copy of a chat with other values, which must be in canonical form but may hold gpullm's own marks."""
    changed = copy.copy(chat)
    vars(changed).update(changes)
    return changed


def _message(name: str, given: object) -> Message:
    """Return a message in canonical form, in which the content is a list only if it has images.

    Unknown keys are kept for the template.
    """
    message = {key: value for key, value in _plain_message(name, given).items() if value is not None}
    if not isinstance(role := message.get("role"), str) or role not in _ROLES:
        raise ValueError(f"{name}.role must be one of {', '.join(_ROLES)}, not {role!r}")
    content, refusal = message.get("content", ""), _text(f"{name}.refusal", message.pop("refusal", ""))
    if isinstance(content, list):
        parts = [*content, {"type": "text", "text": refusal}]
        message = _from_parts(f"{name}.content", parts) | {key: x for key, x in message.items() if key != "content"}
    else:
        message["content"] = _text(f"{name}.content", content) + refusal
    message["role"] = _ROLES[role]
    if isinstance(message["content"], list) and message["role"] not in ("user", "tool"):
        raise ValueError(f"{name} has an image, which only a message of the user or of a tool can have")
    for key in ("reasoning", "thinking", "reasoning_content"):
        if reasoning := _text(f"{name}.{key}", message.pop(key, "")):
            message["reasoning_content"] = reasoning
    _text(f"{name}.tool_call_id", message.get("tool_call_id", ""))
    older = [message.pop("function_call")] if "function_call" in message else []
    if calls := _list(f"{name}.tool_calls", message.pop("tool_calls", None)) or older:
        if role != "assistant":
            raise ValueError(f"{name} has tool_calls, but is not an assistant message")
        message["tool_calls"] = [_call(f"{name}.tool_calls[{at}]", call) for at, call in enumerate(calls)]
    return message


def _plain_message(name: str, given: Any) -> Message:
    """Return a deep copy of a message in JSON types, but for the sources of its images."""
    parts = given.get("content") if isinstance(given, Mapping) else None
    listed = list(enumerate(parts)) if isinstance(parts, list | tuple) else []
    sources = {at: x.get("image") for at, x in listed if isinstance(x, Mapping) and x.get("type") == "image"}
    if sources:
        given = {**given, "content": [{**part, "image": None} if at in sources else part for at, part in listed]}
    message = _dict(name, _plain(name, given))
    for at, source in sources.items():
        message["content"][at]["image"] = source
    return message


def _from_parts(name: str, parts: list[Any]) -> Message:
    """Return the content and the reasoning of a list of parts, with any other keys that the parts have."""
    others, thoughts = Message(), []
    texts: list[list[str]] = [[]]  # before each image, and after the last
    images = []
    for at, part in enumerate(parts):
        if (kind := _dict(place := f"{name}[{at}]", part).get("type")) == "thinking":
            thought = part.get("thinking")  # which in Mistral's API is another list of parts
            thoughts.append(
                _text(place, _from_parts(place, thought)["content"] if isinstance(thought, list) else thought)
            )
        elif kind in ("image", "image_url"):
            images.append({"type": "image", "image": _image_source(place, part), "place": place})
            texts.append([])
        elif isinstance(kind, str) and (key := _TEXT_PARTS.get(kind)):
            texts[-1].append(_text(f"{place}.{key}", part.get(key)))
            others |= {other: value for other, value in part.items() if other not in ("type", key, *_OWN_KEYS)}
        else:
            raise ValueError(f"{place} is of the type {kind!r}, and gpullm takes only text and images")
    content = []
    for at, text in enumerate(map("".join, texts)):
        content += [{"type": "text", "text": text}] * bool(text) + images[at : at + 1]
    return others | {"content": content if images else "".join(texts[0]), "thinking": "".join(thoughts)}


def _image_source(name: str, part: Message) -> object:
    if part["type"] == "image":
        if part.get("image") is None:
            raise ValueError(f'{name} needs the key "image", with a PIL image, a path or bytes')
        return part["image"]
    address = part.get("image_url")
    url = _text(f"{name}.image_url.url", address.get("url") if isinstance(address, dict) else address)
    try:
        return data_url_bytes(url)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _image_parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[Message]:
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    return (part for parts in lists for part in parts if part["type"] == "image")


def _open_images(parts: list[Message]) -> None:
    """Put an `InputImage` in place of each part's source. This is the slow check, so it comes last."""
    if len(parts) > MAX_IMAGES:
        raise ValueError(f"the chat has {len(parts):,} images, and the limit is {MAX_IMAGES}")
    pixels = 0
    for part in parts:
        place, source = part.pop("place"), part["image"]
        try:
            image = part["image"] = source if isinstance(source, InputImage) else InputImage(source)
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{place}: {error}") from None
        if (pixels := pixels + image.size[0] * image.size[1]) > MAX_CHAT_PIXELS:
            raise ValueError(f"the images up to {place} have more than the limit of {MAX_CHAT_PIXELS:,} pixels in all")


def _call(name: str, given: object) -> dict[str, Any]:
    """Return a tool call with its arguments as a dict, which templates want where OpenAI has JSON text.

    The invalid JSON of a truncated call is kept, under `invalid_json`.
    """
    call = _dict(name, given)
    function = _dict(f"{name}.function", call.get("function", call))
    if isinstance(arguments := function.get("arguments") or {}, str):
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError):
            parsed = None
        arguments = _plain(f"{name}'s arguments", parsed) if isinstance(parsed, dict) else {"invalid_json": arguments}
    function = {"name": _name(name, function), "arguments": _dict(f"{name}'s arguments", arguments)}
    identity = {"id": _text(f"{name}.id", call["id"])} if call.get("id") else {}
    return {**identity, "type": "function", "function": function}


def _tool(name: str, given: object) -> dict[str, Any]:
    tool = _dict(name, given)
    if tool.get("type", "function") != "function":
        raise ValueError(f"{name} is of the type {tool['type']!r}, and only functions can be called")
    function = _dict(f"{name}.function", tool.get("function", tool))
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    _name(name, function)
    _text(f"{name}'s description", function.get("description", ""))
    _dict(f"{name}'s parameters", function.get("parameters", {}))
    return {"type": "function", "function": function}


def _choice(choice: object, names: list[str]) -> str | dict[str, Any]:
    if len(set(names)) < len(names):
        raise ValueError("two tools have the same name")
    if isinstance(choice, str) and choice in ("auto", "none", "required"):
        if choice == "required" and not names:
            raise ValueError('tool_choice is "required", but there are no tools')
        return choice
    if not isinstance(choice, Mapping) or not isinstance(function := choice.get("function"), Mapping):
        raise ValueError('tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name"}}')
    if (name := _name("tool_choice", function)) not in names:
        raise ValueError(f"tool_choice names {name!r}, which is not one of the tools")
    return {"type": "function", "function": {"name": name}}


def _name(name: str, function: Mapping[str, Any]) -> str:
    if not (text := _text(f"{name}'s name", function.get("name"))):
        raise ValueError(f"{name}'s name is empty")
    return text


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


def _dict(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    return value


def _require_list(name: str, value: object) -> None:
    if not isinstance(value, list | tuple | None):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")


def _list(name: str, value: Any) -> list[Any]:
    _require_list(name, value)
    return [_plain(f"{name}[{at}]", item) for at, item in enumerate(value or ())]


def _plain(name: str, value: Any, depth: int = 0) -> Any:
    """Return a deep copy in JSON types. Clients' own message objects are Pydantic models, which are dumped."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        require_unicode(name, value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_plain(name, item, depth + 1) for item in value]
    if hasattr(value, "model_dump") and not isinstance(value, type):
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must hold only what JSON can represent, but contains a {type(value).__name__}")
    return {_plain(name, key): _plain(name, item, depth + 1) for key, item in value.items()}
