import numpy as np
import pytest

from gpullm import LLM, Chat, Infill, SamplingParams
from tests.models import tiny
from tests.server.serving import CONTEXT, HELLO, NAME, SHAPE, TEMPLATE, serving

SEEDED = {"seed": 0, "num_predict": 8}


def test_a_chat_streams_by_default_and_ends_with_counts_in_integers(llm, client):
    response = client.post("/api/chat", json={"messages": HELLO, "options": {"regex": "ab"}})
    assert response.headers["content-type"] == "application/x-ndjson" and len(response.text.splitlines()) == 3
    *lines, last = client.events("/api/chat", model=f"{NAME}:latest", messages=HELLO, options={"regex": "ab"})
    assert [line["message"] for line in (*lines, last)] == [{"role": "assistant", "content": x} for x in ("a", "b", "")]
    assert [line["done"] for line in (*lines, last)] == [False, False, True]
    assert (last["done_reason"], last["prompt_eval_count"]) == ("stop", len(llm.tokenize(Chat(HELLO))))
    assert [type(value) for name, value in last.items() if name.endswith(("_count", "_duration"))] == [int] * 6


@pytest.mark.parametrize(
    ("route", "fields", "prompt"),
    [
        ("generate", {"prompt": "Hi", "system": "S"}, Chat([{"role": "system", "content": "S"}, *HELLO])),
        ("generate", {"prompt": "Hi", "think": "low", "images": [], "template": ""}, Chat(HELLO, reasoning="low")),
        ("generate", {"prompt": "a", "suffix": "b"}, Infill("a", "b")),
        (
            "chat",
            {"messages": (begun := [*HELLO, {"role": "assistant", "content": "So"}])},
            Chat(begun, continues=True),
        ),
    ],
)
def test_fields_become_the_prompt(llm, client, route, fields, prompt):
    reply = client.ask(f"/api/{route}", **fields, options=SEEDED, stream=False, logprobs=True)
    expected = llm.generate(prompt, SamplingParams(seed=0, max_tokens=8, logprobs=0)).logprobs
    assert [one["logprob"] for one in reply["logprobs"]] == pytest.approx([one.logprob for one in expected], abs=1e-4)


def test_num_ctx_limits_one_request_and_options_for_loading_are_accepted(llm, client):
    options = {
        "num_gpu": 99,
        "num_thread": 8,
        "use_mmap": True,
        "penalize_newline": True,
        "tfs_z": 1,
        "low_vram": False,
    }
    body, length = {"prompt": "Hi", "raw": True, "stream": False, "keep_alive": "5m"}, len(llm.tokenize("Hi"))
    for context, count in ((length + 3, 3), (10**6, CONTEXT - length)):
        reply = client.ask("/api/generate", **body, options={**options, "num_ctx": context, "ignore_eos": True})
        assert (reply["eval_count"], reply["done_reason"]) == (count, "length")
    response = client.post("/api/generate", json={**body, "options": {"num_ctx": length}})
    assert response.status_code == 400 and f"num_ctx of {length}" in response.json()["error"]


def test_a_request_without_a_prompt_only_asks_for_the_model(client):
    assert [client.ask(f"/api/{route}")["done_reason"] for route in ("generate", "chat")] == ["load", "load"]


def test_show_takes_either_name_and_lets_continue_offer_infill(client):
    for shown in (client.ask("/api/show", model=NAME), client.ask("/api/show", name=NAME)):
        assert shown["template"].startswith(TEMPLATE) and ".Suffix" in shown["template"]
        assert (
            shown["model_info"]["llama.context_length"] == CONTEXT and not shown["model_info"]["tokenizer.ggml.tokens"]
        )
        assert {"completion", "insert"} <= set(shown["capabilities"]) and "embedding" not in shown["capabilities"]
    assert len(client.ask("/api/show", verbose=True)["model_info"]["tokenizer.ggml.tokens"]) == SHAPE.vocabulary


@pytest.mark.parametrize(("file_type", "level"), [(15, "Q4_K_M"), (999, ""), (np.int32([15, 15]), "")])
def test_a_model_is_listed_whatever_its_file_type(file_type, level):
    overrides = {"general.file_type": file_type}
    with LLM(tiny.path("llama"), device="reference", metadata_overrides=overrides) as llm, serving(llm) as client:
        assert client.get("/api/tags").json()["models"][0]["details"]["quantization_level"] == level


def test_a_text_is_cut_only_on_request_and_keeps_its_closing_token():
    with LLM(tiny.path("bert"), device="reference") as llm, serving(llm) as client:
        tokens = llm.tokenize(text := "a b c d e f g")
        body = {"input": text, "options": {"num_ctx": 5}}
        assert f"has {len(tokens)} tokens" in client.post("/api/embed", json=body).json()["error"]
        assert np.allclose(
            client.ask("/api/embed", **body, truncate=True)["embeddings"], llm.embed([tokens[:4] + tokens[-1:]])
        )
        assert np.allclose(client.ask("/api/embeddings", prompt=text)["embedding"], llm.embed([text], normalize=False))
        assert client.ask("/api/show")["capabilities"] == ["embedding"]
        assert client.post("/api/generate", json={"prompt": "a"}).status_code == 400


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, "template is not supported"),
        ("generate", {"prompt": "a", "context": [1]}, "context is not supported"),
        ("generate", {"prompt": "a", "raw": True, "system": "S"}, "system needs a chat template"),
        ("generate", {"prompt": "a", "format": "json", "options": {"json_schema": {}}}, "cannot be used together"),
        ("generate", {"prompt": "a", "format": "yaml"}, "format must be"),
        ("chat", {"messages": [{"role": "user", "images": ["aGk="]}]}, "images is not supported"),
        *((route, {"model": "other"}, "does not manage models") for route in ("pull", "push", "create", "copy")),
    ],
)
def test_a_mistake_is_a_text(client, route, fields, words):
    response = client.post(f"/api/{route}", json=fields)
    assert response.status_code == 400 and words in response.json()["error"]
