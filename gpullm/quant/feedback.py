"""Calibrated quantization: rounding that minimizes the error of a matrix's outputs, and not that of its weights.

With inputs `x`, an error `e` in a row costs `e H e`, where the Hessian `H` is the mean of `x`'s outer products. An
importance matrix has only its diagonal. With all of it, columns are rounded in turn, and each one's error is fed back
into those that remain, which make up for it as far as their inputs are correlated (GPTQ, Frantar et al. 2022).

1. The columns that matter most go first, since they have the most others to make up for them. Blocks stay together in
   that order, and so do their groups.
2. A block's scales are chosen when its turn comes, from its values as the feedback has left them.
3. A group is rounded once for each target, with the feedback within it, and the cheapest rounding is kept.

A long row is cut into bands of columns that ignore each other, which keeps time and memory linear in its length.
`kernels_cpu.error_feedback` does the rounding, and this module prepares it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpullm.quant.encodings import ENCODINGS, Encoding, around_both_ends, evenly, to_levels
from gpullm.quant.grids import GRID_ENCODINGS, GridEncoding

# These were chosen on DistilGPT-2, where a few times more or less of either changed the divergence by about a tenth.
_DAMPING = 0.3  # of a column's own mean square
_FLOOR = 0.1  # of the median column's

_TARGETS = {  # for the formats that are otherwise encoded by one formula
    "Q8_0": to_levels(*evenly(124, 127, 4)),
    "Q5_1": around_both_ends(31, -0.7, -0.35, 0, 0.35),
    "Q5_0": to_levels(*evenly(-16.9, -13.6, 12), *evenly(14.0, 15.5, 4)),
    "Q4_1": around_both_ends(15, -0.55, -0.2, 0.1, 0.45),
    "Q4_0": to_levels(*evenly(-9.2, -6.5, 12), *evenly(6.4, 7.6, 4)),
    "MXFP4": to_levels(7, 10, 14),
}

CALIBRATED_ENCODINGS: dict[str, Encoding] = {
    **{name: replace(ENCODINGS[name], targets=tuple(targets)) for name, targets in _TARGETS.items()},
    **{name: encoding for name, encoding in ENCODINGS.items() if encoding.searches},
    **GRID_ENCODINGS,
}
"""The formats that can be written with calibration."""


class Moments(NamedTuple):
    """The second moments of a band of a matrix's inputs."""

    products: np.ndarray  # the Hessian, or only its diagonal, at any scale
    tokens: float = 0  # that the Hessian was summed over

    @property
    def squares(self) -> np.ndarray:
        """The diagonal."""
        return self.products if self.products.ndim == 1 else self.products.diagonal()


Importance = Callable[[str], Sequence[Sequence[Moments]] | None]
"""Gives for a tensor's name the bands of each matrix in it, or None if nothing is known of its inputs."""


class Band(NamedTuple):
    """How a band of columns is rounded. Costs and feedback are in the rounding order."""

    order: np.ndarray  # int32: the column at each turn
    costs: np.ndarray  # of a squared error at each turn
    feedback: np.ndarray | None  # symmetric: the share of the earlier turn's error that the later one's value loses


def plan_bands(bands: Sequence[Moments], dtype: str) -> list[Band]:
    """Return how to round the consecutive bands of a matrix to a format."""
    return [_plan(moments, CALIBRATED_ENCODINGS[dtype]) for moments in bands]


def weighted_error(errors: np.ndarray, squares: np.ndarray) -> float:
    """Return the squared error in the outputs of rows with these errors, for uncorrelated inputs of such `squares`."""
    return float(np.square(errors).sum(0) @ _damping(Moments(squares)))


def _damping(moments: Moments) -> np.ndarray:
    """Return what is added to the Hessian's diagonal, or the costs if there is only a diagonal.

    Other text has other correlations, and may use columns that this text leaves idle. Few tokens also show correlations
    that are only chance.
    """
    squares = moments.squares.astype(np.float64)
    floor = _FLOOR * np.median(squares) + 1e-8 * squares.max() or 1.0
    if moments.products.ndim == 1:
        return squares + floor
    return (_DAMPING + len(squares) / max(moments.tokens, 1)) * (squares + floor) + floor


def _plan(moments: Moments, encoding: Encoding) -> Band:
    damping = _damping(moments)
    if moments.products.ndim == 1:
        return Band(np.arange(len(damping), dtype=np.int32), _costs(damping, encoding), None)
    order = _rounding_order(damping, encoding)
    # As correlations, the Hessian is well enough conditioned for float32.
    scales = np.sqrt(moments.squares + damping)[order]
    correlations = moments.products[np.ix_(order, order)] / np.outer(scales, scales)
    np.fill_diagonal(correlations, 1)
    factor = np.linalg.cholesky(np.linalg.inv(correlations), upper=True) / scales
    costs, shares = factor.diagonal() ** -2, factor / factor.diagonal()[:, None]
    return Band(order, _costs(costs, encoding), np.ascontiguousarray(shares + shares.T, np.float32))


def _costs(costs: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return the costs in float32. None is so far below its group's largest that a fit in float32 would lose it."""
    groups = costs.reshape(-1, encoding.group) / costs.max()
    return np.maximum(groups, groups.max(1, keepdims=True) / 1000).reshape(-1).astype(np.float32)


def _rounding_order(importance: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return the columns by falling importance, as far as blocks, groups and a grid's units stay together."""
    order = np.arange(len(importance), dtype=np.int32)
    sizes = 8 if isinstance(encoding, GridEncoding) else 1, encoding.group, encoding.values, len(order)
    for inner, outer in pairwise(sizes):
        parts = order.reshape(-1, outer // inner, inner)
        ranks = np.argsort(-importance[parts].sum(2), axis=1, kind="stable")
        order = np.take_along_axis(parts, ranks[:, :, None], axis=1).reshape(-1)
    return order
