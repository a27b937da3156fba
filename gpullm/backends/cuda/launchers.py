"""The table of CUDA launchers, which turn a call into the launch of a kernel."""

from collections.abc import Callable
from functools import partial

from gpullm.backends import lowering
from gpullm.backends.cuda import attention, mat_vec
from gpullm.backends.cuda.operands import ELEMENTS, arguments_of, length_of, view_of
from gpullm.backends.cuda.tensor_cores import TensorCoreMatmuls
from gpullm.backends.fused import FusedElementwise
from gpullm.backends.protocol import Call
from gpullm.graph.definitions import ops_where
from gpullm.graph.ops.indexing import row_addressing
from gpullm.graph.ops.sampling import MAX_ADJUSTMENTS
from gpullm.quant import FORMATS
from gpullm.quant.encodings import ENCODINGS
from kernels_cuda import elementwise, encoding, matrix, recurrence, rows, tensor_cores
from kernels_cuda.device import Device
from kernels_cuda.launches import Launch

# These take the output, the length, the inputs and the options, just as the node has them.
_PLAIN: dict[str, Callable[..., Launch]] = {
    "mix_experts": rows.mix_experts,
    "mix_experts_add": rows.mix_experts,
    "soft_max": rows.soft_max,
    "sum_rows": partial(rows.reduce, False),
    "max_rows": partial(rows.reduce, True),
    "sort": rows.sort,
    "get_rows": matrix.get_rows,
    "stage_halves": tensor_cores.stage_halves,
    "route": tensor_cores.route,
    "batched_product": matrix.batched_product,
    "solve_tri": matrix.solve_tri,
    "rope_table": rows.rope_table,
    "rotate": rows.rotate,
}


class Launchers:
    """The launcher of each op on one GPU, and the small device buffers that launches share."""

    def __init__(self, device: Device) -> None:
        self._attention = attention.Attention(device)
        self._tensor_cores = TensorCoreMatmuls(device)
        self._by_op: dict[str, Callable[[Call], Launch]] = {
            **dict.fromkeys(_PLAIN, _plain),
            **dict.fromkeys(ops_where(lambda op: op.is_elementwise or op.is_norm), _fused_elementwise),
            "formula": _fused_elementwise,
            **dict.fromkeys(ops_where(lambda op: op.is_matmul), self._tensor_cores.launch),
            "products": partial(mat_vec.launch, device.chip),
            **dict.fromkeys(ops_where(lambda op: op.is_attention), self._attention.launch),
            "rotate_and_store": attention.rotate_and_store,
            **dict.fromkeys(("gather", "set_rows", "saved_states"), _indexed),
            **dict.fromkeys(ops_where(lambda op: op.is_recurrent), _recurrent),
            "sample": _sample,
            "decode": _decode,
            "encode": lambda call: encoding.encode(ENCODINGS[call.output.tensor.dtype], *arguments_of(call)),
        }

    def __contains__(self, op: str) -> bool:
        return op in self._by_op

    def launch(self, call: Call) -> Launch:
        return self._by_op[call.output.tensor.op](call)

    def close(self) -> None:
        self._attention.close()
        self._tensor_cores.close()
        self._by_op.clear()


def _plain(call: Call) -> Launch:
    return _PLAIN[call.output.tensor.op](*arguments_of(call), **call.output.tensor.options)


def _sample(call: Call) -> Launch:
    return rows.sample(MAX_ADJUSTMENTS, *arguments_of(call))


def _recurrent(call: Call) -> Launch:
    *inputs, states, runs, saves = map(view_of, call.inputs)
    walk = states, runs, saves, length_of(call.input("runs"))
    return recurrence.launch(call.output.tensor.op, view_of(call.output), walk, inputs)


def _decode(call: Call) -> Launch:
    return rows.decode(FORMATS[call.input("x").tensor.dtype].recipe, *arguments_of(call))


def _fused_elementwise(call: Call) -> Launch:
    node, parts = call.output.tensor, (call.output, *call.inputs)
    axes, sizes, strides = lowering.geometry(node.shape, [part.tensor for part in parts])
    # Integers are moved as the floats with the same bits.
    arrays = (part.memory.view(ELEMENTS["F32" if node.dtype == "I32" else part.tensor.dtype]) for part in parts)
    output, *operands = map(elementwise.Strided, arrays, strides)
    return elementwise.launch(
        FusedElementwise.of(node).steps, output, operands, length_of(call.output), axes, sizes, node.width
    )


def _indexed(call: Call) -> Launch:
    node, (source, indexes) = call.output.tensor, call.inputs[-2:]
    addressing = row_addressing(call.inputs[0].tensor, indexes.tensor, node.options.get("batch_axes", 0))
    tensors = view_of(call.output), length_of(indexes), view_of(source), view_of(indexes)
    return rows.copy_rows(*tensors, addressing, scatters=node.op == "set_rows")
