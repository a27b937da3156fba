"""Text in the messages for what a template does not write of tools: their descriptions, their calls, or both.

Generic tools, for a template without a readable format, are in the Hermes format, which the most models have seen. A
grammar keeps the calls valid whatever the model.
"""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpullm.chat.chat import Chat, Message, unchecked
from gpullm.chat.normalization import new_message
from gpullm.chat.tool_parsers.hermes import HERMES_FORMAT

CallWriter = Callable[[Sequence[Mapping[str, Any]]], str]

_INSTRUCTIONS = """You can call these tools. Each has a JSON Schema for its arguments.

{tools}

To call a tool, write this{result}:

{call}

If you need no tool, answer as usual."""
_GENERIC_CALL = """<tool_call>
{"name": "the tool's name", "arguments": {...}}
</tool_call>"""


def with_generic_tools(chat: Chat) -> Chat:
    """Return a chat without tools, whose system message describes them, and whose calls and results are text."""
    messages: list[Message] = []
    plain = with_calls_as_text(chat, HERMES_FORMAT.write).messages
    for is_result, run in itertools.groupby(plain, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in run)
            messages.append(new_message("user", "\n".join(results)))
        else:
            messages += map(dict, run)
    result = ", and its result will come back in a <tool_response>"
    return _described(unchecked(chat, messages=messages), _GENERIC_CALL, result)


def with_tools_described(chat: Chat, write: CallWriter) -> Chat:
    """Return a chat without tools, whose system message describes them and shows a call."""
    return _described(chat, write([{"name": "tool_name", "arguments": {"parameter": "value"}}]))


def with_calls_as_text(chat: Chat, write: CallWriter) -> Chat:
    """Return a chat whose calls are a part of the assistant's text."""

    def as_text(message: Mapping[str, Any]) -> Message:
        plain = dict(message)
        if calls := plain.pop("tool_calls", None):
            plain["content"] = "\n".join(filter(None, [plain["content"], write([x["function"] for x in calls])]))
        return plain

    return unchecked(chat, messages=list(map(as_text, chat.messages)))


def _described(chat: Chat, call: str, result: str = "") -> Chat:
    has_system = chat.messages[0]["role"] == "system"
    system, *others = chat.messages if has_system else [new_message("system", ""), *chat.messages]
    tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools or ())
    content = "\n\n".join(
        filter(None, [system["content"], _INSTRUCTIONS.format(tools=tools, call=call, result=result)])
    )
    return unchecked(chat, messages=[{**system, "content": content}, *others], tools=None, tool_choice="auto")
