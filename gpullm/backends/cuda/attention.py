"""The CUDA lowering and launchers for attention, and for the fused RoPE and KV cache write before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpullm.backends import lowering
from gpullm.backends.cuda.operands import arguments_of, length_of, view_of
from gpullm.backends.cuda.shared_buffers import SharedBuffers
from gpullm.backends.multi_output import with_scratch
from gpullm.backends.protocol import Call, Operand
from gpullm.graph import Tensor, count_uses, rewrite
from gpullm.quant import FLOAT_TYPES, FORMATS
from gpullm.quant.encodings import ENCODINGS
from kernels_cuda import attention
from kernels_cuda.launches import Launch
from kernels_cuda.tuning import MAX_HEAD_SIZE, MAX_ROTATED_SIZE, Target

_MAX_TOKENS_IN_SPLITS = 4  # of one sequence. More share their keys well enough to fill the tensor cores' tiles.
_MAX_TOKENS_TO_STORE = 64  # in split-K attention, which compares each slot that it reads with those of all the tokens
_CACHES = "keys", "values"


def supports(node: Tensor) -> bool:
    """Return whether there is a kernel for heads of this size."""
    return node.width <= MAX_HEAD_SIZE and node.input("q").width - node.width <= MAX_ROTATED_SIZE


def lower(target: Target, node: Tensor) -> Tensor:
    """Return split-K attention for a decode batch or a few tokens, and otherwise the node itself.

    The two kernels round differently, so a deterministic target has flash attention take every step.
    """
    if target.deterministic or not _is_decode(node):
        return node
    if node.options["latent_size"]:
        splits = attention.latent_splits(target, *node.shape[:2])
        return lowering.attention_in_splits(node, splits) if splits > 1 else node
    partials = attention.partials_shape(target, *node.shape, kv_heads=node.input("keys").shape[1])
    return with_scratch(replace(node, op="attention_splits"), "F32", partials)


def lower_rope_and_store(node: Tensor) -> Tensor:
    """Return the node as `rotate_and_store`, which reads its angles from the table that all layers share."""
    rotation = lowering.rope_by_table(replace(node, inputs=node.inputs[:3]))
    options = {name: value for name, value in node.options.items() if name != "magnitude"}  # which is in the table
    return replace(node, op="rotate_and_store", inputs=(*rotation.inputs, *node.inputs[3:]), options=options)


def fuse(target: Target, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a lowered graph in which split-K attention does the work of the `rotate_and_store` before it."""
    uses = count_uses(outputs)

    def absorb(node: Tensor, original: Tensor) -> Tensor:
        if node.op != "attention_splits" or node.shape[0] > _MAX_TOKENS_TO_STORE or uses[original.input("q")] > 1:
            return node
        store = node.input("q")
        if store.op != "rotate_and_store" or store.inputs_named(*_CACHES) != node.inputs_named(*_CACHES):
            return node
        extras = {name: x for name, x in zip(store.input_names, store.inputs, strict=True) if name not in _CACHES}
        q, extras["angles"] = extras.pop("q"), extras.pop("table")
        options = {**node.options, **store.options, "extras": (*node.options["extras"], *extras)}
        return replace(node, inputs=(q, *node.inputs[1:], *extras.values()), options=options)

    return rewrite(outputs, absorb)


def rotate_and_store(target: Target, buffers: SharedBuffers, call: Call) -> Launch:
    """Return the launch that applies RoPE to Q and K, and writes K and V to the KV cache."""
    q, keys, values = (view_of(call.input(name)) for name in ("q", *_CACHES))
    new = _new_heads(call, call.input("table"))
    return attention.rotate_and_store(new, view_of(call.output), length_of(call.output), q, keys, values)


def launch(target: Target, buffers: SharedBuffers, call: Call) -> Launch:
    """Return the launch of split-K decode attention, of flash attention, or of latent attention."""
    node = call.output.tensor
    arguments = arguments_of(call._replace(inputs=call.inputs[: len(node.definition.inputs)]))
    scoring = attention.Scoring(node.options["scale"], node.options["softcap"], **_views(call, "sinks", "bias"))
    keys, values = (FORMATS[dtype].recipe if dtype else None for dtype in _block_formats(call))
    if latent_size := node.options["latent_size"]:
        del arguments[4]  # the values, which are the keys
        return attention.latent(target, keys, *arguments, scale=scoring.scale, latent_size=latent_size)
    if node.op == "attention_splits":
        new = _new_heads(call, call.input("angles")) if "angles" in node.input_names else None
        return attention.splits(target, (keys, values), scoring, new, buffers.zeros, *arguments)
    is_decode, row_length = _is_decode(node), node.options["row_length"]
    return attention.flash(target, (keys, values), scoring, *arguments, is_decode=is_decode, row_length=row_length)


def merge(target: Target, buffers: SharedBuffers, call: Call) -> Launch:
    """Return the launch that merges the splits of latent attention."""
    return attention.merge(*arguments_of(call))


def _is_decode(node: Tensor) -> bool:
    return node.shape[0] <= _MAX_TOKENS_IN_SPLITS or node.options["is_decode_batch"]


def _new_heads(call: Call, angles: Operand) -> attention.NewHeads:
    keys, values = (ENCODINGS[dtype] if dtype else None for dtype in _block_formats(call))
    options = call.output.tensor.options
    return attention.NewHeads(
        (keys, values),
        view_of(angles),
        **_views(call, "k", "v", "slots", "q_weight", "k_weight"),
        **{name: options[name] for name in ("neox", "norms", "epsilon") if name in options},
    )


def _block_formats(call: Call) -> list[str | None]:
    """Return the type of the keys and that of the values, with None for floats."""
    return [None if (dtype := call.input(name).tensor.dtype) in FLOAT_TYPES else dtype for name in _CACHES]


def _views(call: Call, *names: str) -> dict[str, Any]:
    """Return those of the named inputs that a call has."""
    return {name: view_of(call.input(name)) for name in names if name in call.output.tensor.input_names}
