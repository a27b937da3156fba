"""From tokens' bytes to text that can be shown at once and will never be taken back."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back an unfinished character, and any end of the text that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.has_stopped = False

    def add(self, data: bytes, *, is_last: bool = False) -> str:
        text = self._held + self._decoder.decode(data, is_last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        safe = len(text) if is_last else next(at for at in range(len(text) + 1) if self._may_start_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def _may_start_stop(self, ending: str) -> bool:
        return not ending or any(stop.startswith(ending) for stop in self._stops)
