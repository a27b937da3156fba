"""What most dialects share: reasoning between tags, then an answer, then calls that each begin with a marker."""

import logging
from collections.abc import Mapping
from typing import ClassVar

from gpullm.chat.parts import Parts
from gpullm.chat.reasoning import Phase, Tags
from gpullm.chat.scanner import MismatchError, Reading, Scanner
from gpullm.chat.tools import Offer, Schema
from gpullm.constraints.frames import ANSWER, ANY_TEXT, Frame, either
from gpullm.errors import UnsupportedError

logger = logging.getLogger(__name__)

GAP = r"/[ \n]{1,2}/?"
_ANY_OBJECT = {"type": "object"}


class Dialect:
    """One reply's parser and grammar. This base knows no calls, and serves the templates that have none."""

    signs: ClassVar[tuple[str, ...]] = ()
    opener: ClassVar[str] = ""
    markers: ClassVar[tuple[str, ...]] = ()  # those that a vocabulary may have as tokens
    has_channels: ClassVar[bool] = False  # whether its markers matter even without tools

    def __init__(self, offer: Offer, tags: Tags | None, tokens: Mapping[str, int], prompt: str, said: str) -> None:
        self.offer, self.tags = offer, tags
        self.phase = tags.phase(prompt, said) if tags else Phase.ANSWERING
        self.scanner, self.parts, self.frame = Scanner(tokens), Parts(), Frame(tokens)
        self._has_schemas = True

    def read(self) -> Reading[None]:
        if self.tags:
            yield from self.tags.read(self.phase, self.scanner, self.parts.reasoning, self.parts.answer)
        if self.offer.schemas:
            yield from self.read_answer()
        self.parts.answer.keep_blanks()
        yield from self.scanner.until(self.say)

    def read_answer(self) -> Reading[None]:
        while (yield from self.scanner.until(self.parts.answer.add, self.opener)):
            yield from self.attempt(self.read_call(), self.opener)

    def read_call(self) -> Reading[None]:
        """From after the opener."""
        raise NotImplementedError

    def attempt(self, call: Reading[None], start: str = "") -> Reading[None]:
        """What turns out to be no call is a part of the answer."""
        self.scanner.record(start)
        try:
            yield from call
        except MismatchError:
            self.parts.answer.add(self.scanner.recorded())
        else:
            yield from self.scanner.blanks()

    def say(self, text: str) -> None:
        self.parts.answer.add(text)
        self.parts.answer.keep_blanks()

    def require_tool(self, name: str) -> str:
        if name not in self.offer.schemas:
            raise MismatchError
        return name

    def begin_call(self, name: str) -> None:
        self.require_tool(name)
        self.scanner.recorded()
        self.parts.begin_call(name)
        self.parts.add_arguments("{")

    def read_head(self, before: str, after: str) -> Reading[str]:
        """Begin the call whose name stands between these."""
        yield from self.scanner.expect(before)
        name, found = yield from self.scanner.word(after)
        if not found:
            raise MismatchError
        self.begin_call(name)
        return name

    def grammar(self, *, has_answer: bool, has_schemas: bool) -> Frame:
        """With `has_answer`, the request has a constraint of its own. Without `has_schemas`, tools take any object."""
        self.frame, self._has_schemas = Frame(self.frame.tokens), has_schemas
        self.frame.define("start", self.reply_rule(has_answer))
        return self.frame

    def reply_rule(self, has_answer: bool) -> str:
        is_exact = has_answer or self.offer.is_forced
        if not is_exact:
            reply = self.free_rule()
        else:
            choices = [] if self.offer.is_forced else [ANSWER]
            if self.offer.schemas:
                choices.append(f"{self.opener_rule(has_answer)} {self.calls_rule()}")
            reply = either(choices)
        reasoning = self.tags.rule(self.phase, self.frame, is_exact=is_exact) if self.tags else ""
        return f"{reasoning} {reply}"

    def opener_rule(self, has_answer: bool) -> str:
        return self.frame.marker(self.opener)

    def free_rule(self) -> str:
        """Any text, and then perhaps calls."""
        if not self.offer.schemas:
            return self.frame.without(self.opener)
        return either([ANY_TEXT, f"{self.frame.until(self.opener)} {self.calls_rule()}"])

    def calls_rule(self) -> str:
        """From after the first opener. Some models end with a line break, which must not force another call."""
        call = self.any_call_rule()
        return f"{call} ({GAP} {self.frame.marker(self.opener)} {call})* {GAP}" if self.offer.is_parallel else call

    def any_call_rule(self) -> str:
        return self.frame.rule(either(self._tool_rule(*tool) for tool in self.offer.schemas.items()))

    def call_rule(self, name: str, schema: Schema) -> str:
        raise NotImplementedError

    def _tool_rule(self, name: str, schema: Schema) -> str:
        """A schema that is wrong or cannot be enforced is an error only if the call is forced."""
        try:
            with self.frame.all_or_nothing():
                return self.frame.rule(self.call_rule(name, schema if self._has_schemas else _ANY_OBJECT))
        except (UnsupportedError, ValueError) as error:
            if self.offer.is_forced:
                raise type(error)(f"the parameters of the tool {name!r:.80}: {error}") from None
            rule = self.frame.rule(self.call_rule(name, _ANY_OBJECT))
            logger.warning("the arguments of the tool %.80r are not held to its schema: %s", name, error)
            return rule
