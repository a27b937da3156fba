"""Our files beside those of llama.cpp's converter. These run only where `GPULLM_TEST_LLAMA_CPP` names its source."""

import re

import numpy as np
import pytest

from gpullm import Tokenizer
from gpullm.files import GgufFile
from tests.comparing import relative_error
from tests.conversion.cases import CASES, DECODERS, HEADS
from tests.conversion.conftest import WITH_TOWERS
from tests.conversion.test_families import TOKENS
from tests.conversion.test_vocabulary import SAMPLES

# Descriptions, defaults that one of the two writes out, and what the tokenizers' ids are compared for.
_NOT_COMPARED = (
    r"general\.(name|size_label|file_type)|gpullm\."
    r"|tokenizer\.ggml\.(add_|scores|token_type$|seperator|metaspace|normalizer\.strip_accents|[lr]strip|max_word)"
)
_DIFFERENCES = {
    **dict.fromkeys(("mixtral", "granite", "granitemoe", "smollm3"), r"(key|value)_length"),  # the default
    "ministral": r"yarn_attn_factor",  # which llama.cpp derives from `yarn_log_multiplier`
    **dict.fromkeys(("glm4moe", "glm-flash"), r"opening|unknown_token_id"),  # byte-level BPE never gives the latter
    "llama4": r"sliding_window|temperature",  # the defaults
    "gemma2": r"rope\.freq_base",  # the default
    "glm4": r"opening|(bos|eot|unknown)_token_id",  # they drop the first, and fix the rest by the real vocabulary
    **dict.fromkeys(("inkling2", "inkling2_loop"), r"ggml\.(pre|eot)"),  # the test names theirs; they repeat the EOS
    "phi3": r"sliding_window_pattern",
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), r"rope\.|rms_epsilon"),  # it has no RoPE; for older readers
    **dict.fromkeys(("granitehybrid", "granitehybrid-dense", "granite4"), r"(key|value)_length"),  # the default
    "xlm-r-reranker": r"pooling_type|ggml\.tokens",  # they leave out <mask>
    "gemma-embedding": r"attention\.causal",  # the default
    **dict.fromkeys(
        ("modern-bert", "modern-bert-reranker"),  # defaults, and what only one of the two tasks reads
        r"_epsilon|sliding_window_pattern|scaling\.type|vocab_size|output_labels|bert\.pooling_type",
    ),
    "cross-encoder": r"pooling_type|^cls\.(weight|bias)",  # they leave out the pooler
    "t5": r"dec\.output_norm",  # we fold the scale of the logits into it
}
_ADDED = {
    "idefics3": ["vision.image_splitting"],
    "qwen3vl_merger": ["rope.freq_base", "vision.image_min_pixels", "vision.image_max_pixels"],
    "gemma3": [],
    "gemma4v": ["rope.freq_base", "vision.projector.scale_factor", "vision.max_soft_tokens"],
    "gemma4uv": ["vision.projector.scale_factor", "vision.max_soft_tokens"],
    "pixtral": [
        *("rope.freq_base", "vision.preproc_image_size", "vision.activation"),
        *("vision.projector.activation", "vision.projector.layer_norm_epsilon"),
    ],
}
_AUDIO = r"audio|^(mm\.)?a\."
_TOWER_DIFFERENCES = {
    "gemma3+vision": r"mm\.input_projection",  # theirs is always F16
    "mistral3+vision": r"img_break",  # which they leave out, although llama.cpp needs it
}


def assert_same(one, other, differences):
    is_spared = re.compile(f"{_NOT_COMPARED}|{differences}").search
    keys = {key for key in {*one.metadata, *other.metadata} if not is_spared(key)}
    assert not {key for key in keys if not np.array_equal(one.metadata.get(key), other.metadata.get(key))}

    tensors, expected = (
        {tensor: (entry.dtype, entry.shape) for tensor, entry in file.tensors.items() if not is_spared(tensor)}
        for file in (one, other)
    )
    assert tensors == expected
    for tensor in tensors:
        if tensor.endswith(("ssm_a", "rope_freqs.weight")):  # computed, in NumPy here and in torch there
            np.testing.assert_allclose(one.data(tensor).view("f4"), other.data(tensor).view("f4"), rtol=1e-6)
        else:
            assert one.data(tensor).tobytes() == other.data(tensor).tobytes(), tensor


@pytest.mark.parametrize("name", [*CASES, *HEADS, *WITH_TOWERS])
def test_both_converters_write_the_same(ours, theirs, name):
    one, other = GgufFile(ours(name)), GgufFile(theirs(name))
    assert_same(one, other, _DIFFERENCES.get(name, "^$"))
    tokenizer, their_tokenizer = Tokenizer(one.metadata), Tokenizer(other.metadata)
    add_special = "tokenizer.ggml.opening" not in one.metadata
    for text in SAMPLES:
        assert tokenizer.encode(text, add_special=add_special) == their_tokenizer.encode(text, add_special=add_special)
    assert tokenizer.end_tokens == their_tokenizer.end_tokens


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_both_converters_write_the_same_mmproj(ours, theirs, name):
    one, other = GgufFile(ours(name, mmproj=True)), GgufFile(theirs(name, mmproj=True))
    added = {key for key in one.metadata if key not in other.metadata and key.startswith("clip.")}
    assert added == {f"clip.{key}" for key in ("vision.image_resize_algo", *_ADDED[WITH_TOWERS[name].projector])}
    assert_same(one, other, "|".join([*added, _AUDIO, _TOWER_DIFFERENCES.get(name, "^$")]))


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_makes_the_same_of_both_files(ours, theirs, name):
    pytest.importorskip("llama_cpp")
    from bench.peer import Peer

    one, other = (Peer(path, context=64, threads=1, flash_attention=False) for path in (ours(name), theirs(name)))
    if name in DECODERS:
        assert relative_error(*(peer.append(TOKENS, all_logits=True) for peer in (one, other))) < 1e-4
