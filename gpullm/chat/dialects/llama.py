"""Llama 3.1 to 3.3. A reply is either an answer or one call, and nothing need mark which.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from gpullm.chat.dialects.json_calls import KEYS, JsonDialect, name_lexeme
from gpullm.chat.scanner import Reading
from gpullm.chat.tools import Schema
from gpullm.constraints.frames import ANY_TEXT, either

_TAG = "<|python_tag|>"
_LINES = r"/\n{0,2}/"  # as after reasoning


class Llama(JsonDialect):
    signs = "<|start_header_id|>", "ipython", '"parameters"'
    markers = (_TAG,)

    def read_answer(self) -> Reading[None]:
        yield from self.attempt(self.read_call())

    def read_call(self) -> Reading[None]:
        yield from self.scanner.blanks()
        yield from self.scanner.take(_TAG)
        yield from self.read_named()
        yield from self.scanner.take("}")

    def free_rule(self) -> str:
        """Other JSON is an answer. It is a call from where it has named a tool."""
        named = either(map(name_lexeme, self.offer.names))
        text = self.frame.lexeme(rf'{ANY_TEXT} & ~(/[ \t\r\n]*/ "{_TAG}"? {named} {ANY_TEXT})')
        return (
            either([text, f"{self.opener_rule(has_answer=False)} {self.calls_rule()}"]) if self.offer.schemas else text
        )

    def opener_rule(self, has_answer: bool) -> str:
        """Only the tag can tell a call from an answer that must be JSON too."""
        return f"({self.frame.until(_TAG, _LINES)})" + "?" * (not has_answer)

    def calls_rule(self) -> str:
        return f'{self.any_call_rule()} "}}"'

    def call_rule(self, name: str, schema: Schema) -> str:
        return f"{self.named_rule(name, KEYS, _LINES)} {self.frame.json(schema)}"
