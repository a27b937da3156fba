"""What a reply is sorted into: reasoning, an answer and calls."""

import secrets
import string
from dataclasses import dataclass

from gpullm.chat.scanner import WHITESPACE

_ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """In a chunk, only a call's first entry has its `id` and `name`, and `arguments` is what is new of them."""

    index: int  # among the calls of one completion
    id: str
    name: str
    arguments: str  # JSON text


class TextBuffer:
    """Text that is given out as it comes, but for the blanks at its end, which a marker may yet claim."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._whitespace: list[str] = []

    def add(self, text: str) -> None:
        if kept := text.rstrip(WHITESPACE):
            self.keep_whitespace()
            self._pieces.append(kept)
        self._whitespace.append(text[len(kept) :])

    def keep_whitespace(self) -> None:
        self._pieces += self._whitespace
        self._whitespace = []

    def drop_whitespace(self) -> None:
        self._whitespace = []

    def flush(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text


class ReplyParts:
    def __init__(self) -> None:
        self.reasoning, self.answer = TextBuffer(), TextBuffer()
        self.call_count = 0
        self._calls: dict[int, tuple[str, str, list[str]]] = {}

    def begin_call(self, name: str) -> None:
        self.answer.drop_whitespace()
        identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        self._calls[self.call_count] = identifier, name, []
        self.call_count += 1

    def add_arguments(self, text: str) -> None:
        self._calls.setdefault(self.call_count - 1, ("", "", []))[2].append(text)

    def flush_calls(self) -> list[ToolCall]:
        calls, self._calls = self._calls, {}
        return [
            ToolCall(index=index, id=identifier, name=name, arguments="".join(pieces))
            for index, (identifier, name, pieces) in calls.items()
        ]
