"""Kernels with several results. The allocator sees one node, a bundle, and each result is a dense part of that."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpullm import quant
from gpullm.backends.buffers import ALIGNMENT, Buffer
from gpullm.backends.protocol import Operand
from gpullm.graph import Tensor


class Result(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int = 0  # in its bundle's bytes

    def within(self, memory: Buffer) -> Buffer:
        return memory[self.start :][: quant.storage_bytes(self.dtype, self.shape)]


def bundle(
    op: str, results: Sequence[Result], inputs: Sequence[Tensor], options: Mapping[str, Any], like: Tensor
) -> Tensor:
    """All results have the leading axis of `like`. One that no part is made of is the kernel's scratch."""
    placed, end = [], 0
    for result in results:
        placed.append(result._replace(start=-(-end // ALIGNMENT) * ALIGNMENT))
        end = placed[-1].start + quant.storage_bytes(result.dtype, result.shape)
    shape = like.shape[0], -(-end // like.shape[0])
    return Tensor(op, "I8", shape, tuple(inputs), {**options, "results": tuple(placed)}, like.length)


def part(bundled: Tensor, index: int) -> Tensor:
    result = bundled.options["results"][index]
    return Tensor("part", result.dtype, result.shape, (bundled,), {"result": result}, bundled.length)


def with_scratch(node: Tensor, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """The same node, whose kernel also gets memory to work in."""
    results = Result(node.dtype, node.shape), Result(dtype, shape)
    return part(bundle(node.op, results, node.inputs, node.options, node), 0)


def results_of(output: Operand) -> list[Operand]:
    """What a kernel writes, whether that is a bundle or not."""
    if "results" not in output.tensor.options:
        return [output]
    results = enumerate(output.tensor.options["results"])
    return [Operand(part(output.tensor, at), result.within(output.memory), output.length) for at, result in results]


def memory_of(tensor: Tensor, owners_memory: Buffer) -> Buffer:
    """What a tensor's layout counts from: all of its owner's memory, or of a bundle just its own result."""
    while tensor.is_alias and tensor.op != "part":
        tensor = tensor.inputs[0]
    return tensor.options["result"].within(owners_memory) if tensor.op == "part" else owners_memory
