"""Real clients send conversations that many templates refuse, or drop a part of. These mend them.

A mend applies only to a template that fails its probe, so what a template can render is rendered as it is.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gpullm.chat.chat import Message

_BETWEEN = "\n\n"
_OTHER = {"user": "assistant", "assistant": "user"}


class Mend(NamedTuple):
    apply: Callable[[list[Message]], list[Message]]
    probe: list[Message]  # each word of whose contents and arguments a template must show


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Ollama's clients give none. A result is then for the first call without one, of its tool if it names that."""
    numbers, mended, unanswered = itertools.count(), [], dict[str, str]()
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": f"call{next(numbers):05}", **call} for call in message["tool_calls"]]
            message, unanswered = message | {"tool_calls": calls}, {x["id"]: x["function"]["name"] for x in calls}
        elif message["role"] == "tool" and unanswered:
            if not message.get("tool_call_id"):
                named = (one for one, name in unanswered.items() if name == message.get("name"))
                message = message | {"tool_call_id": next(itertools.chain(named, unanswered))}
            unanswered.pop(message["tool_call_id"], None)
        mended.append(message)
    return mended


def plain_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """With a description and parameters, and with each default as text, since gpt-oss's template joins it to text."""

    def plain(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return list(map(plain, schema)) if isinstance(schema, list) else schema
        is_odd = not isinstance(schema.get("default", ""), str | dict)
        own = {"default": json.dumps(schema["default"], ensure_ascii=False)} if is_odd else {}
        return {key: plain(value) for key, value in schema.items()} | own

    whole = {"description": "", "parameters": {"type": "object", "properties": {}}} | tool["function"]
    return {**tool, "function": plain(whole)}


def with_thinking(message: Message) -> Message:
    """Some templates read the reasoning under this name. gpt-oss's refuses it beside both text and a call."""
    is_refused = message["content"] and "tool_calls" in message
    return message if is_refused or not (text := message.get("reasoning_content")) else message | {"thinking": text}


def _one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    return [_joined(system)] * bool(system) + [message for message in messages if message["role"] != "system"]


def _system_as_user(messages: list[Message]) -> list[Message]:
    return _one_user_message_a_turn([one | {"role": "user"} if one["role"] == "system" else one for one in messages])


def _one_user_message_a_turn(messages: list[Message]) -> list[Message]:
    runs = itertools.groupby(messages, lambda message: message["role"] == "user")
    return [message for is_user, run in runs for message in ([_joined(list(run))] if is_user else run)]


def _taking_turns(messages: list[Message]) -> list[Message]:
    """Whoever missed a turn says nothing in it."""
    mended, due = [], "user"
    for message in messages:
        if message["role"] in _OTHER and "tool_calls" not in message:
            mended += [_said(due, "")] * (message["role"] != due)
            due = _OTHER[message["role"]]
        mended.append(message)
    return mended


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


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""

    def mended() -> Iterator[Message]:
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
                message = _said("assistant", "")
            yield from itertools.chain(*results.values())

    return list(mended())


def _joined(messages: list[Message]) -> Message:
    return (messages or [{}])[0] | {"content": _BETWEEN.join(filter(None, (one["content"] for one in messages)))}


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _calling(*ids: str) -> list[Message]:
    calls = [{"id": one, "type": "function", "function": {"name": "f", "arguments": {"x": f"Y{one}"}}} for one in ids]
    results = [_said("tool", f"Z{one}") | {"tool_call_id": one} for one in ids]
    return [_said("user", "Qa"), _said("assistant", "") | {"tool_calls": calls}, *results]


PLAIN_PROBE = [_said("user", "Qa"), _said("assistant", "Qb"), _said("user", "Qc")]
CALL_PROBE = _calling("123456789")
INSTRUCTED_CALL_PROBE = [_said("system", "Qd"), *CALL_PROBE]

MENDS = (
    Mend(_system_as_user, [_said("system", "Qd"), *PLAIN_PROBE]),
    Mend(_one_system_message, [_said("system", "Qd"), *PLAIN_PROBE[:2], _said("system", "Qe"), PLAIN_PROBE[2]]),
    Mend(_one_user_message_a_turn, [_said("user", "Qd"), *PLAIN_PROBE]),
    Mend(_taking_turns, [_said("assistant", "Qd"), *PLAIN_PROBE]),
)
CALL_MENDS = (
    Mend(_one_call_a_message, _calling("123456789", "987654321")),
    Mend(_short_call_ids, _calling("call_0123456789")),
)
"""For a template that passes `CALL_PROBE`."""


def words_of(probe: list[Message]) -> list[str]:
    arguments = (call["function"]["arguments"]["x"] for message in probe for call in message.get("tool_calls", ()))
    return [*(message["content"] for message in probe), *arguments]
