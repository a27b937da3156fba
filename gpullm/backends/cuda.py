"""The CUDA back end: binds each node to a launch of `kernels_cuda`, and replays them as one captured graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from gpullm.backends import lowering
from gpullm.backends.buffers import BufferType
from gpullm.backends.protocol import Call, Operand
from gpullm.errors import DeviceError
from gpullm.graph import Tensor
from gpullm.progress import Progress, track
from gpullm.quant import FORMATS
from gpullm.storage import kernel_cache
from kernels_cuda import attention, layout, matrix, printing, rows, tuning
from kernels_cuda.device import Device, UnavailableError
from kernels_cuda.launches import Launch

_ELEMENTS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32, "I8": torch.uint8}


def open_device(index: int, simulated_devices: int) -> Device:
    try:
        if simulated_devices:
            from kernels_cuda.simulator import SimulatedGpu

            return SimulatedGpu(index, simulated_devices, kernel_cache("simulator"))
        from kernels_cuda.gpu import Gpu

        return Gpu(index, kernel_cache("cuda"))
    except UnavailableError as error:
        raise DeviceError(f"CUDA cannot be used: {error}") from error


class CudaBackend:
    def __init__(self, name: str, device: Device) -> None:
        self.name, self.device = name, device
        self.buffer_type = BufferType(name, device)
        self.matrix_buffer_type = BufferType(f"{name}-repacked", device, layout.pieces)
        self.captures = True  # without it, every step launches its kernels one by one
        self._tables: dict[str, torch.Tensor] = {}
        self._launchers: dict[str, Callable[..., Launch]] = {
            **{op: partial(rows.elementwise, op) for op in ("add", "mul", "swiglu")},
            "rms_norm": partial(rows.reduction, "rms_norm"),
            "rms_norm_mul": partial(rows.reduction, "rms_norm"),
            "soft_max": partial(rows.reduction, "soft_max"),
            "cpy": rows.copy,
            "set_rows": lambda output, length, target, *others: rows.copy(target, length, *others, scatters=True),
            "get_rows": _get_rows,
            "quantize": matrix.quantize,
            "stage_halves": matrix.stage_halves,
            "mul_mat": self._mul_mat,
            "mul_mat_add": self._mul_mat,
            "rope_table": rows.rope_table,
            "rotate": rows.rotate,
            "flash_attn_ext": partial(attention.many_tokens, device.chip),
            "attention_splits": attention.splits,
            "attention_merge": attention.merge,
        }

    def supports(self, node: Tensor) -> bool:
        return lowering.operands_are_supported(node) and self.lower(node).op in self._launchers

    def lower(self, node: Tensor) -> Tensor:
        is_few = node.shape[0] <= tuning.MOST_TOKENS_IN_MAT_VEC
        if node.op in lowering.MATRIX_PRODUCTS:
            recipe, columns = FORMATS[node.inputs[0].dtype].recipe, node.inputs[0].width
            if not is_few:
                width = matrix.halves_width(recipe, columns)
                return lowering.with_staged_activations(node, "stage_halves", "F16", width, slices=len(recipe.values))
            if recipe.codes:
                return lowering.with_staged_activations(node, "quantize", "I8", matrix.quantized_width(columns))
        if node.op == "flash_attn_ext" and is_few:
            return lowering.attention_in_splits(node, attention.split_count(key_heads=node.inputs[1].shape[1]))
        return lowering.rope_by_table(node) if node.op == "rope" else node

    def launch(self, call: Call) -> Launch:
        node, (output, inputs) = call.output.tensor, call
        length = (inputs[-1] if node.op == "set_rows" else output).length.view(torch.int32)
        return self._launchers[node.op](_view(output), length, *map(_view, inputs), **node.options)

    def bind(self, calls: Sequence[Call], progress: Progress) -> Callable[[], None]:
        launches = [self.launch(call) for call in calls]
        for launch in track(
            list({launch.kernel: launch for launch in launches}.values()), "Compiling kernels", progress
        ):
            self.device.prepare(launch)
        queues = [self.device.prepare(launch) for launch in launches]
        replay: Callable[[], None] | None = None

        def run() -> None:
            nonlocal replay
            if replay and self.captures:
                return replay()
            # The first step launches one by one. That loads each kernel, which cannot be done during capture.
            for queue in queues:
                queue()
            if self.captures:
                replay = self.device.capture(queues)

        return run

    def close(self) -> None:
        self._tables.clear()
        self.device.close()

    def _mul_mat(
        self,
        output: torch.Tensor,
        length: torch.Tensor,
        weights: matrix.Matrix,
        x: torch.Tensor,
        *residual: torch.Tensor,
    ) -> Launch:
        if x.dtype != torch.float16:
            return matrix.mat_vec(output, length, weights, x, *residual)
        return matrix.mmq(self.device.chip, output, length, weights, self._tables_of(weights.recipe), x, *residual)

    def _tables_of(self, recipe: layout.Recipe) -> torch.Tensor:
        """Triton has no constant arrays, so the tables that a format gathers from are uploaded, once."""
        if recipe.name not in self._tables:
            entries = np.concatenate([*printing.gathered_tables(recipe), [0]]).astype(np.uint32)  # never empty
            self._tables[recipe.name] = self.device.allocate(entries.nbytes)
            with self.device.writing(self._tables[recipe.name]) as host:
                host[:] = entries.view(np.uint8)
        return self._tables[recipe.name].view(torch.int32)


def _view(operand: Operand) -> Any:
    tensor = operand.tensor
    if operand.is_tiled:
        return matrix.Matrix(operand.memory, FORMATS[tensor.dtype].recipe, tensor.rows, tensor.width)
    return operand.memory.view(_ELEMENTS[tensor.dtype]).view(tensor.shape)


def _get_rows(output: torch.Tensor, length: torch.Tensor, source: Any, indexes: torch.Tensor) -> Launch:
    return (matrix.get_rows if isinstance(source, matrix.Matrix) else rows.copy)(output, length, source, indexes)
