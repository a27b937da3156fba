"""Ops along the last axis: norms, softmax, sums and sorting."""

from typing import Any

import numpy as np

from gpullm.arguments import flag
from gpullm.graph.ops import checks
from gpullm.graph.ops.elementwise import apply
from gpullm.graph.ops.elementwise import scale as scaled
from gpullm.graph.ops.views import broadcast_to, floats, node, reshape
from gpullm.graph.tensor import MAX_AXES, Tensor, constant

MAX_SELECTED = 64
"""Up to this many, the best of a row are picked one by one. For more, the row is sorted."""


def along_rows(op: str, x: Tensor, *others: Tensor, dtype: str = "F32", width: int = 0, **options: Any) -> Tensor:
    """Return the node of an op along the last axis.

    Kernels take the first axis for the one whose length may vary, so a lone row gets one more.
    """
    rows = x if len(x.shape) > 1 else reshape(x, 1, -1)
    result = node(op, dtype, (*rows.shape[:-1], width or x.width), rows, *others, like=rows, **options)
    return reshape(result, *x.shape[:-1], -1)


def repeats_along(other: Tensor, x: Tensor) -> bool:
    """Return whether `other` is whole rows that repeat through `x`. Row kernels do no other broadcasting."""
    return other.view is None and other.shape == x.shape[-len(other.shape) :]


def norm(x: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    """Return each row less its mean, over `sqrt(variance + epsilon)`."""
    return _normalized("norm", x, epsilon)


def rms_norm(x: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    """Return each row over `sqrt(mean(row ** 2) + epsilon)`."""
    return _normalized("rms_norm", x, epsilon)


def l2_norm(x: Tensor, *, epsilon: float = 1e-12) -> Tensor:
    """Return each row over `max(its length, epsilon)`."""
    return _normalized("l2_norm", x, epsilon)


def group_norm(x: Tensor, groups: int, *, epsilon: float = 1e-5) -> Tensor:
    """Return `norm` over each group of channels of `[batch, channels, ...]`."""
    x = floats("group_norm", x, axes=range(2, MAX_AXES + 1))
    if x.shape[1] % checks.integer("group_norm", "groups", groups):
        raise ValueError(f"group_norm: the {x.shape[1]} channels of {x} are not {groups} equal groups")
    epsilon = checks.real("group_norm", "epsilon", epsilon, 0)
    return reshape(norm(reshape(x, x.shape[0], groups, -1), epsilon=epsilon), x.shape)


def _normalized(op: str, x: Tensor, epsilon: float) -> Tensor:
    return along_rows(op, floats(op, x), epsilon=checks.real(op, "epsilon", epsilon, 0))


def soft_max(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0, max_bias: float = 0.0) -> Tensor:
    """Return the softmax of each row of `x * scale + mask`.

    With `max_bias`, `x` is `[..., heads, tokens, keys]`, and each head's mask is multiplied by its ALiBi slope.
    """
    x, scale = floats("soft_max", x), checks.real("soft_max", "scale", scale)
    mask = with_alibi("soft_max", mask, x.shape, max_bias)
    if mask is None or repeats_along(mask, x):
        return along_rows("soft_max", x, *([mask] if mask else []), scale=scale)
    return along_rows("soft_max", scaled(x, scale) + broadcast_to("soft_max", mask, x.shape), scale=1.0)


def with_alibi(op: str, mask: Tensor | None, scores: tuple[int, ...], max_bias: float) -> Tensor | None:
    """Return the F32 mask for scores of `[..., heads, tokens, keys]`, times the ALiBi slopes of any `max_bias`."""
    if not checks.real(op, "max_bias", max_bias, 0):
        return None if mask is None else floats(op, mask)
    if mask is None or len(scores) < 3:
        raise ValueError(f"{op}: max_bias needs heads, and a mask of distances for their slopes to multiply")
    # A power of two of the heads get evenly spaced exponents, and the rest get those halfway between.
    heads, even = scores[-3], 1 << scores[-3].bit_length() - 1
    exponents = np.concatenate([np.arange(even) + 1, np.arange(heads - even) + 0.5]) * max_bias / even
    return floats(op, mask) * constant(np.exp2(-exponents).astype(np.float32).reshape(heads, 1, 1))


def sum_rows(x: Tensor) -> Tensor:
    """Return the sum of each row, as `[..., 1]`."""
    return along_rows("sum_rows", floats("sum_rows", x), width=1, factor=1.0)


def mean(x: Tensor) -> Tensor:
    """Return the mean of each row, as `[..., 1]`."""
    x = floats("mean", x)
    return along_rows("sum_rows", x, width=1, factor=1 / x.width)


def max_rows(x: Tensor) -> Tensor:
    """Return the largest of each row, as `[..., 1]`. NaN wins."""
    return along_rows("max_rows", floats("max_rows", x), width=1)


def sum(x: Tensor) -> Tensor:
    """Return the sum of all values, as `[1]`."""
    return sum_rows(reshape(floats("sum", x), -1))


def count_equal(x: Tensor, y: Tensor) -> Tensor:
    """Return how many integers of two tensors are equal, as I32 `[1]`."""
    if checks.indexes("count_equal", x).shape != checks.indexes("count_equal", y).shape:
        raise ValueError(f"count_equal: the shapes of {x} and {y} differ")
    return along_rows("sum_rows", reshape(apply("equal", x, y), -1), dtype="I32", width=1, factor=1.0)


def argsort(x: Tensor, *, descending: bool = False) -> Tensor:
    """Return the indexes that sort each row. Equal values keep their order, and NaN is the largest."""
    return along_rows("sort", floats("argsort", x), dtype="I32", descending=flag("descending", descending))


def top_k(x: Tensor, k: int) -> Tensor:
    """Return the indexes of each row's `k` largest values, largest first, as `argsort(x, descending=True)` starts."""
    x = floats("top_k", x)
    if checks.integer("top_k", "k", k, maximum=x.width) > MAX_SELECTED:
        return argsort(x, descending=True)[..., :k]
    return along_rows("sort", x, dtype="I32", width=int(k), descending=True)


def argmax(x: Tensor) -> Tensor:
    """Return the index of each row's first largest value. The last axis is dropped, unless it is the only one."""
    x = floats("argmax", x)
    return reshape(top_k(x, 1), x.shape[:-1] or (1,))
