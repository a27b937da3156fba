"""The tool-call parser for Llama 3.1 to 4. A reply may end in one call, which needs no marker.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from gpullm.chat.scanner import Parsing
from gpullm.chat.tool_parsers.json_calls import JsonToolCallParser, name_lexeme
from gpullm.chat.tools import Schema
from gpullm.constraints.builder import ANY_BYTES, ANY_TEXT, either

_TAG = "<|python_tag|>"
_LINES = r"/\n{0,2}/"  # as after reasoning


class LlamaParser(JsonToolCallParser):
    """A parser for a JSON call that is bare or follows `<|python_tag|>`."""

    template_markers = "<|eot", "ipython", '"parameters"'
    markers = (_TAG,)

    def openers(self) -> tuple[str, ...]:
        return _TAG, "{"

    def read_call(self, opener: str) -> Parsing[None]:
        if opener == _TAG:
            yield from self.scanner.expect("{")
        yield from self.read_named()
        yield from self.scanner.take("}")

    def free_rule(self) -> str:
        """Return the rule for free text, in which JSON is an answer until it names a tool, and then a call."""
        if not self.tools.schemas:
            named = either(map(name_lexeme, self.tools.names))
            return self.builder.lexeme(f"{ANY_TEXT} & ~({ANY_BYTES} {named} {ANY_BYTES})")
        calls = [f"{self.builder.lazy(f'{ANY_TEXT} {name_lexeme(name)}')} {rule}" for name, rule in self._rules.items()]
        tagged = [f"{self.builder.until(_TAG)} {self.calls_rule()}"] if _TAG in self.builder.tokens else []
        return either([ANY_TEXT, f"{either(calls)} {self.closing_rule()}", *tagged])

    def exact_calls_rule(self, has_answer: bool) -> str:
        """Return the rule for a call with no text before it.

        Only the tag can tell a call from an answer that must be JSON too.
        """
        return f"({self.builder.until(_TAG, _LINES)}){'' if has_answer else '?'} {self.calls_rule()}"

    def calls_rule(self) -> str:
        calls = (f"{self.builder.lexeme(f'{_LINES} {name_lexeme(name)}')} {rule}" for name, rule in self._rules.items())
        return f"{either(calls)} {self.closing_rule()}"

    def call_rule(self, name: str, schema: Schema) -> str:
        """Return the rule for a call, from after the tool's name."""
        return f"{self.key_rule()} {self.arguments_rule(schema)}"
