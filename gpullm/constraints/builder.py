"""A grammar for what stands around an answer or in its place, such as a chat model's reasoning and tool calls."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from gpullm.errors import UnsupportedError

MAX_CHARACTERS = 1_000_000

ANY_TEXT = "/(?s:.*)/"
ANSWER = "answer"
"""The rule for the request's own `json_schema`, `grammar` or `regex`."""

_PARAMETER_BITS = 64

# llguidance sees at once that the opposite of this is empty. For that of `ANY_TEXT` it searches, through every count.
ANY_BYTES = "(~/[a&&b]/)"


class GrammarBuilder:
    """Writes Lark. A marker that is in `tokens` is that token and never text, and any other is text.

    llguidance's lexer takes the longest lexeme and never goes back, so text and the marker after it are one lexeme,
    which is lazy: it ends as soon as it can.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._declared = self._written = 0

    @property
    def lark(self) -> str:
        return "".join(f"{head}: {body}\n" for head, body in self._rules.items())

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """An error takes back the rules that were written. They still count for the limit, which bounds the work."""
        rules, names = len(self._rules), len(self._names)
        try:
            yield
        except Exception:
            self._rules = dict(itertools.islice(self._rules.items(), rules))
            self._names = dict(itertools.islice(self._names.items(), names))
            raise

    def declare(self) -> str:
        """The name for a rule that is defined later, so that it can refer to itself."""
        self._declared += 1
        return f"part{self._declared}"

    def define(self, head: str, body: str) -> str:
        self._written += len(body)
        if self._written > MAX_CHARACTERS:
            raise UnsupportedError(f"the grammar of the tools has more than {MAX_CHARACTERS:,} characters")
        self._rules[head] = body
        return head

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def lexeme(self, expression: str) -> str:
        return self._named("lexeme", expression)

    def lazy(self, expression: str) -> str:
        return self._named("lazy", expression)

    def marker(self, marker: str) -> str:
        return token_rule(self.tokens[marker]) if marker in self.tokens else self.lazy(quoted(marker))

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that matches a lexeme, and then the marker, which the text does not hold."""
        if marker in self.tokens:
            return f"{self.without(marker, text)} {self.marker(marker)}"
        return self.lazy(f"{text if text == ANY_TEXT else excluding(text, marker)} {quoted(marker)}")

    def without(self, marker: str, text: str = ANY_TEXT) -> str:
        return self.lexeme(text if marker in self.tokens else excluding(text, marker))

    def any_order(self, entries: Sequence[tuple[str, bool]], others: Sequence[str] = (), separator: str = "") -> str:
        """Return a rule for entries in any order. Each comes once if it is required, and else at most once.

        A parameter of the rule has a bit for each of the first 64 entries. Further ones that are optional may repeat,
        as the `others` do, and further required ones come last.
        """
        ranked = sorted(entries, key=lambda entry: not entry[1])
        tracked, required = (
            [rule for rule, _ in ranked[:_PARAMETER_BITS]],
            sum(is_required for _, is_required in ranked),
        )
        repeated = [*(rule for rule, is_required in ranked[_PARAMETER_BITS:] if not is_required), *others]
        last = " ".join(f"{separator} {rule}" for rule, _ in ranked[_PARAMETER_BITS:required]) or '""'
        if not (tracked or repeated):
            return '""'
        rest = self.declare()
        ways = [f"{separator} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(tracked)]
        ways += [f"{separator} {rule} {rest}::_" for rule in repeated]
        ways.append(f"{last} %if is_ones([0:{min(required, _PARAMETER_BITS)}])" if required else last)
        self.define(f"{rest}::_", " | ".join(ways))
        firsts = [f"{rule} {rest}::{1 << bit:#x}" for bit, rule in enumerate(tracked)]
        return self.rule(" | ".join([*firsts, *(f"{rule} {rest}::0x0" for rule in repeated), *['""'] * (not required)]))

    def _named(self, kind: Literal["rule", "lexeme", "lazy"], body: str) -> str:
        if (kind, body) not in self._names:
            name = self.declare().upper() if kind == "lexeme" else self.declare()
            self.define(name + "[lazy]" * (kind == "lazy"), body)
            self._names[kind, body] = name
        return self._names[kind, body]


def token_rule(token: int) -> str:
    return f"token{token}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def excluding(text: str, marker: str) -> str:
    return f"(({text}) & ~({ANY_BYTES} {quoted(marker)} {ANY_BYTES}))"
