"""SmolLM2 from the hub, converted here, against transformers."""

import json

import jsonschema
import numpy as np
import pytest
import torch
import transformers

from gpullm import LLM, SamplingParams
from tests.checkpoints import TEXT, logits_of
from tests.comparing import relative_error
from tests.constraints.schemas import SCHEMAS
from tests.engine import llama_cpp_logits as stored

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def original():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def test_f16_keeps_the_distribution_and_the_greedy_text(original):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    with LLM(f"{NAME}:F16", device="cpu") as llm, llm.sequence() as sequence:
        for text in (*TEXT, CHAT, "naïve 東京 🦙 3.14159\r\n\t  x"):
            assert llm.tokenizer.encode(text) == tokenizer.encode(text)
        tokens = tokenizer.encode(TEXT[0])[:200]
        ours = torch.from_numpy(sequence.append(tokens, all_logits=True)).double().log_softmax(-1)
        completion = llm.generate(CHAT, SamplingParams(temperature=0, max_tokens=30))
    truth = torch.from_numpy(logits_of(original, tokens)).double().log_softmax(-1)
    assert (truth.exp() * (truth - ours)).sum(-1).mean() < 1e-4
    prompt = tokenizer.encode(CHAT)
    assert np.array_equal(
        logits_of(original, prompt + completion.tokens)[len(prompt) - 1 : -1].argmax(-1), completion.tokens
    )


def test_a_remove_and_a_shift_give_llama_cpp_s_logits():
    expected = np.load(stored.STORED)
    with LLM(stored.REAL_MODEL, device="cpu", kv_cache_type="f32") as llm:
        actual = stored.remove_and_shift(llm.sequence(), expected["real tokens"].tolist())
    assert relative_error(actual[:, stored.COLUMNS], expected["real"]) < 1e-4


@pytest.mark.slow
def test_fifty_schemas_get_valid_output_at_temperature_1():
    prompts = [CHAT.replace("What is the capital of France?", f"Give a {name} in JSON.") for name in SCHEMAS]
    unfiltered = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 300}
    each = [SamplingParams(json_schema=schema, seed=seed, **unfiltered) for seed, schema in enumerate(SCHEMAS.values())]
    with LLM(NAME, device="cpu") as llm:
        completions = llm.generate_batch(prompts, each)
    assert [completion.finish_reason for completion in completions] == ["stop"] * 50
    formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
    for schema, completion in zip(SCHEMAS.values(), completions, strict=True):
        jsonschema.validate(json.loads(completion.text), schema, format_checker=formats)


def test_the_default_answers_and_ends_its_turn():
    with LLM(NAME, device="cpu") as llm:
        completion = llm.generate(
            CHAT.replace("France?", "France? Answer in one word."), SamplingParams(temperature=0, max_tokens=20)
        )
    assert "Paris" in completion.text
    assert completion.finish_reason == "stop"
