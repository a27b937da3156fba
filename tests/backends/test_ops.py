import numpy as np
import pytest

from gpullm.backends import open_backend
from gpullm.errors import UnsupportedError
from gpullm.graph import constant, ops, placeholder
from gpullm.runtime import Placement, Program
from tests.backends.op_cases import CASES, Maker
from tests.comparing import compute, relative_error


def build(name):
    case = CASES[name]
    make = Maker(case.tokens, case.capacity)
    output, expected = case.build(make)
    return case, output, make.inputs, expected.double().numpy()


@pytest.mark.parametrize("name", CASES)
def test_reference_agrees_with_torch(name):
    case, output, inputs, expected = build(name)
    assert relative_error(compute(output, inputs=inputs), expected) <= min(case.tolerance, 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_device_agrees_with_torch(name, backend, device):
    case, output, inputs, expected = build(name)
    tolerance = case.cuda_tolerance if device == "cuda" and case.cuda_tolerance else case.tolerance
    assert relative_error(compute(output, backend, inputs), expected) <= tolerance


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.tokens < case.capacity])
def test_entries_that_are_not_in_use_are_not_written(name, backend):
    """With no entry in use, a kernel must write nothing at all. That also guards against stores past a tensor's end."""
    _, output, inputs, _ = build(name)
    program = Program([output], Placement(backend))
    memory, result = backend.buffer_type.memory, program.calls[-1].output.memory
    with memory.writing(result) as host:
        host[:] = 0xA5
    program.run({tensor: values[:0] if tensor.length else values * 0 for tensor, values in inputs.items()})
    assert (memory.read(result) == 0xA5).all()


@pytest.mark.parametrize("capacity", [1, 16])
def test_a_nan_is_not_lost_in_quantizing(backend, capacity):
    make = Maker(1, capacity)
    x, _ = make.feed([[np.nan] + [1.0] * 63])
    assert np.isnan(compute(ops.mul_mat(make.matrix("Q8_0", 5, 64)[0], x), backend, make.inputs)).all()


def test_an_op_that_the_device_lacks_is_refused_before_anything_runs(backend):
    x = placeholder("F32", (2, 32))
    with pytest.raises(UnsupportedError, match=r"cannot run mul_mat on input F32\[2, 32\]"):
        Program([ops.mul_mat(x, x)], Placement(backend))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("attention-F16", "mul_mat-Q4_0"))])
def test_the_number_of_threads_does_not_change_one_bit(name):
    _, output, inputs, _ = build(name)
    one, many = (compute(output, open_backend("cpu", threads=threads), inputs) for threads in (1, 7))
    assert np.array_equal(one, many)


def test_shape_rules_name_the_op():
    x, wide = constant(np.zeros((2, 32), np.float32)), constant(np.zeros((2, 64), np.float32))
    for op, mistake in {
        "add": lambda: x + wide,
        "mul_mat": lambda: ops.mul_mat(wide, x),
        "get_rows": lambda: ops.get_rows(x, x),
        "set_rows": lambda: ops.set_rows(x, x, constant(np.zeros(2, np.int32))),
        "reshape": lambda: ops.reshape(x, 5, 7),
        "cpy": lambda: ops.cpy(x, "Q4_0"),
    }.items():
        with pytest.raises(ValueError, match=f"^{op}"):
            mistake()
