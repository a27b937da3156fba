"""Hermes, Qwen 2.5 and Qwen 3.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from gpullm.chat.dialects.dialect import GAP
from gpullm.chat.dialects.json_calls import JsonDialect
from gpullm.chat.scanner import Reading
from gpullm.chat.tools import Schema

_CLOSER = "</tool_call>"


class Hermes(JsonDialect):
    opener = "<tool_call>"
    signs = opener, '"arguments'
    markers = opener, _CLOSER

    def read_call(self, opener: str) -> Reading[None]:
        yield from self.scanner.expect("{")
        yield from self.read_named()
        yield from self.scanner.take("}")
        yield from self.scanner.blanks()
        yield from self.scanner.drop(_CLOSER)

    def any_call_rule(self) -> str:
        return self.frame.rule(
            f"{GAP} {super().any_call_rule()} {self.closing_rule()} {GAP} {self.frame.marker(_CLOSER)}"
        )

    def call_rule(self, name: str, schema: Schema) -> str:
        return f"{self.named_rule(name)} {self.arguments_rule(schema)}"
