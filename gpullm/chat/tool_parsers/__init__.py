"""Tool-call parsers. Each parses the calls of one reply, and builds the grammar for them.

Most follow a `CallFormat` that is derived from the template. Those listed here know more than a template shows.
"""

from gpullm.chat.markup import NAME
from gpullm.chat.tool_parsers.base import ReplyContext, ToolCallParser
from gpullm.chat.tool_parsers.derived import CallFormat
from gpullm.chat.tool_parsers.gemma import GemmaParser
from gpullm.chat.tool_parsers.harmony import HarmonyParser
from gpullm.chat.tool_parsers.hermes import HermesParser
from gpullm.chat.tool_parsers.llama import LlamaParser
from gpullm.chat.tool_parsers.pythonic import PythonicFormat

ParserFactory = type[ToolCallParser] | CallFormat

# A template gets the first parser whose `template_markers` are all in its source and that reads its probe back.
TOOL_CALL_PARSERS = HarmonyParser, GemmaParser, HermesParser, LlamaParser

_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '

# The formats of models whose templates list the tools but write no calls, by a text in the template's source.
UNWRITTEN_FORMATS = {
    "List of tools: ": PythonicFormat(
        first=f"<|tool_call_start|>[{NAME}(", next=f", {NAME}(", end="]<|tool_call_end|>"
    ),
    "<|tool_call|>": CallFormat(first=f"<|tool_call|>[{_JSON_HEAD}", tail="}", next=f", {_JSON_HEAD}", end="]"),
}

__all__ = ["TOOL_CALL_PARSERS", "UNWRITTEN_FORMATS", "CallFormat", "ParserFactory", "ReplyContext", "ToolCallParser"]
