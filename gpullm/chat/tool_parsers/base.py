"""The base tool-call parser, and helpers for formats whose arguments must be converted to JSON.

Most formats share one layout: reasoning between tags, then an answer, then calls that each begin with a marker.
"""

import itertools
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NoReturn

from gpullm.chat.parts import ReplyParts
from gpullm.chat.reasoning import AnswerTags, Phase, ReasoningTags
from gpullm.chat.scanner import MismatchError, Parsing, Scanner
from gpullm.chat.tools import Schema, ToolSet
from gpullm.constraints.builder import ANSWER, ANY_TEXT, GrammarBuilder, either, quoted
from gpullm.constraints.relaxation import relaxations
from gpullm.errors import UnsupportedError

logger = logging.getLogger(__name__)

GAP = r"/[ \n]{1,2}[ \t]{0,20}/?"
ANY_OBJECT = {"type": "object"}
NAME = r"[\w$@.-]+"
MARGIN = r"/[ \n]{0,4}/"
AS_PYTHON = {True: "True", False: "False", None: "None"}
_FROM_PYTHON = {word: json.dumps(value) for value, word in AS_PYTHON.items()}
NO_TOOLS = ToolSet.of([], "none", is_parallel=False)


@dataclass(frozen=True)
class ReplyContext:
    """What a parser knows before a reply begins.

    Attributes:
        tokens: The ids of the markers, and of their parts, that are tokens.
        prefill: The text of an assistant message that the reply continues, or None after a plain prompt.
    """

    tools: ToolSet = NO_TOOLS
    tags: ReasoningTags | None = None
    answer_tags: AnswerTags = AnswerTags()  # noqa: RUF009
    tokens: Mapping[str, int] = field(default_factory=dict)
    prompt: str = ""
    prefill: str | None = ""

    @property
    def markers(self) -> list[str]:
        """The markup around the reasoning and the answer."""
        tags, answer = self.tags, self.answer_tags
        return [*((tags.opener, tags.closer) if tags else ()), *answer.openers, answer.joint, answer.closer]


class ToolCallParser:
    """The streaming parser and the grammar of one reply.

    This base class knows no tool calls, and serves the templates that have none.
    """

    template_markers: ClassVar[tuple[str, ...]] = ()  # strings that identify this format in a template's source
    markers: ClassVar[tuple[str, ...]] = ()  # those that a vocabulary may have as tokens
    has_channels: ClassVar[bool] = False  # whether its markers matter even without tools
    writes_json: ClassVar[bool] = False  # whether the model writes arguments as they are returned
    opener = ""  # the marker that begins a call

    def __init__(self, context: ReplyContext) -> None:
        self.tools, self.tags, self.answer_tags = context.tools, context.tags, context.answer_tags
        self.phase = self.tags.phase(context.prompt, context.prefill) if self.tags else Phase.ANSWERING
        self._is_in_answer = bool(context.prefill) and self.phase is Phase.ANSWERING
        if self.tags and self.answer_tags.openers and self.phase is Phase.CLOSED:  # any message ends with that closer
            self.phase = Phase.UNDECIDED
        self.scanner, self.parts, self.builder = Scanner(context.tokens), ReplyParts(), GrammarBuilder(context.tokens)
        self._rules: dict[str, str] = {}  # each tool's rule in the latest grammar
        self.relaxed: set[str] = set()  # the tools of which that has only a relaxation

    def read(self) -> Parsing[None]:
        """Parse the whole reply into `parts`, as the scanner receives it."""
        scanner, answer, tags, framing = self.scanner, self.parts.answer, self.tags, self.answer_tags
        openers = self.openers() if self.tools.schemas else ()
        in_reasoning = (self.opener,) if self.opener in openers else ()
        in_answer = in_reasoning if framing.openers else openers
        stray = (tags.opener, tags.closer) if tags and tags.may_recur else ()
        ends = sorted(filter(None, {framing.joint, framing.closer}), key=len, reverse=True)
        found = (yield from tags.read(self.phase, scanner, self.parts, *in_reasoning)) if tags else ""
        if not (found or self._is_in_answer):
            found = yield from self._read_header("", openers)
        if not in_answer:
            answer.keep_whitespace()
        while found := found or (
            yield from scanner.until(answer.add if in_answer else self.add_answer, *in_answer, *stray, *ends)
        ):
            opener, found = found, ""
            if opener in openers:
                yield from self.try_call(self.read_call(opener), opener)
            elif tags and opener == tags.opener:
                found = yield from tags.read_opened(scanner, self.parts, *in_reasoning)
            if not found and (framing.openers or opener in ends) and opener not in framing.openers:
                found = yield from self._read_header(opener if opener in ends else "", openers)
        answer.keep_whitespace()

    def closings(self) -> list[list[str]]:
        """Return the ways to close the open reasoning, of which the model may choose one.

        Where a reply is messages, each way also begins the next, or the model would begin more reasoning.
        """
        assert self.tags
        closing, starts = self.tags.closing(self.scanner.unread), self.answer_tags.openers[:1]
        calls = self.openers() if starts and self.tools.schemas else ()
        ways = [[*closing, self.tags.margin + start] for start in (*starts, *calls)] or [closing]
        return [[piece for text in way for piece in self.builder.pieces(text)] for way in ways]

    def openers(self) -> tuple[str, ...]:
        """Return the markers with which a call may begin in the answer."""
        return (self.opener,)

    def read_call(self, opener: str) -> Parsing[None]:
        """Read a call, from after one of the `openers`."""
        raise NotImplementedError

    def try_call(self, call: Parsing[None], start: str = "") -> Parsing[None]:
        """Run a call's parser. If the text turns out not to be a call, add it to the answer."""
        self.scanner.record(start)
        try:
            yield from call
        except MismatchError:
            self.parts.answer.add(self.scanner.recorded())
        else:
            yield from self.scanner.whitespace()

    def add_answer(self, text: str) -> None:
        """Add text to the answer, without holding back its trailing whitespace."""
        self.parts.answer.add(text)
        self.parts.answer.keep_whitespace()

    def require_tool(self, name: str) -> str:
        """Return the name if that tool may be called, and otherwise raise `MismatchError`."""
        if name not in self.tools.schemas:
            raise MismatchError
        return name

    def begin_call(self, name: str) -> None:
        """Start emitting a call of this tool. What has been read can no longer fall back to answer text."""
        self.require_tool(name)
        self.scanner.recorded()
        self.parts.begin_call(name)
        self.parts.add_arguments("{")

    def read_head(self, before: str, after: str) -> Parsing[str]:
        """Begin the call whose name stands between `before` and `after`, and return the name."""
        yield from self.scanner.expect(before)
        name, found = yield from self.scanner.collect(after)
        if not found:
            raise MismatchError
        self.begin_call(name)
        return name

    def grammar(self, schemas: Mapping[str, Schema], *, has_answer: bool) -> GrammarBuilder:
        """Return the grammar of a reply that may call these tools. With `has_answer`, its text has a constraint too."""
        self.builder = GrammarBuilder(self.builder.tokens)
        self.relaxed = {name for name, schema in schemas.items() if schema is not self.tools.schemas[name]}
        self._rules = {name: self._tool_rule(name, schema) for name, schema in schemas.items()}
        self.builder.define("start", self.reply_rule(has_answer))
        return self.builder

    def reply_rule(self, has_answer: bool) -> str:
        """Return the start rule: reasoning, and then an answer or calls."""
        builder, tags, framing = self.builder, self.tags, self.answer_tags
        opening = either(builder.until(opener, MARGIN) for opener in framing.openers) if framing.openers else ""
        closing = f"({builder.marker(framing.closer)})?" if framing.closer else ""
        is_exact = has_answer or self.tools.is_forced or opening
        calls = [self.exact_calls_rule(has_answer)] if self.tools.schemas and is_exact else []
        if self.tools.is_forced:
            reply = either(calls)
        elif has_answer:
            reply = either([f"{'' if self._is_in_answer else opening} {ANSWER} {closing}", *calls])
        elif opening:
            message, text = builder.declare(), builder.declare()
            joined = [f"{builder.until(framing.joint)} {message}?"] if framing.joint else []
            builder.define(message, either([f"{opening} {text}", *calls]))
            builder.define(text, either([f"{ANY_TEXT} {closing}", *joined]))
            reply = text if self._is_in_answer else message
        else:
            reply = f"{tags.recurring_rule(builder) if tags else ''} {self.free_rule()} {closing}"
        if not tags:
            return reply
        reply = f"{tags.rule(self.phase, builder, is_exact=has_answer)} {reply}"
        unclosed = tags.rule_up_to(self.opener, self.phase, self.builder) if self.opener and self.tools.schemas else ""
        return either([reply, f"{unclosed} {self.calls_rule()}"]) if unclosed else reply

    def exact_calls_rule(self, has_answer: bool) -> str:
        """Return the rule for calls with no text before them."""
        return f"{self.builder.until(self.opener, MARGIN)} {self.calls_rule()}"

    def free_rule(self) -> str:
        """Return the rule for unconstrained text, optionally followed by calls."""
        if not self.tools.schemas:
            return self.builder.without(self.opener)
        return either([ANY_TEXT, f"{self.builder.until(self.opener)} {self.calls_rule()}"])

    def calls_rule(self) -> str:
        """Return the rule for the calls, from after the first opener."""
        return f"{self.any_call_rule()} {self.further_calls_rule()}"

    def further_calls_rule(self) -> str:
        """Return the rule for what follows a call. Some models end with a line break, which must not force another."""
        more = f"({GAP} {self.builder.marker(self.opener)} {self.any_call_rule()})* {GAP}"
        return more if self.tools.is_parallel else ""

    def any_call_rule(self) -> str:
        """Return the rule for one call of any tool."""
        return self.builder.rule(either(self._rules.values()))

    def call_rule(self, name: str, schema: Schema) -> str:
        """Return the rule for a call of one tool."""
        raise NotImplementedError

    def _read_header(self, end: str, call_openers: tuple[str, ...]) -> Parsing[str]:
        """Read and return what begins a message. If neither that nor the reply's end follows, `end` was only text."""
        scanner, openers = self.scanner, self.answer_tags.openers
        if not (openers or end):
            return ""
        whitespace = yield from scanner.whitespace()
        found = yield from scanner.take(*([self.tags.opener] if self.tags and openers else []), *call_openers, *openers)
        if found and not end:
            self.parts.answer.drop_whitespace()
        elif not found and not (yield from scanner.at_end()):
            self.add_answer(end + whitespace)
        return found

    def _tool_rule(self, name: str, schema: Schema) -> str:
        """Return a tool's rule. What cannot be enforced of its schema is left out, for the final check to find."""
        failure = None
        for candidate in itertools.chain([schema], relaxations(schema), [ANY_OBJECT]):
            try:
                with self.builder.transaction():
                    rule = self.builder.rule(self.call_rule(name, candidate))
            except (UnsupportedError, ValueError) as error:
                failure = failure or error
                if (self.tools.is_forced and isinstance(error, ValueError)) or candidate is ANY_OBJECT:
                    raise type(error)(f"the parameters of the tool {name!r:.80}: {error}") from None
                continue
            break
        if failure:
            warn_of_relaxation(name, failure)
            self.relaxed.add(name)
        return rule


def warn_of_relaxation(tool: str, cause: Exception) -> None:
    """Warn that a tool's schema is only partly enforced."""
    logger.warning("the arguments of the tool %.80r are constrained by only a part of its schema: %s", tool, cause)


def escaped(text: str) -> str:
    """Return the text escaped as the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str) -> str | None:
    """Return the text as JSON if it is valid JSON or Python's True, False or None, and otherwise None."""
    text = _FROM_PYTHON.get(text.strip(), text.strip())
    try:
        json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None
    return text


def other_name(listed: Iterable[str]) -> str:
    """Return a lexeme for the names that a schema does not list."""
    names = [quoted(name) for name in listed]
    return f"(/{NAME}/ & ~{either(names)})" if names else f"/{NAME}/"


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
