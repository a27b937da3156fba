"""A builder for the grammar around an answer or in its place, such as a chat model's reasoning and tool calls."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from gpullm.errors import UnsupportedError

MAX_CHARACTERS = 1_000_000

ANY_TEXT = "/(?s:.*)/"
ANSWER = "answer"
"""The rule for the request's own `json_schema`, `grammar` or `regex`."""

_PARAMETER_BITS = 64

# llguidance sees at once that the complement of this is empty. For that of `ANY_TEXT` it searches every count.
ANY_BYTES = "(~/[a&&b]/)"


class GrammarBuilder:
    """A builder of Lark grammars. In a marker, each of `tokens` matches only as that token, and the rest as text.

    llguidance's lexer takes the longest lexeme and never backtracks, so text and the marker after it are one lexeme,
    which is lazy: it ends as soon as it can.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens, self._token_texts = tokens, any_of(tokens)
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._declared = self._written = 0

    @property
    def lark(self) -> str:
        """The source of the grammar."""
        return "".join(f"{head}: {body}\n" for head, body in self._rules.items())

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Roll back the block's rules on an error. They still count toward the size limit, which bounds the work."""
        rules, names = len(self._rules), len(self._names)
        try:
            yield
        except Exception:
            self._rules = dict(itertools.islice(self._rules.items(), rules))
            self._names = dict(itertools.islice(self._names.items(), names))
            raise

    def declare(self) -> str:
        """Reserve a name for a rule that is defined later, so that it can refer to itself."""
        self._declared += 1
        return f"part{self._declared}"

    def define(self, head: str, body: str) -> str:
        """Add a rule, and return its name."""
        self._written += len(body)
        if self._written > MAX_CHARACTERS:
            raise UnsupportedError(f"the grammar of the tools has more than {MAX_CHARACTERS:,} characters")
        self._rules[head] = body
        return head

    def rule(self, body: str) -> str:
        """Return the name of a rule with this body, which equal bodies share."""
        return self._named("rule", body)

    def lexeme(self, expression: str) -> str:
        """Return the name of a greedy lexeme for an expression."""
        return self._named("lexeme", expression)

    def lazy(self, expression: str) -> str:
        """Return the name of a lexeme that ends at its shortest match."""
        return self._named("lazy", expression)

    def pieces(self, marker: str) -> list[str]:
        """Split a marker into its tokens and the texts between them."""
        return [piece for piece in self._token_texts.split(marker) if piece]

    def has_token(self, marker: str) -> bool:
        """Return whether a marker is a token, or has one in it."""
        return bool(self._token_texts.search(marker))

    def literal(self, text: str) -> str:
        """Return the rule for exactly this text, with any tokens in it."""
        return " ".join(token_rule(self.tokens[x]) if x in self.tokens else quoted(x) for x in self.pieces(text))

    def marker(self, marker: str) -> str:
        """Return the rule for a marker, which wins over any free text that could stand in its place."""
        return self.literal(marker) if self.has_token(marker) else self.lazy(quoted(marker))

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Return the rule for text that matches a lexeme and does not contain the marker, followed by the marker."""
        if not self.has_token(marker):
            return self.lazy(f"{text if text == ANY_TEXT else excluding(text, marker)} {quoted(marker)}")
        start = "" if (first := self.pieces(marker)[0]) in self.tokens else first
        return f"{self.lexeme(f'({text}) {quoted(start)}' if start else text)} {self.literal(marker[len(start) :])}"

    def without(self, marker: str, text: str = ANY_TEXT) -> str:
        """Return a lexeme for text that does not contain the marker."""
        return self.lexeme(text if self.has_token(marker) else excluding(text, marker))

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


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that captures the longest of some texts."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def token_rule(token: int) -> str:
    """Return the name of the rule that matches one token id."""
    return f"token{token}"


def quoted(text: str) -> str:
    """Return text as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(alternatives: Iterable[str]) -> str:
    """Return the alternation of Lark expressions."""
    return f"({' | '.join(alternatives)})"


def excluding(text: str, marker: str) -> str:
    """Return an expression for the matches of `text` that do not contain the marker."""
    return f"(({text}) & ~({ANY_BYTES} {quoted(marker)} {ANY_BYTES}))"
