"""What is asked of each tiny model, and llama.cpp's answers. To store those, with llama-cpp-python installed:

python -m tests.models.llama_cpp_outputs [ROW ...]

On a CPU llama.cpp looks GELU up in a table of float16, which moves logits by over 1e-4. So build it without the line
`#define GGML_GELU_FP16` in ggml/src/ggml-cpu/vec.h. This script stores nothing if it finds that table in use.
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np

from gpullm import LLM, Tokenizer
from tests.models import tiny

STORED = Path(__file__).with_name("stored_outputs")

TOKENS = np.random.default_rng(2).integers(5, tiny.VOCABULARY, 48).tolist()
TEXTS = [TOKENS[:9], TOKENS[9:11], TOKENS[11:16]]
QUERY, DOCUMENTS = "w260", ["ab w261", "c", "w262 d"]
COLUMNS = slice(None, None, 4)  # of the logits, those that are stored


def prefill_and_decode(append, name, steps=None):
    """Return the logits of a prompt longer than the window of 8, and then of single tokens and further prompts.

    The further prompts ask only for their last logits.
    """
    if name in tiny.DEEP_ROWS:  # each further size of step would take a second to plan
        return append(TOKENS[:13])[:, COLUMNS]
    rows = [append(TOKENS[32:])] if tiny.EVERY_ROW[name].shape.architecture == "t5" else []  # the encoder's input
    rows.append(append(TOKENS[:13], all_logits=True)[::2])
    rows += (append(TOKENS[start:stop]) for start, stop in ((13, 14), (14, 15), (15, 31), (31, 32))[:steps])
    return np.concatenate(rows)[:, COLUMNS]


def answers(llm, name, steps):
    """Return a model's outputs as rows that `relative_error` compares. A reranker's scores are one row."""
    match tiny.EVERY_ROW[name].task:
        case "vectors":
            return llm.embed(TEXTS, normalize=False)
        case "scores":
            return llm.rerank(QUERY, DOCUMENTS)[None]
    with llm.sequence() as sequence:
        return prefill_and_decode(sequence.append, name, steps)


def run(name, path=None, device="reference", steps=None, **options):
    """Load a tiny model and return its `answers`. `steps` limits how many steps follow the first prompt."""
    with LLM(path or tiny.path(name), device=device, kv_cache_type="f32", **options) as llm:
        return answers(llm, name, steps)


@cache
def expected(name):
    return np.load(STORED / f"{name}.npy")


def _ask_llama_cpp(name):
    from bench.peer import Peer

    task, path = tiny.EVERY_ROW[name].task, tiny.path(name)
    exact = {"flash_attention": False, "float32_cache": True}
    peer = Peer(path, context=tiny.CONTEXT, threads=1, embeddings=task != "logits", **exact)
    if task == "scores":
        tokenizer = Tokenizer.from_file(path)
        return np.array([[peer.embed(tokenizer.encode_pair(QUERY, document)[0])[0] for document in DOCUMENTS]])
    if task == "vectors":
        return np.stack([peer.embed(text) for text in TEXTS])
    return prefill_and_decode(peer.append, name)


if __name__ == "__main__":
    from tests.comparing import relative_error

    if relative_error(run("gpt2"), _ask_llama_cpp("gpt2")) > 2e-5:
        raise SystemExit("gpt2 is far from gpullm's reference; was this llama.cpp built without GGML_GELU_FP16?")
    for name in sys.argv[1:] or tiny.EVERY_ROW:
        np.save(STORED / f"{name}.npy", _ask_llama_cpp(name))
