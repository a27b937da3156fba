"""Each architecture's tiny checkpoint, through either converter, computes what it does in transformers."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from gpullm import LLM, UnsupportedError
from gpullm.calibration import Calibration, quantize
from gpullm.conversion.convert import convert
from gpullm.conversion.recoding import Options
from gpullm.files import GgufFile
from gpullm.files.checkpoint import Checkpoint
from gpullm.progress import no_progress
from tests.checkpoints import logits_of
from tests.comparing import relative_error
from tests.conversion.cases import CASES, DECODERS, EMBEDDERS, TRANSLATORS
from tests.conversion.configs import STRETCHED, rope

TOKENS = np.random.default_rng(0).integers(5, 300, 40).tolist()  # five windows, and beyond the ropes' first contexts
TEXTS = ["Objects are Python's abstraction for data.", "A name", "Exceptions break out of the normal flow of control"]


@pytest.fixture(params=["ours", "theirs"])
def converter(request):
    return request.param


@pytest.fixture
def load(request, converter):
    """Load a converted model.

    Ours run on the reference, which compiles nothing. So does MXFP4, for which the CPU rounds activations.
    """
    converted = request.getfixturevalue(converter)

    def loaded(name, **options):
        device = "reference" if converter == "ours" or "mxfp4" in name else "cpu"
        return LLM(converted(name), device=device, threads=1, kv_cache_type="f32", **options)

    return loaded


def in_steps(sequence, tokens):
    return np.concatenate([sequence.append(part, all_logits=True) for part in np.split(tokens, [29, 38, 39])])


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gives_transformers_logits(saved, load, converter, name):
    with load(name, context_length=64) as llm, llm.sequence() as sequence:
        assert relative_error(in_steps(sequence, TOKENS), logits_of(saved(name)[1], TOKENS)) < 1e-4


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_gives_transformers_hidden_states_and_pools_as_declared(saved, load, name):
    pool = {"bert": "cls", "modern-bert": "cls", "qwen3-embedder": "last"}.get(name, "mean")
    with torch.no_grad():
        states = saved(name)[1](torch.tensor([TOKENS])).last_hidden_state[0].numpy()
    pooled = {"cls": states[:1], "mean": states.mean(0, keepdims=True), "last": states[-1:]}[pool]
    with load(name) as llm:
        assert relative_error(llm.embed([TOKENS], pooling="none", normalize=False), states) < 1e-4
        assert relative_error(llm.embed([TOKENS], normalize=False), pooled) < 1e-4


@pytest.mark.parametrize("name", ["cross-encoder", "xlm-r-reranker", "modern-bert-reranker"])
def test_a_cross_encoder_gives_transformers_scores(saved, load, converter, name):
    (folder, model), (query, *documents) = saved(name), TEXTS
    if (name, converter) == ("cross-encoder", "theirs"):  # which drops the pooler
        with pytest.raises(UnsupportedError, match="lacks its pooler"):
            load(name)
        return
    pairs = transformers.AutoTokenizer.from_pretrained(folder)(
        [query] * 2, documents, padding=True, return_tensors="pt"
    )
    with load(name) as llm, torch.no_grad():
        assert relative_error(llm.rerank(query, documents)[None], model(**pairs).logits.numpy().T) < 1e-4


def test_a_qwen_reranker_gives_the_probability_of_yes(saved, load):
    (folder, model), (query, document, _) = saved("qwen3-reranker"), TEXTS
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with load("qwen3-reranker") as llm:
        prompt = llm.metadata["tokenizer.chat_template.rerank"].format(query=query, document=document)
        yes, no = logits_of(model, tokenizer.encode(prompt))[-1, tokenizer.convert_tokens_to_ids(["yes", "no"])]
        assert llm.rerank(query, [document]) == pytest.approx([1 / (1 + np.exp(no - yes))], rel=1e-4)


@pytest.mark.parametrize("name", TRANSLATORS)
def test_an_encoder_decoder_gives_transformers_logits(saved, load, converter, name):
    source, model = TOKENS[::-1] * 4, saved(name)[1]  # longer than the farthest bucket's distance
    with torch.no_grad():
        expected = model(torch.tensor([source]), decoder_input_ids=torch.tensor([[0, *TOKENS]])).logits[0].numpy()
    with load(name) as llm, llm.sequence() as sequence:
        assert relative_error(np.concatenate([sequence.append(source), in_steps(sequence, TOKENS)]), expected) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_the_default_type_rounds_only_what_the_model_can_read_rounded(tmp_path, ours, name):
    exact, rounded = GgufFile(ours(name)), GgufFile(ours(name, "Q8_0"))
    assert "Q8_0" in {entry.dtype for entry in rounded.tensors.values()}
    for tensor, entry in rounded.tensors.items():
        expected = exact.data(tensor)
        if entry.dtype != exact.tensors[tensor].dtype:
            expected = gguf.quantize(expected.view("f4").reshape(entry.shape), gguf.GGMLQuantizationType[entry.dtype])
        assert rounded.data(tensor).tobytes() == expected.tobytes(), tensor

    def vectors(path):
        with LLM(path, device="reference", kv_cache_type="f32", context_length=64) as llm:
            return llm.embed([TOKENS[:9]], pooling="none")

    quantize(
        ours(name, "Q8_0"),
        widened := tmp_path / "F32.gguf",
        "F32",
        Options(1, allow_requantize=True),
        Calibration(),
        no_progress,
    )
    assert relative_error(vectors(ours(name, "Q8_0")), vectors(widened)) < 1e-4


@pytest.mark.parametrize("mscales", [{}, {"mscale_all_dim": 0.5}, {"mscale": 2.0, "mscale_all_dim": 0.5}], ids=str)
def test_latent_attention_has_transformers_yarn_with_any_mscale(tmp_path, mscales):
    case = CASES["deepseek-v2"]
    case = case._replace(settings=case.settings | rope("yarn", **STRETCHED, **mscales), publish=None)
    model = case.save(tmp_path / "model")
    convert(Checkpoint(tmp_path / "model"), tmp_path / "model.gguf", "F32", Options(threads=1), no_progress)
    with LLM(tmp_path / "model.gguf", device="reference", kv_cache_type="f32") as llm, llm.sequence() as sequence:
        assert relative_error(sequence.append(TOKENS, all_logits=True), logits_of(model, TOKENS)) < 1e-4
