import pytest

from gpullm import DeviceError
from gpullm.engine.sizing import Limits, fit

GIB = 1 << 30


def sized(free, **asked):
    return fit(
        Limits(**asked),
        trained_context=131072,
        weight_bytes=4 * GIB,
        bytes_per_token=1 << 17,
        free_bytes=free,
        device="cuda:0",
    )


def test_the_defaults_leave_half_of_the_free_memory(caplog):
    assert sized(80 * GIB) == (32768, 64, 8 * 32768)
    assert sized(20 * GIB) == (32768, 64, 65536)
    assert not caplog.text
    assert sized(6 * GIB) == (8192, 64, 8192)
    assert "the context is 8192 tokens and not 32768" in caplog.text


def test_what_was_asked_for_is_given_or_refused():
    assert sized(6 * GIB, context_length=12000).context_length == 12000
    assert sized(80 * GIB, cache_tokens=100) == (100, 64, 100)
    with pytest.raises(DeviceError, match=r"cuda:0 has 6,144 MiB free, but the weights .* need 8,200 MiB"):
        sized(6 * GIB, context_length=32768)
    with pytest.raises(DeviceError, match="has 3,072 MiB free"):
        sized(3 * GIB)
    with pytest.raises(ValueError, match="cache_tokens must be at least context_length"):
        sized(80 * GIB, context_length=200, cache_tokens=100)
