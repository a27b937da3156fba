"""The buffer bindings of a Program: where each of its tensors lies on one device."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpullm import quant
from gpullm.backends import ALIGNMENT, Backend, Buffer, Call, Operand
from gpullm.backends.multi_output import memory_of
from gpullm.graph import Tensor, ordered
from gpullm.graph.ops.assembly import pieces
from gpullm.runtime.allocator import Lifetime, allocate, pack
from gpullm.runtime.fusion import fuse, lower
from gpullm.runtime.persistent_buffers import PersistentBuffers, allocate_together, persistent_leaf_of


class BufferBindings:
    """The memory of each tensor of one Program on one device.

    `timeline` is all that happens on the device, in order: leaves, kernels, sends and receives.
    """

    def __init__(self, backend: Backend, timeline: Sequence[Tensor], persistent_buffers: PersistentBuffers) -> None:
        self._backend, self._persistent, self.memory = backend, persistent_buffers, backend.buffer_type.memory
        # The inputs lie side by side, so that a step uploads them in one piece. The largest are last, since only the
        # last one's unused capacity can be left out.
        inputs = sorted((node for node in timeline if node.op == "input"), key=lambda x: (x.is_late_input, x.nbytes))
        input_offsets, input_bytes = pack([node.nbytes for node in inputs], ALIGNMENT)
        self._input_offsets = dict(zip(inputs, input_offsets, strict=True))
        # Kernels always read a length from memory, so tensors that are always full get one too.
        full_lengths = list({node.shape[0] for node in timeline if node.length is None})
        self._inputs, lengths = allocate_together(backend.buffer_type, [input_bytes, ALIGNMENT * len(full_lengths)])
        with self.memory.writing(lengths) as host:
            host.view(np.int32)[:: ALIGNMENT // 4] = full_lengths
        self._lengths = {length: lengths[ALIGNMENT * at :][:4] for at, length in enumerate(full_lengths)}

        arena_offsets, self.arena_bytes = plan_arena(timeline)
        arena = persistent_buffers.arena(backend.buffer_type, self.arena_bytes)
        self._buffers = {node: self._inputs[at : at + node.nbytes] for node, at in self._input_offsets.items()}
        self._buffers |= {node: arena[at : at + node.nbytes] for node, at in arena_offsets.items()}
        self._sources = {node: self._operand(node, 0).memory for node in timeline if node.op in ("send", "all_reduce")}

    def calls(self, node: Tensor) -> list[Call]:
        """Return a node's kernel calls with their memory: one, or for a `paste` one for each part."""
        inputs = tuple(self._operand(node, position) for position in range(len(node.inputs)))
        memory = inputs[0].memory if node.is_alias else self._buffers[node]
        if node.op == "paste":
            parts = zip(pieces(node), inputs, strict=True)
            return [Call(Operand(piece, memory, self._length(piece)), (part,)) for piece, part in parts]
        return [Call(Operand(node, memory, self._length(node)), inputs)]

    def upload(self, inputs: Mapping[Tensor, np.ndarray]) -> None:
        """Upload those of the inputs that this device reads: the early ones, the late ones, or all."""
        parts = [(at, inputs[x].reshape(-1).view(np.uint8)) for x, at in self._input_offsets.items() if x in inputs]
        if parts := [(at, data) for at, data in parts if data.size]:
            start, stop = parts[0][0], parts[-1][0] + parts[-1][1].size
            with self.memory.writing(self._inputs[start:stop]) as host:
                for at, data in parts:
                    host[at - start :][: data.size] = data

    def source(self, node: Tensor, shape: tuple[int, ...]) -> Buffer:
        """Return what a send or an all-reduce reads, for as many entries as `shape` has."""
        return self._sources[node][: quant.storage_bytes(node.dtype, shape)]

    def target(self, node: Tensor, shape: tuple[int, ...]) -> Buffer:
        """Return what a receive or an all-reduce writes."""
        return self._buffers[node][: quant.storage_bytes(node.dtype, shape)]

    def _operand(self, node: Tensor, position: int) -> Operand:
        tensor, key = node.inputs[position], persistent_leaf_of(node, position, self._backend)
        if key is None:
            return Operand(tensor, memory_of(tensor, self._buffers[tensor.owner]), self._length(tensor))
        return Operand(tensor, self._persistent[key], self._length(tensor), self._persistent.is_tiled(key))

    def _length(self, tensor: Tensor) -> Buffer:
        return self._buffers[tensor.length] if tensor.length else self._lengths[tensor.shape[0]]


def entries_in_use(tensor: Tensor, inputs: Mapping[Tensor, np.ndarray]) -> int:
    """Return how many of a tensor's leading entries are in use in a step with these inputs."""
    return int(inputs[tensor.length][0]) if tensor.length else tensor.shape[0]


def plan_arena(timeline: Sequence[Tensor]) -> tuple[dict[Tensor, int], int]:
    """Return the offset of each tensor that a kernel or another device writes, and the arena's size."""
    last_use = {source.owner: time for time, node in enumerate(timeline) if node.is_computed for source in node.inputs}
    indexes: dict[Tensor, int] = {}
    lifetimes: list[Lifetime] = []
    for time, node in enumerate(timeline):
        if node.op == "receive" or (node.is_computed and not node.is_alias and node.op != "send"):
            others, in_place = list(node.inputs), node.definition.in_place
            spare = others.pop(node.input_names.index(in_place)) if in_place else None
            is_alike = spare and not spare.view and (spare.owner.dtype, spare.size) == (node.dtype, node.size)
            is_free = spare and is_alike and all(other.owner is not spare.owner for other in others)
            indexes[node] = len(lifetimes)
            overwrites = indexes.get(spare.owner) if spare and is_free else None
            lifetimes.append(Lifetime(node.nbytes, time, last_use.get(node, time), overwrites))
    offsets, size = allocate(lifetimes, ALIGNMENT)
    return dict(zip(indexes, offsets, strict=True)), size


def working_bytes(output: Tensor, backend: Backend) -> tuple[int, int]:
    """Return the size of the arena that a graph would need on this back end alone: without the output, and with it."""
    (end,) = lower(fuse([Tensor("send", output.dtype, output.shape, (output,))], backend.supports), backend)
    offsets, size = plan_arena(ordered([end]))
    result = offsets.get(end.inputs[0].owner), output.nbytes
    return max((at + node.nbytes for node, at in offsets.items() if (at, node.nbytes) != result), default=0), size
