"""Quantized formats through the float16 matmul, which rounds less than the int8 one that the op cases allow for."""

import pytest

from gpullm.quant import FORMATS, block_values
from tests.backends.cuda_kernels import assert_agrees, settle
from tests.backends.op_cases.matmul import mul_mat, mul_mat_id
from tests.backends.op_cases.table import FLOAT16, TYPICAL_FORMATS, Maker
from tests.rare import marking_rare

pytestmark = pytest.mark.cuda

CODED = [dtype for dtype in FORMATS if block_values(dtype) > 1]


@pytest.fixture(autouse=True)
def float16(monkeypatch):
    settle(monkeypatch, "matmul", method="float16")


@pytest.mark.parametrize(
    ("tokens", "capacity", "options"),
    [
        *((*sizes, {"dtype": "Q4_0", "rows": 150, "columns": 160}) for sizes in [(50, 50), (133, 512)]),
        *((*sizes, {"dtype": "Q4_0", "rows": 70, "columns": 32 * 83}) for sizes in [(2, 2), (33, 64)]),  # five splits
        *((7, 16, {"dtype": "Q4_K", "rows": 70, "added": added}) for added in ("residual", "bias")),
        *((66, 70, {"dtype": "Q8_0", "rows": 21, "columns": 96, "added": added}) for added in ("residual", "bias")),
    ],
    ids=str,
)
def test_a_matmul(cuda, tokens, capacity, options):
    make = Maker(tokens, capacity)
    assert_agrees(mul_mat(make, **options)[0], make, cuda, FLOAT16)


@pytest.mark.parametrize("dtype", marking_rare(CODED))
def test_every_format(cuda, dtype):
    """A ragged tile does not depend on the format. Without one, the machine-code check compiles this very kernel."""
    make = Maker(13, 16)
    assert_agrees(mul_mat(make, dtype=dtype, rows=77 if dtype in TYPICAL_FORMATS else 48)[0], make, cuda, FLOAT16)


@pytest.mark.parametrize("dtype", [dtype for dtype in CODED if dtype in TYPICAL_FORMATS])
def test_experts(cuda, dtype):
    make = Maker(5, 6)
    assert_agrees(mul_mat_id(make, dtype=dtype, experts=2)[0], make, cuda, FLOAT16)
