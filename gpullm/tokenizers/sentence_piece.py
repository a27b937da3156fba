"""SentencePiece's BPE, as in Llama 2 and Mistral: join the neighbours whose result scores highest, until none can.

The `tokenizers` library wants a list of merges, which these files do not have. Deriving one takes longer than loading
a small model, and breaks ties between equal scores in another order.
"""

import functools
import heapq
import re
from collections.abc import Sequence

from gpullm.files import Metadata

_SPACE = "▁"
_WORDS = re.compile(f"{_SPACE}*[^{_SPACE}]+|{_SPACE}+")
_INNER_SPACE = re.compile(f"[^{_SPACE}]{_SPACE}")


class SentencePiece:
    default_bos, default_eos = 1, 2
    adds_bos = True

    def __init__(self, metadata: Metadata, texts: Sequence[str]) -> None:
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        self._ids = {text: index for index, text in enumerate(texts)}
        self._scores = dict(zip(texts, metadata.numbers("tokenizer.ggml.scores", len(texts), 0.0), strict=True))
        self._unknown = metadata.integer("tokenizer.ggml.unknown_token_id", 0, minimum=0, maximum=len(texts) - 1)
        # If no token reaches from one word into the next, words can be merged apart, and remembered.
        self._words_are_apart = not any(map(_INNER_SPACE.search, texts))
        self._encode_short = functools.lru_cache(maxsize=1 << 16)(self._encode_run)

    def encode(self, text: str, continues: bool) -> list[int]:
        spelled = (" " * (self.adds_space and not continues) + text).replace(" ", _SPACE)
        runs = _WORDS.findall(spelled) if self._words_are_apart else [spelled]
        return [token for run in runs for token in (self._encode_short if len(run) < 64 else self._encode_run)(run)]

    def spell(self, text: str) -> bytes:
        return text.replace(_SPACE, " ").encode("utf-8", "surrogateescape")

    def _encode_run(self, text: str) -> list[int]:
        # A piece is known by where it starts. `ends` has where it stops, or 0 once its left neighbour has taken it.
        ends, starts_before = list(range(1, len(text) + 1)), list(range(-1, len(text)))
        candidates: list[tuple[float, int, int, int]] = []

        def consider(start: int) -> None:
            if start >= 0 and (middle := ends[start]) < len(text):
                score = self._scores.get(text[start : ends[middle]])
                if score is not None:
                    heapq.heappush(candidates, (-score, start, middle, ends[middle]))

        for start in range(len(text)):
            consider(start)
        while candidates:
            _, start, middle, end = heapq.heappop(candidates)
            if ends[start] == middle and ends[middle] == end:
                ends[start], ends[middle], starts_before[end] = end, 0, start
                consider(starts_before[start])
                consider(start)
        return [token for start, end in enumerate(ends) if end for token in self._encode_piece(text[start:end])]

    def _encode_piece(self, piece: str) -> list[int]:
        if piece in self._ids:
            return [self._ids[piece]]
        return [self._ids.get(f"<0x{byte:02X}>", self._unknown) for byte in piece.encode()]
