"""Tool-call parsers, one for each model family's format. Each parses its calls and builds the grammar for them."""

from gpullm.chat.tool_parsers.base import ToolCallParser
from gpullm.chat.tool_parsers.gemma import GemmaParser
from gpullm.chat.tool_parsers.harmony import HarmonyParser
from gpullm.chat.tool_parsers.hermes import HermesParser
from gpullm.chat.tool_parsers.llama import LlamaParser
from gpullm.chat.tool_parsers.mistral import MistralArgsParser, MistralListParser
from gpullm.chat.tool_parsers.qwen_xml import QwenXmlParser

# A template gets the first parser whose `template_markers` are all in its source and that can parse its sample call.
TOOL_CALL_PARSERS = (
    HarmonyParser,
    GemmaParser,
    QwenXmlParser,
    HermesParser,
    MistralArgsParser,
    MistralListParser,
    LlamaParser,
)

__all__ = ["TOOL_CALL_PARSERS", "ToolCallParser"]
