"""Message normalization: rewrites of a conversation, or of a tool, for the templates that cannot render it as it is.

No rewrite loses text. `ChatTemplate` applies only those that its template needs for the conversation at hand.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from gpullm.chat.chat import Message

Rewrite = Callable[[list[Message]], list[Message]]

_SEPARATOR = "\n\n"
_OTHER = {"user": "assistant", "assistant": "user"}


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give every tool call and result an id, since Ollama's clients send none.

    A result without an id answers the first open call, preferring one of the tool that it names.
    """
    numbers, normalized, unanswered = itertools.count(), [], dict[str, str]()
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": f"call{next(numbers):05}", **call} for call in message["tool_calls"]]
            message, unanswered = message | {"tool_calls": calls}, {x["id"]: x["function"]["name"] for x in calls}
        elif message["role"] == "tool" and unanswered:
            if not message.get("tool_call_id"):
                named = (one for one, name in unanswered.items() if name == message.get("name"))
                message = message | {"tool_call_id": next(itertools.chain(named, unanswered))}
            unanswered.pop(message["tool_call_id"], None)
        normalized.append(message)
    return normalized


def with_names_in_ids(messages: list[Message]) -> list[Message]:
    """Give calls and results the ids that Kimi K2 writes, from which alone it can tell what tool it has called."""
    numbers, renamed, ids = itertools.count(), [], dict[str, str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            named = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in calls]
            ids |= {old["id"]: new["id"] for old, new in zip(calls, named, strict=True)}
            message = message | {"tool_calls": named}
        elif message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message["tool_call_id"]]}
        renamed.append(message)
    return renamed


def normalize(messages: list[Message], rewrites: Collection[Rewrite]) -> list[Message]:
    """Apply some of `REWRITES`, in an order in which none undoes another."""
    for rewrite in _APPLY_ORDER:
        messages = rewrite(messages) if rewrite in rewrites else messages
    return messages


def with_parts(messages: list[Message], roles: Collection[str], fields: Mapping[str, Any]) -> list[Message]:
    """Give the content of some roles as a list of parts. A part also has the fields, and its message's other keys."""

    def as_parts(message: Message) -> Message:
        own = {key: value for key, value in message.items() if key not in ("role", "content", "tool_calls")}
        return message | {"content": [{**fields, **own, "type": "text", "text": message["content"]}]}

    return [as_parts(one) if one["role"] in roles and isinstance(one["content"], str) else one for one in messages]


def reasoning_as_key(message: Message) -> Message:
    """Repeat the reasoning under `thinking` and `reasoning`, where some templates read it."""
    return message | dict.fromkeys(("thinking", "reasoning"), message["reasoning_content"])


def reasoning_as_key_or_text(message: Message) -> Message:
    """Give the reasoning as `reasoning_as_key` does, or as text where a call has text too.

    gpt-oss's template treats text beside a call as reasoning, and refuses to have both.
    """
    if message["content"] and "tool_calls" in message:
        return message | {"content": message["reasoning_content"] + _SEPARATOR + message["content"]}
    return reasoning_as_key(message)


def reasoning_as_part(message: Message) -> Message:
    """Make the reasoning a part of the content, as Mistral's templates want it."""
    parts = [
        {"type": "thinking", "thinking": message["reasoning_content"]},
        {"type": "text", "text": message["content"]},
    ]
    return message | {"content": parts}


def _late_system_as_user(messages: list[Message]) -> list[Message]:
    """Leave a late system message in its place, as the user's. At the start it would change every cached prefix."""
    first = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    late = (one | {"role": "user"} if one["role"] == "system" else one for one in messages[first:])
    return [*messages[:first], *late]


def _one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    return [_joined(system)] * bool(system) + [message for message in messages if message["role"] != "system"]


def _system_as_user(messages: list[Message]) -> list[Message]:
    return _merged_user_messages([one | {"role": "user"} if one["role"] == "system" else one for one in messages])


def _merged_user_messages(messages: list[Message]) -> list[Message]:
    runs = itertools.groupby(messages, lambda message: message["role"] == "user")
    return [message for is_user, run in runs for message in ([_joined(list(run))] if is_user else run)]


def _alternating_roles(messages: list[Message]) -> list[Message]:
    """Insert empty messages so that user and assistant alternate."""
    turns, due = [], "user"
    for message in messages:
        if message["role"] in _OTHER and "tool_calls" not in message:
            turns += [new_message(due, "")] * (message["role"] != due)
            due = _OTHER[message["role"]]
        elif "tool_calls" in message and due == "user":
            turns.append(new_message("user", ""))
            due = "assistant"
        turns.append(message)
    return turns


def _no_empty_messages(messages: list[Message]) -> list[Message]:
    return [one if one["content"] or "tool_calls" in one else one | {"content": " "} for one in messages]


def _empty_reasoning(messages: list[Message]) -> list[Message]:
    return [{"reasoning_content": ""} | one if one["role"] == "assistant" else one for one in messages]


def _short_call_ids(messages: list[Message]) -> list[Message]:
    def shortened(holder: dict[str, Any], key: str) -> dict[str, Any]:
        if len(given := holder.get(key, "")) in (0, 9):
            return holder
        return holder | {key: hashlib.sha256(given.encode()).hexdigest()[:9]}

    return [
        one | {"tool_calls": [shortened(call, "id") for call in one["tool_calls"]]}
        if "tool_calls" in one
        else shortened(one, "tool_call_id")
        for one in messages
    ]


def _named_results(messages: list[Message]) -> list[Message]:
    return [one | {"name": name} if name else one for one, name in _with_tool_names(messages)]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}

    return [
        one | {"tool_calls": list(map(as_text, one["tool_calls"]))} if "tool_calls" in one else one for one in messages
    ]


def _one_call_per_message(messages: list[Message]) -> list[Message]:
    """Follow each call with its own result."""

    def apart() -> Iterator[Message]:
        at = 0
        while at < len(messages):
            message, first, at = messages[at], at + 1, at + 1
            if len(calls := message.get("tool_calls", ())) < 2:
                yield message
                continue
            while at < len(messages) and messages[at]["role"] == "tool":
                at += 1
            results: dict[str, list[Message]] = {}
            for result in messages[first:at]:
                results.setdefault(result.get("tool_call_id", ""), []).append(result)
            for call in calls:
                yield message | {"tool_calls": [call]}
                yield from results.pop(call["id"], ())
                message = new_message("assistant", "")
            yield from itertools.chain(*results.values())

    return list(apart())


def _text_before_calls(messages: list[Message]) -> list[Message]:
    """Give what the assistant said beside its calls a message of its own."""

    def apart(message: Message) -> list[Message]:
        is_both = message["content"] and "tool_calls" in message
        return [new_message("assistant", message["content"]), message | {"content": ""}] if is_both else [message]

    return [part for message in messages for part in apart(message)]


def _null_beside_calls(messages: list[Message]) -> list[Message]:
    """Make the empty content beside calls null, without which DeepSeek V3's template does not write them."""
    return [one | {"content": None} if "tool_calls" in one and not one["content"] else one for one in messages]


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """Write calls out in the assistant's text, and their results in the user's."""

    def as_text(message: Message, tool: str) -> Message:
        if message["role"] == "tool":
            return new_message(
                "user", f"The result of {tool or message.get('name') or 'the call'}:\n{message['content']}"
            )
        calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    return _merged_user_messages([as_text(*pair) for pair in _with_tool_names(messages)])


def _with_tool_names(messages: Iterable[Message]) -> Iterator[tuple[Message, str]]:
    """Yield each message with the name of the tool whose result it is, or with ""."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        yield message, names.get(message.get("tool_call_id", ""), "")


def _joined(messages: list[Message]) -> Message:
    return (messages or [{}])[-1] | {"content": _SEPARATOR.join(filter(None, (one["content"] for one in messages)))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def new_message(role: str, content: str) -> Message:
    """Return a message with only a role and content."""
    return {"role": role, "content": content}


REWRITES: tuple[Rewrite, ...] = (
    _short_call_ids,
    _named_results,
    _empty_reasoning,
    _one_call_per_message,
    _late_system_as_user,
    _one_system_message,
    _merged_user_messages,
    _alternating_roles,
    _no_empty_messages,
    _text_before_calls,
    _system_as_user,
    _arguments_as_text,
    _null_beside_calls,
    _calls_as_text,
)
"""The rewrites, from the mildest to the most drastic."""

_APPLY_ORDER = (
    *(_calls_as_text, _text_before_calls, _one_call_per_message, _named_results, _short_call_ids, _arguments_as_text),
    *(_late_system_as_user, _one_system_message, _system_as_user, _merged_user_messages, _alternating_roles),
    *(_no_empty_messages, _empty_reasoning, _null_beside_calls),
)


def plain_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Give a tool a description, parameters, and defaults as strings, which gpt-oss's template concatenates."""

    def plain(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return list(map(plain, schema)) if isinstance(schema, list) else schema
        is_odd = not isinstance(schema.get("default", ""), str | dict)
        return {key: plain(value) for key, value in schema.items()} | (
            {"default": _json(schema["default"])} if is_odd else {}
        )

    function = {"description": "", **tool["function"]}
    function["parameters"] = {"type": "object", "properties": {}} | function.get("parameters", {})
    return {**tool, "function": plain(function)}


def flat_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Reduce each parameter to a type and a description, which spells out the rest of its schema."""

    def described(schema: Mapping[str, Any], *said_otherwise: str) -> str:
        rest = {key: value for key, value in schema.items() if key not in ("description", *said_otherwise)}
        return f"{schema.get('description', '')} {'JSON Schema: ' + _json(rest) if rest else ''}".strip()

    def flat(schema: object) -> dict[str, Any]:
        schema = schema if isinstance(schema, dict) else {}
        if schema.get("type") in ("string", "integer", "number", "boolean"):
            return {"type": schema["type"], "description": described(schema, "type")}
        if schema.get("type") == "array":
            return {"type": "array", "items": {"type": "object"}, "description": described(schema)}
        return {"type": "object", "description": described(schema)}

    function, parameters = tool["function"], tool["function"].get("parameters", {})
    listed = parameters["properties"] if isinstance(parameters.get("properties"), dict) else {}
    others = described(parameters, "type", "properties", "required")
    properties, required = {name: flat(schema) for name, schema in listed.items()}, parameters.get("required", [])
    return {
        "type": "function",
        "function": {
            "name": function["name"],
            "description": f"{function.get('description', '')} {others}".strip(),
            "parameters": {"type": "object", "properties": properties, "required": required},
        },
    }
