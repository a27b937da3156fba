"""GPT-2, Flan-T5, two MiniLMs, XLM-R and MPNet from the hub, against transformers."""

import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from gpullm import LLM, SamplingParams
from gpullm.conversion.hub_models import HubName, checkpoint_folder
from gpullm.progress import no_progress
from gpullm.store import resolve
from gpullm.tokenizers import Tokenizer
from tests.checkpoints import TEXT
from tests.comparing import relative_error

pytestmark = [pytest.mark.hub, pytest.mark.slow]

T5, EMBEDDER = "google/flan-t5-small", "sentence-transformers/all-MiniLM-L6-v2"
EXACT = {"device": "cpu", "kv_cache_type": "f32", "threads": 1}
TEXTS = [
    "A man is playing a guitar.",
    "",
    "Über Köln, naïve café: 東京 costs $3.50!\r\n\tDon't… 🦙",
    TEXT[0][:1200],
    "Berlin has 3,520,031 registered inhabitants.",
]
MULTILINGUAL = [
    "Сколько людей живёт в Берлине?  Ελληνικά, Tiếng Việt, İstanbul. ",
    "東京は日本の首都です。北京是中国的首都。서울 ｆｕｌｌ ﬁ ①",
    " مرحبا بالعالم، שלום, नमस्ते दुनिया, สวัสดีชาวโลก <mask>!",
]


@pytest.fixture(params=["our converter", "llama.cpp's converter"])
def converted(request, tmp_path):
    """From a model's name to what `LLM` is to load for it."""
    if request.param == "our converter":
        return lambda name: f"{name}:F32"
    if not (source := os.environ.get("GPULLM_TEST_LLAMA_CPP")):
        pytest.skip("GPULLM_TEST_LLAMA_CPP is not set")

    def convert(name):
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"])
        script, path = Path(source, "convert_hf_to_gguf.py"), tmp_path / "model.gguf"
        subprocess.run([sys.executable, script, folder, "--outtype", "f32", "--outfile", path], check=True)
        return path

    return convert


def assert_greedy_text_matches(model, name, kind, prompts):
    original, tokenizer = kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    with LLM(model, **EXACT) as llm:
        completions = llm.generate_batch(prompts, SamplingParams(temperature=0, max_tokens=24))
    for prompt, completion in zip(prompts, completions, strict=True):
        given = tokenizer(prompt, return_tensors="pt")
        skipped = 1 if original.config.is_encoder_decoder else given.input_ids.shape[1]
        expected = original.generate(**given, do_sample=False, max_new_tokens=24)[0, skipped:].tolist()
        assert completion.tokens == expected
        assert completion.text == tokenizer.decode(
            expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def test_gpt2_says_what_transformers_says():
    name, prompts = "openai-community/gpt2", ["The capital of France is", TEXT[1][:400]]
    assert_greedy_text_matches(f"{name}:F32", name, transformers.AutoModelForCausalLM, prompts)


def test_flan_t5_says_what_transformers_says(converted):
    """The last input is longer than the distances that have a bias of their own."""
    prompts = ["Translate to German: The house is wonderful.", "Who wrote “Hamlet”?", f"Summarize: {TEXT[2][:1200]}"]
    assert_greedy_text_matches(converted(T5), T5, transformers.AutoModelForSeq2SeqLM, prompts)


def test_minilm_embeds_as_transformers_does_alone_and_in_a_batch(converted):
    given = transformers.AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(EMBEDDER)(**given).last_hidden_state
    expected = torch.nn.functional.normalize((states * given.attention_mask[..., None]).sum(1)).numpy()
    with LLM(converted(EMBEDDER), **EXACT) as llm:
        for actual in (llm.embed(TEXTS), np.concatenate([llm.embed([text]) for text in TEXTS])):
            assert relative_error(actual, expected) < 1e-4


def test_minilm_keeps_its_sentences_at_the_default_q8_0():
    """The empty text is left out. Rounding its activations gives 0.998, here and in llama.cpp."""
    with LLM(EMBEDDER, device="cpu") as quantized, LLM(f"{EMBEDDER}:F32", **EXACT) as exact:
        actual, expected = (llm.embed(filter(None, TEXTS)) for llm in (quantized, exact))
    assert (actual * expected).sum(1).min() > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "sentence-transformers/all-mpnet-base-v2"])
def test_an_encoder_gives_transformers_ids_and_hidden_states_in_many_languages(name):
    if "xlm" in name and not os.environ.get("GPULLM_TEST_XLM_R"):
        pytest.skip("GPULLM_TEST_XLM_R is not set")
    folder = checkpoint_folder(HubName(name), no_progress)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    texts = [*TEXTS[:3], TEXT[0][:700], *MULTILINGUAL]
    with torch.no_grad():
        expected = np.concatenate([model(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts])
    with LLM(f"{name}:F32", **EXACT) as llm:
        assert list(map(llm.tokenize, texts)) == tokenizer(texts).input_ids
        assert llm.tokenizer.encode_pair(*MULTILINGUAL[:2])[0] == tokenizer(*MULTILINGUAL[:2]).input_ids
        assert relative_error(llm.embed(texts, pooling="none", normalize=False), expected) < 1e-4


def test_the_cross_encoder_scores_as_transformers_does():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        expected = model(**tokenizer([query] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")).logits.numpy()
    with LLM(f"{name}:F32", **EXACT) as llm:
        actual = llm.rerank(query, TEXTS)
    assert relative_error(actual[:, None], expected) < 1e-4 and actual.argmax() == 4


@pytest.mark.parametrize("name", [EMBEDDER, "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_texts_and_pairs_are_truncated_as_transformers_does(name):
    theirs, random = transformers.AutoTokenizer.from_pretrained(name), np.random.default_rng(0)
    ours, text = Tokenizer.from_file(resolve(f"{name}:F32", no_progress).path), " ".join(TEXTS) * 8
    for _ in range(60):
        limit = int(random.choice([5, 8, 33, 256, 512]))
        first, second = (
            text[start:][: int(limit * 2 ** random.uniform(-1, 4.5))] for start in random.integers(0, 999, 2)
        )
        cut = {"truncation": "longest_first", "max_length": limit}
        assert ours.encode(first, max_tokens=limit) == theirs(first, **cut).input_ids
        pair = theirs(first, second, **cut)
        assert ours.encode_pair(first, second, max_tokens=limit) == (pair.input_ids, pair.token_type_ids.index(1))
