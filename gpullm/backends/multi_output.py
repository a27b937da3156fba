"""Multi-output ops. The allocator sees one node of bytes, and each result is a dense `part` of that node."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpullm import quant
from gpullm.backends.buffers import ALIGNMENT, Buffer
from gpullm.backends.protocol import Operand
from gpullm.graph import Tensor


class Result(NamedTuple):
    """The type and shape of one result of a multi-output op, and its place in that op's memory."""

    dtype: str
    shape: tuple[int, ...]
    start: int = 0  # in the multi-output node's bytes

    def within(self, memory: Buffer) -> Buffer:
        """Return this result's slice of the multi-output node's memory."""
        return memory[self.start :][: quant.storage_bytes(self.dtype, self.shape)]


def multi_output(
    op: str, results: Sequence[Result], inputs: Sequence[Tensor], options: Mapping[str, Any], like: Tensor
) -> Tensor:
    """Return one node that holds several results, each aligned.

    All results have the leading axis of `like`. One that no part is made of is the kernel's scratch.
    """
    placed, end = [], 0
    for result in results:
        placed.append(result._replace(start=-(-end // ALIGNMENT) * ALIGNMENT))
        end = placed[-1].start + quant.storage_bytes(result.dtype, result.shape)
    shape = like.shape[0], -(-end // like.shape[0])
    return Tensor(op, "I8", shape, tuple(inputs), {**options, "results": tuple(placed)}, like.length)


def part(node: Tensor, index: int) -> Tensor:
    """Return one result of a multi-output node. Unlike a view, it has dense memory of its own to show to any kernel."""
    result = node.options["results"][index]
    return Tensor("part", result.dtype, result.shape, (node,), {"result": result}, node.length)


def with_scratch(node: Tensor, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Return the same node, whose kernel also gets scratch memory of this type and shape."""
    results = Result(node.dtype, node.shape), Result(dtype, shape)
    return part(multi_output(node.op, results, node.inputs, node.options, node), 0)


def results_of(output: Operand) -> list[Operand]:
    """Return the operands that a kernel writes: each result of a multi-output op, or else the output itself."""
    if "results" not in output.tensor.options:
        return [output]
    results = enumerate(output.tensor.options["results"])
    return [Operand(part(output.tensor, at), result.within(output.memory), output.length) for at, result in results]


def memory_of(tensor: Tensor, owners_memory: Buffer) -> Buffer:
    """Return the memory that a tensor's layout counts from: its owner's, or one result's of a multi-output op."""
    while tensor.is_alias and tensor.op != "part":
        tensor = tensor.inputs[0]
    return tensor.options["result"].within(owners_memory) if tensor.op == "part" else owners_memory
