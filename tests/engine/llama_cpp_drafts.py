"""Tiny models with draft heads, and what llama.cpp drafts with them. To store that, with its program on the path:

python -m tests.engine.llama_cpp_drafts [ROW ...]

A row of `tests.models.rows` has a head here if its architecture has an `mtp`, or is Gemma 4.
"""

import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from gpullm.files import ModelFile
from gpullm.models import load_model
from tests.models import tiny
from tests.models.rows.gemma import Gemma4Assistant

STORED = Path(__file__).with_name("stored_drafts")
PROMPT, GUESSES, STEPS = "Who goes there?", 3, 32
LIKELY = slice(260, 266)  # the tokens that a model nearly always says, so that its head is often right


def _likely_head(random, width):
    matrix = random.normal(0, 0.01 * width**-0.5, (tiny.VOCABULARY, width)).astype(np.float32)
    matrix[LIKELY] *= 100
    return matrix


def _with_zero_mean(random, shape):
    """Return the matrices that write to a Nemotron head's residual stream, such that its mean is zero.

    llama.cpp's last norm there subtracts the mean, where gpullm and vLLM have an RMS norm.
    """
    sizes, names = shape.mtp_head(), ("nextn.eh_proj", "attn_output", "ffn_latent_up", "ffn_down_shexp")
    matrices = {name: random.normal(0, sizes[name][1] ** -0.5, sizes[name]).astype(np.float32) for name in names}
    return {f"blk.{shape.layers}.{name}.weight": matrix - matrix.mean(0) for name, matrix in matrices.items()}


def has_head(name):
    with closing(ModelFile(tiny.path(name))) as file:
        return tiny.ROWS[name].task == "logits" and bool(getattr(load_model(file), "mtp", None))


@cache
def files(name):
    """Return the path of a row's model with a head, and the `draft` that loads that."""
    random, shape, stem = np.random.default_rng(4), tiny.ROWS[name].shape, tiny.path(name).with_suffix("")
    output = {"output.weight": _likely_head(random, shape.width)}
    if shape.architecture == "nemotron_h_moe":
        output |= _with_zero_mean(random, shape)
    if shape.architecture == "qwen3next":
        # After a miss, llama.cpp's program restores this model but not the hidden state, and so caches wrong keys.
        output[f"blk.{shape.layers}.attn_output.weight"] = np.zeros(shape.attention()["attn_output"], np.float32)
    if shape.architecture != "gemma4":
        return tiny.write(Path(f"{stem}-mtp.gguf"), name, shape=replace(shape, has_mtp=True), tensors=output), "mtp"
    assistant = Gemma4Assistant(**vars(shape) | {"layers": 2, "width": 64, "experts": 0, "layer_input": 0})
    embedding = {"token_embd.weight": _likely_head(random, assistant.width)}
    draft = tiny.write(Path(f"{stem}-assistant.gguf"), name, shape=assistant, tensors=embedding)
    return tiny.write(Path(f"{stem}-main.gguf"), name, tensors=output), draft


def expected(name):
    """Return llama.cpp's drafts but the first, for which its program gives an assistant no hidden state."""
    return json.loads((STORED / f"{name}.json").read_text())[1:]


def _ask_llama_cpp(name):
    model, draft = files(name)
    flags = ["-m", model, "-p", PROMPT, "-n", STEPS * (GUESSES + 1), "-c", tiny.CONTEXT, "--temp", 0, "--ignore-eos"]
    flags += ["--spec-type", "draft-mtp", "--spec-draft-n-max", GUESSES, "--spec-draft-p-min", 0, "-t", 1, "-v"]
    flags += ["-fa", "off", *(word for flag in ("-ctk", "-ctv", "-ctkd", "-ctvd") for word in (flag, "f32"))]
    flags += ["--presence-penalty", 3, "--repeat-last-n", 2]  # or the text would soon be a loop
    flags += ["-md", draft] * (draft != "mtp")
    run = subprocess.run(["llama-speculative-simple", *map(str, flags)], capture_output=True, errors="replace")
    if run.returncode:
        raise SystemExit(run.stderr[-2000:])
    guesses = [int(token) for token in re.findall(r"draft candidate +0, pos +\d+: +(\d+)", run.stderr)]
    return np.reshape(guesses[: STEPS * GUESSES], (STEPS, GUESSES)).tolist()


if __name__ == "__main__":
    for name in sys.argv[1:] or [path.stem for path in STORED.iterdir()]:
        (STORED / f"{name}.json").write_text(json.dumps(_ask_llama_cpp(name)) + "\n")
