"""Chunked prefill by measured time, so that a long prompt does not stall other callers' streams."""

_STALL = 6  # a step with prefill may take as long as so many steps that only decode
_WORST_STALL = 10  # where that would leave a chunk too small to be efficient
_MIN_CHUNK = 8
_DECODE_CHUNK = 3  # the most that still run in decode attention, whose time falls with each token less
_FIRST_CHUNK = 16
# Attention over so many tokens is taken to cost no more than the rest of the model, for one token.
_SHALLOW = 1024

SHORT_PROMPT = 128


def least_chunk(left: int, length: int) -> int:
    """Return the tokens that a prompt gets whatever the pace, so that a short one takes at most four steps."""
    if left <= SHORT_PROMPT and length <= _SHALLOW:
        return SHORT_PROMPT // 4
    return left if left <= _MIN_CHUNK else 0


class PrefillPacer:
    """Learns what a decode step and a prefilled token cost, and from those how many tokens a step may prefill."""

    def __init__(self) -> None:
        self._decode_seconds = self._token_seconds = 0.0
        self._decodes, self._depth = 0, 0.0  # at which those were measured
        self._least_measured = _MIN_CHUNK

    def budget(self, decodes: int, depth: int) -> int:
        """Return how many tokens may be prefilled at this depth beside so many decodes. 0 asks for a measurement."""
        if not self._decodes / 2 <= decodes <= 2 * self._decodes:
            return 0
        if not self._token_seconds:
            return _FIRST_CHUNK
        token_seconds = self._token_seconds * max(1, (depth + _SHALLOW) / (self._depth + _SHALLOW))
        tokens_per_decode = self._decode_seconds / token_seconds
        affordable = int((_WORST_STALL - 1) * tokens_per_decode)
        self._least_measured = _MIN_CHUNK if affordable >= _MIN_CHUNK else max(1, min(affordable, _DECODE_CHUNK))
        return max(self._least_measured, int((_STALL - 1) * tokens_per_decode))

    def record(self, seconds: float, decodes: int, prefilled: int, depth: float) -> None:
        """Take the time of a step with so many decodes and prefilled tokens."""
        if not prefilled:
            # One slow step, such as a graph's first, must not allow long chunks.
            is_comparable = self._decodes / 2 <= decodes <= 2 * self._decodes
            self._decode_seconds = min(seconds, 1.1 * self._decode_seconds) if is_comparable else seconds
            self._decodes = decodes
        elif prefilled >= self._least_measured:
            # A GPU prefills a few tokens almost for free, which says little about many.
            own_seconds = max(seconds - self._decode_seconds * bool(decodes), seconds / 4)
            self._token_seconds, self._depth = own_seconds / prefilled, depth
