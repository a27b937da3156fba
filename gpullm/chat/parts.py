"""The parts of a parsed reply: reasoning, answer and tool calls."""

import secrets
import string
from dataclasses import dataclass

from gpullm.chat.scanner import WHITESPACE
from gpullm.records import Record

_ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass(frozen=True, kw_only=True, repr=False)
class ToolCall(Record):
    """A call of a tool by the model.

    In a streamed chunk, only a call's first entry has its `id` and `name`, and `arguments` holds only the new text.
    """

    index: int  # among the calls of one completion
    id: str
    name: str
    arguments: str  # JSON text


class TextBuffer:
    """A buffer of streamed text that holds back trailing whitespace, which may yet belong to a marker."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._whitespace: list[str] = []

    def add(self, text: str) -> None:
        """Append text, holding back its trailing whitespace."""
        if kept := text.rstrip(WHITESPACE):
            self.keep_whitespace()
            self._pieces.append(kept)
        self._whitespace.append(text[len(kept) :])

    def keep_whitespace(self) -> None:
        """Release the held-back whitespace as text."""
        self._pieces += self._whitespace
        self._whitespace = []

    def drop_whitespace(self) -> None:
        """Discard the held-back whitespace."""
        self._whitespace = []

    def flush(self) -> str:
        """Return the text released since the last flush."""
        text, self._pieces = "".join(self._pieces), []
        return text


class ReplyParts:
    """The reasoning, answer and tool calls that a parser has produced and the caller has not yet flushed."""

    def __init__(self) -> None:
        self.reasoning, self.answer = TextBuffer(), TextBuffer()
        self.is_reasoning = False  # whether the parser is inside the reasoning, or the reply has ended there
        self.call_count = 0
        self._calls: dict[int, tuple[str, str, list[str]]] = {}
        self._name = ""  # of the latest call's tool
        self._arguments: list[tuple[int, str, str]] = []

    def begin_call(self, name: str) -> None:
        """Start a call with a random id, and drop the answer's whitespace before it."""
        self.answer.drop_whitespace()
        identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        self._calls[self.call_count] = identifier, name, []
        self.call_count, self._name = self.call_count + 1, name

    def add_arguments(self, text: str) -> None:
        """Append JSON text to the latest call's arguments."""
        self._calls.setdefault(self.call_count - 1, ("", "", []))[2].append(text)
        self._arguments.append((self.call_count - 1, self._name, text))

    def take_arguments(self) -> list[tuple[int, str, str]]:
        """Return the pieces of arguments since the last time, each after its call's index and tool. No flush counts."""
        arguments, self._arguments = self._arguments, []
        return arguments

    def flush_calls(self) -> list[ToolCall]:
        """Return the tool-call deltas since the last flush."""
        calls, self._calls = self._calls, {}
        return [
            ToolCall(index=index, id=identifier, name=name, arguments="".join(pieces))
            for index, (identifier, name, pieces) in calls.items()
        ]
