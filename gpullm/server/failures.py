"""What goes wrong with a request, in terms that each API can put in its own form."""

import logging

from gpullm.errors import ContextOverflowError, DeviceError, Error, UnsupportedError

logger = logging.getLogger(__name__)

_LONGEST_MESSAGE = 2000  # some quote the request


class Failure(Exception):
    """`code` and `field` are OpenAI's `code` and `param`."""

    def __init__(self, status: int, message: str, *, code: str | None = None, field: str | None = None) -> None:
        self.message = message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + " ..."
        self.status, self.code, self.field = status, code, field
        super().__init__(self.message)

    @property
    def kind(self) -> str:
        kinds = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 500: "server"}
        return {**kinds, 503: "unavailable"}.get(self.status, "invalid_request") + "_error"


def mistake(field: str, message: str) -> Failure:
    return Failure(400, message, field=field)


def as_failure(error: Exception) -> Failure:
    """Clients retry a 5xx, so only a fault of the server's may be one."""
    if isinstance(error, Failure):
        return error
    message = " ".join([str(error), *(f"({note})" for note in getattr(error, "__notes__", ()))])
    if isinstance(error, ContextOverflowError):
        return Failure(400, message, code="context_length_exceeded")
    if isinstance(error, UnsupportedError):
        return Failure(400, message, code="unsupported")
    if isinstance(error, TypeError | ValueError):
        logger.debug("a request was refused", exc_info=error)
        return Failure(400, message)
    logger.error("a request failed: %s", error, exc_info=error)
    if isinstance(error, DeviceError):  # such as a lost rank. Another server, or this one restarted, may do.
        return Failure(503, message)
    return Failure(500, message if isinstance(error, Error) else "the server failed; its log says why")
