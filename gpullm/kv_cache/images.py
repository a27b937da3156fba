"""The tokens of an image in a sequence. Their values are hashes, so the prefix cache finds an image as it does text."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from gpullm.images import InputImage
from gpullm.kv_cache.sequence import PENDING, VECTOR


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """The grid of embeddings that one pass of a vision encoder gives: for a whole image, or for one tile of it."""

    image: InputImage = field(repr=False)
    tile: int
    encoder: str  # a hash of the projector's weights and settings
    rows: int
    columns: int
    is_causal: bool  # or else its tokens attend to each other, and so must be in one step
    has_mrope: bool

    def __len__(self) -> int:
        return self.rows * self.columns

    @property
    def key(self) -> bytes:
        """What its embeddings depend on."""
        return self.image.digest + f"{self.tile} {self.encoder}".encode()

    def tokens(self) -> list["ImageToken"]:
        """Return its tokens, row by row. Each has 62 bits of its own, and is below every other kind of token."""
        hashes = np.frombuffer(hashlib.shake_128(self.key).digest(8 * len(self)), "<u8") >> 2
        tokens = [ImageToken(PENDING - 1 - value) for value in hashes.tolist()]
        for index, token in enumerate(tokens):
            token.span, token.index = self, index
        return tokens

    def depth(self, index: int) -> int:
        """Return how many positions a token is after the first.

        With M-RoPE an image takes only as many positions as its longer side. Its tokens are spread over those, which
        keeps a sequence's entries in order of position.
        """
        return index * max(self.rows, self.columns) // len(self) if self.has_mrope else index


class ImageToken(int):
    """A token that stands for one embedding of an image."""

    span: ImageSpan
    index: int


class ImageRun(NamedTuple):
    """Adjacent tokens of one span. Pixtral's has a run for each row, and any other is one run."""

    span: ImageSpan
    entries: range


def has_images(tokens: Sequence[int]) -> bool:
    """Return whether any of these tokens is an image's."""
    return min(tokens, default=0) < PENDING


def is_embedding(token: int) -> bool:
    """Return whether a token comes with a vector, and not from the embedding table."""
    return token == VECTOR or token < PENDING


def image_runs(tokens: Sequence[int]) -> Iterator[ImageRun]:
    """Yield the runs of image tokens, in order."""
    start = 0
    spans = (token.span if isinstance(token, ImageToken) else None for token in tokens)
    for span, run in groupby(spans) if has_images(tokens) else ():
        entries = range(start, start := start + len(list(run)))
        if span is not None:
            yield ImageRun(span, entries)


def positions_after(last: int, tokens: Sequence[int]) -> Sequence[int]:
    """Return the positions of tokens that follow the position `last`, which is -1 at the start."""
    if not has_images(tokens):
        return range(last + 1, last + 1 + len(tokens))
    steps = (
        x.span.depth(x.index) - x.span.depth(x.index - 1) if isinstance(x, ImageToken) and x.index else 1
        for x in tokens
    )
    return list(accumulate(steps, initial=last))[1:]


def mrope_offsets(token: int) -> tuple[int, int, int]:
    """Return how far a token's time, row and column are from its position in the sequence."""
    if not (isinstance(token, ImageToken) and token.span.has_mrope):
        return 0, 0, 0
    (row, column), depth = divmod(token.index, token.span.columns), token.span.depth(token.index)
    return -depth, row - depth, column - depth
