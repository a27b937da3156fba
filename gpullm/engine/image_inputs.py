"""The images of one request: where they lie among its tokens, and the embeddings that its next steps need."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from gpullm.kv_cache.images import ImageRun, ImageSpan, ImageToken, image_runs


class ImageInputs:
    """The runs of image tokens in a prompt. It holds a span's embeddings only until its last token has had a step."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._runs = list(image_runs(tokens))
        self._stops = [run.entries.stop for run in self._runs]
        self._ends = {run.span: run.entries.stop for run in self._runs}
        self.stop = self._stops[-1] if self._runs else 0  # the index after the last image token
        self.text_before_stop = [token for token in tokens[: self.stop] if not isinstance(token, ImageToken)]
        self.embeddings: dict[ImageSpan, np.ndarray] = {}

    def __bool__(self) -> bool:
        return bool(self._runs)

    def runs(self, start: int, stop: float = np.inf) -> Iterator[ImageRun]:
        """Yield the runs that have any tokens in a range."""
        for at in range(bisect_right(self._stops, start), len(self._runs)):
            if self._runs[at].entries.start >= stop:
                return
            yield self._runs[at]

    def missing(self, start: int, stop: float = np.inf) -> ImageSpan | None:
        """Return the first span in a range that has no embeddings yet."""
        return next((run.span for run in self.runs(start, stop) if run.span not in self.embeddings), None)

    def uncut(self, start: int) -> int:
        """Return how many tokens from this one on attend to each other, and so must be in one step."""
        return next((run.entries.stop - start for run in self.runs(start, start + 1) if not run.span.is_causal), 0)

    def chunk_length(self, start: int, length: int) -> int:
        """Return the longest chunk up to this length that does not end within a non-causal span."""
        stop = start + length
        cut = (run.entries.start for run in self.runs(stop, stop) if not run.span.is_causal)
        return length if (first := next(cut, start)) <= start else first - start

    def take(self, tokens: Sequence[int], entries: range) -> np.ndarray | None:
        """Return the embeddings of the image tokens among these entries, and drop those that are needed no more."""
        taken = []
        for span, run in self.runs(entries.start, entries.stop):
            own = tokens[max(run.start, entries.start) : min(run.stop, entries.stop)]
            taken.append(self.embeddings[span][[token.index for token in own if isinstance(token, ImageToken)]])
            if self._ends[span] == run.stop <= entries.stop:
                del self.embeddings[span]
        return np.concatenate(taken) if taken else None
