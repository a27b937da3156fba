"""The tool-call parser for Hermes, Qwen 2.5 and Qwen 3.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from gpullm.chat.markup import NAME
from gpullm.chat.scanner import Parsing
from gpullm.chat.tool_parsers.base import GAP
from gpullm.chat.tool_parsers.derived import CallFormat
from gpullm.chat.tool_parsers.json_calls import JsonToolCallParser
from gpullm.chat.tools import Schema

_CLOSER = "</tool_call>"


HERMES_FORMAT = CallFormat(first=f'\n<tool_call>\n{{"name": "{NAME}", "arguments": ', tail=f"}}\n{_CLOSER}")
"""The format for writing such calls. The parser also takes the variations that these models write."""


class HermesParser(JsonToolCallParser):
    """A parser for JSON calls between `<tool_call>` tags."""

    opener = "<tool_call>"
    template_markers = opener, '"arguments'
    markers = opener, _CLOSER

    def read_call(self, opener: str) -> Parsing[None]:
        yield from self.scanner.expect("{")
        yield from self.read_named()
        yield from self.scanner.take("}")
        yield from self.scanner.whitespace()
        yield from self.scanner.drop(_CLOSER)

    def any_call_rule(self) -> str:
        return self.builder.rule(
            f"{GAP} {super().any_call_rule()} {self.closing_rule()} {GAP} {self.builder.marker(_CLOSER)}"
        )

    def call_rule(self, name: str, schema: Schema) -> str:
        return f"{self.named_rule(name)} {self.arguments_rule(schema)}"
