"""Helpers that compute a graph, and measure the distance between two results."""

import numpy as np

from gpullm.backends import open_backend
from gpullm.graph import ops
from gpullm.runtime import Placement, Program


def compute(output, backend=None, inputs=None):
    (result,) = Program([ops.cont(output)], Placement(backend or open_backend("reference"))).run(inputs or {})
    return result


def relative_error(actual, expected):
    """Return the largest ratio of error norm to expected norm over the leading entries. NaN gives infinity."""
    assert actual.shape == expected.shape
    actual, expected = (np.asarray(x, np.float64).reshape(len(x), -1) for x in (actual, expected))
    masked = (expected == -np.inf) & (actual == -np.inf)
    actual, expected = np.where(masked, 0, actual), np.where(masked, 0, expected)
    errors = np.linalg.norm(actual - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1e-300)
    return float(np.nan_to_num(errors, nan=np.inf).max())
