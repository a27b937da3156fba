"""A file that is laid out as Ollama's library has it gives the results of the same model from llama.cpp's converter."""

import re

import jinja2
import numpy as np
import pytest

from gpullm import LLM, Chat, Tokenizer, UnsupportedError
from gpullm.files import GgufFile, writer
from gpullm.files.ollama import translate
from tests.models import tiny
from tests.models.llama_cpp_outputs import run
from tests.tokenizers.samples import small

TOWER = ["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight", "a.conv1d.0.weight", "mtp.fc.weight"]
TOKENS = tiny.ROWS["gemma3"].shape.tokenizer()


def rewritten(source, path, renames, keys=None, extras=()):
    """`renames` are patterns for keys and tensors alike. A key of None is left out."""

    def renamed(name):
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    file = GgufFile(source)
    entries = {renamed(key): value for key, value in file.entries().items()}
    entries |= {key: value if value is None else writer.encoded(value) for key, value in (keys or {}).items()}
    tensors = [
        writer.TensorStream(renamed(name), x.dtype, x.shape, [file.data(name)]) for name, x in file.tensors.items()
    ]
    tensors += [writer.TensorStream(name, "F32", (8,), [np.ones(8, np.float32)]) for name in extras]
    writer.write(path, {key: value for key, value in entries.items() if value}, tensors, 32)
    return path


_GEMMA3 = {"attention.layer_norm_rms_epsilon": 1e-6}
LAYOUTS = {
    "gemma3:1b": (
        "gemma3",
        {"rope.freq_base": 5e5, "rope.freq_base_swa": 300.0},
        {r"rope\.freq_base$": "rope.global.freq_base", r"rope\.freq_base_swa": "rope.local.freq_base"},
        {},
    ),
    "gemma3:4b": (
        "gemma3",
        _GEMMA3 | {"context_length": 131072},
        {},
        {
            **dict.fromkeys(f"gemma3.{key}" for key in (*_GEMMA3, *tiny.ROWS["gemma3"].keys)),
            "gemma3.mm.tokens_per_image": 256,
            "tokenizer.ggml.tokens": [*TOKENS["tokens"], "<image_soft_token>"],
        },
    ),
    "embeddinggemma": (
        "gemma-embedding",
        {},
        {"^gemma-embedding": "gemma3", r"^dense_2\.": "dense.0.", r"^dense_3\.": "dense.1.", "^output_norm": "norm"},
        {"general.architecture": "gemma3"},
    ),
    "gemma4": (
        "gemma4-experts",
        {},
        {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"},
        {"gemma4.audio.block_count": 1},
    ),
    "mistral3": (
        "mistral3",
        {"rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.yarn_beta_slow": 0.1},
        {
            "yarn_beta": "beta",
            "yarn_log_multiplier": "mscale_all_dim",
            "attention.temperature_scale": "rope.scaling_beta",
        },
        {"mistral3.rope.scaling.mscale": 1.0, "mistral3.image_token_index": 10, "mistral3.vision.patch_size": 14},
    ),
    "gptoss": (
        "gpt-oss",
        {},
        {"^gpt-oss": "gptoss", "attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_norm": "ffn_norm"},
        {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None, "gptoss.expert_feed_forward_length": None},
    ),
    "qwen3.5": (
        "qwen35moe",
        {},
        {r"ssm_dt\.bias": "ssm_dt"},
        {
            **{"qwen35moe.attention.head_count_kv": [0, 2, 0], "qwen35moe.full_attention_interval": None},
            **{"qwen35moe.ssm.v_head_reordered": True, "qwen35moe.rope.mrope_interleaved": True},
            **{"qwen35moe.norm_top_k_prob": True, "qwen35moe.mrope_sections": [11, 11, 10]},
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_logits_are_the_same(layout, tmp_path):
    name, usual_keys, renames, keys = LAYOUTS[layout]
    usual = tiny.write(tmp_path / "usual.gguf", name, keys=usual_keys)
    theirs = rewritten(usual, tmp_path / "theirs.gguf", renames, keys, TOWER)
    assert np.array_equal(*(run(name, path, steps=1, context_length=64) for path in (usual, theirs)))


def test_gemma_3_gets_its_chat_template(tmp_path):
    path = rewritten(tiny.path("gemma3"), tmp_path / "theirs.gguf", {}, {"gemma3.rope.local.freq_base": 1e4})
    with LLM(path, device="reference") as llm:
        text = llm.render(Chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi "}]))
    assert text == "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"


def test_that_template_writes_an_image_as_google_s_does():
    source = translate({"general.architecture": "gemma3"}, {"v.post_layernorm.bias": None})[0][
        "tokenizer.chat_template"
    ]
    parts = [{"type": "text", "text": "What is\n"}, {"type": "image"}, {"type": "text", "text": " here?"}]
    text = jinja2.Template(source).render(messages=[{"role": "user", "content": parts}])
    assert text == "<start_of_turn>user\nWhat is<start_of_image>here?<end_of_turn>\n"


def test_gemma_4_s_tokenizer_is_not_sentencepiece_whatever_the_file_says(tmp_path):
    keys = {
        f"tokenizer.ggml.{key}": writer.encoded(list(x) if isinstance(x, tuple) else x)
        for key, x in small("gemma4").items()
    }
    keys["general.architecture"], ids = writer.text("gemma4"), []
    for scheme in ("gemma4", "llama"):
        writer.write(path := tmp_path / scheme, keys | {"tokenizer.ggml.model": writer.text(scheme)}, [], 32)
        ids.append(Tokenizer.from_file(path).encode("I'm sure they are right"))
    assert ids[0] == ids[1]


def test_interleaved_experts_are_refused(tmp_path):
    keys, renames = {"general.architecture": "gptoss"}, {"ffn_gate_exps": "ffn_gate_up_exps"}
    with pytest.raises(UnsupportedError, match="interleaved rows; pull it again"):
        LLM(rewritten(tiny.path("gpt-oss"), tmp_path / "first.gguf", renames, keys))
