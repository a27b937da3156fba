"""Errors as plain data, for another rank to raise."""

from collections.abc import Sequence

from gpullm.errors import DeviceError, ModelError, UnsupportedError

_KEPT_KINDS = (ModelError, UnsupportedError, ValueError, TypeError)  # any other becomes a DeviceError


def describe_error(error: BaseException, rank: int) -> list[str]:
    """Return the name of an error's type and its message, which says on which rank it happened."""
    kind = next((kind for kind in _KEPT_KINDS if isinstance(error, kind)), DeviceError)
    if not isinstance(error, Exception):  # Ctrl-C, or an exit
        return [kind.__name__, f"rank {rank} was stopped"]
    text = str(error) if isinstance(error, kind | OSError) else repr(error)
    return [kind.__name__, text if text.startswith("on rank ") else f"on rank {rank}: {text}"]  # it may be passed on


def rebuild_error(description: Sequence[str]) -> Exception:
    """Return the exception that `describe_error` described."""
    name, text = description
    return next((kind for kind in _KEPT_KINDS if kind.__name__ == name), DeviceError)(text)
