"""Rotary position embeddings (RoPE).

Every kind of scaling comes down to a frequency for each pair, and one magnitude.
"""

import math

import numpy as np

from gpullm.arguments import flag
from gpullm.graph.ops import checks
from gpullm.graph.ops.views import broadcast_to, floats, node, reshape
from gpullm.graph.tensor import Tensor, constant


def rope(
    x: Tensor,
    positions: Tensor,
    freq_factors: Tensor | None = None,
    *,
    n_dims: int | None = None,
    neox: bool = False,
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    n_ctx_orig: int | None = None,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
) -> Tensor:
    """Rotate the first `n_dims` values of each head of `[tokens, heads, size]`, or of a batch of those.

    The options are ggml's. Pair `i` is values `2i` and `2i + 1`, or for NeoX `i` and `i + n_dims / 2`. It turns by
    `position * freq_scale * freq_base ** (-2i / n_dims) / freq_factors[i]`, and grows by `attn_factor`.

    `ext_factor=1` with `n_ctx_orig` is YaRN: fast pairs are spared `freq_scale`, and all grow by a further
    `1 - 0.1 * log(freq_scale)`.
    """
    x = floats("rope", x, axes=[3, 4])
    n_dims = checks.integer("rope", "n_dims", x.width if n_dims is None else n_dims, 2, x.width)
    if n_dims % 2:
        raise ValueError(f"rope: n_dims must be even, not {n_dims}")
    base, scale = checks.positive("rope", "freq_base", freq_base), checks.positive("rope", "freq_scale", freq_scale)
    magnitude, spared = checks.real("rope", "attn_factor", attn_factor), np.zeros(1)
    if checks.real("rope", "ext_factor", ext_factor, 0, 1):
        turns = checks.positive("rope", "beta_fast", beta_fast), checks.positive("rope", "beta_slow", beta_slow)
        spared = ext_factor * yarn_ramp(n_dims, base, checks.integer("rope", "n_ctx_orig", n_ctx_orig), *turns)
        magnitude *= yarn_magnitude(1 / scale)
    elif n_ctx_orig is not None or (beta_fast, beta_slow) != (32, 1):
        raise ValueError("rope: n_ctx_orig, beta_fast and beta_slow are YaRN's, and need ext_factor=1")
    frequencies = constant(rope_frequencies(n_dims, base, scale, spared).astype(np.float32))
    if freq_factors is not None:
        if checks.tensor("rope", freq_factors).shape != frequencies.shape:
            raise ValueError(f"rope: {freq_factors} is not one factor for each of {n_dims // 2} pairs")
        frequencies /= freq_factors
    if checks.indexes("rope", positions).shape not in (x.shape[:-2], x.shape[-3:-2]):
        raise ValueError(f"rope: {positions} is not one position for each token of {x}")
    tokens, positions = reshape(x, -1, *x.shape[-2:]), reshape(broadcast_to("rope", positions, x.shape[:-2]), -1)
    return reshape(rope_by(tokens, positions, frequencies, neox=flag("neox", neox), magnitude=magnitude), x.shape)


def rope_by(x: Tensor, positions: Tensor, frequencies: Tensor, *, neox: bool = False, magnitude: float = 1.0) -> Tensor:
    """Turn pair `i` of each head of `[tokens, heads, size]` by `position * frequencies[i]`, a float32 product.

    `positions` is `[tokens]`, or for M-RoPE and a vision encoder's 2-D RoPE `[tokens, pairs]`.
    """
    return node("rope", "F32", x.shape, x, positions, frequencies, like=x, neox=neox, magnitude=float(magnitude))


def rope_frequencies(dimensions: int, base: float, scale: float, spared: np.ndarray | float) -> np.ndarray:
    """Return each pair's angle per position. `spared` is how far each pair escapes the scale, from 0 to 1."""
    return base ** -(np.arange(dimensions // 2) * 2 / dimensions) * (scale + (1 - scale) * spared)


def yarn_ramp(
    dimensions: int, base: float, context: int, fast: float, slow: float, *, rounds: bool = True
) -> np.ndarray:
    """Return 1 for pairs that turn over `fast` times in the original context, down to 0 for fewer than `slow`."""
    if base <= 1:
        raise ValueError(f"rope: YaRN needs a base above 1, not {base}")
    first, last = (dimensions / 2 * math.log(context / math.tau / turns, base) for turns in (fast, slow))
    first, last = (math.floor(first), math.ceil(last)) if rounds else (first, last)
    first, last = max(first, 0), min(last, dimensions - 1)
    return np.interp(np.arange(dimensions // 2), [first, max(last, first + 0.001)], [1, 0])


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """Return YaRN's attention factor for a context that is `factor` times the original one."""
    return 1 + 0.1 * weight * math.log(factor)
