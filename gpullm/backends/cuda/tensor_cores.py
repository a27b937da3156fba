"""The CUDA lowering and launcher for matmuls of several tokens, which run on the tensor cores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gpullm.backends import lowering
from gpullm.backends.cuda.operands import length_of, outputs_of, view_of
from gpullm.backends.multi_output import with_scratch
from gpullm.backends.protocol import Call
from gpullm.graph import Tensor
from gpullm.quant import FORMATS
from kernels_cuda import layout, tensor_cores, tuning
from kernels_cuda.device import Device
from kernels_cuda.launches import Launch


def lower(chip: int, node: Tensor) -> Tensor:
    """Return a matmul on float16 activations, with its route, its split-K scratch or its dequantized matrix."""
    weights = node.input("matrix")
    recipe = FORMATS[weights.dtype].recipe
    width = tensor_cores.halves_width(weights.width)
    node = lowering.with_staged_activations(node, "stage_halves", "F16", width, wgmma=tensor_cores.has_wgmma(chip))
    if node.definition.is_expert_matmul:
        return lowering.with_route(node, tensor_cores.route_shape(chip, recipe, node.rows, weights.shape[0]))
    tokens, rows = node.shape
    if tokens <= tuning.MAX_TOKENS_IN_A_SMALL_BATCH:
        splits = tensor_cores.split_count(chip, recipe, tokens, *weights.shape)
        return with_scratch(node, "F32", (tokens, splits, rows)) if splits > 1 else node
    if shape := tensor_cores.expanded_shape(chip, recipe, *weights.shape):
        # As half of a matmul, it gets the matrix in tiles, and takes no memory until the activations are ready.
        expanded = Tensor("mul_mat", "F16", shape, node.inputs_named("matrix", "x"))
        return replace(node, inputs=(expanded, *node.inputs[1:]), options={"expanded": weights.dtype})
    return node


class TensorCoreMatmuls:
    """The launcher of tensor-core matmuls, which owns their lookup tables and split-K counters."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._uploads: dict[str | int, torch.Tensor] = {}

    def launch(self, call: Call) -> Launch:
        """Return the launch of the kernel that `lower` chose for this call."""
        (output, *scratch), length = outputs_of(call), length_of(call.output)
        weights, x, *last = map(view_of, call.inputs)
        chip, node = self._device.chip, call.output.tensor
        if dtype := node.options.get("expanded"):
            return tensor_cores.gemm(chip, FORMATS[dtype].recipe, output, length, weights, x, *last)
        table = self._table_of(weights.recipe)
        if node.dtype == "F16":
            return tensor_cores.expand(chip, table, output, weights)
        if node.definition.is_expert_matmul:
            return tensor_cores.mmq(chip, table, output, length, weights, x, *last[1:], route=last[0])
        if len(output) > tuning.MAX_TOKENS_IN_A_SMALL_BATCH:
            return tensor_cores.mmq(chip, table, output, length, weights, x, *last)
        partials = scratch[0] if scratch else None
        return tensor_cores.small_batch(chip, table, self._zeros, output, partials, length, weights, x, *last)

    def close(self) -> None:
        self._uploads.clear()

    def _table_of(self, recipe: layout.Recipe) -> torch.Tensor:
        """Return a format's lookup table in device memory, since Triton has no constant arrays."""
        return self._uploaded(recipe.name, tensor_cores.lookup_table(recipe))

    def _zeros(self, count: int) -> torch.Tensor:
        return self._uploaded(count, [0] * count)

    def _uploaded(self, key: str | int, words: Sequence[int]) -> torch.Tensor:
        if key not in self._uploads:
            self._uploads[key] = self._device.allocate(4 * len(words))
            with self._device.writing(self._uploads[key]) as host:
                host.view(np.uint32)[:] = words
        return self._uploads[key].view(torch.int32)
