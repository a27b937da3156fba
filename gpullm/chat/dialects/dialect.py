"""What most dialects share: reasoning between tags, then an answer, then calls that each begin with a marker."""

from collections.abc import Mapping
from typing import ClassVar

from gpullm.chat.parts import Parts
from gpullm.chat.reasoning import Phase, Tags
from gpullm.chat.scanner import MismatchError, Reading, Scanner
from gpullm.chat.tools import Offer, Schema
from gpullm.constraints.frames import ANSWER, ANY_TEXT, Frame, either

GAP = r"/[ \n]{1,2}/?"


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

    def write_grammar(self, has_answer: bool) -> None:
        """`has_answer` says that the request has a constraint of its own, which is the rule `ANSWER`."""
        is_exact = has_answer or self.offer.is_forced
        if not is_exact:
            reply = self.free_rule()
        else:
            choices = [] if self.offer.is_forced else [ANSWER]
            if self.offer.schemas:
                choices.append(f"{self.frame.marker(self.opener) if self.opener else ''} {self.calls_rule()}")
            reply = either(choices)
        reasoning = self.tags.rule(self.phase, self.frame, is_exact=is_exact) if self.tags else ""
        self.frame.define("start", f"{reasoning} {reply}")

    def free_rule(self) -> str:
        """Any text, and then perhaps calls."""
        if not self.offer.schemas:
            return self.frame.without(self.opener)
        return either([ANY_TEXT, f"{self.frame.until(self.opener)} {self.calls_rule()}"])

    def calls_rule(self) -> str:
        """From after the first opener."""
        call = self.any_call_rule()
        return f"{call} ({GAP} {self.frame.marker(self.opener)} {call})*" if self.offer.is_parallel else call

    def any_call_rule(self) -> str:
        return self.frame.rule(either(self.offer.rules(self.call_rule)))

    def call_rule(self, name: str, schema: Schema) -> str:
        raise NotImplementedError
