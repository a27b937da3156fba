"""Matrix products of several tokens, which run on the tensor cores."""

import numpy as np
import torch

from gpullm.backends import lowering
from gpullm.backends.cuda.operands import arguments_of
from gpullm.backends.protocol import Call
from gpullm.graph import Tensor
from kernels_cuda import layout, tensor_cores
from kernels_cuda.device import Device
from kernels_cuda.launches import Launch


def lower(chip: int, node: Tensor) -> Tensor:
    weights = node.inputs[0]
    width = tensor_cores.halves_width(weights.width)
    node = lowering.with_staged_activations(node, "stage_halves", "F16", width, wgmma=tensor_cores.has_wgmma(chip))
    if node.op != "mul_mat_id":
        return node
    return lowering.with_route(node, tensor_cores.route_shape(node.rows, weights.shape[0]))


class TensorCoreProducts:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._tables: dict[str, torch.Tensor] = {}

    def launch(self, call: Call) -> Launch:
        output, length, weights, x, *last = arguments_of(call)
        named = dict(zip(["route" if call.output.tensor.op == "mul_mat_id" else "residual"], last, strict=False))
        return tensor_cores.mmq(self._device.chip, self._table_of(weights.recipe), output, length, weights, x, **named)

    def close(self) -> None:
        self._tables.clear()

    def _table_of(self, recipe: layout.Recipe) -> torch.Tensor:
        """Triton has no constant arrays, so a format's table is uploaded, once."""
        if recipe.name not in self._tables:
            entries = np.array(tensor_cores.lookup_table(recipe), np.uint32)
            self._tables[recipe.name] = self._device.allocate(entries.nbytes)
            with self._device.writing(self._tables[recipe.name]) as host:
                host[:] = entries.view(np.uint8)
        return self._tables[recipe.name].view(torch.int32)
