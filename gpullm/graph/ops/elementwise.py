"""Element-wise ops. They read views as they are, broadcast as NumPy does, and return F32."""

import math
import numbers
from collections.abc import Callable

import numpy as np

from gpullm.graph.ops import checks
from gpullm.graph.ops.views import floats, strided
from gpullm.graph.tensor import MAX_AXES, Layout, Tensor, constant


def apply(op: str, *operands: Tensor, **numbers: float) -> Tensor:
    """Return the node of an element-wise op on operands that broadcast together. The `numbers` are its options."""
    try:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
    except ValueError:
        raise ValueError(f"{op}: {' and '.join(map(repr, operands))} do not broadcast together") from None
    checks.whole(op, *(x for x in operands if (len(x.shape), x.shape[0]) != (len(shape), shape[0])))
    return Tensor(op, "F32", shape, operands, numbers, next((x.length for x in operands if x.length), None))


def _named(op: str, doc: str, function: Callable[..., Tensor]) -> None:
    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"Return {doc}"


def _unary(op: str, doc: str) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        return apply(op, floats(op, x))

    _named(op, doc, function)
    return function


def _binary(op: str, doc: str) -> Callable[[Tensor | float, Tensor | float], Tensor]:
    def function(x: Tensor | float, y: Tensor | float) -> Tensor:
        operands = (constant(np.array([z], np.float32)) if isinstance(z, numbers.Real) else z for z in (x, y))
        return apply(op, *(floats(op, operand) for operand in operands))

    _named(op, doc, function)
    return function


def _gated(op: str, activation: str) -> Callable[..., Tensor]:
    def function(gate: Tensor, up: Tensor | None = None) -> Tensor:
        return apply(op, *_gate_and_up(op, gate, up))

    _named(op, f"`{activation}(gate) * up`. Without `up`, the two are the halves of each row of `gate`.", function)
    return function


def _gate_and_up(op: str, gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    gate = floats(op, gate)
    if up is not None:
        return gate, floats(op, up)
    if gate.width % 2:
        raise ValueError(f"{op}: the rows of {gate} have no halves")
    return gate[..., : gate.width // 2], gate[..., gate.width // 2 :]


add = _binary("add", "`x + y`.")
sub = _binary("sub", "`x - y`.")
mul = _binary("mul", "`x * y`.")
div = _binary("div", "`x / y`.")

abs = _unary("abs", "`|x|`.")
neg = _unary("neg", "`-x`.")
sgn = _unary("sgn", "the sign: -1, 0 or 1.")
step = _unary("step", "1 where `x > 0`, and 0 elsewhere.")
floor = _unary("floor", "the largest whole number that is not above `x`.")
sqr = _unary("sqr", "`x * x`.")
sqrt = _unary("sqrt", "the square root.")
exp = _unary("exp", "`e ** x`.")
log = _unary("log", "the natural logarithm.")
sin = _unary("sin", "the sine.")
cos = _unary("cos", "the cosine.")
tanh = _unary("tanh", "the hyperbolic tangent.")
relu = _unary("relu", "`max(x, 0)`.")
elu = _unary("elu", "`x` where it is positive, and `exp(x) - 1` elsewhere.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
silu = _unary("silu", "`x * sigmoid(x)`.")
gelu = _unary("gelu", "GELU, approximated with tanh.")
gelu_erf = _unary("gelu_erf", "GELU, exactly.")
gelu_quick = _unary("gelu_quick", "`x * sigmoid(1.702 * x)`.")
hardsigmoid = _unary("hardsigmoid", "`clamp((x + 3) / 6, 0, 1)`.")
hardswish = _unary("hardswish", "`x * hardsigmoid(x)`.")
softplus = _unary("softplus", "`log(1 + exp(x))`.")

reglu = _gated("reglu", "relu")
swiglu = _gated("swiglu", "silu")
geglu = _gated("geglu", "gelu")
geglu_erf = _gated("geglu_erf", "gelu_erf")
geglu_quick = _gated("geglu_quick", "gelu_quick")


def swiglu_oai(gate: Tensor, up: Tensor | None = None, *, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """Return gpt-oss's gate: `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`.

    Here `g` is `min(gate, limit)`.
    """
    alpha, limit = checks.real("swiglu_oai", "alpha", alpha), checks.real("swiglu_oai", "limit", limit, 0)
    return apply("swiglu_oai", *_gate_and_up("swiglu_oai", gate, up), alpha=alpha, limit=limit)


def situ(gate: Tensor, up: Tensor, *, gate_cap: float, up_cap: float) -> Tensor:
    """Return SwiGLU with soft caps: `cap(gate) * sigmoid(gate) * cap(up)`, where `cap(x)` is `c * tanh(x / c)`."""
    return apply("situ", *_gate_and_up("situ", gate, up), gate_cap=float(gate_cap), up_cap=float(up_cap))


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Return `x` where it is positive, and `negative_slope * x` elsewhere."""
    return apply("leaky_relu", floats("leaky_relu", x), slope=checks.real("leaky_relu", "the slope", negative_slope))


def scale(x: Tensor, factor: float, bias: float = 0.0) -> Tensor:
    """Return `x * factor + bias`."""
    factor, bias = checks.real("scale", "factor", factor), checks.real("scale", "bias", bias)
    return apply("scale", floats("scale", x), factor=factor, bias=bias)


def clamp(x: Tensor, low: float = -math.inf, high: float = math.inf) -> Tensor:
    """Return `min(max(x, low), high)`. NaN stays NaN."""
    low = checks.real("clamp", "low", low)
    return apply("clamp", floats("clamp", x), low=low, high=checks.real("clamp", "high", high, low))


def diag_mask_inf(x: Tensor, n_past: int = 0) -> Tensor:
    """Return `x` with minus infinity wherever a value's column is beyond its row plus `n_past`."""
    x = floats("diag_mask_inf", x, axes=range(2, MAX_AXES + 1))
    n_past = checks.integer("diag_mask_inf", "n_past", n_past, 0)
    return hide_outside(x, -x.shape[-2], n_past)


def hide_outside(x: Tensor, lowest: int, highest: int) -> Tensor:
    """Return `x` with minus infinity wherever column minus row is outside these bounds.

    One flag for each diagonal says where.
    """
    rows, columns = x.shape[-2:]
    diagonals = np.arange(1 - rows, columns)
    flags = constant(((diagonals < lowest) | (diagonals > highest)).astype(np.float32))
    return apply("hide", x, strided(flags, (rows, columns), Layout(rows - 1, (-1, 1))))
