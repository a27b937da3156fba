"""The CUDA lowering and launchers for attention, and for the fused RoPE and KV cache write before it."""

from dataclasses import replace

import torch

from gpullm.backends import lowering
from gpullm.backends.cuda.operands import arguments_of
from gpullm.backends.multi_output import with_scratch
from gpullm.backends.protocol import Call
from gpullm.graph import Tensor
from gpullm.quant import FLOAT_TYPES, FORMATS
from gpullm.quant.encodings import ENCODINGS
from kernels_cuda import attention
from kernels_cuda.device import Device
from kernels_cuda.launches import Launch

_MAX_TOKENS_IN_SPLITS = 4  # of one sequence. More share their keys well enough to fill the tensor cores' tiles.


def lower(chip: int, node: Tensor) -> Tensor:
    """Return split-K attention for a decode batch or a few tokens, and otherwise the node itself."""
    if node.shape[0] > _MAX_TOKENS_IN_SPLITS and not node.options["is_decode_batch"]:
        return node
    partials = attention.partials_shape(chip, *node.shape, kv_heads=node.input("keys").shape[1])
    return with_scratch(replace(node, op="attention_splits"), "F32", partials)


def lower_rope_and_store(node: Tensor) -> Tensor:
    """Return the node as `rotate_and_store`, which reads its angles from the table that all layers share."""
    rotation = lowering.rope_by_table(replace(node, inputs=node.inputs[:3]))
    options = {name: value for name, value in node.options.items() if name != "magnitude"}  # which is in the table
    return replace(node, op="rotate_and_store", inputs=(*rotation.inputs, *node.inputs[3:]), options=options)


def rotate_and_store(call: Call) -> Launch:
    """Return the launch that applies RoPE to Q and K, and writes K and V to the KV cache."""
    dtype = call.input("keys").tensor.dtype
    encoding = None if dtype in FLOAT_TYPES else ENCODINGS[dtype]
    return attention.rotate_and_store(encoding, *arguments_of(call), **call.output.tensor.options)


class Attention:
    """The launcher of both attention kernels, which owns the arrival counters of split-K."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._counters: dict[int, torch.Tensor] = {}

    def launch(self, call: Call) -> Launch:
        """Return the launch of split-K decode attention, or of flash attention for a prefill."""
        node, arguments, dtype = call.output.tensor, arguments_of(call), call.input("keys").tensor.dtype
        required = len(arguments) - len(node.options["extras"])
        extras = dict(zip(node.options["extras"], arguments[required:], strict=True))
        scoring = attention.Scoring(node.options["scale"], node.options["softcap"], **extras)
        recipe = None if dtype in FLOAT_TYPES else FORMATS[dtype].recipe
        if node.op == "attention_splits":
            return attention.splits(self._device.chip, recipe, scoring, self._zeros, *arguments[:required])
        return attention.many_tokens(self._device.chip, recipe, scoring, *arguments[:required])

    def close(self) -> None:
        self._counters.clear()

    def _zeros(self, count: int) -> torch.Tensor:
        """Return counters that every kernel leaves at zero again.

        Kernels run one after another, so they can share them.
        """
        if count not in self._counters:
            self._counters[count] = self._device.allocate(4 * count)
            with self._device.writing(self._counters[count]) as host:
                host[:] = 0
        return self._counters[count].view(torch.int32)
