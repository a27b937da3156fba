"""Every back end computes each op case as the reference does, and the reference as torch does."""

import numpy as np
import pytest

from bench.synthetic import dequantize
from gpullm import ops, quant
from gpullm.backends import open_backend
from gpullm.graph import Tensor, constant
from gpullm.graph.ops.routing import select_experts
from tests.backends.guards import compute_guarded
from tests.backends.op_cases import CASES, Maker
from tests.comparing import compute, relative_error
from tests.rare import marking_rare

REPEATED = [name for name, case in CASES.items() if case.is_repeated]


def build(name, is_strided=False):
    case = CASES[name]
    make = Maker(case.tokens, case.capacity, is_strided)
    output, expected = case.build(make)
    return output, make.inputs, expected.double().numpy()


def tolerance(name, device):
    case = CASES[name]
    return case.cuda_tolerance if device == "cuda" and case.cuda_tolerance else case.tolerance


@pytest.mark.parametrize("is_strided", [False, True], ids=["dense", "strided"])
@pytest.mark.parametrize("name", CASES)
def test_the_reference_agrees_with_torch(name, is_strided):
    output, inputs, expected = build(name, is_strided)
    assert relative_error(compute(output, inputs=inputs), expected) <= min(CASES[name].tolerance, 1e-6)


@pytest.mark.parametrize("name", marking_rare(CASES))
def test_a_device_agrees_with_the_reference_between_guard_bytes(name, backend, device):
    output, inputs, _ = build(name)
    actual, expected = compute_guarded(output, backend, inputs), compute(output, inputs=inputs)
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) <= tolerance(name, device)


@pytest.mark.parametrize("name", marking_rare(REPEATED))
def test_a_device_agrees_with_torch_on_strided_inputs(name, backend, device):
    output, inputs, expected = build(name, is_strided=True)
    assert relative_error(compute(output, backend, inputs), expected) <= tolerance(name, device)


@pytest.mark.parametrize("name", [name for name in REPEATED if CASES[name].tokens < CASES[name].capacity])
def test_nothing_is_written_when_no_entry_is_in_use(name, backend):
    output, inputs, _ = build(name)
    nothing = {tensor: values[:0] if tensor.length else values * 0 for tensor, values in inputs.items()}
    assert len(compute_guarded(output, backend, nothing)) == (0 if output.length else output.shape[0])


@pytest.mark.parametrize("dtype", marking_rare(quant.FORMATS))
def test_any_bytes_decode_exactly(dtype, backend):
    """These scales are huge, subnormal, infinite and NaN too."""
    data = np.random.default_rng(0).integers(0, 256, (37, quant.storage_bytes(dtype, [2048])), np.uint8)
    matrix = constant(data, dtype)
    with np.errstate(all="ignore"):
        expected = dequantize(data, dtype)
    for decoded in (ops.cpy(matrix, "F32"), ops.get_rows(matrix, ops.constant(np.arange(37)))):
        assert np.array_equal(compute(decoded, backend), expected, equal_nan=True)


@pytest.mark.parametrize("capacity", [1, 16])
def test_a_nan_is_not_lost_in_quantizing(backend, capacity):
    make = Maker(1, capacity)
    x, _ = make.feed([[np.nan] + [1.0] * 63])
    assert np.isnan(compute(ops.mul_mat(make.matrix("Q8_0", 5, 64)[0], x), backend, make.inputs)).all()


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CASES
        if name.startswith(("attention-F16", "mul_mat-Q4_0", "mul_mat_id-Q4_0", "recurrent-gated"))
    ],
)
def test_the_number_of_threads_does_not_change_one_bit(name):
    output, inputs, _ = build(name)
    one, many = (compute(output, open_backend("cpu", threads=threads), inputs) for threads in (1, 7))
    assert np.array_equal(one, many)


@pytest.mark.parametrize("dtype", [dtype for dtype in quant.FORMATS if dtype not in quant.ENCODABLE])
def test_no_back_end_claims_an_encoder_that_does_not_exist(dtype, backend):
    node = Tensor("encode", dtype, (1, 256), (constant(np.zeros((1, 256), np.float32)),))
    assert not backend.supports(node)
    assert not open_backend("reference").supports(node)


@pytest.mark.parametrize("dtype", ["F32", "F16"])
@pytest.mark.parametrize(("operand", "value"), [(0, np.inf), (0, 1e13), (1, np.inf), (2, np.nan), (2, 1e30)])
def test_a_bad_value_in_one_sequence_does_not_reach_another(backend, dtype, operand, value):
    clean = np.random.default_rng(0).standard_normal((3, 3, 5, 1, 64), np.float32)
    spoilt = clean.copy()
    spoilt[operand, 1, 0, 0, 0] = value
    expected, actual = (
        compute(ops.flash_attn_ext(constant(q), ops.cpy(constant(k), dtype), ops.cpy(constant(v), dtype)), backend)
        for q, k, v in (clean, spoilt)
    )
    assert np.array_equal(actual[::2], expected[::2])


def test_tiny_values_do_not_vanish_in_attention(backend):
    q, k, v = map(constant, np.random.default_rng(0).standard_normal((3, 9, 1, 64), np.float32))
    attended = ops.flash_attn_ext(q * 1e9, k * 1e-9, v * 1e-8)
    assert relative_error(compute(attended, backend), compute(attended)) < 3e-3


def test_a_nan_spoils_its_whole_row_in_a_norm(backend):
    for norm in (ops.norm, ops.rms_norm, ops.l2_norm):
        assert np.isnan(compute(norm(ops.constant([[1, np.nan, 2]])), backend)).all()


def test_the_earlier_of_equal_experts_wins_and_a_nan_still_chooses_distinct_ones(backend):
    """A sigmoid saturates, so a trained router's scores do tie."""
    scores = np.random.default_rng(0).choice(
        np.array([-np.inf, 0, 40, 200], np.float32), (6, 160), p=[0.49, 0.49, 0.01, 0.01]
    )
    scores[0], scores[1, ::3], scores[2] = np.nan, np.nan, 0
    bias = constant(np.zeros(160, np.float32))
    ids = select_experts(constant(scores), 8, gating="sigmoid", bias=bias, groups=8, used_groups=3)
    chosen = compute(ids, backend)
    assert np.array_equal(chosen[2:], compute(ids)[2:])
    assert all(len({*row} & {*range(160)}) == 8 for row in chosen[:2].tolist())


def test_exp_and_softplus_keep_their_digits_at_every_size(backend):
    x = np.array([*np.linspace(-110, 95, 2000), -np.inf, np.inf, np.nan], np.float32)
    with np.errstate(all="ignore"):
        powers, softened = (y.astype(np.float32) for y in (np.exp(x, dtype=float), np.logaddexp(0, x, dtype=float)))
    np.testing.assert_allclose(compute(ops.exp(constant(x)), backend), powers, rtol=1e-6, atol=3e-45)
    np.testing.assert_allclose(compute(ops.softplus(constant(x)), backend), softened, rtol=1e-6, atol=1e-34)


def test_a_masked_logit_without_a_label_adds_no_loss(backend):
    loss = ops.cross_entropy_loss(ops.constant([[1, -np.inf, 2]]), ops.constant([[1.0, 0, 0]]))
    assert compute(loss, backend) == pytest.approx(np.log(1 + np.e))


def test_a_row_may_be_longer_than_a_grid(backend, monkeypatch):
    monkeypatch.setattr("kernels_cuda.rows._MAX_THREADS_IN_A_ROW", 300)
    stack = np.arange(2 * 40 * 50, dtype=np.float32).reshape(2, 40, 50)
    assert np.array_equal(compute(ops.get_rows(constant(stack), ops.constant([1])), backend), stack[1:])
