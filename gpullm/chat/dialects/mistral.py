"""Mistral's models, from the oldest form to the newest. The ids that they make up are replaced by ours.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

from typing import ClassVar

from gpullm.chat.dialects.json_calls import JsonDialect
from gpullm.chat.scanner import MismatchError, Reading
from gpullm.chat.tools import Schema
from gpullm.constraints.frames import quoted

_OPENER, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "[A-Za-z0-9]{9}"


class MistralList(JsonDialect):
    opener = _OPENER
    signs = markers = (_OPENER,)

    def read_call(self) -> Reading[None]:
        scanner = self.scanner
        yield from scanner.expect("[")
        while True:
            yield from self.read_named()
            if (yield from scanner.take(",")):
                for piece in ('"id"', ":", '"'):
                    yield from scanner.blanks()
                    yield from scanner.drop(piece)
                yield from scanner.word('"')
            yield from scanner.expect("}")
            yield from scanner.blanks()
            if (yield from scanner.take(",", "]")) != ",":
                return
            scanner.record()

    def calls_rule(self) -> str:
        call = self.frame.rule(rf'{self.any_call_rule()} /(, ?"id": ?"{_ID}")?\}}/')
        more = f"(/, ?/ {call})*" if self.offer.is_parallel else ""
        return rf'/ ?\[/ {call} {more} "]"'

    def call_rule(self, name: str, schema: Schema) -> str:
        return f"{self.named_rule(name)} {self.frame.json(schema)}"


class MistralArgs(JsonDialect):
    opener = _OPENER
    signs: ClassVar[tuple[str, ...]] = _OPENER, _ARGS
    markers = _OPENER, _CALL_ID, _ARGS

    def read_call(self) -> Reading[None]:
        name, found = yield from self.scanner.word(_ARGS, _CALL_ID)
        if found == _CALL_ID:
            _, found = yield from self.scanner.word(_ARGS)
        if not found:
            raise MismatchError
        yield from self.read_arguments(name.strip())

    def call_rule(self, name: str, schema: Schema) -> str:
        return f"{quoted(name)} {self.id_rule()} {self.frame.marker(_ARGS)} {self.frame.json(schema)}"

    def id_rule(self) -> str:
        return ""


class MistralIds(MistralArgs):
    signs = _OPENER, _CALL_ID, _ARGS

    def id_rule(self) -> str:
        return f"({self.frame.marker(_CALL_ID)} /{_ID}/)?"
