"""The argument checks of the ops' shape rules. Every error names its op."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpullm.graph.tensor import Tensor


def tensor(op: str, x: object, *, axes: Sequence[int] | None = None) -> Tensor:
    """Return `x` if it is a tensor, with one of the given numbers of `axes`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{op} takes tensors, not {type(x).__name__}; ops.constant makes one")
    if axes is not None and len(x.shape) not in axes:
        counts = f"at least {axes[0]}" if isinstance(axes, range) else " or ".join(map(str, axes))
        raise ValueError(f"{op} takes a tensor with {counts} axes, not {x}")
    return x


def integer(op: str, name: str, value: object, minimum: float = 1, maximum: float = 2**31 - 1) -> int:
    """Return `value` as an int if it is an integer within these inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: {name} must be an integer, not {type(value).__name__}")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{op}: {name} must be from {minimum} to {maximum}, not {value}")
    return int(value)


def integers(op: str, name: str, value: Any, count: int, minimum: int = 1) -> tuple[int, ...]:
    """Return an integer for each of `count` axes, from a sequence of them or from one for all."""
    values = value if isinstance(value, tuple | list) else [value] * count
    if len(values) != count:
        raise ValueError(f"{op}: {name} must have {count} entries, not {len(values)}")
    return tuple(integer(op, name, entry, minimum) for entry in values)


def real(op: str, name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a float if it is a number within these inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, not {type(value).__name__}")
    if not minimum <= float(value) <= maximum:
        raise ValueError(f"{op}: {name} must be from {minimum} to {maximum}, not {value}")
    return float(value)


def positive(op: str, name: str, value: object) -> float:
    """Return `value` as a float if it is finite and above zero."""
    if not 0 < (number := real(op, name, value)) < math.inf:
        raise ValueError(f"{op}: {name} must be finite and above zero, not {value}")
    return number


def axis_of(op: str, x: Tensor, axis: object) -> int:
    """Return an axis of `x` counted from the first, where a negative one counts from the last."""
    return integer(op, "axis", axis, -len(x.shape), len(x.shape) - 1) % len(x.shape)


def indexes(op: str, x: object, *, below: int | None = None) -> Tensor:
    """Return `x` if it is I32, and no index is known to be negative or to reach `below`.

    Kernels check no bounds, so what can be known of an index is checked here. A step's inputs are trusted.
    """
    checked = tensor(op, x)
    if checked.dtype != "I32":
        raise TypeError(f"{op} needs integers, not {checked}")
    pending, seen = [checked] if below else [], set()
    while pending:
        if (source := pending.pop()) in seen or source.op in ("input", "state"):
            continue
        seen.add(source)
        if (values := known_values(source)) is not None:
            extremes, verb = (int(values.min()), int(values.max())), "is"
        elif copied := source.definition.copies:
            pending += source.inputs_named(*copied)
            continue
        else:  # a place in a row, or a count of its entries
            extremes, verb = (0, source.inputs[0].width - source.definition.returns_columns), "may be"
        for index in extremes:
            if below and not 0 <= index < below:
                raise ValueError(f"{op}: an index {verb} {index}, and there are {below} to choose from")
    return checked


def known_values(x: Tensor) -> np.ndarray | None:
    """Return the values of an I32 constant or of a view of one, and None for any other tensor."""
    if x.owner.op != "constant":
        return None
    return x.layout.select(x.owner.read().reshape(-1).view(np.int32), x.shape)


def whole(op: str, *tensors: Tensor) -> None:
    """Refuse tensors whose first axis is only partly in use, for an op that mixes the entries of that axis."""
    for x in tensors:
        if x.length:
            raise ValueError(f"{op} cannot rearrange the first axis of {x}, whose length varies")
