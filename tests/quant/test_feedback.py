"""Calibrated rounding. The `gguf` package decodes what it writes."""

from contextlib import closing

import numpy as np
import pytest

from bench.synthetic import dequantize
from gpullm import quant
from gpullm.backends.cpu.encoding import HostEncoder
from gpullm.quant.feedback import CALIBRATED_ENCODINGS, Moments, plan_bands
from gpullm.quant.grids import GRID_ENCODINGS

COLUMNS, TOKENS = 512, 4000
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((37, COLUMNS), np.float32)
SHARED = RANDOM.standard_normal((2 * TOKENS, 32)) @ RANDOM.standard_normal((32, COLUMNS)) / 4
INPUTS = (SHARED + RANDOM.standard_normal(SHARED.shape)) * np.exp(RANDOM.standard_normal(COLUMNS) / 2)
SEEN, UNSEEN = np.split(INPUTS.astype(np.float32), 2)
HESSIAN = Moments(SEEN.T @ SEEN, TOKENS)
UNIFORM = Moments(np.ones(COLUMNS))

# The grids' kernel takes long to compile.
TYPES = [pytest.param(x, marks=[pytest.mark.slow] * (x in GRID_ENCODINGS)) for x in CALIBRATED_ENCODINGS]


@pytest.fixture(scope="module")
def encoder():
    with closing(HostEncoder(2)) as encoder:
        yield encoder


def rounded(encoder, dtype, *bands, weights=WEIGHTS):
    return dequantize(encoder.encode_calibrated(weights, dtype, plan_bands(bands, dtype)), dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_more_is_known_of_the_inputs_the_less_other_inputs_outputs_change(encoder, dtype):
    results = [rounded(encoder, dtype, moments) for moments in (UNIFORM, Moments(HESSIAN.squares), HESSIAN)]
    blind, weighted, fed_back = (np.square(UNSEEN @ (x - WEIGHTS).T).mean() for x in results)
    assert weighted < blind or dtype == "MXFP4"  # whose scale is a power of two
    assert fed_back < 0.55 * weighted

    bits = quant.storage_bytes(dtype, [256]) / 32
    assert np.square(results[0] - WEIGHTS).mean() < 4.7 * 4.0**-bits * (2 if bits > 8 or dtype[-2:] == "_1" else 1)
    if dtype in quant.ENCODABLE:
        plain = dequantize(quant.encode(WEIGHTS, dtype), dtype)
        assert np.square(results[0] - WEIGHTS).mean() <= np.square(plain - WEIGHTS).mean()


def test_each_value_is_the_nearest_to_the_best_one_given_those_before_it(encoder):
    """The best values come from solving the least-squares problem anew at each turn."""
    inputs = SEEN[:, :64].astype(np.float64)
    (band,) = plan_bands([Moments(inputs.T @ inputs, TOKENS)], "Q8_0")
    data = encoder.encode_calibrated(WEIGHTS[:, :64], "Q8_0", [band])
    steps = data.reshape(-1, 34)[:, :2].copy().view(np.float16).reshape(-1, 2).repeat(32, 1)[:, band.order]
    weights, result = WEIGHTS[:, band.order], dequantize(data, "Q8_0")[:, band.order]

    # Off its diagonal, the damped Hessian is the inputs' own, and the plan must be a factorization of it.
    unmixing = np.linalg.inv(np.triu(band.feedback, 1) + np.eye(64))
    damped, products = unmixing * band.costs @ unmixing.T, (inputs.T @ inputs)[np.ix_(band.order, band.order)]
    off = ~np.eye(64, dtype=bool)
    np.testing.assert_allclose(damped[off] / damped[0, 1], products[off] / products[0, 1], atol=1e-5)
    for turn in range(1, 64):
        push = np.linalg.solve(damped[turn:, turn:], damped[turn:, :turn] @ (weights - result)[:, :turn].T)[0]
        best = np.clip(weights[:, turn] + push, -127 * steps[:, turn].astype(float), 127 * steps[:, turn].astype(float))
        assert (np.abs(result[:, turn] - best) <= 0.501 * steps[:, turn]).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["IQ2_S", "IQ3_S"])
def test_no_point_of_the_grid_is_nearer_at_the_same_scale(encoder, dtype):
    (band,) = plan_bands([Moments(HESSIAN.squares)], dtype)
    points, weights = GRID_ENCODINGS[dtype].points, WEIGHTS[:3]
    result = np.abs(rounded(encoder, dtype, Moments(HESSIAN.squares), weights=weights))
    data = encoder.encode_calibrated(weights, dtype, [band]).reshape(-1, quant.storage_bytes(dtype, [256]))
    group = GRID_ENCODINGS[dtype].group
    nibbles = np.stack([data[:, -128 // group :] & 15, data[:, -128 // group :] >> 4], -1).reshape(len(data), -1)
    steps = (data[:, :2].copy().view(np.float16).astype(float) * (2 * nibbles + 1)).repeat(group)
    x, steps, costs, result = (
        np.reshape(one, (-1, 1, points.shape[1])) for one in (np.abs(weights), steps, np.tile(band.costs, 3), result)
    )
    least = (costs * np.square(x - steps * points)).sum(-1).min(-1)
    np.testing.assert_allclose((costs * np.square(x - result)).sum((1, 2)), least, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["Q4_0", "Q4_K", pytest.param("IQ2_XXS", marks=pytest.mark.slow)])
def test_rows_and_bands_do_not_depend_on_each_other(encoder, dtype):
    halves = [Moments(HESSIAN.products[part, part], TOKENS) for part in (slice(256), slice(256, None))]
    alone = rounded(encoder, dtype, halves[1], weights=WEIGHTS[20:23, 256:])
    assert np.array_equal(rounded(encoder, dtype, *halves)[20:23, 256:], alone)


@pytest.mark.parametrize("dtype", TYPES)
def test_degenerate_inputs_and_weights_are_rounded_about_as_well_as_any(encoder, dtype):
    weights = WEIGHTS[:4] * np.array([[1], [0], [1e-30], [30]], np.float32)
    one_column = np.zeros_like(SEEN[:3])
    one_column[:, 7] = 1e4
    usual = np.square(rounded(encoder, dtype, UNIFORM) - WEIGHTS).mean()
    for inputs in (SEEN[:0], SEEN[:1], SEEN[:1].repeat(TOKENS, 0), one_column, SEEN * 1e-15):
        errors = rounded(encoder, dtype, Moments(inputs.T @ inputs, len(inputs)), weights=weights) - weights
        assert (np.square(errors).mean(1) <= 4 * usual * np.array([1, 0, 1e-6, 900])).all()
