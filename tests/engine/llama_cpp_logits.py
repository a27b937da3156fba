"""llama.cpp's logits after edits and under adapters. To store them again, with llama-cpp-python installed:

python -m tests.engine.llama_cpp_logits
"""

import ctypes
import tempfile
from pathlib import Path

import numpy as np

from tests.checkpoints import TEXT
from tests.engine import small
from tests.models import formats

STORED = Path(__file__).with_suffix(".npz")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:F16"
COLUMNS = slice(None, None, 16)  # of the real model's logits, those that are stored

SHAPE = formats.MODELS["experts"][0]  # of the model that the adapters are for
LORA_SCALE, CONTROL_SCALE = 0.7, -1.5


def remove_and_shift(sequence, tokens):
    sequence.append(tokens[:24])
    sequence.remove(4, 14)
    sequence.shift(14, None, -10)
    return np.concatenate([sequence.append(tokens[24:27], all_logits=True), sequence.append(tokens[27:28])])


def divide_and_shift(sequence, tokens):
    sequence.append(tokens[:24])
    sequence.divide(0, 16, 4)
    sequence.shift(16, 24, -12)
    return sequence.append(tokens[24:27], all_logits=True)


def plain(sequence, tokens):
    return np.concatenate([sequence.append(tokens[:6], all_logits=True), sequence.append(tokens[6:7])])


if __name__ == "__main__":
    import llama_cpp

    from bench.peer import Peer
    from gpullm import Tokenizer
    from gpullm.conversion import locate
    from gpullm.progress import no_progress
    from tests.models.tiny import write_model

    def peer(path):
        return Peer(path, context=256, threads=1, flash_attention=False, float32_cache=True)

    real = locate(REAL_MODEL, no_progress)
    stored = {"real tokens": np.array(Tokenizer.from_file(real).encode(TEXT[0])[:28])}
    stored["real"] = remove_and_shift(peer(real), stored["real tokens"].tolist())[:, COLUMNS]
    with tempfile.TemporaryDirectory() as folder:
        path = write_model(Path(folder, "small.gguf"), small.SHAPE, "F32")
        stored |= {edit.__name__: edit(peer(path), small.TOKENS) for edit in (remove_and_shift, divide_and_shift)}
        path = formats.write(Path(folder), "experts")[0]
        adapted, lora = peer(path), small.write_lora(Path(folder, "lora.gguf"), small.lora_tensors(SHAPE))
        handle = llama_cpp.llama_adapter_lora_init(adapted.model, bytes(lora))
        handles, scales = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(handle), (ctypes.c_float * 1)(LORA_SCALE)
        llama_cpp.llama_set_adapters_lora(adapted.context, handles, 1, scales)
        stored["lora"] = plain(adapted, formats.TOKENS)
        adapted.clear()
        rows = small.directions(SHAPE) * np.float32(CONTROL_SCALE)
        data = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        llama_cpp.llama_set_adapter_cvec(adapted.context, data, rows.size, SHAPE.width, 1, SHAPE.layers)
        stored["lora and control vector"] = plain(adapted, formats.TOKENS)
    np.savez_compressed(STORED, **stored)
