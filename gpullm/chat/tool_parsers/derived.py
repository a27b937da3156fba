"""The tool-call parser that a `CallFormat` describes, which is how most templates' calls are read.

Calls are arguments with markup around them. Here the arguments are JSON; subclasses read other notations.

    first                                                 tail       next                           tail       end
    <calls><call>{"name": "weather", "arguments":  {…}    }</call>   <call>{"name": "now", …  {…}   }</call>   </calls>
"""

import json
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpullm.chat.markup import HOLES, ID, INDEX, NAME, atoms, first_atom, is_marker
from gpullm.chat.scanner import Parsing
from gpullm.chat.tool_parsers.base import GAP, MARGIN, ReplyContext
from gpullm.chat.tool_parsers.json_calls import JsonToolCallParser
from gpullm.chat.tools import Schema
from gpullm.constraints.builder import ANY_TEXT, either, excluding

_ID = "[A-Za-z0-9_-]{1,64}"
_HOLE_RULES = {ID: f"/{_ID}/", INDEX: "/[0-9]{1,9}/"}
_ID_CHARACTERS = string.ascii_letters + string.digits + "_-"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """The markup of a reply's tool calls, with JSON arguments.

    Attributes:
        first: All that comes before the first call's arguments, with holes for the tool's name and the like.
        tail: What follows the arguments of any call.
        next: What follows that, up to the arguments of another call. It is empty if a reply has only one.
        end: What follows the tail of the last call.
    """

    first: str
    tail: str = ""
    next: str = ""
    end: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """All its markup, in which a vocabulary may have tokens."""
        return self.first, self.tail, self.next, self.end

    def __call__(self, context: ReplyContext) -> "DerivedParser":
        """Return the parser of one reply."""
        return DerivedParser(self, context)

    def write(self, functions: Sequence[Mapping[str, Any]], seal: Callable[[str], str] = str) -> str:
        """Return the text of some calls. `seal` is applied to the markup, and to nothing that the caller wrote."""
        text = ""
        for index, function in enumerate(functions):
            holes = {ord(NAME): function["name"], ord(ID): f"call{index:05}", ord(INDEX): str(index)}
            head = seal((index and self.next) or self.first).translate(holes)
            text += head + self.write_arguments(function["arguments"], seal) + seal(self.tail)
        return (text + seal(self.end)).strip()

    def write_arguments(self, arguments: Mapping[str, Any], seal: Callable[[str], str]) -> str:
        """Return the text of one call's arguments."""
        return json.dumps(arguments, ensure_ascii=False)


class DerivedParser(JsonToolCallParser):
    """A parser that follows a `CallFormat`, and takes any whitespace between its atoms.

    A call begins at its first marker. Where it has none, or shares it with other parts of a reply, it begins at its
    markup up to the name of a tool, and so each tool has an opener of its own.
    """

    def __init__(self, form: CallFormat, context: ReplyContext) -> None:
        super().__init__(context)
        self.form, self._names = form, sorted(self.tools.schemas, key=len, reverse=True)
        head, marker = form.first.lstrip(), first_atom(form.first)
        self._heads: dict[str, tuple[str, str]] = {}  # for each opener, the tool that it names and the markup after it
        if is_marker(marker) and not any(other.lstrip().startswith(marker) for other in context.markers):
            self.opener, head = marker, head.removeprefix(marker)
            self._heads[marker] = "", head
            head = head.lstrip()
        # Models sometimes leave out an outer tag.
        if not self.opener or head.startswith("<"):
            before, _, after = head.partition(NAME)
            end = after[: after.index(first_atom(after)) + len(first_atom(after))] or after
            if not set(HOLES) & set(before + end):
                self._heads |= {before + name + end: (name, after[len(end) :]) for name in self.tools.names}

    def openers(self) -> tuple[str, ...]:
        return tuple(opener for opener, (name, _) in self._heads.items() if not name or name in self.tools.schemas)

    def read_call(self, opener: str) -> Parsing[None]:
        scanner, form = self.scanner, self.form
        name, head = self._heads[opener]
        while True:
            yield from self.read_arguments((yield from self._read_head(head, name)))
            yield from scanner.whitespace()
            if self._may_have_id and (yield from scanner.take(",")):
                yield from scanner.collect("}")
                yield from self.skip(form.tail.lstrip()[1:])
            else:
                yield from self.skip(form.tail)
            if self._lacks_commas:
                yield from self.skip(",")
            if not (yield from self.is_next(form.next)):
                yield from self.skip(form.end)
                return
            name, head = "", form.next
            scanner.record()

    def is_next(self, markup: str) -> Parsing[bool]:
        """Skip whitespace, and return whether the start of some markup follows."""
        yield from self.scanner.whitespace()
        for start in self._names if (atom := first_atom(markup)) == NAME else filter(None, [atom]):
            if (yield from self.scanner.peek(start)):
                return True
        return False

    def skip(self, markup: str) -> Parsing[None]:
        """Consume as much of some markup as the model has written."""
        for atom in atoms(markup):
            if not atom.isspace():
                yield from self.scanner.whitespace()
                yield from self.scanner.drop(atom)

    def free_rule(self) -> str:
        if not self.tools.schemas:
            text = ANY_TEXT
            for opener in self._heads:
                text = text if self.builder.has_token(opener) else excluding(text, opener)
            return self.builder.lexeme(text)
        return either([ANY_TEXT, self._calls_rule(ANY_TEXT)])

    def exact_calls_rule(self, has_answer: bool) -> str:
        return self._calls_rule(MARGIN)

    def calls_rule(self) -> str:
        return f"{self._any_call_rule(self._heads[self.opener][1])} {self.further_calls_rule()}"

    def further_calls_rule(self) -> str:
        form = self.form
        identity = self.builder.lexeme(f'"," {GAP} /"id": ?("{_ID}"|[0-9]{{1,20}})/') + "?" if self._may_have_id else ""
        tail = f"{identity} {self.markup_rule(form.tail)}"
        if not (self.tools.is_parallel and form.next):
            return f"{tail} {self.markup_rule(form.end)}"
        comma = '","?' if self._lacks_commas else ""
        return f"{tail} ({comma} {self._any_call_rule(form.next)} {tail})* {self.markup_rule(form.end)} {GAP}"

    def call_rule(self, name: str, schema: Schema) -> str:
        """Return the rule for a call's arguments."""
        return self.arguments_rule(schema)

    def markup_rule(self, markup: str, name: str = "") -> str:
        """Return the rule for markup. Whitespace is free where the template has some, and before a tag or bracket."""

        def rules() -> Iterator[str]:
            text, may_space = "", True
            for atom in atoms(markup):
                is_gap = atom.isspace() or (may_space and atom[0] in "<[{")
                if is_gap or atom in _HOLE_RULES:
                    yield self.builder.literal(text)
                    yield GAP if is_gap else _HOLE_RULES[atom]
                    text = ""
                text += name if atom == NAME else "" if atom.isspace() or atom in _HOLE_RULES else atom
                may_space = is_marker(atom)
            yield self.builder.literal(text)

        return " ".join(filter(None, rules()))

    @property
    def _may_have_id(self) -> bool:
        """Whether a call is a JSON object. Models write its id, which gpullm replaces, as they please."""
        return self.writes_json and first_atom(self.form.tail) == "}"

    @property
    def _lacks_commas(self) -> bool:
        """Whether the template writes a JSON list of calls without its commas, as Ollama's do. Models write them."""
        return (first_atom(self.form.next), first_atom(self.form.end)) == ("{", "]")

    def _read_head(self, head: str, name: str) -> Parsing[str]:
        """Read the markup before a call's arguments, and return the tool's name, which may be known already."""
        scanner = self.scanner
        for atom in atoms(head):
            yield from scanner.whitespace()
            if atom == NAME:
                name = self.require_tool((yield from scanner.take(*([name] if name else self._names))))
            elif atom in (ID, INDEX):
                yield from scanner.run(_ID_CHARACTERS)
            elif not atom.isspace():
                yield from scanner.expect(atom)
        return name

    def _calls_rule(self, text: str) -> str:
        """Return the rule for a lexeme of text, and then calls."""
        firsts = [
            self.builder.until(opener, text)
            + (f" {self.markup_rule(head, name)} {self._rules[name]}" if name else f" {self._any_call_rule(head)}")
            for opener, (name, head) in self._heads.items()
            if not name or name in self._rules
        ]
        return f"{either(firsts)} {self.further_calls_rule()}"

    def _any_call_rule(self, head: str) -> str:
        return self.builder.rule(either(f"{self.markup_rule(head, name)} {rule}" for name, rule in self._rules.items()))
