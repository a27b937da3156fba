"""What the dialects share that write a call, or its arguments, as JSON."""

import json

from gpullm.chat.dialects.dialect import Dialect
from gpullm.chat.scanner import MismatchError, Reading
from gpullm.constraints.frames import either, quoted

_SPACE = r"/\n? {0,8}/"
KEYS = '"arguments"', '"parameters"'


class JsonDialect(Dialect):
    def read_named(self) -> Reading[None]:
        """`{"name": "…", "arguments": {…}`, short of the last brace."""
        yield from self.scanner.expect("{", '"name"', ":", '"')
        name = self.require_tool((yield from self.scanner.word('"'))[0])
        yield from self.scanner.expect(",")
        yield from self.scanner.blanks()
        if not (yield from self.scanner.take(*KEYS)):
            raise MismatchError
        yield from self.scanner.expect(":")
        yield from self.read_arguments(name)
        yield from self.scanner.blanks()

    def read_arguments(self, name: str) -> Reading[None]:
        """An object, passed on as it was written. It is enough to count its braces, outside strings."""
        scanner, add = self.scanner, self.parts.add_arguments
        yield from scanner.expect("{")
        self.begin_call(name)
        depth = 1
        while depth and (found := (yield from scanner.until(add, "{", "}", '"'))):
            add(found)
            depth += (found == "{") - (found == "}")
            if found == '"':
                yield from self._read_string()

    def _read_string(self) -> Reading[None]:
        while found := (yield from self.scanner.until(self.parts.add_arguments, '"', "\\\\", '\\"')):
            self.parts.add_arguments(found)
            if found == '"':
                return

    def named_rule(self, name: str, keys: tuple[str, ...] = KEYS[:1], before: str = "") -> str:
        """The one lexeme for all that comes before the arguments."""
        return self.frame.lexeme(f'{before} {name_lexeme(name)} "," {_SPACE} {either(map(quoted, keys))} ":"') + ' " "?'


def name_lexeme(name: str) -> str:
    return rf'"{{" {_SPACE} "\"name\":" " "? {quoted(json.dumps(name, ensure_ascii=False))}'
