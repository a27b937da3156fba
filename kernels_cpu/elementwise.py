"""The element-wise kernel, over operands with any strides.

`geometry` has the number of axes and the values in one leading entry, then four rows: the axes' sizes, and the strides
of the output, of `x` and of `y`. Each row starts with the last axis, and ends with the operand's offset.
"""

import math
from collections.abc import Callable
from typing import Any

from kernels_cpu.arithmetic import exp_unbounded, expm1, normal_integral, sigmoid, softplus, tanh
from kernels_cpu.memory import load_every, store_every
from kernels_cpu.native import Pointer, Task, inline, share
from kernels_cpu.simd import Floats, each_lane, magnitude, square_root, to_floats, where_less
from kernels_cpu.sizes import GEOMETRY_ROW, LANES

_log, _sin, _cos, _floor = map(each_lane, ("logf", "sinf", "cosf", "floorf"))


@inline
def _clamp(x: Floats, low: float, high: float) -> Floats:
    return where_less(x, low, low, where_less(high, x, high, x))


@inline
def _gelu(x: Floats) -> Floats:
    return x * sigmoid((x * x * 0.044715 + 1.0) * x * math.sqrt(8 / math.pi))


_UNARY: dict[str, Callable[[Floats], Floats]] = {
    "cpy": lambda x: x,
    "to_floats": lambda x: to_floats(x),
    "abs": lambda x: magnitude(x),
    "neg": lambda x: x * -1.0,
    "sgn": lambda x: where_less(0.0, x, 1.0, where_less(x, 0.0, -1.0, 0.0)),
    "step": lambda x: where_less(0.0, x, 1.0, 0.0),
    "floor": lambda x: _floor(x),
    "sqr": lambda x: x * x,
    "sqrt": lambda x: square_root(x),
    "exp": lambda x: exp_unbounded(x),
    "log": lambda x: _log(x),
    "sin": lambda x: _sin(x),
    "cos": lambda x: _cos(x),
    "tanh": lambda x: tanh(x),
    "relu": lambda x: where_less(x, 0.0, 0.0, x),
    "elu": lambda x: where_less(x, 0.0, expm1(x), x),
    "sigmoid": lambda x: sigmoid(x),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: _gelu(x),
    "gelu_erf": lambda x: x * normal_integral(x),
    "gelu_quick": lambda x: x * sigmoid(x * 1.702),
    "hardsigmoid": lambda x: _clamp((x + 3.0) / 6.0, 0.0, 1.0),
    "hardswish": lambda x: x * _clamp((x + 3.0) / 6.0, 0.0, 1.0),
    "softplus": lambda x: softplus(x),
}
_GATES = {"reglu": "relu", "swiglu": "silu", "geglu": "gelu", "geglu_erf": "gelu_erf", "geglu_quick": "gelu_quick"}


def _swiglu_oai(gate: Floats, up: Floats, alpha: float, limit: float) -> Floats:
    gate = where_less(limit, gate, limit, gate)
    return gate * sigmoid(gate * alpha) * (_clamp(up, -limit, limit) + 1.0)


def _situ(gate: Floats, up: Floats, gate_cap: float, up_cap: float) -> Floats:
    return tanh(gate * (1 / gate_cap)) * sigmoid(gate) * tanh(up * (1 / up_cap)) * (gate_cap * up_cap)


_OTHERS: dict[str, Callable[[Floats, Floats, float, float], Floats]] = {
    "add": lambda x, y, first, second: x + y,
    "sub": lambda x, y, first, second: x - y,
    "mul": lambda x, y, first, second: x * y,
    "div": lambda x, y, first, second: x / y,
    "equal": lambda x, y, first, second: where_less(x, y, 0.0, where_less(y, x, 0.0, 1.0)),
    "hide": lambda x, flags, first, second: where_less(0.0, flags, -math.inf, x),
    "scale": lambda x, y, factor, bias: x * factor + bias,
    "clamp": lambda x, y, low, high: _clamp(x, low, high),
    "leaky_relu": lambda x, y, slope, second: where_less(x, 0.0, x * slope, x),
    "swiglu_oai": _swiglu_oai,
    "situ": _situ,
}


def _function(op: str) -> Any:
    if op in _OTHERS:
        return inline(_OTHERS[op])
    unary = inline(_UNARY[_GATES.get(op, op)])
    if op in _GATES:
        return inline(lambda gate, up, first, second: unary(gate) * up)
    return inline(lambda x, y, first, second: unary(x))


@inline
def _start_of(row: int, axes: int, sizes: Pointer, strides: Pointer) -> int:
    start: int = strides[GEOMETRY_ROW - 1]
    for axis in range(1, axes - 1):
        start += row % sizes[axis] * strides[axis]
        row //= sizes[axis]
    return start + row * strides[axes - 1] if axes > 1 else start


def apply(op: str) -> Any:
    """Return the kernel of one element-wise op."""
    function = _function(op)

    @inline
    def kernel(
        task: Task, output: Pointer, x: Pointer, y: Pointer, length: Pointer, geometry: Pointer, first: float,
        second: float,
    ) -> None:  # fmt: skip
        axes, total, sizes = geometry[0], length[0] * geometry[1], geometry + 2
        output_strides, x_strides, y_strides = sizes + GEOMETRY_ROW, sizes + 2 * GEOMETRY_ROW, sizes + 3 * GEOMETRY_ROW
        width, output_step, x_step, y_step = sizes[0], output_strides[0], x_strides[0], y_strides[0]
        vectors = share(task, (total + LANES - 1) // LANES)
        at, stop = vectors.start * LANES, min(total, vectors.stop * LANES)
        while at < stop:
            row, start = at // width, at % width
            end = min(width, start + stop - at)
            output_row = output + _start_of(row, axes, sizes, output_strides)
            x_row, y_row = x + _start_of(row, axes, sizes, x_strides), y + _start_of(row, axes, sizes, y_strides)
            for column in range(start, end, LANES):
                left = end - column
                x_values = load_every(x_row + column * x_step, x_step, left)
                y_values = load_every(y_row + column * y_step, y_step, left)
                result = function(x_values, y_values, first, second)
                store_every(output_row + column * output_step, output_step, result, left)
            at += end - start

    return kernel
