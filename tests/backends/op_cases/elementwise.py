"""Op cases for the element-wise ops."""

import numpy as np
import torch
from torch.nn import functional

from gpullm.graph import ops
from gpullm.graph.ops.elementwise import situ
from tests.backends.op_cases.table import (
    SMALL,
    WHOLE,
    add,
)

UNARY = {
    "abs": torch.abs,
    "neg": torch.neg,
    "sgn": torch.sign,
    "step": lambda x: x > 0,
    "floor": torch.floor,
    "sqr": torch.square,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "hardsigmoid": lambda x: functional.relu6(x + 3) / 6,  # torch's own has a float32 sixth
    "hardswish": functional.hardswish,
    "softplus": lambda x: functional.softplus(x, threshold=700),
}
GATES = {"reglu": "relu", "swiglu": "silu", "geglu": "gelu", "geglu_erf": "gelu_erf", "geglu_quick": "gelu_quick"}


def unary(make, *, op):
    """Give each token values of a different magnitude, so that small results are not hidden behind large ones."""
    sizes = np.array([1, 1e-4, 0.2, 10, 1e5 if op != "exp" else 20])[: make.tokens, None, None]
    values = make.random.normal(size=(make.tokens, 3, 37)) * sizes
    x, values = make.feed(np.abs(values) if op in ("sqrt", "log") else values)
    return getattr(ops, op)(x), UNARY[op](values)


def gated(make, *, op, is_split):
    (gate, gates), (up, ups) = make.rows(2, 38, spread=10), make.rows(2, 38, spread=10)
    gates, ups = gates.chunk(2, -1) if is_split else (gates, ups)
    operands = (gate,) if is_split else (gate, up)
    if op in GATES:
        return getattr(ops, op)(*operands), UNARY[GATES[op]](gates) * ups
    gates = gates.clamp(max=5)
    return ops.swiglu_oai(*operands, alpha=1.3, limit=5), gates * torch.sigmoid(1.3 * gates) * (ups.clamp(-5, 5) + 1)


def soft_capped_gate(make):
    (gate, gates), (up, ups) = make.rows(2, 38, spread=10), make.rows(2, 38, spread=10)
    return situ(gate, up, gate_cap=4, up_cap=25), 4 * (gates / 4).tanh() * gates.sigmoid() * 25 * (ups / 25).tanh()


def binary(make, *, op, shape, other_shape=None):
    x, x_values = make.rows(*shape)
    other, other_values = make.fixed(*other_shape) if other_shape else make.rows(*shape)
    return getattr(ops, op)(x, other), getattr(torch, op)(x_values, other_values)


def operators(make):
    (x, x_values), (y, y_values) = make.rows(3, 1, mean=5), make.rows(1, 19)

    def formula(x, y):
        return 1 - (2 * x + y * 3) / (x - 0.5) + 7 / -x + (1 + y) / 4

    return formula(x, y), formula(x_values, y_values)


def scale_and_clamp(make):
    x, values = make.rows(3, 19)
    return ops.clamp(ops.scale(x, 1.5, -0.25), -1, 0.5), (values * 1.5 - 0.25).clamp(-1, 0.5)


def diag_mask_inf(make, *, n_past):
    x, values = make.rows(5, 19)
    return ops.diag_mask_inf(x, n_past), values.masked_fill(torch.ones(5, 19).triu(n_past + 1) > 0, -np.inf)


def cross_entropy_loss(make):
    (logits, values), (labels, chances) = (
        make.fixed(3, 5, 37, spread=40),
        make.hold(make.random.dirichlet([1] * 37, (3, 5))),
    )
    return ops.cross_entropy_loss(logits, labels), functional.cross_entropy(values.view(15, 37), chances.view(15, 37))[
        None
    ]


def opt_step_adamw(make):
    """Take three steps, so that the moments matter. The change is compared, since the weights would hide it."""
    start, values = make.fixed(5, 37, spread=0.1)
    weights, first, second, parameter = start, start * 0, start * 0, values.clone()
    optimizer = torch.optim.AdamW([parameter], lr=0.1, betas=(0.8, 0.95), eps=0.01, weight_decay=0.3)
    for step in (1, 2, 3):
        gradients, parameter.grad = make.fixed(5, 37)
        optimizer.step()
        settings = {"learning_rate": 0.1, "beta1": 0.8, "beta2": 0.95, "epsilon": 0.01, "weight_decay": 0.3}
        weights, first, second = ops.opt_step_adamw(weights, gradients, first, second, step=step, **settings)
    return weights - start, parameter - values


for op in UNARY:
    add(unary, [(5, 8)], op=op)
for op in (*GATES, "swiglu_oai"):
    add(gated, [(5, 8)], op=op, is_split=False)
    add(gated, [(5, 8)], op=op, is_split=True)
add(soft_capped_gate, [(5, 8)])
for op in ("add", "sub", "mul", "div"):
    add(binary, SMALL, op=op, shape=(1031,))
    add(binary, SMALL, op=op, shape=(3, 2, 19), other_shape=(2, 19))
    add(binary, SMALL, op=op, shape=(3, 1, 19), other_shape=(3, 5, 1))
add(binary, [(70, 128)], op="add", shape=(523,), other_shape=(523,))
add(binary, [(70, 128)], op="mul", shape=(101, 5), other_shape=(101, 1))
add(operators, SMALL)
add(scale_and_clamp, SMALL)
for n_past in (0, 7):
    add(diag_mask_inf, SMALL, 0, n_past=n_past)
add(cross_entropy_loss, WHOLE)
add(opt_step_adamw, WHOLE)
