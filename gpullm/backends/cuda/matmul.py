"""The choice between the CUDA back end's methods for a matmul, each of which has a module of its own."""

from collections.abc import Sequence

from gpullm.backends import fused, lowering
from gpullm.backends.cuda import float16, int8, mat_vec
from gpullm.backends.cuda.operands import arguments_of
from gpullm.backends.cuda.shared_buffers import SharedBuffers
from gpullm.backends.protocol import Call
from gpullm.graph import Tensor
from gpullm.quant import block_values
from kernels_cuda import int8_matmul, tuning
from kernels_cuda.launches import Launch, LaunchError
from kernels_cuda.tuning import Target


def supports(target: Target, node: Tensor) -> bool:
    """Return whether there is a kernel for a matmul, or one kernel for several that would be fused."""
    if node.op != "products":
        *experts, rows, _ = node.input("matrix").shape
        return rows <= tuning.MAX_ROWS and all(count <= tuning.MAX_EXPERTS for count in experts)
    matrices = node.inputs[: node.options["matrices"]]
    methods = {_method_of(target, node, matrix) for matrix in matrices}
    # The warps of an int8 block run one format's code, and both sides of a gate are in one block.
    is_mixed_gate = node.options["gate"] and len({matrix.dtype for matrix in matrices}) > 1
    return methods == {"mat_vec"} or (methods == {"int8"} and not is_mixed_gate)


def lower(target: Target, node: Tensor) -> Tensor:
    """Return a matmul, or several that were fused, as the nodes of its method."""
    node = lowering.heads_as_experts(node)
    method = _method_of(target, node, node.input("matrix"))
    if method not in ("mat_vec", "int8"):
        return float16.lower(target, node, method)
    matmuls = node if node.op == "products" else fused.matmuls([node])
    return int8.lower(matmuls) if method == "int8" else mat_vec.lower(matmuls)


def launch(target: Target, buffers: SharedBuffers, call: Call) -> Launch:
    """Return the launch of a node that `lower` made."""
    node = call.output.tensor
    if node.op == "quantize":
        return int8_matmul.quantize(*arguments_of(call))
    if node.op != "products":
        return float16.launch(target, buffers, call)
    return int8.launch(target, call) if node.options.get("method") == "int8" else mat_vec.launch(target, call)


def fuse(target: Target, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a lowered graph with its matmuls in their final form."""
    return int8.fuse(outputs)


def _method_of(target: Target, node: Tensor, matrix: Tensor) -> str:
    """Return the method by which a node multiplies one of its matrices."""
    is_coded, is_routed = block_values(matrix.dtype) > 1, "ids" in node.input_names
    if target.deterministic:  # one kernel for every bucket
        return "int8" if is_coded else "float16"
    if is_routed and lowering.streams_weights(node, 0):
        return "mat_vec"
    use = target.choose("matmul", format=matrix.dtype, tokens=node.shape[0], coded=is_coded, routed=is_routed)
    method = use["method"]
    if method == "int8" and not is_coded:
        raise LaunchError(f"{matrix.dtype} has no integer codes for the int8 matmul")
    return method
