"""Multi-head latent attention at the sizes of real models, whose kernels take long to compile."""

import pytest

from tests.backends.op_cases.attention import attention
from tests.backends.op_cases.table import FLOAT16, FLOAT32, Maker
from tests.comparing import compute, relative_error


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "capacity"), [(2, 4), (5, 16)], ids=["decode", "prefill"])
@pytest.mark.parametrize(("heads", "dtype"), [(20, "F16"), (64, "F16"), (16, "Q4_0")])
def test_a_latent_of_512_agrees_with_torch(backend, device, heads, dtype, tokens, capacity):
    make = Maker(tokens, capacity)
    output, expected = attention(
        make, dtype=dtype, heads=heads, kv_heads=1, size=576, latent_size=512, lengths=[9, 170]
    )
    error = relative_error(compute(output, backend, make.inputs), expected.numpy())
    assert error < (FLOAT16 if device == "cuda" else FLOAT32)
