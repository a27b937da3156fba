"""Finding out what a template drops, by rendering a copy of the conversation in which each text is a unique word."""

import itertools
import re

from gpullm.chat.chat import Message

_TRACER = re.compile("Qz[0-9]+zQ")
_PRINTED_PART = re.compile(r"""["']type["']: ?["'](text|thinking)["'], ?["'](text|thinking)["']: ?["']Qz""")


class Traced:
    """The copy of a conversation. Its reasoning is not traced, since templates leave that out on purpose."""

    def __init__(self, messages: list[Message]) -> None:
        self._numbers = itertools.count()
        self._places: dict[str, str] = {}  # what each tracer stands for
        self.messages = [self._copy(f"messages[{at}]", message) for at, message in enumerate(messages)]

    def loss(self, text: str) -> str:
        """Return what the rendered copy lacks, or nothing."""
        if _PRINTED_PART.search(text):
            return "the text of a list of parts"
        found = {tracer[0]: tracer.start() for tracer in _TRACER.finditer(text)}
        if lost := next((place for tracer, place in self._places.items() if tracer not in found), ""):
            return lost
        # Gemma 4 writes the text of a call's message after the results, and then ends the turn that has to go on.
        caller = next((one for one in reversed(self.messages) if one["role"] != "tool"), {})
        if "tool_calls" in caller and found.get(caller["content"], 0) > found.get(
            self.messages[-1]["content"], len(text)
        ):
            return "the start of the reply"
        return ""

    def _copy(self, place: str, message: Message) -> Message:
        copy = message | {"content": message["content"].strip() and self._tracer(f"the content of {place}")}
        if "reasoning_content" in message:
            copy["reasoning_content"] = "Hm."
        if "tool_calls" in message:
            copy["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"x": self._tracer(f"a tool call of {place}")}}}
                for call in message["tool_calls"]
            ]
        return copy

    def _tracer(self, place: str) -> str:
        self._places[tracer := f"Qz{next(self._numbers)}zQ"] = place
        return tracer
