"""The kinds of cache that a layer can have. The layers of one kind form a cache group, and share its slots."""

from typing import Literal, NamedTuple


class CacheSpec(NamedTuple):
    """What a layer keeps of a sequence.

    Cross-attention needs no kind of its own. An encoder's input is the start of its sequence, so the keys and values
    that the decoder attends to lie in those tokens' slots of the full group.
    """

    kind: Literal["full", "sliding_window", "chunked", "recurrent"]
    window: int = 0


class CacheTypes(NamedTuple):
    """The GGUF types in which keys and values are stored."""

    keys: str = "F16"
    values: str = "F16"

    def __str__(self) -> str:
        return "/".join(dict.fromkeys(self))


FULL = CacheSpec("full")
"""Keys and values for every token."""

RECURRENT = CacheSpec("recurrent")
"""One state, after the last token."""


def sliding_window(size: int) -> CacheSpec:
    """Return the spec of keys and values for the last `size` tokens."""
    return CacheSpec("sliding_window", size)


def chunked(size: int) -> CacheSpec:
    """Return the spec of chunked attention, in which a token sees back to the last multiple of `size`."""
    return CacheSpec("chunked", size)
