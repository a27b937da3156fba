"""From a call to the launch of a CUDA kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from gpullm.backends import lowering
from gpullm.backends.protocol import Call, Operand
from gpullm.graph.ops.elementwise import ELEMENTWISE
from gpullm.graph.ops.indexing import row_addressing
from gpullm.graph.ops.sampling import MOST_ADJUSTMENTS
from gpullm.quant import FLOAT_TYPES, FORMATS
from gpullm.quant.encodings import ENCODINGS
from kernels_cuda import attention, encoding, layout, linear, matrix, printing, rows, values
from kernels_cuda.device import Device
from kernels_cuda.launches import Launch

_ELEMENTS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}

# These take the output, the length, the inputs and the options, just as the node has them.
_PLAIN: dict[str, Callable[..., Launch]] = {
    **{op: partial(rows.normalize, op) for op in lowering.NORMS},
    "soft_max": rows.soft_max,
    "sum_rows": partial(rows.reduce, False),
    "max_rows": partial(rows.reduce, True),
    "sort": rows.sort,
    "pick": partial(rows.pick, most_adjustments=MOST_ADJUSTMENTS),
    "get_rows": matrix.get_rows,
    "quantize": matrix.quantize,
    "stage_halves": matrix.stage_halves,
    "route": matrix.route,
    "batched_product": linear.batched_product,
    "solve_tri": linear.solve_tri,
    "rope_table": rows.rope_table,
    "rotate": rows.rotate,
    "attention_merge": attention.merge,
}


class Launchers:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._tables: dict[str, torch.Tensor] = {}
        self._by_op: dict[str, Callable[[Call], Launch]] = {
            **dict.fromkeys(_PLAIN, _plain),
            **dict.fromkeys(ELEMENTWISE, _elementwise),
            **dict.fromkeys(lowering.MATRIX_PRODUCTS, self._product),
            **dict.fromkeys(("flash_attn_ext", "attention_splits"), self._attention),
            **dict.fromkeys(("gather", "set_rows"), _indexed),
            "decode": _decode,
            "encode": lambda call: encoding.encode(ENCODINGS[call.output.tensor.dtype], *_operands(call)),
        }

    def __contains__(self, op: str) -> bool:
        return op in self._by_op

    def launch(self, call: Call) -> Launch:
        return self._by_op[call.output.tensor.op](call)

    def close(self) -> None:
        self._tables.clear()
        self._by_op.clear()

    def _product(self, call: Call) -> Launch:
        output, length, weights, x, *last = _operands(call)
        is_routed = call.output.tensor.op == "mul_mat_id"
        if x.dtype != torch.float16:
            named = dict(zip(["ids" if is_routed else "residual"], last, strict=False))
            return matrix.mat_vec(output, length, weights, x, **named)
        named = dict(zip(["route" if is_routed else "residual"], last, strict=False))
        return matrix.mmq(self._device.chip, self._table_of(weights.recipe), output, length, weights, x, **named)

    def _attention(self, call: Call) -> Launch:
        node, operands, dtype = call.output.tensor, _operands(call), call.inputs[1].tensor.dtype
        extras = dict(zip(node.options["extras"], operands[7:], strict=True))
        scoring = attention.Scoring(node.options["scale"], node.options["softcap"], **extras)
        recipe = None if dtype in FLOAT_TYPES else FORMATS[dtype].recipe
        if node.op == "attention_splits":
            return attention.splits(recipe, scoring, *operands[:7])
        return attention.many_tokens(self._device.chip, recipe, scoring, *operands[:7])

    def _table_of(self, recipe: layout.Recipe) -> torch.Tensor:
        """Triton has no constant arrays, so the table that a format gathers from is uploaded, once."""
        if recipe.name not in self._tables:
            entries = np.array([*printing.gathered_table(recipe), 0], np.uint32)  # never empty
            self._tables[recipe.name] = self._device.allocate(entries.nbytes)
            with self._device.writing(self._tables[recipe.name]) as host:
                host[:] = entries.view(np.uint8)
        return self._tables[recipe.name].view(torch.int32)


def _plain(call: Call) -> Launch:
    return _PLAIN[call.output.tensor.op](*_operands(call), **call.output.tensor.options)


def _decode(call: Call) -> Launch:
    return values.decode(FORMATS[call.inputs[0].tensor.dtype].recipe, *_operands(call))


def _elementwise(call: Call) -> Launch:
    node, operands = call.output.tensor, (call.output, call.inputs[0], call.inputs[-1])
    axes, sizes, strides = lowering.geometry(node.shape, [operand.tensor for operand in operands])
    # Integers are moved as the floats with the same bits.
    output, x, y = (
        part.memory.view(_ELEMENTS["F32" if node.dtype == "I32" else part.tensor.dtype]) for part in operands
    )
    first, second, *_ = *node.options.values(), 0.0, 0.0
    return values.elementwise(node.op, output, _length(call.output), x, y, axes, (sizes, *strides), (first, second))


def _indexed(call: Call) -> Launch:
    node, (source, indexes) = call.output.tensor, call.inputs[-2:]
    addressing = row_addressing(call.inputs[0].tensor, indexes.tensor, node.options["batch_axes"])
    tensors = _view(call.output), _length(indexes), _view(source), _view(indexes)
    return values.copy_rows(*tensors, addressing, scatters=node.op == "set_rows")


def _operands(call: Call) -> list[Any]:
    counted = call.inputs[0] if call.output.tensor.op == "route" else call.output
    return [_view(call.output), _length(counted), *map(_view, call.inputs)]


def _length(operand: Operand) -> torch.Tensor:
    return operand.length.view(torch.int32)


def _view(operand: Operand) -> Any:
    """A format that torch has no type for is its bytes."""
    tensor = operand.tensor
    if operand.is_tiled:
        return matrix.Matrix(operand.memory, FORMATS[tensor.dtype].recipe, *tensor.shape[-2:])
    return operand.memory.view(_ELEMENTS.get(tensor.dtype, torch.uint8)).view(*tensor.shape[:-1], -1)
