"""Vectorized exponentials, and the other float functions that several kernels share."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from kernels_cpu.native import inline
from kernels_cpu.simd import Floats, Words, magnitude, power_of_two, round_to_words, splat, to_floats, where_less

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# Interpolates the exponential between -ln(2) / 2 and ln(2) / 2.
_SERIES = tuple(Chebyshev.interpolate(np.exp, 5, np.log([0.5, 2]) / 2).convert(kind=Polynomial).coef)


@inline
def _exp_over_power(x: Floats, exponents: Words) -> Floats:
    """Return `e**x / 2**exponents`, where that is near 1."""
    whole = to_floats(exponents)
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    return (((((rest * (1 / 720) + 1 / 120) * rest + 1 / 24) * rest + 1 / 6) * rest + 0.5) * rest + 1.0) * rest + 1.0


@inline
def exp(x: Floats) -> Floats:
    """Return `e**x` within 3e-7, relatively.

    It is zero below -80, so that no slow subnormal follows from it, and stops at e**88.
    """
    bounded = where_less(88.0, x, 88.0, x)
    exponents = round_to_words(bounded * (1 / math.log(2)))
    return where_less(x, -80.0, 0.0, _exp_over_power(bounded, exponents) * power_of_two(exponents))


@inline
def exp_unbounded(x: Floats) -> Floats:
    """Return `e**x`, even if subnormal or infinite. Its power of two comes as two factors, which a float can hold."""
    bounded = where_less(89.0, x, 89.0, where_less(x, -104.0, 0.0, x))
    low = round_to_words(bounded * (0.5 / math.log(2)))
    high = round_to_words(bounded * (1 / math.log(2)) - to_floats(low))
    return where_less(x, -104.0, 0.0, _exp_over_power(bounded, low + high) * power_of_two(low) * power_of_two(high))


@inline
def exp_below_zero(x: Floats) -> Floats:
    """Return `e**x` for a softmax, whose largest weight is 1. It is within 3e-7, in fewer steps than `exp` takes."""
    exponents = round_to_words(x * (1 / math.log(2)))
    rest = x - to_floats(exponents) * math.log(2)
    square = rest * rest
    series = ((rest * _SERIES[5] + _SERIES[4]) * square + (rest * _SERIES[3] + _SERIES[2])) * square
    return where_less(x, -80.0, 0.0, (series + (rest * _SERIES[1] + 1.0)) * power_of_two(exponents))


@inline
def expm1(x: Floats) -> Floats:
    """Return `e**x - 1`. Near zero, subtracting 1 from `exp` would leave few digits."""
    series = ((((((x * (1 / 5040) + 1 / 720) * x + 1 / 120) * x + 1 / 24) * x + 1 / 6) * x + 0.5) * x + 1.0) * x
    return where_less(magnitude(x), 0.35, series, exp(x) - 1.0)


@inline
def tanh(x: Floats) -> Floats:
    shrunk = expm1(magnitude(x) * -2.0)
    negative = shrunk / (shrunk + 2.0)
    return where_less(x, 0.0, negative, negative * -1.0)


@inline
def sigmoid(x: Floats) -> Floats:
    small = exp(magnitude(x) * -1.0)
    return where_less(x, 0.0, small, 1.0) / (small + 1.0)


@inline
def softplus(x: Floats) -> Floats:
    """Return `log(1 + e**x)`.

    `log(1 + y)` is `2 * atanh(y / (2 + y))`, whose series is short for a `y` of at most 1.
    """
    small = exp(magnitude(x) * -1.0)
    t = small / (small + 2.0)
    square = where_less(t, 1e-9, 0.0, t) * t  # or it could be subnormal
    series = ((((square * (1 / 13) + 1 / 11) * square + 1 / 9) * square + 1 / 7) * square + 0.2) * square + 1 / 3
    return where_less(x, 0.0, 0.0, x) + (series * square + 1.0) * t * 2.0


@inline
def normal_integral(x: Floats) -> Floats:
    """Return the standard normal distribution up to `x`, within 1e-7: formula 26.2.17 of Abramowitz and Stegun."""
    t = splat(1.0) / (magnitude(x) * 0.2316419 + 1.0)
    series = ((((t * 1.330274429 - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.319381530) * t
    tail = series * exp(x * x * -0.5) * (1 / math.sqrt(math.tau))
    return where_less(x, 0.0, tail, splat(1.0) - tail)
