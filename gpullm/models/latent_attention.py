"""Multi-head latent attention (MLA), whose cache has one compressed row for each token, shared by all heads.

A head's key and value are linear in the token's latent: `k = K[h] @ latent` and `v = V[h] @ latent`. They are never
computed. The query absorbs `K[h]`, since `q @ k = (K[h].T @ q) @ latent`, and `V[h]` is applied to the weighted sum of
latents. RoPE cannot pass through `K[h]`, so keys end in a short part that is rotated, and that all heads share too.
"""

from functools import partial

from gpullm.errors import ModelError
from gpullm.graph import Tensor, ops
from gpullm.graph.ops.matmul import mul_mat_heads
from gpullm.models.layers import Layer, join_heads, split_heads
from gpullm.models.rope import Rope


def latent_attention(x: Tensor, layer: Layer, rope: Rope, *, gain: float = 1.0) -> Tensor:
    """Return MLA's result before its output projection. `gain` multiplies the usual scale of the scores."""
    batch, rotated = layer.batch, 2 * rope.frequencies.width
    latent_size = layer.settings.integer("attention.kv_lora_rank", maximum=1 << 16)
    key_size, value_size = _head_sizes(layer, latent_size, rotated)
    absorbing, expanding = _up_projections(layer, latent_size, key_size - rotated, value_size)

    q = split_heads(_queries(x, layer, layer.heads * key_size), key_size)
    q = ops.concat([mul_mat_heads(absorbing, q[..., :-rotated]), rope(q[..., -rotated:], batch)], -1)
    latent, end = (
        split_heads(part, part.width) for part in layer.split_linear(x, "attn_kv_a_mqa", latent_size, rotated)
    )
    k = ops.concat([layer.rms_norm(latent, "attn_kv_a_norm"), rope(end, batch)], -1)
    k_shift = partial(_k_shift, rope, latent_size)
    attended = batch.attend_latent(layer.index, q, k, latent_size, scale=gain * key_size**-0.5, k_shift=k_shift)
    return join_heads(mul_mat_heads(expanding, attended))


def _queries(x: Tensor, layer: Layer, size: int) -> Tensor:
    """Project to the queries, which in all but the smallest models also pass through a latent."""
    if not (rank := layer.settings.integer("attention.q_lora_rank", 0, minimum=0)):
        return layer.linear(x, "attn_q", size)
    return layer.linear(layer.rms_norm(layer.linear(x, "attn_q_a", rank), "attn_q_a_norm"), "attn_q_b", size)


def _head_sizes(layer: Layer, latent_size: int, rotated: int) -> tuple[int, int]:
    """Return the sizes of a head's key and value. Newer files give the cache's sizes under the usual names."""
    settings, suffix = layer.settings, "" if layer.has("attn_kv_b") else "_mla"
    for kind, size in (("key", latent_size + rotated), ("value", latent_size)) if suffix else ():
        if (found := settings.integer(key := f"attention.{kind}_length", size)) != size:
            raise ModelError(f"{settings.name(key)} is {found}, but the latent and RoPE's dimensions imply {size}")
    key_size = settings.integer(f"attention.key_length{suffix}", minimum=rotated + 1, maximum=1 << 16)
    return key_size, settings.integer(f"attention.value_length{suffix}", maximum=1 << 16)


def _up_projections(layer: Layer, latent_size: int, key_size: int, value_size: int) -> tuple[Tensor, Tensor]:
    """Return the stacks of `K[h].T` and of `V[h]`. Older files have one matrix, with each head's `K` above its `V`."""
    if not layer.has("attn_kv_b"):
        keys = layer.matrix("attn_k_b", layer.heads, latent_size, key_size)
        return keys, layer.matrix("attn_v_b", layer.heads, value_size, latent_size)
    name, height = f"{layer.prefix}attn_kv_b.weight", key_size + value_size
    stack = partial(layer.weights.unflattened, name, layer.heads, height, latent_size, layer=layer.index)
    return stack(rows=range(key_size), transposed=True), stack(rows=range(key_size, height))


def _k_shift(rope: Rope, latent_size: int, keys: Tensor, distances: Tensor, is_long: bool) -> Tensor:
    return ops.concat([keys[..., :latent_size], rope.k_shift(keys[..., latent_size:], distances, is_long)], -1)
