"""The CPU back end: binds each node to a kernel of `kernels_cpu`, and runs them all on a thread team."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gpullm.backends import lowering
from gpullm.backends.buffers import HOST, BufferType
from gpullm.backends.protocol import Call, Operand
from gpullm.graph import Tensor
from gpullm.progress import Progress, track
from gpullm.quant import FORMATS
from gpullm.storage import kernel_cache
from kernels_cpu import sizes
from kernels_cpu.library import Library
from kernels_cpu.team import SCHEDULER_KERNELS, Launch, Team

# NumPy has no bfloat16, so the kernels take uint16 to mean that.
_ELEMENTS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "I32": np.int32}

# Chosen on a Zen 2 with 2 threads.
_ATTENTION_SPLITS = 8
_MOST_TOKENS_IN_SPLITS = 4
_VALUES_PER_TASK = 8192  # of a row kernel: about 2 µs, below which a task costs more to hand out than to run
_PRODUCTS_PER_TASK = 1 << 16
_TASKS_PER_THREAD = 8  # enough for the others to cover for a thread that falls behind


class CpuBackend:
    name = "cpu"
    buffer_type = HOST
    matrix_buffer_type = BufferType("cpu-repacked", HOST.memory, sizes.pieces)

    def __init__(self, threads: int) -> None:
        self._library = Library(kernel_cache("cpu"))
        self._team = Team(threads, self._library)

    def supports(self, node: Tensor) -> bool:
        return lowering.operands_are_supported(node) and self.lower(node).op in _LAUNCHES

    def lower(self, node: Tensor) -> Tensor:
        if node.op in lowering.MATRIX_PRODUCTS and FORMATS[node.inputs[0].dtype].recipe.codes:
            width = node.inputs[0].width // sizes.SLICE * sizes.RECORD_BYTES
            return lowering.with_staged_activations(node, "quantize", "I8", width)
        if node.op == "flash_attn_ext" and node.shape[0] <= _MOST_TOKENS_IN_SPLITS:
            return lowering.attention_in_splits(node, _ATTENTION_SPLITS)
        return lowering.rope_by_table(node) if node.op == "rope" else node

    def bind(self, calls: Sequence[Call], progress: Progress) -> Callable[[], None]:
        launches = [
            _LAUNCHES[output.tensor.op](self._team.threads, output, *inputs, **output.tensor.options)
            for output, inputs in calls
        ]
        kernels = dict.fromkeys([*SCHEDULER_KERNELS, *(launch.kernel for launch in launches)])
        for kernel in track(list(filter(self._library.needs_compiling, kernels)), "Compiling kernels", progress):
            self._library.address(kernel)
        return self._team.schedule(launches)

    def close(self) -> None:
        self._team.close()


def _tasks(threads: int, work: int, work_per_task: int = _VALUES_PER_TASK) -> int:
    """How many tasks to cut a call into. Each restarts its prefetching, so only large calls get several a thread."""
    small_tasks = work // work_per_task
    if small_tasks < threads:
        return max(1, small_tasks)
    return threads * max(1, min(small_tasks // (8 * threads), _TASKS_PER_THREAD))


def _array(operand: Operand) -> np.ndarray:
    return operand.memory.view(_ELEMENTS.get(operand.tensor.dtype, np.uint8))


def _length(operand: Operand) -> np.ndarray:
    return operand.length.view(np.int32)


def _size(operand: Operand) -> int:
    return math.prod(operand.tensor.shape)


def _row_layout(operand: Operand) -> tuple[np.ndarray, int, int]:
    """The entries in use, the rows in an entry, and the values in a row."""
    return _length(operand), math.prod(operand.tensor.shape[1:-1]), operand.tensor.width


def _repeating(other: Operand | None, stand_in: Operand) -> tuple[np.ndarray, int]:
    """A second operand and its number of rows. Zero rows mean that there is none, and that the pointer is not used."""
    return (_array(other), other.tensor.rows) if other else (_array(stand_in), 0)


def _elementwise(threads: int, output: Operand, x: Operand, other: Operand) -> Launch:
    arguments = _array(output), _array(x), *_repeating(other, x), *_row_layout(x)
    return Launch("rows.elementwise", arguments, _tasks(threads, _size(x)), (output.tensor.op,))


def _row_reduction(
    function: str, threads: int, output: Operand, x: Operand, other: Operand | None = None, **factor: float
) -> Launch:
    (number,) = factor.values()
    arguments = _array(output), _array(x), *_repeating(other, x), *_row_layout(x), number
    return Launch(function, arguments, _tasks(threads, _size(x)))


def _copy(indexed: str, threads: int, output: Operand, source: Operand, indexes: Operand | None = None) -> Launch:
    counted, width = indexes or source, math.prod(source.tensor.shape[1:])
    arguments = _array(output), _array(source), _array(indexes) if indexes else _length(source), _length(counted), width
    return Launch("rows.copy", arguments, _tasks(threads, counted.tensor.shape[0] * width), (indexed,))


def _set_rows(threads: int, output: Operand, target: Operand, rows: Operand, indexes: Operand) -> Launch:
    return _copy("output", threads, target, rows, indexes)


def _matrix_launch(kernel: str, matrix: Operand, arguments: tuple[np.ndarray | int, ...], tasks: int) -> Launch:
    dtype, columns = matrix.tensor.dtype, matrix.tensor.width
    module = "matrix_integer" if FORMATS[dtype].recipe.codes else "matrix_float"
    panel_bytes = columns * sizes.PANEL_BYTES_PER_COLUMN
    return Launch(f"{module}.{kernel}", (*arguments, columns), tasks, (FORMATS[dtype].recipe,), panel_bytes)


def _get_rows(threads: int, output: Operand, matrix: Operand, indexes: Operand) -> Launch:
    if not matrix.is_tiled:
        return _copy("source", threads, output, matrix, indexes)
    arguments = _array(output), matrix.memory, _array(indexes), _length(indexes)
    return _matrix_launch("get_rows", matrix, arguments, _tasks(threads, _size(output)))


def _quantize(threads: int, output: Operand, x: Operand) -> Launch:
    arguments = _array(output), _array(x), _length(x), x.tensor.width
    return Launch("matrix_integer.quantize", arguments, _tasks(threads, _size(x)))


def _mul_mat(threads: int, output: Operand, matrix: Operand, x: Operand, residual: Operand | None = None) -> Launch:
    tokens, rows = output.tensor.shape
    arguments = _array(output), *_repeating(residual, output), matrix.memory, _array(x), _length(x), rows
    tasks = _tasks(threads, tokens * _size(matrix), _PRODUCTS_PER_TASK)
    return _matrix_launch("mat_vec" if tokens == 1 else "mat_mat", matrix, arguments, tasks)


def _rope_table(threads: int, output: Operand, positions: Operand, frequencies: Operand) -> Launch:
    arguments = _array(output), _array(positions), _array(frequencies), _length(output), frequencies.tensor.width
    return Launch("rope.table", arguments, _tasks(threads, _size(output)))


def _rotate(threads: int, output: Operand, x: Operand, table: Operand, *, neox: bool) -> Launch:
    arguments = _array(output), _array(x), _array(table), table.tensor.width, *_row_layout(x)
    return Launch("rope.rotate", arguments, _tasks(threads, _size(x)), (neox,))


def _attention(
    threads: int,
    output: Operand,
    q: Operand,
    keys: Operand,
    values: Operand,
    table: Operand,
    spans: Operand,
    *,
    scale: float,
) -> Launch:
    (tokens, heads, size), key_heads = q.tensor.shape, keys.tensor.shape[1]
    arrays = _array(output), _array(q), _array(keys), _array(values), _array(table), _array(spans)
    arguments = *arrays, _length(q), key_heads, heads // key_heads, scale
    scratch_bytes = sizes.attention_scratch_bytes(size, heads // key_heads)
    if output.tensor.op == "attention_splits":
        tasks = min(tokens * key_heads * _ATTENTION_SPLITS, 2 * threads)
        return Launch("attention.splits", (*arguments, _ATTENTION_SPLITS), tasks, (size,), scratch_bytes)
    return Launch("attention.many_tokens", arguments, -(-tokens // sizes.LANES) * key_heads, (size,), scratch_bytes)


def _attention_merge(threads: int, output: Operand, parts: Operand) -> Launch:
    arguments = _array(output), _array(parts), _ATTENTION_SPLITS, *_row_layout(output)
    return Launch("attention.merge", arguments, _tasks(threads, _size(parts)), scratch_bytes=4 * sizes.LANES)


_LAUNCHES: dict[str, Callable[..., Launch]] = {
    "add": _elementwise,
    "mul": _elementwise,
    "swiglu": _elementwise,
    "rms_norm": partial(_row_reduction, "rows.rms_norm"),
    "rms_norm_mul": partial(_row_reduction, "rows.rms_norm"),
    "soft_max": partial(_row_reduction, "rows.soft_max"),
    "cpy": partial(_copy, "neither"),
    "set_rows": _set_rows,
    "get_rows": _get_rows,
    "quantize": _quantize,
    "mul_mat": _mul_mat,
    "mul_mat_add": _mul_mat,
    "rope_table": _rope_table,
    "rotate": _rotate,
    "flash_attn_ext": _attention,
    "attention_splits": _attention,
    "attention_merge": _attention_merge,
}
