"""How long a context and how large a cache to choose, given the memory that is free."""

import logging
from typing import NamedTuple

from gpullm.errors import DeviceError

logger = logging.getLogger(__name__)

_LONGEST_DEFAULT_CONTEXT = 32768
_DEFAULT_SEQUENCES = 64
_DEFAULT_CONTEXTS_IN_CACHE = 8
_TABLE_LIMIT = 2**31 - 1  # slots and table indexes are int32


class Limits(NamedTuple):
    """What the caller asked for. None leaves the choice to `fit`."""

    context_length: int | None = None
    max_sequences: int | None = None
    cache_tokens: int | None = None


class Sizes(NamedTuple):
    context_length: int
    max_sequences: int
    cache_tokens: int


def fit(
    asked: Limits, *, trained_context: int, weight_bytes: int, bytes_per_token: int, free_bytes: int, device: str
) -> Sizes:
    """What was asked for is given or refused. What was not takes at most half of the memory that the weights leave."""
    context = asked.context_length or min(trained_context, _LONGEST_DEFAULT_CONTEXT)
    sequences = asked.max_sequences or _DEFAULT_SEQUENCES
    if context * sequences > _TABLE_LIMIT:
        raise ValueError(f"context_length times max_sequences must be under 2**31, not {context} times {sequences}")
    if asked.context_length and asked.cache_tokens and asked.cache_tokens < context:
        raise ValueError(f"cache_tokens must be at least context_length ({context}), not {asked.cache_tokens}")
    if context > trained_context:
        logger.warning(
            "the context of %d is longer than the %d that the model was trained on", context, trained_context
        )

    affordable = (free_bytes - weight_bytes) // 2 // bytes_per_token
    by_default = min(affordable, context * min(sequences, _DEFAULT_CONTEXTS_IN_CACHE))
    tokens = asked.cache_tokens or max(by_default, asked.context_length or 1)
    if (needed := weight_bytes + tokens * bytes_per_token + 4 * sequences * min(context, tokens)) > free_bytes:
        raise DeviceError(
            f"{device} has {free_bytes >> 20:,} MiB free, but the weights ({weight_bytes >> 20:,} MiB) and a cache of "
            f"{tokens:,} tokens need {needed >> 20:,} MiB"
        )
    if tokens < context and not asked.cache_tokens:
        logger.warning("the context is %d tokens and not %d, to fit in the free memory of %s", tokens, context, device)
    return Sizes(min(context, tokens), sequences, tokens)
