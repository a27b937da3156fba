"""A grammar for what stands around an answer or in its place, such as a chat model's reasoning and tool calls."""

import json
from collections.abc import Iterable, Mapping

from gpullm.constraints.json_schema import json_lark, rewritten_schema, schema_text

ANY_TEXT = "/(?s:.*)/"
ANSWER = "answer"
"""The rule for the request's own `json_schema`, `grammar` or `regex`."""

# llguidance sees at once that the opposite of this is empty. For that of `ANY_TEXT` it searches, through every count.
_ANY_BYTES = "(~/[a&&b]/)"


class Frame:
    """Writes Lark. A marker that is in `tokens` is that token and never text, and any other is text.

    llguidance's lexer takes the longest lexeme and never goes back, so text and the marker after it are one lexeme,
    which is lazy: it ends as soon as it can.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        self._rules: dict[str, str] = {}
        self._declared = 0

    @property
    def lark(self) -> str:
        return "".join(f"{head}: {body}\n" for head, body in self._rules.items())

    def declare(self) -> str:
        """The name for a rule that is defined later, so that it can refer to itself."""
        self._declared += 1
        return f"part{self._declared}"

    def define(self, name: str, body: str) -> str:
        self._rules[name] = body
        return name

    def rule(self, body: str) -> str:
        return self.define(self.declare(), body)

    def lazy(self, lexeme: str) -> str:
        self.define(f"{(name := self.declare())}[lazy]", lexeme)
        return name

    def marker(self, marker: str) -> str:
        return token_rule(self.tokens[marker]) if marker in self.tokens else self.lazy(quoted(marker))

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that matches a lexeme, and then the marker, which the text does not hold."""
        if marker in self.tokens:
            return f"{self.without(marker, text)} {self.marker(marker)}"
        return self.lazy(f"{text if text == ANY_TEXT else excluding(text, marker)} {quoted(marker)}")

    def without(self, marker: str, text: str = ANY_TEXT) -> str:
        return self.lexeme(text if marker in self.tokens else excluding(text, marker))

    def lexeme(self, expression: str) -> str:
        return self.define(self.declare().upper(), expression)

    def json(self, schema: object) -> str:
        return self.rule(json_lark(rewritten_schema(schema_text(schema))))


def token_rule(token: int) -> str:
    return f"token{token}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def excluding(text: str, marker: str) -> str:
    return f"(({text}) & ~({_ANY_BYTES} {quoted(marker)} {_ANY_BYTES}))"
