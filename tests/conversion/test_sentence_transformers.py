"""sentence-transformers' Dense modules and prompts, from a checkpoint to `embed`, the command and the server."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from gpullm import LLM, ModelError, UnsupportedError
from gpullm.conversion import locate
from gpullm.conversion.sentence_transformers import SentenceModules
from gpullm.files import GgufFile
from gpullm.progress import no_progress
from tests.cli.conftest import command_line  # noqa: F401
from tests.comparing import relative_error
from tests.conversion.configs import add_dense, edit_json
from tests.conversion.test_refusals import assert_refused
from tests.server.serving import serving

TEXTS = ["Objects are Python's abstraction for data.", "A name"]
PROMPTS = {"query": "Find the object: ", "document": "The text: ", "blank": ""}
DENSE = [(96, 64, "Identity", True), (64, 48, "Tanh", False), (48, 32, "GELU", True)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GPULLM_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def folder(saved, tmp_path):
    """A RoBERTa that takes the mean without its prompt, and then has three Dense modules."""
    shutil.copytree(saved("roberta")[0], folder := tmp_path / "model")
    edit_json(folder / "1_Pooling/config.json", include_prompt=False)
    edit_json(folder / "config_sentence_transformers.json", prompts=PROMPTS, default_prompt_name="document")
    for *sizes, has_bias in DENSE:
        add_dense(folder, *sizes, bias=has_bias)
    return folder


@pytest.fixture
def expected(saved, folder):
    """From a prompt to the texts' vectors, by transformers and torch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def vectors(prompt, *, is_pooled=False):
        unpooled = len(tokenizer.encode(prompt)) - 1 if prompt and not is_pooled else 0
        states = (saved("roberta")[1](**tokenizer(prompt + text, return_tensors="pt"))[0][0] for text in TEXTS)
        x = torch.stack([one[unpooled:].mean(0) for one in states])
        for place in sorted(folder.glob("*_Dense")):
            weights = safetensors.torch.load_file(place / "model.safetensors")
            activation = json.loads((place / "config.json").read_text())["activation_function"].split(".")[-1]
            x = torch.nn.functional.linear(x, weights["linear.weight"], weights.get("linear.bias"))
            x = getattr(torch.nn, activation)()(x)
        return torch.nn.functional.normalize(x).numpy()

    return vectors


def loaded(folder):
    return LLM(f"{folder}:F32", device="reference", context_length=64)


def test_embed_applies_the_prompt_then_pooling_then_the_dense_modules(folder, expected):
    with loaded(folder) as llm:
        assert llm.embedding_prompts == PROMPTS and llm.embed([]).shape == (0, 32)
        for options, prompt in [
            ({}, PROMPTS["document"]),
            ({"prompt_name": "query"}, PROMPTS["query"]),
            ({"prompt_name": "query", "truncate": True}, PROMPTS["query"]),
            ({"prompt": "Names: "}, "Names: "),
            *((none, "") for none in ({"prompt": ""}, {"prompt_name": ""}, {"prompt_name": "blank"})),
        ]:
            assert relative_error(llm.embed(TEXTS, **options), expected(prompt)) < 1e-4
        assert relative_error(llm.embed(map(llm.tokenize, TEXTS)), expected("")) < 1e-4
        for texts, options, message in [
            (TEXTS, {"prompt_name": "passage"}, "no prompt named 'passage'; it has 'query', 'document', 'blank'"),
            (TEXTS, {"prompt_name": "query", "prompt": "x"}, "not both"),
            ([[5, 6]], {"prompt_name": "query"}, "not before token ids"),
        ]:
            with pytest.raises(ValueError, match=message):
                llm.embed(texts, **options)


@pytest.mark.parametrize("activation", ["ReLU", "SiLU", "Sigmoid"])
def test_a_changed_module_is_converted_again(folder, expected, activation):
    locate(f"{folder}:F32", no_progress)
    edit_json(folder / "3_Dense/config.json", activation_function=f"torch.nn.modules.activation.{activation}")
    with loaded(folder) as llm:
        assert relative_error(llm.embed(TEXTS), expected(PROMPTS["document"])) < 1e-4


def test_a_prompt_is_pooled_unless_the_checkpoint_says_otherwise(folder, expected):
    edit_json(folder / "1_Pooling/config.json", include_prompt=True)
    with loaded(folder) as llm:
        assert relative_error(llm.embed(TEXTS), expected(PROMPTS["document"], is_pooled=True)) < 1e-4


def test_the_command_and_the_server_take_a_prompt_s_name(folder, expected, command_line):  # noqa: F811
    arguments = "embed", f"{folder}:F32", "--device", "reference", "-c", 64, "--embd-output-format", "array"
    output = command_line(*arguments, "-p", "\n".join(TEXTS), "--prompt-name", "query")[1]
    assert relative_error(np.array(json.loads(output)), expected(PROMPTS["query"])) < 1e-4

    with loaded(folder) as llm, serving(llm) as client:
        body = {"model": next(iter(client.get("/v1/models").json()["data"]))["id"], "input": TEXTS}
        named = body | {"prompt_name": "query"}
        openai = [row["embedding"] for row in client.post("/v1/embeddings", json=named).json()["data"]]
        llama = [row["embedding"][0] for row in client.post("/embedding", json=named).json()]
        ollama = client.post("/api/embed", json=body).json()["embeddings"]
        unknown = client.post("/v1/embeddings", json=body | {"prompt_name": "passage"})
    for actual, name in ((openai, "query"), (llama, "query"), (ollama, "document")):
        assert relative_error(np.array(actual), expected(PROMPTS[name])) < 1e-4
    assert unknown.status_code == 400 and "no prompt named 'passage'" in unknown.text


def test_a_conversion_of_version_2_opens_and_gets_its_prompts_when_it_can(saved, tmp_path, monkeypatch):
    shutil.copytree(saved("bert")[0], folder := tmp_path / "model")
    edit_json(folder / "config_sentence_transformers.json", prompts=PROMPTS)
    with monkeypatch.context() as patch:
        patch.setattr("gpullm.conversion.convert.FORMAT_VERSION", 2)
        patch.setattr(SentenceModules, "prompts", lambda self: {})
        path = locate(f"{folder}:F32", no_progress)
    with LLM(path, device="reference") as older:
        assert older.embedding_prompts == {}
        vectors = older.embed(TEXTS)
    with LLM(f"{folder}:F32", device="reference") as llm:
        assert llm.embedding_prompts == PROMPTS and np.array_equal(llm.embed(TEXTS), vectors)


def test_the_modules_and_prompts_come_from_the_hub_too(hub, folder):
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    file = GgufFile(locate("owner/tiny:F32", no_progress))
    assert "dense_4.bias" in file.tensors and file.metadata["gpullm.embedding.default_prompt_name"] == "document"


@pytest.mark.parametrize(
    ("file", "change", "error", "message"),
    [
        ("2_Dense/config.json", {"use_residual": True}, UnsupportedError, "2_Dense, whose use_residual is True"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, UnsupportedError, "module_input_name"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, UnsupportedError, "activation torch.nn.Mish"),
        ("2_Dense/config.json", {"bias": False}, ModelError, "2_Dense has the tensors"),
        ("3_Dense/config.json", {"out_features": 47}, ModelError, r"3_Dense has .* imply .*\(47, 64\)"),
        ("config_sentence_transformers.json", {"default_prompt_name": "passage"}, ModelError, "have the default one"),
        ("config_sentence_transformers.json", {"prompts": {"document": 3}}, ModelError, "prompts must be texts"),
    ],
)
def test_what_cannot_be_converted_is_named(folder, file, change, error, message):
    edit_json(folder / file, **change)
    assert_refused(folder, error, message)
