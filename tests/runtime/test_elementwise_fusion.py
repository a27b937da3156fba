"""Chains of element-wise ops and norms mean the same once they are fused, whatever their shapes and strides."""

import numpy as np
import pytest

from gpullm.backends import reference
from gpullm.graph import ops
from gpullm.runtime import Placement, Program
from tests.backends.op_cases.table import FLOAT32, Maker
from tests.comparing import relative_error

SHAPES = [(12,), (3, 4), (4, 3), (2, 2, 3), (1, 12), (12, 1)]


def run_fused_elementwise(output, *operands, steps):
    """With NumPy, since a device would compile a kernel for each."""
    stack, loads = [], iter(operands)
    for op, takes, numbers in steps:
        values = [stack.pop() for _ in range(takes)][::-1]
        if not takes:
            stack.append(reference._read(next(loads)))
        elif op == "rms_norm":
            stack.append(reference._rms_norm(np.broadcast_to(*values, output.tensor.shape), epsilon=numbers[0]))
        else:
            stack.append(reference.ELEMENTWISE_FUNCTIONS[op](*values, *numbers))
    reference._write(output, np.broadcast_to(stack.pop(), output.tensor.shape))


def random_tensor(make, shape, depth):
    choose = make.random.integers
    kind = choose(7) if depth else -1
    if kind == 0:
        return ops.scale(random_tensor(make, shape, depth - 1), *make.random.normal(size=2))
    if kind == 1:
        return ops.rms_norm(random_tensor(make, shape, depth - 1), epsilon=1 + make.random.random())
    if kind in (2, 3) and np.prod(shape) == 12:
        return ops.reshape(random_tensor(make, SHAPES[choose(len(SHAPES))], depth), make.capacity, *shape)
    if kind >= 2:
        sides = [random_tensor(make, own, depth - 1) for own in (shape, [size if choose(3) else 1 for size in shape])]
        return (ops.sub, ops.swiglu)[choose(2)](*sides[:: choose(2) or -1])
    make.is_strided = not choose(3)
    return make.rows(*shape)[0] if choose(3) else make.rows(*[1] * len(shape))[0] + make.fixed(*shape)[0]


@pytest.mark.parametrize("tokens", [1, 3])
def test_random_chains(monkeypatch, tokens):
    make, plain_kernels, fused_kernels = Maker(tokens, tokens), 0, 0
    for _ in range(60):
        output = ops.cont(random_tensor(make, SHAPES[make.random.integers(len(SHAPES))], 4))
        plain = Program([output], Placement(reference.ReferenceBackend()))
        with monkeypatch.context() as patch:
            patch.setitem(reference._OPS, "formula", run_fused_elementwise)
            fused = Program([output], Placement(reference.ReferenceBackend()))
            assert relative_error(fused.run(make.inputs)[0], plain.run(make.inputs)[0]) <= FLOAT32
        plain_kernels, fused_kernels = plain_kernels + len(plain.calls[0]), fused_kernels + len(fused.calls[0])
    assert fused_kernels < plain_kernels / 2
