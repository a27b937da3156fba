"""Tests of each tokenizer model under a language model with random weights."""

import dataclasses
import re

import pytest

from bench.shapes import Shape
from bench.vocabularies import SCHEMES, as_metadata
from gpullm import LLM, Infill, SamplingParams, UnsupportedError
from tests.models.tiny import write_model
from tests.tokenizers.llama_cpp_ids import family
from tests.tokenizers.samples import small

SHAPE = Shape(1, 32, 32, heads=1, kv_heads=1, vocabulary=300, context=64)


def load(folder, keys):
    path = folder / "model.gguf"
    write_model(path, dataclasses.replace(SHAPE, vocabulary=len(keys["tokens"])), "F32")
    return LLM(path, device="reference", metadata_overrides=as_metadata(keys))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_stream_joins_to_the_text_of_its_tokens_and_follows_a_pattern(scheme, tmp_path):
    with load(tmp_path, small(scheme, texts=("the köln 東京 🦙 123",))) as llm:
        for seed in range(3):
            params = SamplingParams(max_tokens=10, seed=seed, temperature=2, ignore_eos=True)
            whole = llm.generate("the", params)
            assert whole.text == b"".join(map(llm.tokenizer.token_bytes, whole.tokens)).decode(errors="replace")
            assert "".join(chunk.text for chunk in llm.stream("the", params)) == whole.text
            pattern = "( köln| 東| 🦙){2}[123]{3}"
            assert re.fullmatch(pattern, llm.generate("the", SamplingParams(regex=pattern, seed=seed)).text)


@pytest.mark.parametrize("scheme", ["gpt2", "gemma4", "llama", "rwkv"])
def test_an_emoji_that_max_tokens_cuts_is_no_error(scheme, tmp_path):
    with load(tmp_path, small(scheme, texts=("the",))) as llm:
        params = SamplingParams(regex="🦙🦙", max_tokens=6)
        streamed = "".join(chunk.text for chunk in llm.stream("the", params))
        assert streamed == llm.generate("the", params).text == "🦙\ufffd"


def test_an_infill_is_a_prompt_and_its_answer_ends_at_the_next_file(tmp_path):
    with load(tmp_path, family("qwen")) as llm:
        infill, params = Infill("a", "b"), SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
        assert llm.generate(infill, params).tokens == llm.generate(llm.tokenizer.encode(infill), params).tokens
        for role in ("fim_pad", "fim_repository", "fim_separator"):
            ended = llm.generate(infill, SamplingParams(logit_bias={llm.tokenizer.special_tokens[role]: 100}))
            assert (ended.text, ended.finish_reason, len(ended.tokens)) == ("", "stop", 1)


def test_gpt_oss_goes_on_after_the_end_of_a_message(tmp_path):
    keys = family("gpt-oss")
    with load(tmp_path, keys) as llm:
        end, call = (
            llm.generate("a", SamplingParams(max_tokens=2, logit_bias={keys["tokens"].index(text): 100}))
            for text in ("<|end|>", "<|call|>")
        )
    assert (end.text, end.finish_reason, call.text, call.finish_reason) == ("<|end|><|end|>", "length", "", "stop")


def test_a_model_without_a_tokenizer_takes_and_gives_ids_only(tmp_path):
    keys = {f"tokenizer.ggml.{key}": None for key in ("tokens", "token_type")}
    keys |= {"tokenizer.ggml.model": "none", "llama.vocab_size": SHAPE.vocabulary}
    with LLM(write_model(tmp_path / "model.gguf", SHAPE, "F32", metadata=keys), device="reference") as llm:
        completion = llm.generate([1, 299], SamplingParams(max_tokens=3, dry_multiplier=1.0))
        assert (completion.text, len(completion.tokens), len(llm.tokenizer)) == ("", 3, 300)
        assert llm.generate([1], SamplingParams(grammar="root ::= <[7]> <[5]>")).tokens == [7, 5]
        for refused in (
            lambda: llm.generate("a"),
            lambda: llm.tokenizer.decode([1]),
            lambda: llm.generate([1], SamplingParams(stop=["a"])),
        ):
            with pytest.raises(UnsupportedError, match="has no tokenizer"):
                refused()
        with pytest.raises(ValueError, match="no text that this model's tokens can spell"):
            llm.generate([1], SamplingParams(regex="a"))
