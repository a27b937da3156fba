"""gpt-oss. A reply is a row of messages, each on a channel, and ends with the answer or with one call.

<|channel|>analysis<|message|>I need the weather.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}
"""

import re
from collections.abc import Mapping

from gpullm.chat.dialects.json_calls import JsonDialect
from gpullm.chat.parts import Passage
from gpullm.chat.reasoning import Phase, Tags
from gpullm.chat.scanner import MismatchError, Reading
from gpullm.chat.tools import Offer, Schema
from gpullm.constraints.frames import ANSWER, ANY_TEXT, either, quoted

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_ANALYSIS = Tags(f"{_CHANNEL}analysis{_MESSAGE}", _END)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]*)")
_BARE_HEADER = re.compile(r"(<\|channel\|>\w{0,10})?")


class Harmony(JsonDialect):
    signs = _START, _CHANNEL, _MESSAGE
    markers = _START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END
    has_channels = True

    def __init__(self, offer: Offer, tags: Tags | None, tokens: Mapping[str, int], prompt: str, said: str) -> None:
        super().__init__(offer, _ANALYSIS, tokens, prompt, said)
        if self.phase is Phase.UNDECIDED and prompt.endswith(_MESSAGE):
            self.phase = Phase.ANSWERING
        self._used: list[Passage] = []

    def read(self) -> Reading[None]:
        if self.phase is not Phase.UNDECIDED:
            yield from self._read_body(self.parts.answer if self.phase is Phase.ANSWERING else self.parts.reasoning)
        while not (yield from self.scanner.is_over()):
            if (yield from self.scanner.take(_START)):
                yield from self.scanner.drop("assistant")
            self.scanner.record()
            try:
                yield from self._read_message()
            except MismatchError:
                self.say(self.scanner.recorded())
                yield from self.scanner.until(self.say, _END)

    def _read_message(self) -> Reading[None]:
        if not (start := (yield from self.scanner.take(_CHANNEL, " to="))):
            raise MismatchError
        rest, found = yield from self.scanner.word(_MESSAGE)
        header = start + rest
        if not found and not _BARE_HEADER.fullmatch(header):
            raise MismatchError
        if recipient := _RECIPIENT.search(header):
            yield from self.read_arguments(recipient[1])
            yield from self.scanner.blanks()
            yield from self.scanner.take(_END)
        elif found:
            self.scanner.recorded()
            yield from self._read_body(self.parts.reasoning if rest.startswith("analysis") else self.parts.answer)

    def _read_body(self, passage: Passage) -> Reading[None]:
        def add(text: str) -> None:
            passage.add(text)
            passage.keep_blanks()

        if passage in self._used:
            add("\n\n")
        else:
            self._used.append(passage)
        yield from self.scanner.until(add, _END)

    def write_grammar(self, has_answer: bool) -> None:
        frame, offer = self.frame, self.offer
        channel, message = frame.marker(_CHANNEL), frame.marker(_MESSAGE)
        rest = frame.rule(f'{frame.until(_END)} {frame.marker(_START)} "assistant"')
        body = frame.rule(f'(" json" | " "? {frame.marker(_CONSTRAIN)} "json")? {message}')
        answer = ANSWER if has_answer else ANY_TEXT

        def call_rule(name: str, schema: Schema) -> str:
            recipient, kind = quoted(f" to=functions.{name}"), either(['"commentary"', '"analysis"'])
            return f"({recipient} {channel} {kind} | {channel} {kind} {recipient}) {body} {frame.json(schema)}"

        endings = offer.rules(call_rule) + ([] if offer.is_forced else [f'{channel} "final" {body} {answer}'])
        asides = '"analysis"' if has_answer or offer.is_forced else either(['"analysis"', '"commentary"'])
        reply = f"({channel} {asides} {message} {rest})* {either(endings)}"
        if self.phase is Phase.ANSWERING and not offer.is_forced:
            reply = answer
        elif self.phase is not Phase.UNDECIDED:
            reply = f"{rest} {reply}"
        frame.define("start", reply)
