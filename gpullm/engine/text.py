"""From tokens' bytes to text that can be shown at once and will never be taken back."""

import codecs
from collections.abc import Mapping, Sequence

_SURROGATES = range(0xD800, 0xE000)


class TextStream:
    """Holds back an unfinished character, and any end of the text that may yet become a stop string.

    A control token adds nothing to the text, but a stop string may name one. Such a token passes through as a lone
    surrogate, which no decoded text holds.
    """

    def __init__(self, stops: Sequence[str], control_tokens: Mapping[str, int]) -> None:
        joined, spelled = "\0".join(stops), list(stops)
        named = sorted((text for text in control_tokens if text in joined), key=len, reverse=True) if stops else []
        self._symbols: dict[int, str] = {}
        for text, code in zip(named, _SURROGATES, strict=False):
            self._symbols[control_tokens[text]] = chr(code)
            spelled = [stop.replace(text, chr(code)) for stop in spelled]
        self._stops, self._hidden = list(dict.fromkeys([*stops, *spelled])), dict.fromkeys(_SURROGATES[: len(named)])
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.has_stopped = False

    def add(self, data: bytes, token: int | None = None, *, is_last: bool = False) -> str:
        """Take the bytes that a token adds, and return the text that is safe to show."""
        text = (
            self._held + self._decoder.decode(data, is_last) + ("" if token is None else self._symbols.get(token, ""))
        )
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)].translate(self._hidden)
        safe = len(text) if is_last else next(at for at in range(len(text) + 1) if self._may_start_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe].translate(self._hidden)

    def _may_start_stop(self, ending: str) -> bool:
        return not ending or any(stop.startswith(ending) for stop in self._stops)
