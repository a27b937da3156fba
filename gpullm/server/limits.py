"""The limits on one request, and on how many the server admits. docs/limits.md states each of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpullm.server.errors import ApiError

MAX_BODY_BYTES = 256 * 2**20
MAX_TEXT_BYTES = 8 * 2**20  # of a body, apart from its images
MAX_LARGE_BODY_BYTES = 2**30  # of all the admitted requests that have more than that
MAX_DECODING_IMAGES = 2  # at once, each of which may take hundreds of megabytes meanwhile
BODY_SECONDS = 60
BODY_BYTES_PER_SECOND = 2**20  # each of which earns a body one more second
WRITE_SECONDS = 30  # for a client to take the next part of a response
KEEP_ALIVE_SECONDS = 15  # of silence in a stream, after which it sends a keep-alive
MAX_BACKLOG = 2**17  # tokens and log-probabilities that a stream's client has not taken yet
MAX_IGNORED_NAMES = 32  # in the header that lists a request's ignored fields
MAX_NESTING = 64
MAX_COMPLETIONS = 128  # the prompts, times `n`
MAX_MESSAGES = 10_000  # or items of the Responses API, with those of the responses that a request continues
MAX_CONVERSATION_BYTES = 32 * 2**20  # of those items, apart from their images
MAX_STORED_RESPONSES = 10_000
MAX_STORED_BYTES = 256 * 2**20
MAX_ECHOED_LOGPROBS = 2**21  # of prompts' tokens and their alternatives, in all choices
MAX_LORA_SCALE = 100  # either way, far beyond any that leaves a model sane
MAX_TEXTS = 2048  # to embed or rerank
MAX_TOKEN_VECTORS = 2**15  # of all texts together, without pooling
MAX_PULLS = 2  # at once
MAX_CONSTRAINT_CHARACTERS = 200_000  # of a schema, a grammar, a regex, or all the tools


class AdmissionLimit:
    """Bounds the work that is running or queued.

    A request counts as one on arrival, and as one more for each further completion once its body has said how many.
    A second limit counts the bytes of large bodies.
    """

    def __init__(self, capacity: Callable[[], int], unit: str = "completions") -> None:
        """Make a limit whose `capacity` may change, as models are loaded and unloaded."""
        self._capacity, self._unit, self._admitted = capacity, unit, 0

    @contextmanager
    def admit(self, count: int, *, held: int = 0) -> Iterator[None]:
        """Count `count` units, of which `held` are counted already, for the length of a `with` block.

        This raises a 429 only if the limit is already reached. Otherwise a large `n` might never be admitted.
        """
        if count > held and self._admitted - held >= (capacity := self._capacity()):
            raise ApiError(
                429,
                f"the server is at its admission limit of {capacity:,} {self._unit}; try again",
                code="queue_full",
            )
        self._admitted += count - held
        try:
            yield
        finally:
            self._admitted -= count - held
