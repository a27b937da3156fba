"""The tool-call parsers for Mistral's formats, from oldest to newest. The model's call ids are replaced by ours.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

from gpullm.chat.scanner import MismatchError, Parsing
from gpullm.chat.tool_parsers.json_calls import SPACE, JsonToolCallParser
from gpullm.chat.tools import Schema
from gpullm.constraints.builder import quoted

_OPENER, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "[A-Za-z0-9_-]{1,64}"


class MistralListParser(JsonToolCallParser):
    """A parser for a JSON list of calls after one `[TOOL_CALLS]`."""

    opener = _OPENER
    template_markers = markers = (_OPENER,)

    def read_call(self, opener: str) -> Parsing[None]:
        scanner = self.scanner
        yield from scanner.expect("[")
        while True:
            yield from scanner.expect("{")
            yield from self.read_named()
            if (yield from scanner.take(",")):
                yield from scanner.collect("}")  # the id
            else:
                yield from scanner.expect("}")
            yield from scanner.whitespace()
            if (yield from scanner.take(",", "]")) != ",":
                return
            scanner.record()

    def calls_rule(self) -> str:
        end = self.builder.lexeme(f'("," {SPACE} /"id": ?("{_ID}"|[0-9]{{1,20}})/)? {SPACE} "}}"')
        call = self.builder.rule(f"{self.any_call_rule()} {end}")
        more = f"""({self.builder.lexeme(f'"," {SPACE}')} {call})*""" if self.tools.is_parallel else ""
        return f"""{self.builder.lexeme(f'" "? "[" {SPACE}')} {call} {more} {self.builder.lexeme(f'{SPACE} "]"')}"""

    def call_rule(self, name: str, schema: Schema) -> str:
        return f"{self.named_rule(name)} {self.arguments_rule(schema)}"


class MistralArgsParser(JsonToolCallParser):
    """A parser for calls that each have a name, an optional `[CALL_ID]`, and `[ARGS]`."""

    opener = _OPENER
    template_markers = _OPENER, _ARGS
    markers = _OPENER, _CALL_ID, _ARGS

    def read_call(self, opener: str) -> Parsing[None]:
        name, found = yield from self.scanner.collect(_ARGS, _CALL_ID)
        if found == _CALL_ID:
            _, found = yield from self.scanner.collect(_ARGS)
        if not found:
            raise MismatchError
        yield from self.read_arguments(name.strip())

    def call_rule(self, name: str, schema: Schema) -> str:
        identity = f"({self.builder.marker(_CALL_ID)} /{_ID}/)?"
        return f"{quoted(name)} {identity} {self.builder.marker(_ARGS)} {self.arguments_rule(schema)}"
