"""What a reply is sorted into: reasoning, an answer and calls."""

import secrets
import string
from dataclasses import dataclass

from gpullm.chat.scanner import BLANKS

_ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """In a chunk, only a call's first entry has its `id` and `name`, and `arguments` is what is new of them."""

    index: int  # among the calls of one completion
    id: str
    name: str
    arguments: str  # JSON text


class Passage:
    """Text that is given out as it comes, but for the blanks at its end, which a marker may yet claim."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._blanks: list[str] = []

    def add(self, text: str) -> None:
        if kept := text.rstrip(BLANKS):
            self.keep_blanks()
            self._pieces.append(kept)
        self._blanks.append(text[len(kept) :])

    def keep_blanks(self) -> None:
        self._pieces += self._blanks
        self._blanks = []

    def drop_blanks(self) -> None:
        self._blanks = []

    def flush(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text


class Parts:
    def __init__(self) -> None:
        self.reasoning, self.answer = Passage(), Passage()
        self.call_count = 0
        self._calls: dict[int, tuple[str, str, list[str]]] = {}

    def begin_call(self, name: str) -> None:
        self.answer.drop_blanks()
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
