"""A vision tower inside a model, laid out as Ollama 0.24 writes it, reads as the mmproj file of the same checkpoint."""

import re
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from gpullm import ModelError, Tokenizer, quant, store
from gpullm.files import GgufFile, ModelFile, ProjectorFile, fingerprint, weights_digest, writer
from gpullm.progress import no_progress

_ATTENTION = {r"(self_attn|attention)\.([qkv])_proj": r"attn_\2", r"(self_attn|attention)\.o(ut)?_proj": "attn_output"}
_GATED = {r"(mlp|feed_forward)\.(gate|up|down)_proj": r"ffn_\2"}
_QWEN = {r"model\.visual": "v", "blocks": "blk", r"attn\.proj": "attn_out", r"(?<=patch_embed)\.proj|_list": ""}
NAMES = {
    "gemma3": {
        r"vision_tower\.vision_model(\.embeddings)?": "v",
        **{r"encoder\.layers": "blk", "multi_modal_projector": "mm", "_weight$": ".weight", **_ATTENTION},
    },
    "mistral3": {
        **{"vision_tower": "v", r"transformer\.layers": "blk", "multi_modal_projector": "mm"},
        **{"ln_pre": "encoder_norm", "attention_norm": "attn_norm", **_ATTENTION, **_GATED},
    },
    "qwen35": _QWEN,
    "qwen3vlmoe": _QWEN,
}
_SIZES = {"vision.block_count": 2, "vision.embedding_length": 64, "vision.attention.head_count": 2}
_SIZES |= {"vision.patch_size": 4, "vision.num_channels": 3}
_FIXED = _SIZES | {"vision.feed_forward_length": 96}
_QWEN_KEYS = _SIZES | {"vision.spatial_merge_size": 2, "vision.shortest_edge": 256, "vision.longest_edge": 1536}
KEYS = {
    "gemma3": _FIXED | {"vision.image_size": 24, "mm.tokens_per_image": 9},
    "gemma4-small": _FIXED | {"vision.projector.scale_factor": 3},
    "mistral3": _FIXED
    | {"vision.block_count": 3, "vision.image_size": 40, "vision.rope.freq_base": 1e4, "spatial_merge_size": 2},
    "qwen35": _QWEN_KEYS | {"rope.dimension_sections": None, "mrope_sections": [3, 3, 2]},
    "qwen3vlmoe": {
        **_QWEN_KEYS,
        **{"vision.block_count": 3, "vision.deepstack_visual_indexes": [0, 2], "rope.mrope_section": [6, 5, 5]},
        **dict.fromkeys(("rope.dimension_sections", "n_deepstack_layers", "expert_feed_forward_length")),
    },
}
# Our converter adds these to llama.cpp's keys, from settings that Ollama's files lack too.
NOT_STORED = {
    f"clip.vision.{key}" for key in ("image_resize_algo", "max_soft_tokens", "activation", "preproc_image_size")
}


def values(file):
    return {name: quant.decode(file.data(name), entry.dtype) for name, entry in file.tensors.items()}


def tower(name, folder):
    """Yield the names and values of a checkpoint's vision tensors, as Ollama stores them."""
    for stored, array in load_file(folder / "model.safetensors").items():
        for pattern, replacement in NAMES[name].items():
            stored = re.sub(pattern, replacement, stored)
        if ".attn.qkv." in stored:
            yield from zip((stored.replace("attn.qkv", f"attn_{x}") for x in "qkv"), np.split(array, 3), strict=True)
        elif stored.startswith(("v.", "mm.")):
            array = array.reshape(-1, *array.shape[2:]) if array.ndim == 5 else array
            yield stored, array + stored.endswith("soft_emb_norm.weight")


@pytest.fixture
def theirs(saved, ours, tmp_path):
    def write(name, keys=None, dtypes=None, without=()):
        text = GgufFile(ours(case := f"{name}+vision"))
        if name in NAMES:
            arrays = dict(tower(name, saved(case)[0]))
        else:  # Gemma 4's has llama.cpp's names already, and an audio tower beside it
            arrays = values(GgufFile(ours(case, mmproj=True))) | {"mm.a.fc.bias": np.ones(8, np.float32)}
        tensors = [writer.TensorStream(x.name, x.dtype, x.shape, [text.data(x.name)]) for x in text.tensors.values()]
        for stored in arrays.keys() - set(without):
            dtype = (dtypes or {}).get(stored, "F32")
            tensors.append(
                writer.TensorStream(stored, dtype, arrays[stored].shape, [quant.encode(arrays[stored], dtype)])
            )
        own = {f"{text.metadata['general.architecture']}.{key}": value for key, value in KEYS[name].items()}
        entries = text.entries() | {key: x and writer.encoded(x) for key, x in (own | (keys or {})).items()}
        writer.write(path := tmp_path / "theirs", {key: x for key, x in entries.items() if x}, tensors, 32)
        return path

    return write


@pytest.mark.parametrize("name", KEYS)
def test_the_tower_reads_as_the_converted_one(name, theirs, ours):
    path = store.find_mmproj(store.resolve(theirs(name))).fetch(no_progress)
    file, expected = ProjectorFile(path), GgufFile(ours(f"{name}+vision", mmproj=True))
    expected.tensors.pop("v.token_embd.img_break", None)  # the language model has it
    np.testing.assert_equal(values(file), values(expected))
    for stored, entry in file.tensors.items():
        with file.reading(stored, 1, entry.size) as data:
            assert data.tobytes() == expected.data(stored).tobytes()[1:]
    unstated = NOT_STORED if "vision.rope.freq_base" in KEYS[name] else {*NOT_STORED, "clip.rope.freq_base"}
    for key in {key for key in expected.metadata if key.startswith("clip.")} - unstated:
        assert file.metadata[key] == pytest.approx(expected.metadata[key]), key


@pytest.mark.parametrize("name", ["qwen35", "qwen3vlmoe"])
def test_the_text_side_gets_its_keys(name, theirs, ours):
    file, expected = ModelFile(theirs(name)), GgufFile(ours(f"{name}+vision")).metadata
    np.testing.assert_equal({key: file.metadata[key] for key in expected}, dict(expected))
    stored = GgufFile(file.paths[0])
    assert fingerprint(file, file.stored_metadata) == fingerprint(stored, stored.metadata)
    assert file.has_translated_settings == (name == "qwen3vlmoe")  # for the size of its experts


def test_gemma_3_s_image_tokens_are_special_and_no_space_follows_them(theirs, ours):
    metadata = GgufFile(ours("gemma3+vision")).metadata
    ids = [metadata["tokenizer.ggml.tokens"].index(token) for token in ("<start_of_image>", "<end_of_image>")]
    (types := metadata["tokenizer.ggml.token_type"].copy())[ids] = 1
    path = theirs("gemma3", {"tokenizer.ggml.token_type": types.tolist(), "tokenizer.ggml.add_space_prefix": None})
    text = "Look\n\n<start_of_image><end_of_image>\n\nand tell"
    tokens, expected = (Tokenizer.from_file(one).encode(text) for one in (path, ours("gemma3+vision")))
    assert (tokens, set(ids) < set(tokens)) == (expected, True)


def test_a_v_that_alone_is_quantized_joins_q_and_k(theirs, ours):
    dtypes = {f"v.blk.0.attn_{part}.weight": dtype for part, dtype in zip("qkv", ("F16", "F16", "Q8_0"), strict=True)}
    name, file = "v.blk.0.attn_qkv.weight", ProjectorFile(theirs("qwen35", dtypes=dtypes))
    expected = values(GgufFile(ours("qwen35+vision", mmproj=True)))[name]
    expected[128:] = quant.decode(quant.encode(expected[128:], "Q8_0"), "Q8_0")
    assert np.array_equal(values(file)[name], expected.astype(np.float16))


def test_the_tower_s_digest_is_never_taken_for_the_model_s(theirs, monkeypatch, tmp_path):
    monkeypatch.setenv("GPULLM_CACHE", str(tmp_path))
    monkeypatch.setattr(sys.modules["gpullm.files.fingerprint"], "_SETTLING_SECONDS", -1)
    path = theirs("qwen35")
    assert weights_digest(ProjectorFile(path)) != weights_digest(ModelFile(path))


def test_an_incomplete_tower_and_a_model_without_one_are_errors(theirs, ours):
    with pytest.raises(ModelError, match=r"theirs: the vision tensor v\.blk\.1\.attn_k\.bias is missing"):
        ProjectorFile(theirs("qwen35", without=["v.blk.1.attn_k.bias"]))
    with pytest.raises(ModelError, match=r"F32\.gguf: not a vision projector .* 'qwen35'"):
        ProjectorFile(ours("qwen35+vision"))
