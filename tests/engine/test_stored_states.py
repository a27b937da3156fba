"""State files of each version, as gpullm wrote them then, open whole. So do the models that they belong to.

The files in `stored_states/` must never change. Run as a module, this writes those that today's version lacks.
"""

from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from gpullm import LLM, ModelError
from gpullm.engine.state_file import VERSION
from gpullm.files.writer import uint32
from tests.comparing import relative_error
from tests.engine.small import lora_tensors, write_lora
from tests.models import tiny
from tests.models.tiny import write_model

FOLDER = Path(__file__).with_name("stored_states")
CACHE_TYPES = {"llama": "q8_0", "gemma2": "f16", "mamba": "f16", "t5": "bf16"}
# Version 1 computed these otherwise: without the window, with the long factors at any length, and with another rope.
CORRECTED = {
    "phi3-window": ("phi3", {"attention.sliding_window": tiny.WINDOW}),
    "phi3-short": ("phi3", {"rope.scaling.original_context_length": 32}),
    "gemma3-ollama": ("gemma3", {"rope.freq_base": None, "rope.global.freq_base": 1e6, "rope.local.freq_base": 50.0}),
}
CACHE_TYPES |= dict.fromkeys(CORRECTED, "f32")


def opened(name):
    llm = LLM(FOLDER / f"{name}.model", device="reference", kv_cache_type=CACHE_TYPES[name], context_length=64)
    return llm, [llm.load_adapter(FOLDER / "llama.adapter", scale=0.5)] if name == "llama" else []


def fill(sequence, name):
    sequence.append(range(10, 22))
    if name == "llama":
        sequence.append_embeddings(np.eye(2, 32))
        sequence.remove(3, 5)
        sequence.shift(5, None, 7)
    sequence.append([30, 31])
    return sequence


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("name", CACHE_TYPES)
def test_it_goes_on_as_if_it_had_never_been_saved(name, version):
    llm, adapters = opened(name)
    with llm:
        restored = llm.sequence(state=FOLDER / f"{name}.version-{version}.state", adapters=adapters)
        fresh = fill(llm.sequence(adapters=adapters), name)
        assert (restored.tokens, restored.positions) == (fresh.tokens, fresh.positions)
        assert relative_error(restored.append([40]), fresh.append([40])) < 1e-4


def test_version_1_s_header_is_checked_though_no_checksum_covers_it(tmp_path):
    key, state = b"gpullm.state.source", tmp_path / "state"
    state.write_bytes((FOLDER / "t5.version-1.state").read_bytes().replace(key + uint32(12), key + uint32(11)))
    with opened("t5")[0] as llm, pytest.raises(ModelError, match="damaged: the decoder does not start after"):
        llm.sequence(state=state)
    state.write_bytes((FOLDER / "gemma2.version-1.state").read_bytes())
    *_, type_code, _offset = gguf.GGUFReader(state, "r+").tensors[2].field.parts
    type_code[0] = gguf.GGMLQuantizationType.BF16
    with opened("gemma2")[0] as llm, pytest.raises(ModelError, match="keys and values are not all of one type"):
        llm.sequence(state=state)


def _write_missing():
    for name in CACHE_TYPES:
        row, keys = CORRECTED.get(name, (name, {}))
        row, extras = tiny.ROWS[row], {}
        for number, extra in enumerate(row.extras if keys else ()):  # LongRoPE's factors
            extras[extra] = np.linspace(1, 9 - 7 * number, 12, dtype=np.float32)
        heads = {"heads": 1, "kv_heads": 1, "head_size": 32, "feed_forward": 32} if row.shape.heads else {}
        shape = replace(row.shape, width=32, **heads)
        if not (model := FOLDER / f"{name}.model").exists():
            write_model(model, shape, "F16", metadata=row.metadata(row.keys | keys), tensors=extras)
            if name == "llama":
                write_lora(FOLDER / "llama.adapter", lora_tensors(shape, rank=1))
        if not (state := FOLDER / f"{name}.version-{VERSION}.state").exists():
            llm, adapters = opened(name)
            fill(llm.sequence(adapters=adapters), name).save(state)


if __name__ == "__main__":
    _write_missing()
