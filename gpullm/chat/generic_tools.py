"""Tools for a template that has no tool-call format with a parser: they become text in the messages.

The calls are in the Hermes format, which the most models have seen. A grammar keeps them valid whatever the model.
"""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from gpullm.chat.chat import Chat, Message, unchecked
from gpullm.chat.normalization import new_message

_INSTRUCTIONS = """You can call these tools. Each has a JSON Schema for its arguments.

{tools}

To call a tool, write this, and its result will come back in a <tool_response>:

<tool_call>
{{"name": "the tool's name", "arguments": {{...}}}}
</tool_call>

If you need no tool, answer as usual."""


def with_tools_as_text(chat: Chat) -> Chat:
    """Return a chat without tools, whose system message describes them, and whose calls and results are text."""
    messages: list[Message] = []
    for is_result, run in itertools.groupby(chat.messages, lambda message: message["role"] == "tool"):
        if is_result:
            messages.append(new_message("user", "\n".join(_tagged("tool_response", one["content"]) for one in run)))
        else:
            messages += map(_with_calls_as_text, run)
    if messages[0]["role"] != "system":
        messages.insert(0, new_message("system", ""))
    tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools or ())
    messages[0]["content"] = "\n\n".join(filter(None, [messages[0]["content"], _INSTRUCTIONS.format(tools=tools)]))
    return unchecked(chat, messages=messages, tools=None, tool_choice="auto")


def _with_calls_as_text(message: Mapping[str, Any]) -> Message:
    plain = dict(message)
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in plain.pop("tool_calls", ())]
    return plain | {"content": "\n".join(filter(None, [plain["content"], *(_tagged("tool_call", x) for x in calls)]))}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
