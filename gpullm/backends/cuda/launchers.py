"""The table of CUDA launchers, which turn a call into the launch of a kernel."""

from collections.abc import Callable
from functools import partial

from gpullm.backends import lowering
from gpullm.backends.cuda import attention, float16, matmul, recurrence, sampling
from gpullm.backends.cuda.operands import ELEMENTS, arguments_of, length_of, view_of
from gpullm.backends.cuda.shared_buffers import SharedBuffers
from gpullm.backends.fused import FusedElementwise
from gpullm.backends.protocol import Call
from gpullm.graph.definitions import ops_where
from gpullm.graph.ops.indexing import row_addressing
from gpullm.quant import FORMATS
from gpullm.quant.encodings import ENCODINGS
from kernels_cuda import elementwise, encoding, matrix, routing, rows, sparse
from kernels_cuda.launches import Launch
from kernels_cuda.tuning import Target

# These take the output, the length, the inputs and the options, just as the node has them.
_PLAIN: dict[str, Callable[..., Launch]] = {
    "select_experts": routing.select_experts,
    "mix_experts": routing.mix_experts,
    "mix_experts_add": routing.mix_experts,
    "soft_max": rows.soft_max,
    "sum_rows": partial(rows.reduce, False),
    "max_rows": partial(rows.reduce, True),
    "hadamard": rows.hadamard,
    "relative_bias": rows.relative_bias,
    "depth_attention": rows.depth_attention,
    "sort": rows.sort,
    "get_rows": matrix.get_rows,
    "route": routing.route,
    "merge_experts": routing.merge_experts,
    "mix_streams": rows.mix_streams,
    "add_to_streams": rows.add_to_streams,
    "score_blocks": sparse.score_blocks,
    "select_blocks": sparse.select_blocks,
    "hash_ngrams": sparse.hash_ngrams,
    "batched_product": matrix.batched_product,
    "solve_tri": matrix.solve_tri,
    "rope_table": rows.rope_table,
    "rotate": rows.rotate,
}


def has_launcher(op: str) -> bool:
    """Return whether some kernel runs this op as it is."""
    return op in _TUNED or op in _FIXED


def launch(target: Target, buffers: SharedBuffers, call: Call) -> Launch:
    """Return the launch for a node of a lowered graph."""
    op = call.output.tensor.op
    return _TUNED[op](target, buffers, call) if op in _TUNED else _FIXED[op](call)


def _plain(call: Call) -> Launch:
    return _PLAIN[call.output.tensor.op](*arguments_of(call), **call.output.tensor.options)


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


# The ops whose launch depends on the card, or needs shared buffers.
_TUNED: dict[str, Callable[[Target, SharedBuffers, Call], Launch]] = {
    **dict.fromkeys([*ops_where(lambda op: op.is_matmul), "products", "quantize"], matmul.launch),
    "stage_halves": float16.launch,
    **dict.fromkeys(ops_where(lambda op: op.is_attention), attention.launch),
    "rotate_and_store": attention.rotate_and_store,
    "attention_merge": attention.merge,
    **dict.fromkeys(ops_where(lambda op: op.is_recurrent), recurrence.launch),
    **dict.fromkeys(("strip_peaks", "sample"), sampling.launch),
}
_FIXED: dict[str, Callable[[Call], Launch]] = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys([*ops_where(lambda op: op.is_elementwise or op.is_norm), "formula"], _fused_elementwise),
    **dict.fromkeys(("gather", "set_rows", "saved_states"), _indexed),
    "decode": _decode,
    "encode": lambda call: encoding.encode(ENCODINGS[call.output.tensor.dtype], *arguments_of(call)),
}
