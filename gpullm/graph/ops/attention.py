"""Attention: over whole tensors for users, and through a slot table for models."""

import numpy as np

from gpullm import quant
from gpullm.arguments import flag
from gpullm.graph.ops import checks
from gpullm.graph.ops.assembly import pad
from gpullm.graph.ops.elementwise import hide_outside
from gpullm.graph.ops.rows import with_alibi
from gpullm.graph.ops.views import broadcast_to, floats, node, permute, reshape
from gpullm.graph.tensor import Tensor, constant

_OP = "flash_attn_ext"


def flash_attn_ext(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    max_bias: float = 0.0,
) -> Tensor:
    """Return `softmax(q @ k.T * scale + mask) @ v`, for `[tokens, heads, size]`, or for a batch of those.

    Args:
        k, v: `[keys, KV heads, size]`, in any format. Consecutive heads share a KV head (GQA). `v` may differ in size.
        mask: Added to the scores. It broadcasts to `[batch, heads, tokens, keys]`. A token that it leaves no key gets
            zeros.
        scale: By default `size ** -0.5`.
        causal: The tokens are the last of the keys, and each sees none after its own.
        window: Each token sees only the keys less than this far from its own.
        softcap: Before the mask, a score becomes `softcap * tanh(score / softcap)`.
        sinks: For each head, one more score in the softmax, which has no value.
        max_bias: Multiplies each head's mask by its ALiBi slope.
    """
    q = floats(_OP, q, axes=[3, 4])
    k, v = (checks.tensor(_OP, x, axes=[len(q.shape)]) for x in (k, v))
    *batch, tokens, heads, size = q.shape
    keys, kv_heads = k.shape[-3:-1]
    if k.shape != (*batch, keys, kv_heads, size) or v.shape[:-1] != k.shape[:-1] or heads % kv_heads:
        raise ValueError(f"{_OP}: {q} cannot attend to {k} and {v}")
    if sinks is not None and (sinks := floats(_OP, sinks)).shape != (heads,):
        raise ValueError(f"{_OP}: {sinks} is not one sink for each of {heads} heads")
    scale = size**-0.5 if scale is None else checks.real(_OP, "scale", scale)
    reach = keys + tokens if window is None else checks.integer(_OP, "window", window)
    if (flag("causal", causal) or window) and tokens > keys:
        raise ValueError(f"{_OP}: {tokens} tokens cannot be the last of {keys} keys")

    own = np.arange(keys - tokens, keys)
    spans = np.stack([own - reach + 1, own + (1 if causal else reach)], axis=1).clip(0, keys)
    if bias := with_alibi(_OP, mask, (*batch, heads, tokens, keys), max_bias):
        broadcast_to(_OP, bias, (*batch, heads, tokens, keys))
        bias_heads = bias.shape[-3] if len(bias.shape) > 2 else 1
        bias = broadcast_to(_OP, bias, (*batch, bias_heads, tokens, keys))
        if spans[:, 0].any():  # a bias counts from the start of its span
            bias, spans[:, 0] = hide_outside(bias, keys - tokens - reach + 1, keys), 0
        bias = reshape(permute(bias, *range(len(batch)), -2, -3, -1), -1, bias_heads, keys)
    table = np.arange(k.rows // kv_heads, dtype=np.int32)
    spans = (table[::keys, None, None] + spans).reshape(-1, 2).astype(np.int32)

    # The kernels have one size for keys and values.
    shape, widest = (*q.shape[:-1], v.width), max(size, v.width)
    if not {k.dtype, v.dtype}.issubset(quant.CACHE_TYPES) or size != v.width:
        k, v = floats(_OP, k), floats(_OP, v)
    q, k, v = (reshape(x, -1, *x.shape[-2:]) for x in (q, k, v))
    if size != v.width:
        q, k, v = (pad(x, [0, 0, (0, widest - x.width)]) for x in (q, k, v))
    softcap = checks.real(_OP, "softcap", softcap, 0, 3e38)
    operands = q, k, v, constant(table), constant(spans)
    attended = attend(*operands, scale=scale, softcap=softcap, sinks=sinks, bias=bias, row_length=keys)
    return reshape(attended[..., : shape[-1]], shape)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    spans: Tensor,
    *,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    is_decode_batch: bool = False,
    row_length: int = 0,
    latent_size: int = 0,
) -> Tensor:
    """Return attention of `[tokens, heads, size]` over KV caches of `[slots, KV heads, size]`, through a slot table.

    Token `t` attends to the slots `table[spans[t, 0] : spans[t, 1]]`, of which there must be at least one. That one
    rule gives causality, windows and separate sequences, with no mask. `bias` is `[tokens, heads or 1, keys]`, counted
    from the start of each span. If a span is longer, the bias is for its last keys, and the others share the first
    column. `is_decode_batch` says that few tokens share their keys, which only chooses the kernel.

    With a `latent_size`, this is multi-head latent attention (MLA). The keys and the values are then one tensor with
    one KV head. A value is the first `latent_size` columns of its key, so the result has heads of that size.

    On the CPU, a token's result does not depend on the other tokens, bit for bit. For that, spans that overlap must
    start together, or else the table must have a row of `row_length` entries for each sequence.
    """
    extras = {name: x for name, x in (("sinks", sinks), ("bias", bias)) if x}
    inputs = q, keys, values, table, spans, *extras.values()
    options = {"scale": float(scale), "softcap": float(softcap), "extras": tuple(extras)}
    assert not latent_size or (values is keys and keys.shape[1] == 1 and not (extras or softcap))
    options |= {"is_decode_batch": is_decode_batch, "row_length": row_length, "latent_size": latent_size}
    return node(_OP, "F32", (*q.shape[:-1], latent_size or q.width), *inputs, like=q, **options)


def relative_bias(x: Tensor, table: Tensor, sinks: Tensor, positions: Tensor) -> Tensor:
    """Return `x @ table - sinks` as the `bias` of causal attention, `[tokens, heads, reach]`.

    `x` is `[tokens, heads, size]` and `sinks` is `[tokens, heads]`. `table` is `[size, reach]`, and its columns are for
    the distances from `reach - 1` down to 0. A token with fewer keys gets their columns first, and then zeros.
    """
    x, table, sinks = (
        floats("relative_bias", x, axes=[3]),
        floats("relative_bias", table),
        floats("relative_bias", sinks),
    )
    (tokens, heads, size), positions = x.shape, checks.indexes("relative_bias", positions)
    if (table.shape, sinks.shape, positions.shape) != ((size, table.width), (tokens, heads), (tokens,)):
        raise ValueError(f"relative_bias: {x} does not suit {table}, {sinks} and {positions}")
    return node("relative_bias", "F32", (tokens, heads, table.width), x, table, sinks, positions, like=x)


def depth_attention(x: Tensor, blocks: Tensor, query: Tensor, *, epsilon: float) -> Tensor:
    """Return attention of one `query` over each token's own states, whose RMS norms are both the keys and the values.

    The states are `x`, which is `[tokens, width]`, and `blocks`, which is `[tokens, count, width]`.
    """
    x, blocks, query = (floats("depth_attention", one, axes=[axes]) for one, axes in ((x, 2), (blocks, 3), (query, 1)))
    if blocks.shape[::2] != x.shape or query.width != x.width:
        raise ValueError(f"depth_attention: {x} does not suit {blocks} and {query}")
    return node("depth_attention", "F32", x.shape, x, blocks, query, like=x, epsilon=float(epsilon))
