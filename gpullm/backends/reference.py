"""The NumPy back end: slow, plain, and the definition of what each op means. It computes in float64."""

from collections.abc import Callable, Sequence

import numpy as np

from gpullm import quant
from gpullm.backends.buffers import HOST
from gpullm.backends.protocol import Call, Operand
from gpullm.graph import Tensor
from gpullm.progress import Progress


class ReferenceBackend:
    name = "reference"
    buffer_type = matrix_buffer_type = HOST

    def supports(self, node: Tensor) -> bool:
        # Without fused ops here, comparing a device with the reference tests fusion too.
        return node.op in _OPS

    def lower(self, node: Tensor) -> Tensor:
        return node

    def bind(self, calls: Sequence[Call], progress: Progress) -> Callable[[], None]:
        def run() -> None:
            for output, inputs in calls:
                _OPS[output.tensor.op](output, *inputs, **output.tensor.options)

        return run

    def close(self) -> None:
        """There is nothing to give back."""


def _entries(operand: Operand) -> np.ndarray:
    """The bytes of the entries in use, one entry to a row."""
    return operand.memory.reshape(operand.tensor.shape[0], -1)[: operand.length.view(np.int32)[0]]


def _read(operand: Operand, indexes: np.ndarray | slice = slice(None)) -> np.ndarray:
    tensor, data = operand.tensor, _entries(operand)[indexes]
    values = data.view(np.int32) if tensor.dtype == "I32" else quant.decode(data, tensor.dtype).astype(np.float64)
    return values.reshape(len(data), *tensor.shape[1:])


def _write(operand: Operand, values: np.ndarray, indexes: np.ndarray | slice = slice(None)) -> None:
    if len(values):
        dtype, rows = operand.tensor.dtype, values.reshape(len(values), -1)
        _entries(operand)[indexes] = rows.view(np.uint8) if dtype == "I32" else quant.encode(rows, dtype)


def _on_values(function: Callable[..., np.ndarray]) -> Callable[..., None]:
    return lambda output, *inputs, **options: _write(output, function(*map(_read, inputs), **options))


def _mul_mat(output: Operand, matrix: Operand, x: Operand) -> None:
    if len(rows := _read(x)):
        # A few rows at a time, so that the matrix is never expanded whole.
        parts = [rows @ _read(matrix, slice(start, start + 1024)).T for start in range(0, matrix.tensor.rows, 1024)]
        _write(output, np.hstack(parts))


def _rms_norm(x: np.ndarray, *, epsilon: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def _soft_max(x: np.ndarray, mask: np.ndarray | float = 0.0, *, scale: float) -> np.ndarray:
    scores = x * scale + mask
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate * np.exp(-np.logaddexp(0, -gate)) * up


def _rope(x: np.ndarray, positions: np.ndarray, frequencies: np.ndarray, *, neox: bool) -> np.ndarray:
    pairs = np.arange(len(frequencies))
    first, second = (pairs, pairs + len(pairs)) if neox else (2 * pairs, 2 * pairs + 1)
    angles = (positions[:, None, None] * frequencies).astype(np.float32).astype(np.float64)
    rotated = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    x[..., first], x[..., second] = rotated.real, rotated.imag
    return x


def _flash_attn_ext(
    output: Operand, q: Operand, keys: Operand, values: Operand, table: Operand, spans: Operand, *, scale: float
) -> None:
    queries = _read(q)
    for query, (start, stop) in zip(queries, _read(spans), strict=True):
        slots = _read(table, slice(start, stop))
        grouped = query.reshape(keys.tensor.shape[1], -1, q.tensor.width)
        weights = _soft_max(grouped @ _read(keys, slots).transpose(1, 2, 0), scale=scale)
        grouped[:] = weights @ _read(values, slots).transpose(1, 0, 2)
    _write(output, queries)


_OPS: dict[str, Callable[..., None]] = {
    "add": _on_values(np.add),
    "mul": _on_values(np.multiply),
    "swiglu": _on_values(_swiglu),
    "cpy": _on_values(np.asarray),
    "rms_norm": _on_values(_rms_norm),
    "soft_max": _on_values(_soft_max),
    "rope": _on_values(_rope),
    "get_rows": lambda output, matrix, indexes: _write(output, _read(matrix, _read(indexes))),
    "set_rows": lambda output, target, rows, indexes: _write(target, _read(rows), _read(indexes)),
    "mul_mat": _mul_mat,
    "flash_attn_ext": _flash_attn_ext,
}
