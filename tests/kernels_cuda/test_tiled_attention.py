"""Tests of the Triton attention kernel."""

import numpy as np
import pytest

from gpullm.graph import constant, ops
from tests.comparing import compute, relative_error

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("device", ["cuda"])]


@pytest.mark.parametrize("scale", [0.1, -0.1, 0.0])
def test_keys_that_every_token_sees_lie_between_those_that_are_masked(backend, scale):
    """The window cuts into the first tile of keys and causality into the last, and those between need no mask."""
    random = np.random.default_rng(0)
    q, k, v = (constant(random.standard_normal((count, 1, 128), np.float32)) for count in (9, 300, 300))
    attended = ops.flash_attn_ext(q, ops.cpy(k, "F16"), ops.cpy(v, "F16"), scale=scale, causal=True, window=250)
    assert relative_error(compute(attended, backend), compute(attended)) < 3e-3
