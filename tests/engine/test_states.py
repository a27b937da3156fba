import errno
import importlib
import os
from dataclasses import replace

import gguf
import numpy as np
import pytest

from gpullm import LLM, ContextOverflowError, ModelError, UnsupportedError
from gpullm.engine import state_file
from gpullm.files import GgufFile, weights_digest
from tests.comparing import relative_error
from tests.engine.small import SHAPE, TOKENS, assert_nothing_is_held, lora_tensors, write_lora
from tests.models import tiny
from tests.models.tiny import write_model


@pytest.fixture
def state(load, tmp_path):
    with load().sequence() as sequence:
        sequence.append(TOKENS[:20])
        sequence.save(tmp_path / "saved.state")
    return tmp_path / "saved.state"


@pytest.mark.parametrize("cache", ["f16", "bf16", "q8_0", "q4_0"])
def test_an_edited_sequence_comes_back_bit_for_bit(load, tmp_path, cache):
    """It is longer than what is copied at once."""
    sequence = load(kv_cache_type=cache, context_length=400).sequence()
    sequence.append(TOKENS[:300]), sequence.append_embeddings(np.ones((2, 64))), sequence.remove(5, 9)
    sequence.save(tmp_path / "state")
    restored = load(kv_cache_type=cache, context_length=300).sequence(state=str(tmp_path / "state"))
    assert (restored.tokens, restored.positions) == (sequence.tokens, sequence.positions)
    assert np.array_equal(restored.append([5]), sequence.append([5]))


def test_a_state_is_converted_to_another_type_of_cache_and_back(load, state, device):
    expected = load().sequence(state=state).append([5])
    load(device=device, kv_cache_type="q8_0").sequence(state=state).save(state)
    assert 0 < relative_error(load(device=device).sequence(state=state).append([5]), expected) < 0.05


def test_an_empty_sequence_can_be_saved(load, tmp_path):
    (llm := load()).sequence().save(tmp_path / "state")
    assert len(llm.sequence(state=tmp_path / "state")) == 0


def test_the_gguf_package_reads_it(state):
    reader = gguf.GGUFReader(state)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    assert list(tensors) == ["tokens", "positions", "keys.0", "values.0", "keys.1", "values.1", "checksum"]
    assert (tensors["tokens"].tolist(), tensors["keys.1"].shape) == (TOKENS[:20], (20, 1, 32))
    assert reader.fields["gpullm.state.version"].contents() == state_file.VERSION


def test_it_is_tied_to_its_model_and_adapters(load, path, state, tmp_path):
    others = [
        load(write_model(tmp_path / "tuned.gguf", SHAPE, "F32", seed=1)),
        load(write_model(tmp_path / "deeper.gguf", replace(SHAPE, layers=3), "F32")),
        load(metadata_overrides={"llama.rope.freq_base": 5000.0}),
    ]
    for other in others:
        with pytest.raises(ModelError, match=r"saved\.state: it was saved from another model"):
            other.sequence(state=state)
    (tmp_path / "renamed.gguf").write_bytes(path.read_bytes())
    llm, lora = load(tmp_path / "renamed.gguf"), write_lora(tmp_path / "lora.gguf", lora_tensors(SHAPE))
    assert len(llm.sequence(state=state)) == 20
    llm.sequence(adapters=[llm.load_adapter(lora)]).save(state)
    llm.sequence(state=state, adapters=[llm.load_adapter(lora)])
    for adapters in ([], [llm.load_adapter(lora, scale=2)]):
        with pytest.raises(ModelError, match="saved with other adapters"):
            llm.sequence(state=state, adapters=adapters)


def test_what_cannot_be_restored_is_named(load, path, state, monkeypatch):
    with pytest.raises(ModelError, match="not a state file"):
        load().sequence(state=path)
    with pytest.raises(ModelError, match="this file is a saved sequence"):
        LLM(state, device="cpu")
    with pytest.raises(ContextOverflowError, match="20 tokens do not fit in the context of 16"):
        load(context_length=16).sequence(state=state)
    held = (llm := load(cache_tokens=30)).sequence(state=state)
    with pytest.raises(ContextOverflowError, match="room for 10 more of its 30 tokens, not 20"):
        llm.sequence(state=state)
    with monkeypatch.context() as patch:
        patch.setattr(state_file, "VERSION", 3)
        held.save(state)
    with pytest.raises(UnsupportedError, match="of version 3, and this gpullm reads up to 2"):
        llm.sequence(state=state)
    held.close()
    assert_nothing_is_held(llm)


def test_a_failed_save_leaves_the_old_file(load, state, monkeypatch):
    def full_disk(*arguments):
        yield np.zeros(5)
        raise OSError(errno.ENOSPC, "No space left on device")

    before, sequence = state.read_bytes(), load().sequence(state=state)
    monkeypatch.setattr(state_file, "_read_rows", full_disk)
    with pytest.raises(OSError, match="No space left"):
        sequence.save(state)
    assert (state.read_bytes(), list(state.parent.iterdir())) == (before, [state])


def test_it_is_tied_to_every_weight(load, tmp_path):
    weights = tiny.weights("llama")
    load(tiny.write(tmp_path / "a.gguf", "llama", tensors=weights)).sequence().save(state := tmp_path / "state")
    load(tiny.write(tmp_path / "copy.gguf", "llama", tensors=weights)).sequence(state=state)
    weights["token_embd.weight"][15, 3] += 0.01
    with pytest.raises(ModelError, match="differs in some of its weights"):
        load(tiny.write(tmp_path / "b.gguf", "llama", tensors=weights)).sequence(state=state)


def test_a_model_s_digest_is_remembered_only_while_its_file_stays(path, tmp_path, monkeypatch):
    fingerprints = importlib.import_module("gpullm.files.fingerprint")
    monkeypatch.setenv("GPULLM_CACHE", str(tmp_path))
    monkeypatch.setattr(fingerprints, "_SETTLING_SECONDS", -1)
    (model := tmp_path / "model.gguf").write_bytes(data := path.read_bytes())
    digest, status = weights_digest(GgufFile(model)), model.stat()
    with monkeypatch.context() as patch:
        patch.delattr(fingerprints, "_hash_weights")
        assert weights_digest(GgufFile(model)) == digest
    while model.stat().st_ctime_ns == status.st_ctime_ns:
        model.write_bytes(data[:-3000] + b"edit" + data[-2996:])
        os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert weights_digest(GgufFile(model)) != digest


def test_no_changed_byte_of_the_header_goes_unnoticed(load, state):
    llm, data = load(), state.read_bytes()
    for at in range(data.index(b"checksum") + 32):
        state.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises((ModelError, UnsupportedError, ContextOverflowError)):
            llm.sequence(state=state)
