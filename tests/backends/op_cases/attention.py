"""Op cases for RoPE and attention."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from gpullm.graph import constant, ops, state
from gpullm.graph.ops.attention import attend, depth_attention, relative_bias
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.rotary import rope_by
from gpullm.quant import CACHE_TYPES, FLOAT_TYPES
from tests.backends.op_cases.table import (
    FLOAT16,
    FLOAT32,
    SMALL,
    TORCH_TYPES,
    WHOLE,
    add,
)


def rope(make, *, size, pairs, neox):
    (x, values), (positions, position_values) = (
        make.rows(3, size),
        make.feed(make.random.integers(0, 130000, make.tokens)),
    )
    frequencies = (10000 ** (-np.arange(pairs) / pairs)).astype(np.float32)
    angles = (position_values.float()[:, None, None] * torch.from_numpy(frequencies)).double()
    front = values[..., : 2 * pairs]
    paired = front.unflatten(-1, (2, pairs)).transpose(-1, -2) if neox else front.unflatten(-1, (pairs, 2))
    turned = torch.view_as_real(
        torch.view_as_complex(paired.contiguous()) * torch.polar(torch.ones_like(angles), angles)
    )
    expected = torch.cat([(turned.transpose(-1, -2) if neox else turned).flatten(-2), values[..., 2 * pairs :]], -1)
    return rope_by(x, positions, constant(frequencies), neox=neox), expected


def attention(make, *, dtype, heads, kv_heads, size, lengths, window=None, latent_size=0):
    """Attend from the last tokens of sequences of the given lengths, whose slots are scattered through the KV cache.

    Where no token's span reaches, the table names slots that are far out of bounds, or that were never written.
    """
    slot_count = sum(lengths) + 9
    slots = make.random.permutation(slot_count).astype(np.int32)[: sum(lengths)]
    unused = np.setdiff1d(np.arange(slot_count, dtype=np.int32), slots)[:1].repeat(70)
    runs = np.split(slots, np.cumsum(lengths)[:-1])
    table = np.concatenate([part for run in runs for part in (unused, run)])
    spans, start = [], 0
    for length, new in zip(lengths, map(len, np.array_split(np.arange(make.tokens), len(lengths))), strict=True):
        start += len(unused)
        spans += [
            (start + max(0, stop - (window or stop)), start + stop) for stop in range(length - new + 1, length + 1)
        ]
        start += length
    is_unseen = ~np.isin(np.arange(len(table)), np.concatenate([np.arange(*span) for span in spans]))
    table[is_unseen] = make.random.choice([unused[0], 2**31 - 1], is_unseen.sum())

    caches, cache_values = [], []
    for _ in range(1 if latent_size else 2):
        rows, values = (make.fixed if dtype in FLOAT_TYPES else partial(make.matrix, dtype))(len(slots), kv_heads, size)
        caches.append(write_rows(state(dtype, (slot_count, kv_heads, size)), rows, constant(slots)))
        cache_values.append(torch.zeros(slot_count, kv_heads, size, dtype=torch.float64))
        cache_values[-1][slots] = values.to(TORCH_TYPES.get(dtype, torch.float64)).double()
    if latent_size:
        caches, cache_values = caches * 2, [*cache_values, cache_values[0][..., :latent_size]]
    q, queries = make.rows(heads, size, spread=2)
    expected = [
        functional.scaled_dot_product_attention(
            query[:, None], *(cache[table[start:stop]].transpose(0, 1) for cache in cache_values), enable_gqa=True
        )[:, 0]
        for query, (start, stop) in zip(queries, spans, strict=True)
    ]
    options = {"scale": size**-0.5, "row_length": len(table) if window else 0}  # which spans that start apart need
    return attend(q, *caches, constant(table), make.feed(spans)[0], latent_size=latent_size, **options), torch.stack(
        expected
    )


def attention_over_equal_keys(make):
    """Sum 50,000 values near 100, which is far beyond the range of float16."""
    keys, values = (constant(np.full((1, 1, 16), value, np.float16)) for value in (1, 100.5))
    spans, _ = make.feed([(0, 50_000)] * make.tokens)
    output = attend(make.rows(1, 16)[0], keys, values, constant(np.zeros(50_000, np.int32)), spans, scale=0.25)
    return output, torch.full((make.tokens, 1, 16), 100.5)


def attention_with_an_outlier(make, *, dtype, where):
    """Put one value that float16 cannot hold in the queries, the keys or the values."""
    operands = make.random.standard_normal((3, make.tokens, 1, 64)).astype(np.float32)
    operands["qkv".index(where), 0, 0, 3] = 2**17
    queries, keys, values = torch.from_numpy(operands).to(TORCH_TYPES[dtype]).double()
    caches = (ops.cpy(constant(cache.float().numpy()), dtype) for cache in (keys, values))
    table, (spans, _) = constant(np.arange(make.tokens, dtype=np.int32)), make.feed([(0, make.tokens)] * make.tokens)
    expected = functional.scaled_dot_product_attention(queries[:, 0], keys[:, 0], values[:, 0])[:, None]
    return attend(make.feed(queries)[0], *caches, table, spans, scale=0.125), expected


def attention_by_distance(make, *, reach):
    """Attend with a relative bias and a sink for each token. Some tokens have more keys than the bias has columns."""
    (q, queries), (k, keys), (v, values) = make.rows(4, 32), make.fixed(300, 2, 32), make.fixed(300, 2, 32)
    (x, states), (table, columns), (sinks, sink_scores) = make.rows(4, 5), make.fixed(5, reach), make.rows(4, spread=3)
    positions, places = make.feed(np.linspace(289, 0, make.tokens).astype(int))
    spans, _ = make.feed([(7, 8 + place) for place in places.tolist()])
    bias, slots = relative_bias(x, table, sinks, positions), constant(np.arange(300, dtype=np.int32))
    output = attend(q, k, v, slots, spans, scale=0.2, sinks=constant(np.zeros(4, np.float32)), bias=bias)

    distances = places[:, None] + 7 - torch.arange(300)
    scores = torch.einsum("ths,khs->thk", queries, keys.repeat_interleave(2, 1)) * 0.2
    scores += torch.einsum("ths,stk->thk", states, columns.flip(1)[:, distances.clip(0, reach - 1)])
    scores = scores.masked_fill(((distances < 0) | (distances > places[:, None]))[:, None], -np.inf)
    weights = torch.cat([scores, sink_scores[..., None]], -1).softmax(-1)[..., :-1]
    return output, torch.einsum("thk,khs->ths", weights, values.repeat_interleave(2, 1))


def attention_over_depth(make, *, count, width):
    (x, last), (blocks, earlier), (query, queries) = (
        make.rows(width),
        make.rows(count, width, spread=9),
        make.fixed(width),
    )
    states = functional.rms_norm(torch.cat([earlier, last[:, None]], 1), [width], eps=0.1)
    expected = functional.scaled_dot_product_attention(queries.expand(make.tokens, 1, -1), states, states)[:, 0]
    return depth_attention(x, blocks, query, epsilon=0.1), expected


ROPE_SCALINGS = {
    "default": ({}, {}),
    "linear": ({"factor": 4.0}, {"freq_scale": 0.25}),
    "yarn": (
        {"factor": 8.0, "original_max_position_embeddings": 256, "beta_fast": 16.0, "beta_slow": 2.0},
        {"freq_scale": 0.125, "ext_factor": 1, "n_ctx_orig": 256, "beta_fast": 16, "beta_slow": 2},
    ),
    "longrope": (
        {"short_factor": [1 + pair / 4 for pair in range(16)], "long_factor": [1.0] * 16, "attention_factor": 1.2},
        {"attn_factor": 1.2},
    ),
}


def scaled_rope(make, *, scaling):
    """Compare scaled RoPE with transformers, on a batch, with half of each head rotated."""
    from transformers.models.gpt_neox import modeling_gpt_neox as neox

    theirs, ours = ROPE_SCALINGS[scaling]
    parameters = {"rope_type": scaling, "rope_theta": 500.0, "partial_rotary_factor": 0.5, **theirs}
    config = neox.GPTNeoXConfig(hidden_size=64, num_attention_heads=1, rope_parameters=parameters)
    (x, values), (positions, places) = make.fixed(2, 5, 3, 64), make.hold(make.random.integers(0, 8, (2, 5)))
    factors = make.hold(theirs["short_factor"])[0] if "short_factor" in theirs else None
    expected, _ = neox.apply_rotary_pos_emb(values, values, *neox.GPTNeoXRotaryEmbedding(config)(values, places), 2)
    return ops.rope(x, positions, factors, n_dims=32, neox=True, freq_base=500, **ours), expected


def flash_attn_ext(
    make,
    *,
    tokens,
    keys=45,
    batch=(),
    size=32,
    value_size=None,
    types=("F32", "F32"),
    mask_shape=None,
    sinks=False,
    **options,
):
    """Compare four heads over two KV heads with the formula in torch. With a mask, the first token sees no key."""
    q, queries = make.fixed(*batch, tokens, 4, size, spread=2)
    (k, key_values), (v, values) = (
        make.fixed(*batch, keys, 2, width) if dtype == "F32" else make.matrix(dtype, *batch, keys, 2, width)
        for dtype, width in zip(types, (size, value_size or size), strict=True)
    )
    scores = torch.einsum("...thd,...shd->...hts", queries, key_values.repeat_interleave(2, -2)) * options.get(
        "scale", size**-0.5
    )
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    mask = None
    if mask_shape:
        bias = np.where(make.random.random((*mask_shape, tokens, keys)) < 0.3, -np.inf, make.random.normal(size=keys))
        bias[..., 0, :] = -np.inf
        mask, bias = make.hold(bias)
        scores += bias * 2.0 ** (-options.get("max_bias", 0) / 4 * torch.arange(1, 5)[:, None, None])
    behind = torch.arange(keys - tokens, keys)[:, None] - torch.arange(keys)
    is_hidden = (behind.abs() >= options.get("window", keys + tokens)) | (behind < 0) & options.get("causal", False)
    sink, sink_values = make.fixed(4, spread=3) if sinks else (None, torch.full([4], -np.inf))
    scores = torch.cat(
        [scores.masked_fill(is_hidden, -np.inf), sink_values[:, None, None].expand(*batch, 4, tokens, 1)], -1
    )
    expected = torch.einsum(
        "...hts,...shd->...thd", scores.softmax(-1)[..., :-1].nan_to_num(), values.repeat_interleave(2, -2)
    )
    return ops.flash_attn_ext(q, k, v, mask, sinks=sink, **options), expected


for neox in (False, True):
    add(rope, SMALL, size=64, pairs=32, neox=neox)
    add(rope, SMALL, size=100, pairs=21, neox=neox)
for scaling in ROPE_SCALINGS:
    add(scaled_rope, WHOLE, scaling=scaling)

for dtype in FLOAT_TYPES:
    add(attention, [(1, 1)], dtype=dtype, heads=6, kv_heads=2, size=64, lengths=[333])
    add(
        attention,
        [(37, 64)],
        FLOAT32,
        FLOAT16,
        repeats=False,
        dtype=dtype,
        heads=6,
        kv_heads=2,
        size=64,
        lengths=[150],
    )
# Each head size costs the simulator and the CPU two more kernels, so the smallest runs only on a card or its stand-in.
for heads, kv_heads, size in ((2, 2, 128), (10, 1, 100), (2, 1, 256), *[(2, 1, 16)] * torch.cuda.is_available()):
    options = {"dtype": "F16", "heads": heads, "kv_heads": kv_heads, "size": size}
    add(attention, [(3, 4)], repeats=False, **options, lengths=[1, 140, 37])
    add(attention, [(9, 16)], FLOAT32, FLOAT16, repeats=False, **options, lengths=[3, 140, 37])
add(attention, [(1, 1)], dtype="F16", heads=2, kv_heads=1, size=64, lengths=[2500])
add(
    attention,
    [(4, 4), (150, 512)],
    FLOAT32,
    FLOAT16,
    repeats=False,
    dtype="F16",
    heads=2,
    kv_heads=1,
    size=64,
    lengths=[75, 90],
    window=8,
)
add(attention, [(2, 4)], repeats=False, dtype="F16", heads=2, kv_heads=1, size=64, lengths=[300, 90], window=141)
add(attention_by_distance, [(3, 4)], reach=131)
add(attention_by_distance, [(19, 32)], FLOAT32, FLOAT16, repeats=False, reach=131)
add(attention_over_depth, SMALL, count=1, width=7)
add(attention_over_depth, SMALL, count=17, width=1031)
# The latent and its rotated part are the tiny model's. The real sizes take long to compile, and run in a slow test.
for dtype, sizes in (("F32", [(3, 4), (9, 16)]), ("Q8_0", [(3, 4)])):
    options = {"dtype": dtype, "heads": 4, "kv_heads": 1, "size": 96, "latent_size": 64}
    add(attention, sizes, FLOAT32, FLOAT16, repeats=False, **options, lengths=[3, 210, 37])
add(attention_over_equal_keys, [(1, 1), (2, 16)], 1e-4, repeats=False)
for dtype in ("F32", "BF16"):
    for where in "qkv":
        add(attention_with_an_outlier, [(4, 4), (5, 16)], FLOAT32, FLOAT16, repeats=False, dtype=dtype, where=where)

FEATURES = {
    "non-causal": {},
    "causal": {"causal": True, "scale": 0.3},
    "window": {"causal": True, "window": 8},
    "both-ways": {"window": 5},
    "mask": {"mask_shape": (1,), "keys": 150},
    "everything": {"causal": True, "window": 20, "softcap": 2.5, "sinks": True, "mask_shape": (2, 4), "batch": (2,)},
    "wide-cap": {"softcap": 1e7, "sinks": True, "mask_shape": (1,)},
    "alibi": {"mask_shape": (1,), "max_bias": 8},
    "sinks": {"sinks": True, "keys": 150},
    "narrow-values": {"value_size": 20},
    "two-types": {"types": ("Q8_0", "F16")},
    "size-512": {"size": 512, "types": ("F16", "F16"), "keys": 20},
    "size-320-Q4_0": {"size": 320, "types": ("Q4_0", "Q4_0"), "keys": 20},
    **{
        dtype: {"size": 96, "types": (dtype, dtype), "causal": True}
        for dtype in CACHE_TYPES
        if dtype not in FLOAT_TYPES
    },
}


def attention_with(make, *, feature, tokens):
    return flash_attn_ext(make, tokens=tokens, **FEATURES[feature])


for feature in FEATURES:
    repeats = feature in ("everything", "narrow-values", "IQ4_NL")
    add(attention_with, WHOLE, repeats=repeats, feature=feature, tokens=2)
    add(attention_with, WHOLE, FLOAT32, FLOAT16, repeats=repeats, feature=feature, tokens=19)
