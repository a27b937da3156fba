import os

import numpy as np
import pytest

from bench.synthetic import dequantize, random_matrix
from gpullm.graph import constant, ops
from tests.comparing import compute

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("device", ["cuda"])]


def assert_rounded_once(data, dtype, backend):
    """Each token picks one column, so that no error hides in a sum."""
    columns = np.random.default_rng(0).permutation(256)[:64]
    picks = constant(np.eye(256, dtype=np.float32)[columns])
    actual, exact = compute(ops.mul_mat(constant(data, dtype), picks), backend).T, dequantize(data, dtype)[:, columns]
    # Either neighbour will do for a value that lies within float32's error of the middle between them.
    slack = np.abs(exact).max(axis=1, keepdims=True) * 2.0**-18
    assert (np.abs(actual - exact) <= np.abs(exact.astype(np.float16) - exact) + slack).all()


@pytest.mark.parametrize("dtype", ["BF16", "Q8_0", "Q4_0", "Q4_1", "Q4_K", "Q6_K", "IQ4_XS", "IQ2_XS", "MXFP4"])
def test_each_weight_is_the_nearest_float16_whether_its_scale_is_tiny_or_huge(backend, dtype):
    random = np.random.default_rng(0)
    parts = [random_matrix(random, dtype, 4, 256, spread) for spread in (2e-5, 1e-3, 1, 3000)]
    assert_rounded_once(np.concatenate(parts), dtype, backend)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="a GPU has the one order of its chip")
@pytest.mark.parametrize("dtype", ["F16", "Q4_0", "Q6_K"])
def test_chips_without_wgmma_take_their_columns_in_another_order(backend, dtype):
    backend.device.chip = 80
    assert_rounded_once(random_matrix(np.random.default_rng(0), dtype, 19, 256), dtype, backend)
