"""Argument validation. Each check names the argument in its error, and returns a plain Python value."""

import math
import numbers

import numpy as np


def checked_int(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> int | None:
    """Return `value` as an int within the bounds. None passes, since it always means that gpullm chooses."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    _check_range(name, int(value), minimum, maximum)
    return int(value)


def checked_float(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> float | None:
    """Return `value` as a finite float within the bounds. None passes."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    _check_range(name, float(value), minimum, maximum)
    return float(value)


def flag(name: str, value: object) -> bool:
    """Return a Python or NumPy boolean as a bool, and reject anything else."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return bool(value)


def require_unicode(name: str, text: str) -> None:
    """Reject text with a lone surrogate, which a Python string can hold and UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} is not valid Unicode: it has {text[error.start]!a} at position {error.start}"
        ) from None


def require_text(name: str, text: object) -> None:
    """Reject anything but a string of valid Unicode."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    if not text.isascii():
        require_unicode(name, text)


def _check_range(name: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        bounds = f"at least {minimum}" if value < minimum else f"at most {maximum}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
