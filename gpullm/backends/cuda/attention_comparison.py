"""The comparison of an attention launch with NumPy, for the self-check."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpullm import quant
from gpullm.backends.cuda.trial import Trial
from gpullm.backends.protocol import Call, Operand
from gpullm.graph import Tensor

_ATTENTION_TOLERANCE = 1e-2  # for values of size 1. Rounding to float16 gives up to a fifth of it.
_NEW_ROW_TOLERANCE = 1e-4  # before the rounding to the cache's type
_DEPTH = 300  # keys before the first token: several tiles, and several splits


def compare_attention(trial: Trial, call: Call, program: Sequence[Call]) -> list[tuple[np.ndarray, ...]]:
    """Return the output for two causal sequences in shuffled slots, what it should be, and the tolerance.

    If the launch writes the KV cache, the same follows for the keys and for the values. If one of the program's calls
    merges its splits, that runs too.
    """
    options, random, tokens = call.output.tensor.options, trial.random, trial.tokens
    q, cache, value_cache, _, spans, *others = call.inputs
    extras = dict(zip(options["extras"], others, strict=True))
    (heads, size), slots = q.tensor.shape[1:], _DEPTH + tokens
    keys, values = (
        x._replace(tensor=Tensor("input", x.tensor.dtype, (slots, *x.tensor.shape[1:]))) for x in (cache, value_cache)
    )
    values = keys if options["latent_size"] else values
    table = spans._replace(tensor=Tensor("input", "I32", (slots,)))

    stops = _DEPTH + 1 + np.arange(tokens)
    starts = np.where(np.arange(tokens) <= tokens * 2 // 3, 0, stops[tokens * 2 // 3])
    trial.give(spans, np.column_stack([starts, stops]))
    order = trial.give(table, random.permutation(slots))
    # Scores with a deviation of 2 give a few keys most of the weight, so that one wrong key shows.
    deviation = 2 / (options["scale"] * size**0.5)
    queries = trial.give(q, random.standard_normal((tokens, heads, size)) * deviation)
    group = heads // cache.tensor.shape[1]
    k, v = (_rounded(trial.fill(one), one.tensor.dtype)[order] for one in (keys, values))
    new_rows: list[np.ndarray] = []
    if "angles" in extras:
        trial.give(extras["slots"], order[_DEPTH:])
        queries, *new_rows = _new_heads(trial, extras, options, queries, deviation)
    sinks = trial.fill(extras["sinks"]) if "sinks" in extras else np.full(heads, -np.inf, np.float32)
    if bias := extras.get("bias"):
        trial.fill(bias)
    merges = [one for one in program if one.output.tensor.op == "attention_merge"]
    merges = [one for one in merges if one.inputs[0].tensor is call.output.tensor]
    output, *_ = trial.run([call._replace(inputs=(q, keys, values, table, spans, *others)), *merges])

    writes = []
    for operand, rows, new in zip((keys, values), (k, v), new_rows, strict=False):
        stored, slack = trial.read_input(operand)[order], np.zeros_like(rows)
        slack[_DEPTH:] = 2 * abs(_rounded(new, operand.tensor.dtype) - new).max() + _NEW_ROW_TOLERANCE
        writes.append((stored, np.concatenate([rows[:_DEPTH], new]), slack))
        rows[:] = stored  # since the card may have rounded a value that lay between two codes to the other one

    offsets = np.arange(slots) - starts[:, None]
    hidden = np.where((offsets >= 0) & (np.arange(slots) < stops[:, None]), 0, -np.inf).astype(np.float32)
    expected = np.empty_like(queries)
    for head in range(heads):
        scores = queries[:, head] @ k[:, head // group].T * options["scale"]
        if cap := options["softcap"]:
            scores = cap * np.tanh(scores / cap)
        if bias:
            biases = trial.fill(bias)[:tokens, head % bias.tensor.shape[1]]
            columns = offsets - (stops - starts - bias.tensor.width).clip(0)[:, None]
            scores += np.take_along_axis(biases, columns.clip(0, bias.tensor.width - 1), axis=1)
        weights = np.exp(scores + hidden)
        expected[:, head] = weights @ v[:, head // group] / (weights.sum(axis=1, keepdims=True) + np.exp(sinks[head]))
    tolerance = np.array(_ATTENTION_TOLERANCE, np.float32)
    expected = expected[..., : output.tensor.width]
    return [(trial.read(output).reshape(expected.shape), expected, tolerance), *writes]


def _new_heads(
    trial: Trial, extras: Mapping[str, Operand], options: Mapping[str, Any], queries: np.ndarray, deviation: float
) -> list[np.ndarray]:
    """Make up the inputs of the norms and of RoPE, and return Q, K and V after those. Q keeps its `deviation`."""
    heads = [queries.copy(), *(trial.fill(extras[name]).copy() for name in "kv")]
    for x in heads[: options["norms"]]:
        x /= np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + options["epsilon"])
    for name, mean in ("q_weight", deviation), ("k_weight", 1):
        if name in extras:
            trial.give(extras[name], trial.random.uniform(0.5, 1.5, (queries.shape[-1],)) * mean)

    pairs = extras["angles"].tensor.width
    angles = trial.random.uniform(0, 2 * np.pi, (trial.tokens, 1, pairs))
    cosines, sines = np.cos(angles), np.sin(angles)
    trial.give(extras["angles"], np.concatenate([cosines, sines], axis=1))
    columns = np.arange(2 * pairs)
    firsts, seconds = columns.reshape(2, pairs) if options["neox"] else columns.reshape(pairs, 2).T
    for x, weight in zip(heads, ("q_weight", "k_weight"), strict=False):
        x *= trial.fill(extras[weight]) if weight in extras else 1
        first, second = x[..., firsts], x[..., seconds]
        x[..., firsts], x[..., seconds] = first * cosines - second * sines, first * sines + second * cosines
    return heads


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    return quant.decode(quant.encode(values, dtype), dtype)
