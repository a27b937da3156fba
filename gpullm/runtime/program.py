"""A graph that was placed, fused, allocated and bound once, and is then only replayed."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpullm import quant
from gpullm.backends import ALIGNMENT, Buffer, Call, Operand
from gpullm.graph import Tensor, ordered
from gpullm.progress import Progress, no_progress
from gpullm.runtime.allocator import Lifetime, allocate, pack
from gpullm.runtime.fusion import to_kernels
from gpullm.runtime.placement import Placement, allocate_together

# The input that each op may overwrite: no kernel reads a value of it after writing the result in the same place.
_IN_PLACE = dict.fromkeys(("add", "mul", "swiglu", "rms_norm", "rms_norm_mul", "soft_max", "rotate"), 0)
_IN_PLACE["mul_mat_add"] = 2


class Program:
    """Runs one step with one upload, one native call and one download for each output. It allocates no tensor."""

    def __init__(self, outputs: Sequence[Tensor], placement: Placement, progress: Progress = no_progress) -> None:
        backend = placement.backend
        self._memory = backend.buffer_type.memory
        placement.check(outputs)
        self._outputs = to_kernels(outputs, backend)
        placement.place(self._outputs, progress)
        nodes = ordered(self._outputs)
        steps = [node for node in nodes if node.inputs and node.op != "reshape"]

        # The inputs lie side by side, so that a step uploads them in one piece.
        inputs = [node for node in nodes if node.op == "input"]
        input_offsets, input_bytes = pack([node.nbytes for node in inputs], ALIGNMENT)
        self._input_offsets = dict(zip(inputs, input_offsets, strict=True))
        arena_offsets, self.arena_bytes = _plan_arena(steps, self._outputs)
        # Kernels always read a length from memory, so tensors that are always full get one too.
        full_lengths = list({node.shape[0] for node in nodes if node.length is None})
        sizes = [input_bytes, self.arena_bytes, *(4 for _ in full_lengths)]
        self._inputs, arena, *length_buffers = allocate_together(backend.buffer_type, sizes)
        lengths = dict(zip(full_lengths, length_buffers, strict=True))
        for length, buffer in lengths.items():
            with self._memory.writing(buffer) as host:
                host.view(np.int32)[0] = length

        buffers = {node: self._inputs[at : at + node.nbytes] for node, at in self._input_offsets.items()}
        buffers |= {node: arena[at : at + node.nbytes] for node, at in arena_offsets.items()}

        def length_of(tensor: Tensor) -> Buffer:
            return buffers[tensor.length] if tensor.length else lengths[tensor.shape[0]]

        def operand(node: Tensor, position: int) -> Operand:
            tensor, (resident, buffer_type) = node.inputs[position], placement.find(node, position)
            memory = buffers[tensor.owner] if resident is None else resident
            return Operand(tensor, memory, length_of(tensor), is_tiled=buffer_type.pieces is not None)

        def result(node: Tensor) -> Operand:
            return Operand(node, operand(node, 0).memory if node.is_alias else buffers[node], length_of(node))

        self.calls = [Call(result(node), tuple(operand(node, at) for at in range(len(node.inputs)))) for node in steps]
        self._results = [result(output) for output in self._outputs]
        self._replay = backend.bind(self.calls, progress)

    def run(self, inputs: Mapping[Tensor, np.ndarray]) -> list[np.ndarray]:
        """Each input has its tensor's type, and only the entries in use. So have the outputs, with floats as F32."""
        with self._memory.writing(self._inputs) as host:
            for tensor, offset in self._input_offsets.items():
                data = inputs[tensor].reshape(-1).view(np.uint8)
                host[offset : offset + tensor.nbytes][: data.size] = data
        self._replay()
        return [self._read(result, inputs) for result in self._results]

    def _read(self, result: Operand, inputs: Mapping[Tensor, np.ndarray]) -> np.ndarray:
        tensor = result.tensor
        shape = (int(inputs[tensor.length][0]), *tensor.shape[1:]) if tensor.length else tensor.shape
        data = self._memory.read(result.memory[: quant.storage_bytes(tensor.dtype, shape)])
        if tensor.dtype in ("F32", "I32"):
            return data.view(np.float32 if tensor.dtype == "F32" else np.int32).reshape(shape)
        return quant.decode(data, tensor.dtype).reshape(shape)


def _plan_arena(steps: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[dict[Tensor, int], int]:
    last_use = {source.owner: time for time, node in enumerate(steps) for source in node.inputs}
    last_use |= {output.owner: len(steps) for output in outputs}
    indexes: dict[Tensor, int] = {}
    lifetimes: list[Lifetime] = []
    for time, node in enumerate(steps):
        if not node.is_alias:
            owners = [source.owner for source in node.inputs]
            spare = owners.pop(_IN_PLACE[node.op]) if node.op in _IN_PLACE else None
            overwrites = indexes.get(spare) if spare and spare not in owners else None
            indexes[node] = len(lifetimes)
            lifetimes.append(Lifetime(node.nbytes, time, last_use[node], overwrites))
    offsets, size = allocate(lifetimes, ALIGNMENT)
    return dict(zip(indexes, offsets, strict=True)), size
