"""Launches of the attention kernels. `operands` are the keys, the values, the slot table and the spans."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kernels_cuda import layout, tuning
from kernels_cuda.encoding import encoder_defines
from kernels_cuda.launches import (
    C_TYPES,
    Argument,
    Defines,
    RawKernel,
    RawLaunch,
    Scope,
    TritonKernel,
    TritonLaunch,
    across,
)

_MAX_SHARED_FLOATS = 10 << 10  # of the 48 KiB that a kernel may declare
_MAX_COLUMNS_IN_A_PACK = 64  # for one lane, over all its heads; each takes two registers
_LATENT_DECODE_ROWS = 32  # the heads that a program of split-K latent attention usually has
_FLOAT16, _QUANTIZED, _OTHER_FLOAT = range(3)  # kinds of cache, by the registers that it takes to make float16 of them


Recipes = tuple[layout.Recipe | None, layout.Recipe | None]
"""The formats of the keys and of the values, which are then bytes. None is for floats."""


class Scoring(NamedTuple):
    """The way in which products of queries and keys become scores. Kernels are compiled without the absent parts."""

    scale: float
    softcap: float = 0.0
    sinks: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    @property
    def switches(self) -> tuple[tuple[str, int], ...]:
        """The compile-time flags that say which parts are present."""
        present = {"CAPPED": self.softcap > 0, "SINKS": self.sinks is not None, "BIASED": self.bias is not None}
        return tuple((name, int(is_present)) for name, is_present in present.items())

    def arguments(self, stand_in: torch.Tensor) -> tuple[Argument, ...]:
        """Return the kernel's scoring arguments, with `stand_in` for each tensor that is absent."""
        sinks, bias = (stand_in if x is None else x for x in (self.sinks, self.bias))
        return self.scale, self.softcap, sinks, bias, *bias.shape[1:]


class NewHeads(NamedTuple):
    """The step's keys and values, and all that it takes to normalize and rotate heads and to write the KV cache."""

    encodings: tuple[Any, Any]  # of the keys and of the values, unless they are floats
    angles: torch.Tensor  # from `rope_table`
    k: torch.Tensor
    v: torch.Tensor
    slots: torch.Tensor
    neox: bool
    norms: int  # how many of Q, K and V, in that order, have an RMS norm
    epsilon: float = 0.0
    q_weight: torch.Tensor | None = None
    k_weight: torch.Tensor | None = None

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """The last arguments of both kernels that take these."""
        weights = (self.k if weight is None else weight for weight in (self.q_weight, self.k_weight))
        return self.k, self.v, self.angles, *weights, self.slots, self.angles.shape[-1], int(self.neox), self.epsilon


def _on_caches(
    name: str, defines: Defines, caches: Sequence[torch.Tensor], recipes: Recipes, new: NewHeads | None
) -> RawKernel:
    """Return a kernel with a scope for the keys and one for the values. With `new` heads, it writes to both."""
    types, scopes = [C_TYPES[cache.dtype] for cache in caches], []
    for side, scope in enumerate(("key_cache", "value_cache")):
        own: Defines = ("CACHE", types[side]), ("QUANTIZED", int(caches[side].dtype == torch.uint8))
        encoder = encoder_defines(new.encodings[side]) if new and new.encodings[side] else ()
        own += tuple(x for x in encoder if x[0] != "BLOCK_BYTES" or not recipes[side])  # whose header declares that
        scopes.append(Scope(scope, own, recipes[side]))
    defines = ("KEY", types[0]), ("VALUE", types[1]), *defines
    defines += (("NORMS", new.norms), ("MIXED", int(scopes[0].defines != scopes[1].defines))) if new else ()
    return RawKernel(name, defines, recipes[0], scopes=tuple(scopes))


def rotate_and_store(
    new: NewHeads, output: torch.Tensor, length: torch.Tensor, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> RawLaunch:
    """Return the launch that applies RoPE to Q and K, and writes K and V to the KV cache."""
    (tokens, heads, size), kv_heads = q.shape, keys.shape[1]
    kernel = _on_caches("rotate_and_store", (("SIZE", size),), (keys, values), (None, None), new)
    arguments: tuple[Argument, ...] = output, keys, values, q, length, heads, kv_heads, *new.arguments
    return across(kernel, tokens, 32 * (heads + 2 * kv_heads), *arguments)


def partials_shape(target: tuning.Target, tokens: int, heads: int, size: int, *, kv_heads: int) -> tuple[int, ...]:
    """Return the shape of the scratch that `splits` needs.

    Its third axis is the splits, of which many tokens need fewer.
    """
    use = target.choose("attention_splits", tokens=tokens)
    count = min(use["max_splits"], -(-use["blocks_per_sm"] * target.multiprocessors // (tokens * kv_heads)))
    return tokens, heads, count, -(-size // 4) * 4 + 4


def splits(
    target: tuning.Target,
    recipes: Recipes,
    scoring: Scoring,
    new: NewHeads | None,
    zeroed_counters: Callable[[int], torch.Tensor],
    output: torch.Tensor,
    partials: torch.Tensor,
    length: torch.Tensor,
    q: torch.Tensor,
    *operands: torch.Tensor,
) -> RawLaunch:
    """Return the launch of split-K decode attention.

    With `new` heads, it also does the work of `rotate_and_store`.
    """
    (tokens, heads, size), kv_heads = q.shape, operands[0].shape[1]
    columns = 8 if size <= 256 else 16
    pack = max(n for n in range(1, _MAX_COLUMNS_IN_A_PACK // columns + 1) if heads // kv_heads % n == 0)
    # At the end each thread puts its columns in shared memory, and each team of four or more its weights.
    max_threads = _MAX_SHARED_FLOATS // (pack * (columns + 1)) // 32 * 32
    threads = min(max_threads, target.choose("attention_splits", tokens=tokens)["threads"])
    defines = ("SIZE", size), ("HEADS", pack), ("THREADS", threads), *scoring.switches, ("STORES", int(new is not None))
    grid = partials.shape[2], heads // pack, tokens
    written = output, partials, zeroed_counters(tokens * heads // pack)
    arguments: tuple[Argument, ...] = *written, q, *operands, length, heads, kv_heads, *scoring.arguments(q)
    arguments += (
        new or NewHeads((None, None), q, q, q, length, neox=False, norms=0)
    ).arguments  # or stand-ins, never read
    return RawLaunch(_on_caches("attention_splits", defines, operands[:2], recipes, new), grid, threads, arguments)


def flash(
    target: tuning.Target,
    recipes: Recipes,
    scoring: Scoring,
    output: torch.Tensor,
    length: torch.Tensor,
    q: torch.Tensor,
    *operands: torch.Tensor,
    is_decode: bool,
    row_length: int,
) -> TritonLaunch:
    """Return the launch of flash attention. `row_length` is as for `attend`.

    With `is_decode`, few tokens share their keys, so each has programs of its own.
    """
    (tokens, heads, size), keys = q.shape, operands[0]
    padded, kv_heads = _padded(size), keys.shape[1]
    group = heads // kv_heads
    cache = max(map(_kind_of, operands[:2]))
    facts = {
        "size": padded,
        "cache": cache,
        "biased": int(scoring.bias is not None),
        "capped": int(scoring.softcap > 0),
    }
    if target.deterministic:  # the tile decides the order of sums, so every step takes the one that suits decode
        use = replace(target, tuned={}).choose("attention", rows_per_sm=0, **facts)
    else:
        use = target.choose("attention", rows_per_sm=tokens * heads // target.multiprocessors, **facts)
    tile_rows = min(group, use["rows"]) if is_decode else use["rows"]

    shape = ("HEADS", heads), ("KV_HEADS", kv_heads), ("SIZE", size), ("PADDED", padded)
    tile = ((name.upper(), use[name]) for name in ("rows", "keys", "branches"))
    key_bytes, value_bytes = (layout.block_bytes(recipe) if recipe else 0 for recipe in recipes)
    constants = *shape, *tile, ("BLOCK_BYTES", key_bytes), ("VALUE_BLOCK_BYTES", value_bytes), *scoring.switches
    kernel = TritonKernel("attention", constants, use["warps"], use["stages"], recipes[0], registers=255)
    kernel = kernel._replace(reads_tiles=False, other_recipes=(("decode_values", recipes[1]),))
    arguments = output, q, *map(_for_triton, operands), length, tile_rows, row_length or 1, *scoring.arguments(q)
    return TritonLaunch(kernel, (-(-tokens * group // tile_rows) * kv_heads,), arguments)


def latent_splits(target: tuning.Target, tokens: int, heads: int) -> int:
    """Return how many splits `latent` cuts each span of a decode batch into, so that all multiprocessors have work."""
    use = target.choose("latent_splits", tokens=tokens)
    programs = tokens * -(-heads // _LATENT_DECODE_ROWS)
    return min(use["max_splits"], -(-use["programs_per_sm"] * target.multiprocessors // programs))


def latent(
    target: tuning.Target,
    recipe: layout.Recipe | None,
    output: torch.Tensor,
    length: torch.Tensor,
    q: torch.Tensor,
    latents: torch.Tensor,
    table: torch.Tensor,
    spans: torch.Tensor,
    *,
    scale: float,
    latent_size: int,
) -> TritonLaunch:
    """Return the launch of multi-head latent attention. An `output` with an axis of splits is for `merge`."""
    (tokens, heads, size), splits = q.shape, output.shape[2] if output.dim() > 3 else 0
    chooser = replace(target, tuned={}) if target.deterministic else target  # the tile decides the order of sums
    use = chooser.choose("latent_attention", heads=heads, cache=_kind_of(latents), split=int(splits > 0))
    parts = {"LATENT": latent_size, "ROTATED": size - latent_size}
    constants = parts | {f"PADDED_{name}": _padded(columns) for name, columns in parts.items()}
    constants |= {"ROWS": use["rows"], "KEYS": use["keys"], "SPLIT": int(splits > 0)}
    constants |= {"BLOCK_BYTES": layout.block_bytes(recipe) if recipe else 0}
    kernel = TritonKernel(
        "latent_attention", tuple(constants.items()), use["warps"], use["stages"], recipe, 255, reads_tiles=False
    )
    arguments = output, q, _for_triton(latents), table, spans, length, heads, scale
    return TritonLaunch(kernel, (tokens * -(-heads // use["rows"]), splits or 1), arguments)


def merge(output: torch.Tensor, length: torch.Tensor, partials: torch.Tensor) -> RawLaunch:
    """Return the launch that merges the splits of `latent`."""
    (tokens, heads, size), splits = output.shape, partials.shape[2]
    return across(RawKernel("attention_merge"), tokens * heads, size, output, partials, length, heads, splits, size)


def _padded(columns: int) -> int:
    """Return the width of a Triton tile that holds so many columns."""
    return max(16, 1 << (columns - 1).bit_length())


def _kind_of(cache: torch.Tensor) -> int:
    return {torch.uint8: _QUANTIZED, torch.float16: _FLOAT16}.get(cache.dtype, _OTHER_FLOAT)


def _for_triton(operand: torch.Tensor) -> torch.Tensor:
    """Return an operand with any bfloat16 as integers, which Triton's interpreter would otherwise convert wrongly."""
    return operand.view(torch.int16) if operand.dtype == torch.bfloat16 else operand
