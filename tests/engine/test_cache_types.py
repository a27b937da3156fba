"""Keys and values that are stored in different types."""

from functools import partial

import gguf
import numpy as np
import pytest

from gpullm import SamplingParams
from tests.comparing import relative_error
from tests.engine import llama_cpp_logits as stored
from tests.engine.small import TOKENS

TYPES = {"key_cache_type": "q8_0", "value_cache_type": "f16"}


@pytest.fixture
def mixed(load):
    return partial(load, **TYPES)


def test_each_is_planned_at_its_own_size(load):
    def cache_bytes(**types):
        return load(device="reference", cache_tokens=1000, **types).placement[0].cache_bytes

    assert 2 * cache_bytes(**TYPES) == cache_bytes(kv_cache_type="q8_0") + cache_bytes(kv_cache_type="f16")
    assert cache_bytes(kv_cache_type="f16", key_cache_type="Q8_0") == cache_bytes(**TYPES)


def test_keys_are_shifted(load, mixed, device):
    expected = stored.remove_and_shift(load(device="reference").sequence(), TOKENS)
    assert 0 < relative_error(stored.remove_and_shift(mixed(device=device).sequence(), TOKENS), expected) < 0.05


def test_decode_and_prefill_give_the_same_bits(mixed):
    whole, single = mixed().sequence(), mixed().sequence()
    single.append(TOKENS[:19])
    assert np.array_equal(single.append(TOKENS[19:20]), whole.append(TOKENS[:20]))


def test_a_state_file_keeps_both_types(load, mixed, tmp_path):
    sequence = mixed().sequence()
    sequence.append(TOKENS[:20]), sequence.save(state := tmp_path / "state")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(state).tensors}
    assert (types["keys.0"], types["values.0"]) == ("Q8_0", "F16")
    assert np.array_equal(mixed().sequence(state=state).append([5]), expected := sequence.append([5]))
    assert relative_error(load().sequence(state=state).append([5]), expected) < 0.05


def test_the_prompt_cache_tells_the_types_apart(load, tmp_path):
    def ask(**types):
        with load(device="reference", prompt_cache=tmp_path, **types) as llm:
            return llm.generate(TOKENS[:40], SamplingParams(max_tokens=3, temperature=0, ignore_eos=True))

    first, again, swapped = ask(**TYPES), ask(**TYPES), ask(key_cache_type="f16", value_cache_type="q8_0")
    assert [one.usage.cached_tokens for one in (first, again, swapped)] == [0, 39, 0]
    assert again.tokens == first.tokens
