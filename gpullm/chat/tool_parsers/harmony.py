"""The parser for gpt-oss's Harmony format: messages on channels, ending with the answer or with one tool call.

<|channel|>analysis<|message|>I need the weather.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}
"""

import re
from dataclasses import replace

from gpullm.chat.parts import TextBuffer
from gpullm.chat.reasoning import Phase, ReasoningTags
from gpullm.chat.scanner import MismatchError, Parsing
from gpullm.chat.tool_parsers.base import ReplyContext
from gpullm.chat.tool_parsers.json_calls import JsonToolCallParser
from gpullm.chat.tools import Schema
from gpullm.constraints.builder import ANSWER, ANY_TEXT, either, quoted

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_ANALYSIS = ReasoningTags(f"{_CHANNEL}analysis{_MESSAGE}", _END)
_CALL_CHANNELS = '("analysis" | "commentary")'
_TYPE = "[A-Za-z0-9_-]{1,20}"  # of a message's body, such as json
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^<]*)")
# The model sometimes begins a header twice.
_STRAY = re.compile(r"^<\|channel\|>commentary( to=assistant)?(?=<\|channel\|>)")
_BARE_HEADER = re.compile(r"(<\|channel\|>\w{0,10})?")


class HarmonyParser(JsonToolCallParser):
    """A parser that sends the analysis channel to the reasoning, and a message with a recipient to a call."""

    template_markers = _START, _CHANNEL, _MESSAGE
    markers = _START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END
    has_channels = True

    def __init__(self, context: ReplyContext) -> None:
        super().__init__(replace(context, tags=_ANALYSIS))
        if self.phase is Phase.UNDECIDED and context.prompt.endswith(_MESSAGE):
            self.phase = Phase.ANSWERING
        self._used: list[TextBuffer] = []

    def read(self) -> Parsing[None]:
        if self.phase is not Phase.UNDECIDED:
            yield from self._read_body(self.parts.answer if self.phase is Phase.ANSWERING else self.parts.reasoning)
        while not (yield from self.scanner.at_end()):
            if (yield from self.scanner.take(_START)):
                yield from self.scanner.drop("assistant")
            self.scanner.record()
            try:
                yield from self._read_message()
            except MismatchError:
                self.add_answer(self.scanner.recorded())
                yield from self.scanner.until(self.add_answer, _END)

    def _read_message(self) -> Parsing[None]:
        if not (start := (yield from self.scanner.take(_CHANNEL, " to="))):
            raise MismatchError
        rest, found = yield from self.scanner.collect(_MESSAGE)
        header = _STRAY.sub("", start + rest)
        if not found and not _BARE_HEADER.fullmatch(header):
            raise MismatchError
        if recipient := _RECIPIENT.search(header):
            name = recipient[1].rstrip()
            name = name if name in self.tools.schemas else name.rpartition(" ")[0].rstrip()  # without the body's type
            yield from self.read_arguments(name)
            yield from self.scanner.whitespace()
            yield from self.scanner.take(_END)
        elif found:
            self.scanner.recorded()
            yield from self._read_body(
                self.parts.reasoning if header.startswith(f"{_CHANNEL}analysis") else self.parts.answer
            )

    def _read_body(self, buffer: TextBuffer) -> Parsing[None]:
        def add(text: str) -> None:
            buffer.add(text)
            buffer.keep_whitespace()

        if buffer in self._used:
            add("\n\n")
        else:
            self._used.append(buffer)
        self.parts.is_reasoning = buffer is self.parts.reasoning
        if (yield from self.scanner.until(add, _END)):
            self.parts.is_reasoning = False

    def closings(self) -> list[list[str]]:
        """Return the ends of the analysis, each with the next channel, or the model would begin another analysis."""
        header = [*_ANALYSIS.closing(self.scanner.unread), _START, "assistant", _CHANNEL]
        return [[*header, "final", _MESSAGE], *([[*header, "commentary"]] if self.tools.schemas else [])]

    def reply_rule(self, has_answer: bool) -> str:
        builder, tools = self.builder, self.tools
        answer, channel = ANSWER if has_answer else ANY_TEXT, builder.marker(_CHANNEL)
        if self.phase is Phase.ANSWERING and not tools.is_forced:
            return answer
        rest = builder.rule(f'{builder.until(_END)} {builder.marker(_START)} "assistant"')
        asides = '"analysis"' if has_answer or tools.is_forced else _CALL_CHANNELS
        stray = f'({channel} "commentary" " to=assistant"?)?'
        endings = [self.any_call_rule()] if tools.schemas else []
        endings += [] if tools.is_forced else [f'{stray} {channel} "final" {self._body_rule()} {answer}']
        reply = f"({stray} {channel} {asides} {builder.marker(_MESSAGE)} {rest})* {either(endings)}"
        return reply if self.phase is Phase.UNDECIDED else f"{rest} {reply}"

    def call_rule(self, name: str, schema: Schema) -> str:
        recipient, channel = quoted(f" to=functions.{name}"), f"{self.builder.marker(_CHANNEL)} {_CALL_CHANNELS}"
        return f"({recipient} {channel} | {channel} {recipient}) {self._body_rule()} {self.arguments_rule(schema)}"

    def _body_rule(self) -> str:
        """Return the rule for the end of a header, after its channel and recipient."""
        constrain, message = self.builder.marker(_CONSTRAIN), self.builder.marker(_MESSAGE)
        return self.builder.rule(f"(/ {{1,4}}{_TYPE}/ | / {{1,4}}/? {constrain} / ?{_TYPE}/)? {message}")
