"""The NumPy back end: slow, plain, and the definition of what each op means. It computes in float64."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpullm import quant
from gpullm.backends.buffers import HOST
from gpullm.backends.protocol import Call, Operand
from gpullm.graph import Tensor
from gpullm.progress import Progress


class ReferenceBackend:
    """The `Backend` that runs each unfused op in NumPy, which the devices are tested against."""

    name = "reference"
    buffer_type = matrix_buffer_type = HOST
    failure = None
    is_cold = False

    def supports(self, node: Tensor) -> bool:
        # Without fused ops here, comparing a device with the reference tests fusion too.
        return node.op in _OPS and (node.op != "encode" or node.dtype in quant.ENCODABLE)

    def lower(self, node: Tensor) -> Tensor:
        return node

    def fuse(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs

    def bind(self, calls: Sequence[Call], progress: Progress) -> Callable[[], None]:
        def run() -> None:
            with np.errstate(all="ignore"):
                for call in calls:
                    output, inputs = call
                    if _in_use(call.input("indexes") if output.tensor.op == "set_rows" else output):
                        _OPS[output.tensor.op](output, *inputs, **output.tensor.options)

        return run

    def loading(self, progress: Progress) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        """Do nothing, since this back end holds no threads or memory."""


def _in_use(operand: Operand) -> int:
    return int(operand.length.view(np.int32)[0])


def _stored(operand: Operand) -> np.ndarray:
    """Return the entries in use as they lie in memory, with one opaque element for each block, or each value."""
    tensor, block = operand.tensor, quant.block_values(operand.tensor.dtype)
    elements = operand.memory.view(f"V{quant.storage_bytes(tensor.dtype, [block])}")
    if block > 1:
        return elements.reshape(*tensor.shape[:-1], -1)[: _in_use(operand)]
    return tensor.layout.select(elements, tensor.shape)[: _in_use(operand)]


def _read(operand: Operand, index: Any = ...) -> np.ndarray:
    dtype, data = operand.tensor.dtype, np.ascontiguousarray(_stored(operand)[index])
    return data.view(np.int32) if dtype == "I32" else quant.decode(data.view(np.uint8), dtype).astype(np.float64)


def _write(operand: Operand, values: np.ndarray, index: Any = ...) -> None:
    dtype, target = operand.tensor.dtype, _stored(operand)
    data = np.ascontiguousarray(values, np.int32) if dtype == "I32" else quant.encode(values, dtype)
    target[index] = np.ascontiguousarray(data).view(target.dtype)


def _on_values(function: Callable[..., np.ndarray]) -> Callable[..., None]:
    return lambda output, *inputs, **options: _write(output, function(*map(_read, inputs), **options))


def _on_each_value(function: Callable[..., np.ndarray]) -> Callable[..., None]:
    def run(output: Operand, *inputs: Operand, **options: float) -> None:
        # An operand that is always full may have more entries than are in use.
        axes, entries = len(output.tensor.shape), slice(_in_use(output))
        values = (_read(x, entries if len(x.tensor.shape) == axes else ...) for x in inputs)
        _write(output, function(*values, **options))

    return run


def _copy(output: Operand, source: Operand, chosen: Any = ..., place: Any = ...) -> None:
    if output.tensor.dtype == source.tensor.dtype:  # encoding a format again would change it
        _stored(output)[place] = _stored(source)[chosen]
    else:
        _write(output, _read(source, chosen), place)


def _rows_at(indexes: Operand, batch_axes: int) -> tuple[np.ndarray, ...]:
    chosen = _read(indexes)
    return (*np.indices(chosen.shape, sparse=True)[:batch_axes], chosen)


def _times(matrices: Operand, x: np.ndarray, *expert: int) -> np.ndarray:
    """Return `x @ matrix.T`, a few rows at a time, so that a matrix is never dequantized whole."""
    starts = range(0, matrices.tensor.shape[-2], 1024)
    return np.concatenate([x @ _read(matrices, (*expert, slice(at, at + 1024))).T for at in starts], axis=-1)


def _mul_mat_id(output: Operand, experts: Operand, x: Operand, ids: Operand) -> None:
    chosen = _read(ids)
    pairs = np.broadcast_to(_read(x), (*chosen.shape, x.tensor.width))
    for expert in np.unique(chosen):
        _write(output, _times(experts, pairs[chosen == expert], expert), chosen == expert)


def _mul_mat_heads(output: Operand, matrices: Operand, x: Operand) -> None:
    heads = _read(x).swapaxes(0, 1)
    _write(output, np.stack([_times(matrices, rows, head) for head, rows in enumerate(heads)], axis=1))


def _select_experts(
    output: Operand, scores: Operand, bias: Operand | None = None, *, is_sigmoid: bool, groups: int, used_groups: int
) -> None:
    keys = (_sigmoid(_read(scores)) if is_sigmoid else _read(scores)) + (_read(bias) if bias else 0)
    grouped = keys.reshape(len(keys), groups, -1)
    group_keys = np.sort(grouped)[..., -2 if bias else -1 :].sum(axis=-1)
    np.put_along_axis(grouped, np.argsort(-group_keys, kind="stable")[:, used_groups:, None], -np.inf, axis=1)
    _write(output, np.argsort(-grouped.reshape(keys.shape), kind="stable")[:, : output.tensor.width])


def _mix_experts(
    results: np.ndarray, scores: np.ndarray, ids: np.ndarray, gating: str, normalizes: bool, scale: float
) -> np.ndarray:
    gatings: dict[str, Callable[..., np.ndarray]] = {"softmax": _soft_max, "sigmoid": _sigmoid, "none": np.ones_like}
    weights = np.take_along_axis(gatings[gating](scores), ids, axis=1)
    if normalizes:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20 * (gating == "sigmoid")
    return (results * weights[..., None]).sum(axis=1) * scale


def _solve_tri(triangles: np.ndarray, right: np.ndarray) -> np.ndarray:
    for row in range(right.shape[1]):
        known = triangles[:, row, None, :row] @ right[:, :row]
        right[:, row] = (right[:, row] - known[:, 0]) / triangles[:, row, row, None]
    return right


def _rms_norm(x: np.ndarray, *, epsilon: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def _soft_max(x: np.ndarray, mask: np.ndarray | float = 0.0, *, scale: float = 1.0) -> np.ndarray:
    scores = x * scale + mask
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _sort(output: Operand, x: Operand, *, descending: bool) -> None:
    values = _read(x)
    keys = np.where(np.isnan(values), 0, values), np.isnan(values).astype(float)
    _write(output, np.lexsort([-key if descending else key for key in keys])[..., : output.tensor.width])


def _sample(rows: np.ndarray, settings: np.ndarray, adjustments: np.ndarray, bitmasks: np.ndarray) -> np.ndarray:
    picks = np.zeros((len(rows), 2))
    for at, (logits, (top_k, top_p, min_p, temperature, draw, first, count, bitmask)) in enumerate(
        zip(rows, settings, strict=True)
    ):
        for token, bias, repeat, subtracted in adjustments[int(first) : int(first + count)]:
            biased = logits[int(token)] + bias
            logits[int(token)] = (biased / repeat if biased > 0 else biased * repeat) - subtracted
        if bitmask >= 0:
            tokens = np.arange(len(logits))
            logits[bitmasks[int(bitmask)].astype(np.int64)[tokens // 32] >> tokens % 32 & 1 == 0] = -math.inf
        if not np.isfinite(logits.max()):
            continue
        left = np.argsort(-logits, kind="stable")[: int(top_k) or None]
        sums = np.cumsum(_soft_max(logits[left]))
        left = left[: np.searchsorted(sums, top_p) + 1 if top_p < 1 else None]
        left = np.sort(left[logits[left] >= logits.max() + np.log(min_p)]) if temperature > 0 else left[:1]
        sums = np.cumsum(_soft_max((logits[left] - logits.max()) / (temperature if temperature > 0 else 1)))
        picks[at] = left[np.searchsorted(sums, draw * sums[-1], "right")], 1
    return picks


def _rope(x: np.ndarray, positions: np.ndarray, frequencies: np.ndarray, *, neox: bool, magnitude: float) -> np.ndarray:
    pairs = np.arange(len(frequencies))
    first, second = (pairs, pairs + len(pairs)) if neox else (2 * pairs, 2 * pairs + 1)
    angles = (
        (positions.reshape(len(x), 1, positions[0].size if len(x) else 1) * frequencies)
        .astype(np.float32)
        .astype(np.float64)
    )
    rotated = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles) * magnitude
    x[..., first], x[..., second] = rotated.real, rotated.imag
    return x


def _attention(
    output: Operand,
    q: Operand,
    *operands: Operand,
    scale: float,
    softcap: float,
    extras: tuple[str, ...],
    **hints: bool,
) -> None:
    keys, values, table, spans, *others = operands
    given = dict(zip(extras, map(_read, others), strict=True))
    queries, (kv_heads, size) = _read(q), keys.tensor.shape[1:]
    # Without sinks, one that is far below every score gives zeros to a token that sees no key.
    sinks = np.maximum(given.get("sinks", np.full(q.tensor.shape[1], -math.inf)), -1e30)
    for token, (start, stop) in enumerate(_read(spans)):
        slots = _read(table, slice(start, stop))
        products = queries[token].reshape(kv_heads, -1, size) @ _read(keys, slots).transpose(1, 2, 0)
        scores = products.reshape(-1, len(slots)) * scale
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        if "bias" in given:
            beyond = max(0, len(slots) - given["bias"].shape[-1])
            scores += given["bias"][token][:, (np.arange(len(slots)) - beyond).clip(0)]
        weights = _soft_max(np.column_stack([scores, sinks]))[:, :-1].reshape(products.shape)
        queries[token] = (weights @ _read(values, slots).transpose(1, 0, 2)).reshape(-1, size)
    _write(output, queries[..., : output.tensor.width])


def _relative_bias(x: np.ndarray, table: np.ndarray, sinks: np.ndarray, positions: np.ndarray) -> np.ndarray:
    by_distance = x @ table - sinks[..., None]
    bias = np.zeros_like(by_distance)
    for token, position in enumerate(positions):
        bias[token, :, : position + 1] = by_distance[token, :, -1 - position :]
    return bias


def _depth_attention(x: np.ndarray, blocks: np.ndarray, query: np.ndarray, *, epsilon: float) -> np.ndarray:
    states = _rms_norm(np.concatenate([blocks, x[:, None]], axis=1), epsilon=epsilon)
    return np.einsum("ts,tsw->tw", _soft_max(states @ query / math.sqrt(len(query))), states)


def _hadamard(x: np.ndarray, signs: np.ndarray, *, block_size: int) -> np.ndarray:
    blocks = (x * signs).reshape(-1, block_size)
    for power in range(block_size.bit_length() - 1):
        low, high = blocks.reshape(-1, 2, 1 << power).swapaxes(0, 1)
        blocks = np.stack([low + high, low - high], axis=1) / math.sqrt(2)
    return blocks.reshape(x.shape)


def _score_blocks(
    output: Operand, q: Operand, keys: Operand, *table_and_spans: Operand, block_size: int, kept: int
) -> None:
    table, spans = table_and_spans
    for token, (start, stop) in enumerate(_read(spans)):
        if len(ends := _read(table, slice(start + block_size - 1, stop, block_size))) > kept:
            scores = np.fmax(_read(q, token) @ _read(keys, ends)[:, 0].T, 0).sum(axis=0)
            _write(output, scores, (token, slice(len(ends))))


def _select_blocks(
    output: Operand, scores: Operand, table: Operand, spans: Operand, *, block_size: int, kept: int
) -> None:
    width = output.tensor.size // scores.tensor.shape[0]
    for token, (start, stop) in enumerate(_read(spans)):
        slots = _read(table, slice(start, stop))
        if (blocks := len(slots) // block_size) > kept:
            dropped = np.argsort(-_read(scores, (token, slice(blocks))), kind="stable")[kept:]
            slots = slots[~np.isin(np.arange(len(slots)) // block_size, dropped)]
        _write(output, slots, slice(token * width, token * width + len(slots)))


def _hash_ngrams(ngrams: np.ndarray, multipliers: np.ndarray, ranges: np.ndarray, *, boundary: int) -> np.ndarray:
    ngrams[:, 1:] *= np.cumprod(ngrams[:, 1:] != 0, axis=1)
    products = (ngrams + boundary).astype(np.uint64)[:, None] * multipliers.view(np.uint64)[..., 0]
    first_rows, counts = ranges.T.astype(np.uint64)
    return first_rows + np.bitwise_xor.reduce(products, axis=-1) % counts


def _add_to_streams(x: np.ndarray, y: np.ndarray, gates: np.ndarray) -> np.ndarray:
    return x + 2 * _sigmoid(gates / x.shape[1])[..., None] * y[:, None]


def _recurrent(advance: Callable[..., tuple[np.ndarray, np.ndarray]]) -> Callable[..., None]:
    """Return the op that runs `advance` over each run's tokens.

    That takes a state, the token's number, the whole inputs and the options, and returns the result and the next state.
    """

    def run(output: Operand, *operands: Operand, **options: int) -> None:
        *others, states, runs, saves = operands
        inputs, slots = [_read(x) for x in others], _read(saves)
        for first, stop, start in _read(runs):
            state = np.zeros(states.tensor.shape[1:]) if start < 0 else _read(states, start)
            for token in range(first, stop):
                result, state = advance(state, token, *inputs, **options)
                _write(output, result, token)
                if slots[token] >= 0:
                    _write(states, state, slots[token])

    return run


def _ssm_conv(state: np.ndarray, token: int, x: np.ndarray, taps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    window = np.vstack([state, x[token]])
    return (window * taps).sum(axis=0), window[1:]


def _ssm_scan(state: np.ndarray, token: int, *inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, steps, a, b, c = inputs
    state = state * np.exp(steps[token] * a) + np.outer(b[token], steps[token] * x[token])
    return c[token] @ state, state


def _ssd_scan(state: np.ndarray, token: int, *inputs: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    (xbc, steps, a, d), (heads, size, head_size) = inputs, state.shape
    x, step = xbc[token, : heads * head_size].reshape(heads, 1, head_size), steps[token, :, None, None]
    b, c = xbc[token, x.size :].reshape(2, groups, size, 1).repeat(heads // groups, axis=1)
    state = state * np.exp(step * a[:, None, None]) + b * step * x
    return (c * state).sum(axis=1) + d[:, None] * x[:, 0], state


def _gated_delta_net(state: np.ndarray, token: int, *inputs: np.ndarray, group: int) -> tuple[np.ndarray, np.ndarray]:
    q, k, v, decay, rate = (x[token] for x in inputs)
    q, k = (x[np.arange(len(v)) // group % len(x), :, None] for x in (q, k))
    state = state * np.exp(decay)[:, None, None]
    state += k * (rate[:, None] * (v - (k * state).sum(axis=1)))[:, None]
    return (q * state).sum(axis=1) / math.sqrt(v.shape[1]), state


def _rwkv_wkv6(state: np.ndarray, token: int, *inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    r, k, v, bonus, decay = inputs
    gain = k[token, ..., None] * v[token, :, None]
    result = (r[token, ..., None] * (state + bonus[..., None] * gain)).sum(axis=1)
    return result, decay[token, ..., None] * state + gain


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _swiglu_oai(gate: np.ndarray, up: np.ndarray, alpha: float, limit: float) -> np.ndarray:
    gate = np.minimum(gate, limit)
    return gate * _sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + 1)


def _situ(gate: np.ndarray, up: np.ndarray, gate_cap: float, up_cap: float) -> np.ndarray:
    return gate_cap * np.tanh(gate / gate_cap) * _sigmoid(gate) * up_cap * np.tanh(up / up_cap)


def _gated(activation: str) -> Callable[..., np.ndarray]:
    return lambda gate, up: ELEMENTWISE_FUNCTIONS[activation](gate) * up


ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("add", "equal", "abs", "sqrt", "exp", "log", "sin", "cos", "tanh")},
    "cpy": np.asarray,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqr": np.square,
    "hide": lambda x, flags: np.where(np.greater(flags, 0), -math.inf, x),
    "scale": lambda x, factor, bias: x * factor + bias,
    "clamp": lambda x, low, high: np.clip(x, low, high),
    "floor": np.floor,
    "sgn": lambda x: 1.0 * (x > 0) - (x < 0),
    "step": lambda x: x > 0,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.maximum(x, 0) + np.minimum(x, 0) * slope,
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "gelu_erf": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_quick": lambda x: x * _sigmoid(1.702 * x),
    "hardsigmoid": lambda x: np.clip((x + 3) / 6, 0, 1),
    "hardswish": lambda x: x * np.clip((x + 3) / 6, 0, 1),
    "softplus": lambda x: np.logaddexp(0, x),
    "reglu": _gated("relu"),
    "swiglu": _gated("silu"),
    "geglu": _gated("gelu"),
    "geglu_erf": _gated("gelu_erf"),
    "geglu_quick": _gated("gelu_quick"),
    "swiglu_oai": _swiglu_oai,
    "situ": _situ,
}

_OPS: dict[str, Callable[..., None]] = {
    **{op: _on_each_value(function) for op, function in ELEMENTWISE_FUNCTIONS.items()},
    "decode": _copy,
    "encode": _copy,
    "get_rows": lambda output, matrix, indexes: _copy(output, matrix, _read(indexes)),
    "gather": lambda output, source, indexes, batch_axes: _copy(output, source, _rows_at(indexes, batch_axes)),
    "saved_states": lambda output, _, states, slots: _copy(output, states, _read(slots)),
    "set_rows": lambda output, _, rows, indexes, batch_axes: _copy(output, rows, place=_rows_at(indexes, batch_axes)),
    "norm": _on_values(lambda x, epsilon: _rms_norm(x - x.mean(axis=-1, keepdims=True), epsilon=epsilon)),
    "rms_norm": _on_values(_rms_norm),
    "l2_norm": _on_values(lambda x, epsilon: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), epsilon)),
    "soft_max": _on_values(_soft_max),
    "sum_rows": _on_values(lambda x, factor: x.sum(axis=-1, keepdims=True) * factor),
    "max_rows": _on_values(lambda x: x.max(axis=-1, keepdims=True)),
    "hadamard": _on_values(_hadamard),
    "sort": _sort,
    "sample": _on_values(_sample),
    "rope": _on_values(_rope),
    "mul_mat": lambda output, matrix, x: _write(output, _times(matrix, _read(x))),
    "mul_mat_id": _mul_mat_id,
    "mul_mat_heads": _mul_mat_heads,
    "select_experts": _select_experts,
    "mix_experts": _on_values(_mix_experts),
    "mix_streams": _on_values(lambda x, gates: (x * _sigmoid(gates)).mean(axis=1)),
    "add_to_streams": _on_values(_add_to_streams),
    "score_blocks": _score_blocks,
    "select_blocks": _select_blocks,
    "hash_ngrams": _on_values(_hash_ngrams),
    "batched_product": _on_values(lambda matrices, x, choices: x @ matrices[choices].transpose(0, 2, 1)),
    "solve_tri": _on_values(_solve_tri),
    "flash_attn_ext": _attention,
    "relative_bias": _on_values(_relative_bias),
    "depth_attention": _on_values(_depth_attention),
    "ssm_conv": _recurrent(_ssm_conv),
    "ssm_scan": _recurrent(_ssm_scan),
    "ssd_scan": _recurrent(_ssd_scan),
    "gated_delta_net": _recurrent(_gated_delta_net),
    "rwkv_wkv6": _recurrent(_rwkv_wkv6),
}
