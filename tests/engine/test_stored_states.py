"""State files of each version, as gpullm wrote them then, open whole. So do the models that they belong to.

The files in `stored_states/` must never change. Run as a module, this writes those that today's version lacks.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench.synthetic import write_model
from gpullm import LLM
from gpullm.engine.states import VERSION
from tests.comparing import relative_error
from tests.engine.small import lora_tensors, write_lora
from tests.models import tiny

FOLDER = Path(__file__).with_name("stored_states")
CACHE_TYPES = {"llama": "q8_0", "gemma2": "f16", "mamba": "f16", "t5": "bf16"}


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


def _write_missing():
    for name in CACHE_TYPES:
        row = tiny.ROWS[name]
        heads = {"heads": 1, "key_heads": 1, "head_size": 32, "feed_forward": 32} if row.shape.heads else {}
        shape = replace(row.shape, width=32, **heads)
        if not (model := FOLDER / f"{name}.model").exists():
            write_model(model, shape, "F16", metadata=row.metadata(row.keys))
            if name == "llama":
                write_lora(FOLDER / "llama.adapter", lora_tensors(shape, rank=1))
        if not (state := FOLDER / f"{name}.version-{VERSION}.state").exists():
            llm, adapters = opened(name)
            fill(llm.sequence(adapters=adapters), name).save(state)


if __name__ == "__main__":
    _write_missing()
