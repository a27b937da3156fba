"""Argument validation. Each check names the argument in its error, and returns a plain Python value."""

import math
import numbers
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

_DLPACK_CPU = 1


def from_dlpack(value: Any) -> Any:
    """Return a DLPack array as a NumPy array on the host, which may share its memory. Anything else passes.

    bfloat16 and float8 come as the types of `ml_dtypes`.
    """
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        import ml_dtypes  # which a plain load need not wait for

        # DLPack has no gradients and no lazy negation, and NumPy imports no narrow floats through it.
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        if narrow := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
            return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.uint8).numpy().view(narrow)
        return tensor.numpy()
    if value.__dlpack_device__()[0] != _DLPACK_CPU:
        return np.from_dlpack(value, device="cpu")
    return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)


def scalar(value: Any) -> Any:
    """Return an array that has no axes, such as a tensor's `argmax()`, as a Python number. Anything else passes."""
    array = from_dlpack(value)
    return array.item() if isinstance(array, np.ndarray) and not array.ndim else value


def number_array(value: object) -> np.ndarray:
    """Return a DLPack array, or a list of numbers or of arrays, as a NumPy array. Narrow floats become float32."""
    if isinstance(value, list | tuple):
        return np.asarray([number_array(one) if hasattr(one, "__dlpack__") else one for one in value])
    array = np.asarray(from_dlpack(value))
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def checked_floats(name: str, value: object) -> np.ndarray:
    """Return a float32 copy of what `number_array` takes. All its values must be finite."""
    if (given := number_array(value)).dtype.kind not in "fiu":
        raise TypeError(f"{name} must be numbers, not {given.dtype}")
    with np.errstate(over="ignore"):
        given = np.array(given, np.float32, order="C")
    if not np.isfinite(given).all():
        raise ValueError(f"{name} must be finite in float32")
    return given


def checked_layers(layers: Iterable[int], count: int) -> tuple[int, ...]:
    """Return the indexes of some of a model's `count` blocks, of which negative ones count from the end."""
    if not isinstance(layers := scalar(from_dlpack(layers)), Iterable):
        raise TypeError(f"layers must be a list of numbers, not {type(layers).__name__}")
    if not (chosen := tuple(required_int("a layer", layer, -count, count - 1) % count for layer in layers)):
        raise ValueError("layers is empty")
    return chosen


def required_int(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> int:
    """Return what `checked_int` does, for an argument that cannot be None."""
    if (number := checked_int(name, value, minimum, maximum)) is None:
        raise TypeError(f"{name} must be an integer, not None")
    return number


def required_float(name: str, value: object) -> float:
    """Return what `checked_float` does, for an argument that cannot be None."""
    if (number := checked_float(name, value)) is None:
        raise TypeError(f"{name} must be a number, not None")
    return number


def checked_int(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> int | None:
    """Return `value` as an int within the bounds. None passes, since it always means that gpullm chooses."""
    if (value := scalar(value)) is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    _check_range(name, int(value), minimum, maximum)
    return int(value)


def checked_float(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> float | None:
    """Return `value` as a finite float within the bounds. None passes."""
    if (value := scalar(value)) is None:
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
