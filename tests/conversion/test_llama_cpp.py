"""Our files beside those of llama.cpp's converter. These run only where `GPULLM_TEST_LLAMA_CPP` names its source."""

import re

import numpy as np
import pytest

from gpullm import Tokenizer
from gpullm.files import GgufFile
from tests.comparing import relative_error
from tests.conversion.cases import CASES, DECODERS
from tests.conversion.test_families import TOKENS
from tests.conversion.test_vocabulary import SAMPLES

# Descriptions, defaults that one of the two writes out, and what the tokenizers' ids are compared for.
_NOT_COMPARED = (
    r"general\.(name|size_label|file_type)|gpullm\."
    r"|tokenizer\.ggml\.(add_|scores|token_type$|seperator|metaspace|normalizer\.strip_accents|[lr]strip|max_word)"
)
_DIFFERENCES = {
    "mixtral": r"(key|value)_length",  # the default
    "ministral": r"yarn_attn_factor",  # which llama.cpp derives from `yarn_log_multiplier`
    "gemma2": r"rope\.freq_base",  # the default
    "phi3": r"sliding_window_pattern",
    "qwen35": r"block_count|recurrent_layers|nextn|^blk\.4\.",  # we leave out the layer for drafts
    "cross-encoder": r"pooling_type|^cls\.(weight|bias)",  # they leave out the pooler
    "t5": r"dec\.output_norm",  # we fold the scale of the logits into it
}


@pytest.mark.parametrize("name", CASES)
def test_both_converters_write_the_same(ours, theirs, name):
    one, other = GgufFile(ours(name)), GgufFile(theirs(name))
    is_spared = re.compile(f"{_NOT_COMPARED}|{_DIFFERENCES.get(name, '^$')}").search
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

    tokenizer, their_tokenizer = Tokenizer(one.metadata), Tokenizer(other.metadata)
    assert list(map(tokenizer.encode, SAMPLES)) == list(map(their_tokenizer.encode, SAMPLES))
    assert tokenizer.end_tokens == their_tokenizer.end_tokens


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_makes_the_same_of_both_files(ours, theirs, name):
    pytest.importorskip("llama_cpp")
    from bench.peer import Peer

    one, other = (Peer(path, context=64, threads=1, flash_attention=False) for path in (ours(name), theirs(name)))
    if name in DECODERS:
        assert relative_error(*(peer.append(TOKENS, all_logits=True) for peer in (one, other))) < 1e-4
