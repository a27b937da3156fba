"""`gpullm.ops` as its users meet it. `backends/test_ops.py` has the values of each op."""

import inspect
import re
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

from bench import support_table
from gpullm import DeviceError, UnsupportedError, ops, quant

WITHOUT_AN_ENCODER = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"}
VALUES = np.random.default_rng(0).standard_normal((3, 256), np.float32)


class Foreign:
    """An array that has nothing but DLPack."""

    def __dlpack__(self, **options):
        return VALUES.__dlpack__(**options)

    def __dlpack_device__(self):
        return VALUES.__dlpack_device__()


@pytest.mark.parametrize(
    ("array", "dtype", "expected"),
    [
        (VALUES.astype(np.float64), "F32", VALUES),
        (VALUES.astype(">f4").T, "F32", VALUES.T),
        (VALUES.astype(np.float16), "F16", VALUES.astype(np.float16)),
        (VALUES.astype(ml_dtypes.bfloat16), "BF16", torch.tensor(VALUES).bfloat16().float().numpy()),
        (torch.tensor(VALUES).bfloat16().T, "BF16", torch.tensor(VALUES).bfloat16().float().numpy().T),
        (torch.tensor(VALUES, requires_grad=True), "F32", VALUES),
        (Foreign(), "F32", VALUES),
        ([[1, -2]], "I32", np.array([[1, -2]], np.int32)),
        (2.5, "F32", np.array([2.5], np.float32)),
    ],
)
def test_an_array_of_any_kind_comes_back_as_it_went_in(array, dtype, expected):
    tensor = ops.constant(array)
    result = ops.compute(tensor, device="cpu")
    assert (tensor.dtype, tensor.shape, result.dtype) == (dtype, expected.shape, expected.dtype)
    assert np.array_equal(result, expected)


def test_nothing_is_shared_with_the_caller(device):
    source = VALUES.copy()
    x = ops.constant(source)
    source[:] = 0
    for result in ops.compute_all([x, x, ops.reshape(x, 3, 256), x * 1], device=device):
        assert np.array_equal(result, VALUES)
        result[:] = 0
    assert np.array_equal(ops.compute(x, device=device), VALUES)


def test_a_format_goes_in_and_out_as_the_gguf_package_has_it(device):
    blocks = gguf.quants.quantize(VALUES, gguf.GGMLQuantizationType.Q8_0)
    for tensor in (ops.constant(blocks, "Q8_0"), ops.constant(VALUES, "q8_0"), ops.cpy(ops.constant(VALUES), "Q8_0")):
        assert tensor.shape == VALUES.shape
        assert np.array_equal(ops.compute(tensor, device=device), blocks)


@pytest.mark.parametrize("dtype", sorted(WITHOUT_AN_ENCODER))
def test_cpy_into_a_format_without_an_encoder_is_refused_at_once(dtype):
    assert set(quant.FORMATS) - set(quant.ENCODABLE) == WITHOUT_AN_ENCODER
    for x in (ops.constant(VALUES), support_table.zeros(1, 256, dtype=dtype)):
        with pytest.raises(UnsupportedError, match=f"cannot encode {dtype}"):
            ops.cpy(x, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["Q4_0", "Q4_K"])
def test_what_cuda_cannot_encode_goes_to_the_cpu_with_a_warning(dtype, caplog):
    x = ops.constant(VALUES)
    cache = ops.set_rows(ops.cpy(x * 0, dtype), x[:2] * 2, ops.constant([2, 0]))
    rows = ops.get_rows(cache, ops.constant([0, 1, 2])) + 1
    assert np.allclose(ops.compute(rows, device="cuda"), ops.compute(rows, device="cpu"), atol=1e-6)
    assert np.allclose(ops.compute(rows, device="cpu"), VALUES[[1, 0, 0]] * [[2], [0], [2]] + 1, atol=0.9)
    assert len(re.findall(f"cannot run encode to {dtype} .* so the CPU does", caplog.text)) == (dtype == "Q4_K")


@pytest.mark.cuda
def test_a_head_too_large_for_cuda_is_attended_to_on_the_cpu(caplog):
    x = ops.reshape(ops.constant(np.tile(VALUES, 3)), 3, 1, 768) * 0.1
    attended = ops.flash_attn_ext(x, x, x, causal=True) + 1
    assert np.allclose(ops.compute(attended, device="cuda"), ops.compute(attended, device="reference"), atol=1e-6)
    assert "cannot run flash_attn_ext" in caplog.text


@pytest.mark.cuda
def test_a_state_that_cuda_has_no_kernel_for_is_carried_on_the_cpu(caplog):
    x = ops.reshape(ops.constant(VALUES[:, :10]), 3, 2, 5)
    outputs = [output + 1 for output in ops.rwkv_wkv6(x, x, x, x[0], x, ops.repeat(x[0, :, None], (2, 5, 5)))]
    for pair in zip(*(ops.compute_all(outputs, device=device) for device in ("cuda", "reference")), strict=True):
        assert np.allclose(*pair, atol=1e-5)
    assert "cannot run rwkv_wkv6" in caplog.text


def test_a_long_chain_of_writes_is_planned():
    x = ops.constant(np.zeros((300, 1), np.float32))
    for row in range(300):
        x = ops.set_rows(x, ops.constant([[row + 0.5]]), ops.constant([row]))
    assert np.array_equal(ops.compute(x, device="cpu")[:, 0], np.arange(300) + 0.5)


X, WIDE, CUBE = (ops.constant(np.zeros(shape, np.float32)) for shape in ((2, 32), (2, 64), (3, 2, 32)))
IDS, BLOCKS = ops.constant([0, 1]), support_table.zeros(2, 64, dtype="Q4_0")


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: X + WIDE, ValueError, r"add: constant F32\[2, 32\] and constant F32\[2, 64\] do not broadcast"),
        (lambda: np.ones(32) * X, TypeError, "mul takes tensors, not ndarray; ops.constant makes one"),
        (lambda: X + IDS, TypeError, "add takes floats"),
        (lambda: ops.constant([]), ValueError, "none empty"),
        (lambda: ops.constant([True]), TypeError, "floats or integers, not bool"),
        (lambda: ops.constant([2**31]), ValueError, "do not fit in I32"),
        (lambda: ops.constant(np.zeros((2, 17), np.uint8), "Q4_0"), ValueError, "17 bytes is not a whole number"),
        (lambda: ops.cpy(X, "Q9"), ValueError, "unknown type 'Q9'"),
        (lambda: ops.cpy(X, np.float16), TypeError, "a type is a name"),
        (lambda: ops.cpy(X, "Q4_K"), ValueError, "a multiple of 256 values, not 32"),
        (lambda: ops.cpy(X, "I32"), UnsupportedError, "cannot convert"),
        (lambda: ops.reshape(X, 5, -1), ValueError, r"cannot become \[5, -1\]"),
        (lambda: ops.reshape(BLOCKS, -1, 16), ValueError, "a multiple of 32"),
        (lambda: ops.permute(CUBE, 0, 1, 1), ValueError, "each axis"),
        (lambda: ops.transpose(BLOCKS), TypeError, "convert it with ops.cpy first"),
        (lambda: BLOCKS[:, 8:40], ValueError, "cannot cut"),
        (lambda: X[2], IndexError, "the index 2 is outside"),
        (lambda: X[0, 0, 0], IndexError, "too many indexes"),
        (lambda: X[1:1], ValueError, "cannot be empty"),
        (lambda: X[[0, 1]], TypeError, "see ops.get_rows"),
        (lambda: ops.concat([X, WIDE]), ValueError, "differ in more than axis 0"),
        (lambda: ops.pad(X, -1), ValueError, "a width must be from 0"),
        (lambda: ops.pad(X, 2**31 - 1), ValueError, "an axis must be from 1 to 2147483647"),
        (lambda: ops.repeat(X, (3, 32)), ValueError, "whole number of copies"),
        (lambda: ops.acc(X, WIDE, 0), ValueError, "does not broadcast"),
        (lambda: ops.arange(3, 0), ValueError, "arange"),
        (lambda: ops.get_rows(X, X), TypeError, "needs integers"),
        (lambda: ops.get_rows(X, ops.constant([0, 2])), ValueError, "an index is 2, and there are 2 to choose from"),
        (lambda: ops.get_rows(X, ops.pad(IDS, 1, value=-1)), ValueError, "an index is -1"),
        (lambda: ops.get_rows(X, ops.argmax(X)), ValueError, "an index may be 31"),
        (lambda: ops.get_rows(X, ops.count_equal(IDS, IDS)), ValueError, "an index may be 2"),
        (lambda: ops.set_rows(X, X, ops.constant([1, 1])), ValueError, "appears twice"),
        (lambda: ops.set_rows(X, X, ops.constant([1, 2])), ValueError, "an index is 2"),
        (lambda: ops.set_rows(X, WIDE, IDS), ValueError, "cannot write"),
        (lambda: ops.mul_mat(WIDE, X), ValueError, "the rows of"),
        (lambda: ops.mul_mat(CUBE, CUBE[:2]), ValueError, "not a multiple"),
        (lambda: ops.mul_mat_id(CUBE, X, ops.constant([[0], [3]])), ValueError, "an index is 3"),
        (lambda: ops.solve_tri(X, X), ValueError, "not a square"),
        (lambda: ops.group_norm(CUBE, 3), ValueError, "equal groups"),
        (lambda: ops.rms_norm(X, epsilon=float("nan")), ValueError, "epsilon"),
        (lambda: ops.top_k(X, 33), ValueError, "k must be from 1 to 32"),
        (lambda: ops.soft_max(CUBE, max_bias=8), ValueError, "needs heads, and a mask"),
        (lambda: ops.soft_max(X, CUBE), ValueError, "does not broadcast"),
        (lambda: ops.rope(CUBE, IDS), ValueError, "one position for each token"),
        (lambda: ops.rope(CUBE[:2], IDS, n_ctx_orig=64), ValueError, "need ext_factor=1"),
        (lambda: ops.rope(CUBE[:2], IDS, ext_factor=1), TypeError, "n_ctx_orig"),
        (lambda: ops.flash_attn_ext(CUBE, CUBE[:2], CUBE[:2], causal=True), ValueError, "3 tokens cannot be the last"),
        (lambda: ops.flash_attn_ext(CUBE[:, :1], CUBE, CUBE), ValueError, "cannot attend"),
        (lambda: ops.flash_attn_ext(CUBE, CUBE, CUBE, X), ValueError, "does not broadcast"),
        (lambda: ops.ssm_conv(X, WIDE), ValueError, r"ssm_conv: taps must be \[2, 32\]"),
        (lambda: ops.ssm_conv(X, X[:1]), ValueError, "does not reach beyond"),
        (lambda: ops.ssm_conv(CUBE, X, X), ValueError, r"the state must be \[3, 1, 32\]"),
        (lambda: ops.ssm_scan(X, X, X, X, X), ValueError, r"ssm_scan: b must be \[2, 2\]"),
        (lambda: ops.gated_delta_net(CUBE, CUBE, CUBE, X, X), ValueError, "have different tokens"),
        (lambda: ops.gated_delta_net(CUBE, CUBE, CUBE[:, :1], CUBE, CUBE), ValueError, "not a multiple"),
        (lambda: ops.rwkv_wkv6(CUBE, CUBE, CUBE, WIDE, CUBE), ValueError, r"bonus must be \[2, 32\]"),
        (lambda: ops.rwkv_wkv6(CUBE, CUBE, CUBE, IDS, CUBE), TypeError, "rwkv_wkv6 takes floats"),
        (lambda: ops.im2col(CUBE, 33), ValueError, "does not fit"),
        (lambda: ops.pool_2d(X, "min", 2), ValueError, "'max' or 'avg'"),
        (lambda: ops.compute(VALUES), TypeError, "compute takes tensors"),
        (lambda: ops.compute(X, device="gpu"), ValueError, "unknown device"),
        (lambda: ops.compute(ops.repeat(X, (2**20, 2**20)), device="cpu"), DeviceError, "MiB are needed"),
    ],
)
def test_a_mistake_is_named_and_reaches_no_kernel(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text("utf-8") == support_table.page(), "run python -m bench.support_table"


def test_every_op_is_documented():
    manual = (Path(__file__).parents[1] / "docs" / "ops.md").read_text("utf-8")
    for name in ops.__all__:
        assert inspect.getdoc(getattr(ops, name))
        assert re.search(rf"`(ops\.)?{name}[`(]", manual), name


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
@pytest.mark.parametrize("size", [1e6, 1e-9])
def test_a_matrix_outside_the_range_of_float16_is_multiplied_in_float32(dtype, size):
    """A GPU's tensor cores would round it to infinity or to zero."""
    matrix, x = ops.constant(np.tile(VALUES, (2, 1)) * size, dtype), ops.constant(VALUES)
    expected = VALUES @ ops.compute(matrix, device="cpu").T
    dense = ops.mul_mat(matrix, x)
    routed = ops.mul_mat_id(ops.reshape(matrix, 1, 6, 256), x, ops.constant([[0]] * 3))
    for product in (dense, routed):
        assert product.owner.op == "batched_product"
        np.testing.assert_allclose(ops.compute(product, device="cpu").reshape(3, 6), expected, rtol=1e-4)
    assert ops.mul_mat(ops.constant(VALUES, dtype), x).owner.op == "mul_mat"
