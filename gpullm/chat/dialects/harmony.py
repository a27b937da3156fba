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
_CALL_CHANNELS = '("analysis" | "commentary")'
_TYPE = "[A-Za-z0-9_-]{1,20}"  # of a message's body, such as json
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^<]*)")
# The model sometimes begins a header twice.
_STRAY = re.compile(r"^<\|channel\|>commentary( to=assistant)?(?=<\|channel\|>)")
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
        header = _STRAY.sub("", start + rest)
        if not found and not _BARE_HEADER.fullmatch(header):
            raise MismatchError
        if recipient := _RECIPIENT.search(header):
            name = recipient[1].rstrip()
            name = name if name in self.offer.schemas else name.rpartition(" ")[0].rstrip()  # less the body's type
            yield from self.read_arguments(name)
            yield from self.scanner.blanks()
            yield from self.scanner.take(_END)
        elif found:
            self.scanner.recorded()
            yield from self._read_body(
                self.parts.reasoning if header.startswith(f"{_CHANNEL}analysis") else self.parts.answer
            )

    def _read_body(self, passage: Passage) -> Reading[None]:
        def add(text: str) -> None:
            passage.add(text)
            passage.keep_blanks()

        if passage in self._used:
            add("\n\n")
        else:
            self._used.append(passage)
        yield from self.scanner.until(add, _END)

    def reply_rule(self, has_answer: bool) -> str:
        frame, offer = self.frame, self.offer
        answer, channel = ANSWER if has_answer else ANY_TEXT, frame.marker(_CHANNEL)
        if self.phase is Phase.ANSWERING and not offer.is_forced:
            return answer
        rest = frame.rule(f'{frame.until(_END)} {frame.marker(_START)} "assistant"')
        asides = '"analysis"' if has_answer or offer.is_forced else _CALL_CHANNELS
        stray = f'({channel} "commentary" " to=assistant"?)?'
        endings = [self.any_call_rule()] if offer.schemas else []
        endings += [] if offer.is_forced else [f'{stray} {channel} "final" {self._body_rule()} {answer}']
        reply = f"({stray} {channel} {asides} {frame.marker(_MESSAGE)} {rest})* {either(endings)}"
        return reply if self.phase is Phase.UNDECIDED else f"{rest} {reply}"

    def call_rule(self, name: str, schema: Schema) -> str:
        recipient, channel = quoted(f" to=functions.{name}"), f"{self.frame.marker(_CHANNEL)} {_CALL_CHANNELS}"
        return f"({recipient} {channel} | {channel} {recipient}) {self._body_rule()} {self.arguments_rule(schema)}"

    def _body_rule(self) -> str:
        """From the end of a header's channel and recipient."""
        constrain, message = self.frame.marker(_CONSTRAIN), self.frame.marker(_MESSAGE)
        return self.frame.rule(f"(/ {{1,4}}{_TYPE}/ | / {{1,4}}/? {constrain} / ?{_TYPE}/)? {message}")
