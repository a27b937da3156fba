"""Tests of Ollama's routes that run or describe a model."""

import json
import math
import random
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import ollama
import pytest

from gpullm import LLM, Chat, Infill, SamplingParams, store
from gpullm.server import Defaults, ModelPool, limits
from gpullm.store import Preset
from tests.engine.small import Gate
from tests.models import tiny
from tests.server.conftest import EXACT
from tests.server.serving import CONTEXT, HELLO, NAME, SHAPE, TEMPLATE, serving, serving_pool, until

SEEDED = {"seed": 0, "num_predict": 8}
ENDLESS = {"ignore_eos": True, "temperature": 0}
OVERFLOW = "the input length exceeds the context length"
THINKER = "{# <think> #}[{{ enable_thinking }}]{% for one in messages %}{{ one.content }}{% endfor %}$"
PRESET = Preset(
    system="Be brief.",
    messages=({"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}),
    parameters={"stop": ['"', "東"], "top_p": 0.5, "num_predict": 2, "num_keep": 9, "num_ctx": 64},
    template="{{ range .Messages }}{{ .Role }}:{{ .Content }};{{ end }}",
    license="MIT",
)


def message(role, content):
    return {"role": role, "content": content}


def rendered(client, route, **body):
    return client.ask(route, **body, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def pooled(small):
    """Yield the `ollama` client and ours for the model `m`, which has a preset, and the seconds of each load."""
    loads = []

    @contextmanager
    def load(model, progress):
        started = time.perf_counter()
        with LLM(model.file, max_sequences=2, **EXACT) as llm:
            loads.append(time.perf_counter() - started)
            yield llm, Defaults()

    pool = ModelPool(load)
    pool.add(replace(store.resolve(small), preset=PRESET), ["m", "other:1b"])
    with serving_pool(pool) as client:
        yield ollama.Client(client.url, trust_env=False), client, loads


def test_a_chat_streams_by_default_and_ends_with_counts_in_integers(llm, client):
    response = client.post("/api/chat", json={"model": f"{NAME}:latest", "messages": HELLO, "options": {"regex": "ab"}})
    assert response.headers["content-type"] == "application/x-ndjson"
    lines = list(map(json.loads, response.text.splitlines()))[-3:]  # after any keep-alives
    assert [line["message"] for line in lines] == [message("assistant", text) for text in ("a", "b", "")]
    assert [line["done"] for line in lines] == [False, False, True]
    assert (lines[-1]["done_reason"], lines[-1]["prompt_eval_count"]) == ("stop", len(llm.tokenize(Chat(HELLO))))
    assert [type(value) for name, value in lines[-1].items() if name.endswith(("_count", "_duration"))] == [int] * 6


def test_a_silent_stream_sends_empty_lines_that_the_client_takes(llm, client, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    gate = Gate(llm, monkeypatch)
    try:
        lines = ollama.Client(client.url, trust_env=False).chat(NAME, HELLO, options={"regex": "ab"}, stream=True)
        assert [(line.message.content, line.done) for line in (next(lines), next(lines))] == [("", False)] * 2
    finally:
        gate.open()
    assert "".join(line.message.content for line in lines) == "ab"


@pytest.mark.parametrize(
    ("route", "fields", "prompt"),
    [
        ("generate", {"prompt": "Hi", "system": "S"}, Chat([message("system", "S"), *HELLO])),
        ("generate", {"prompt": "Hi", "think": False, "images": [], "template": ""}, Chat(HELLO, reasoning=False)),
        ("generate", {"prompt": "a", "suffix": "b"}, Infill("a", "b")),
        ("generate", {"prompt": "a", "suffix": "b", "raw": True}, "a"),
        ("chat", {"messages": [message("USER", "Hi")]}, Chat(HELLO)),
        ("chat", {"messages": (begun := [*HELLO, message("assistant", "So")])}, Chat(begun, continues=True)),
    ],
)
def test_fields_become_the_prompt(llm, client, route, fields, prompt):
    reply = client.ask(f"/api/{route}", **fields, options=SEEDED, stream=False, logprobs=True)
    expected = llm.generate(prompt, SamplingParams(seed=0, max_tokens=8, logprobs=0, top_p=0.9, min_p=0)).logprobs
    assert [one["logprob"] for one in reply["logprobs"]] == pytest.approx([one.logprob for one in expected], abs=1e-4)


def test_options_are_coerced_as_in_ollama_and_those_without_effect_are_named(client):
    def post(**options):
        body = {"prompt": "Hi", "stream": False, "top_logprobs": 1, "options": {"seed": 1, **options}}
        return client.post("/api/generate", json=body)

    loose, exact = post(num_predict=9.9, top_k=5.5, top_p=1.5, num_gpu=99), post(num_predict=9, top_k=5, top_p=1)
    assert loose.json()["context"] == exact.json()["context"]
    assert loose.headers["x-gpullm-ignored-fields"] == "options.num_gpu, top_logprobs"


def test_context_continues_a_conversation(llm, client):
    first = client.events("/api/generate", prompt="Hi", options={"regex": "ab"})[-1]["context"]
    assert first == llm.tokenize(Chat(HELLO)) + llm.generate(Chat(HELLO), SamplingParams(regex="ab")).tokens
    text = rendered(client, "/api/generate", prompt="Why?", context=first)
    assert text.replace("▁", "") == "<s>u:Hi</s>a:abu:Why?</s>a:"
    assert "context" not in client.ask("/api/generate", prompt="Hi", raw=True, stream=False, options=SEEDED)


def test_a_model_that_can_think_does_unless_told_not_to_even_after_a_cut(small):
    script = [3 + byte for byte in b"<think>Hm.</think>Yes."] + [2]

    def recite(tokens, logits):
        logits[script[tokens[::-1].tolist().index(3 + ord("$"))]] += 1000
        return logits

    with (
        LLM(small, chat_template=THINKER, **EXACT) as llm,
        serving(llm, defaults=SamplingParams(logits_processor=recite)) as client,
    ):
        for think, shown in ((None, "[True]"), (False, "[False]"), ("low", "[True]")):
            assert shown in rendered(client, "/api/chat", messages=HELLO, think=think)
        for fields in ({"prompt": "a" * 100_000}, {"prompt": "a", "context": [5, 6]}):
            reply = client.ask("/api/generate", **fields, stream=False)
            assert (reply["thinking"], reply["response"]) == ("Hm.", "Yes.")


def test_a_long_chat_loses_its_oldest_exchanges_and_no_more(llm, client):
    generator = random.Random(0)
    for _ in range(12):
        turns = [message(("user", "assistant")[at % 2], f"{at}" * generator.randrange(1, 9)) for at in range(41)]
        turns.insert(2 * generator.randrange(20), system := message("system", "S"))
        context = generator.randrange(40, CONTEXT)
        chats = (
            Chat([system] * (system not in turns[at:]) + turns[at:])
            for at, turn in enumerate(turns)
            if turn["role"] == "user"
        )
        expected = next(tokens for tokens in map(llm.tokenize, chats) if len(tokens) < context)
        text = rendered(client, "/api/chat", messages=turns, options={"num_ctx": context})
        assert text == llm.tokenizer.decode(expected, special=True)
    response = client.post("/api/chat", json={"messages": turns * 2, "truncate": False})
    assert response.status_code == 400 and response.json()["error"].startswith(OVERFLOW)


def test_an_agent_s_question_stays_and_no_result_is_left_without_its_call(client):
    rounds = []
    for at in range(9):
        rounds += [message("assistant", f"c{at}"), message("tool", f"r{at}")]
    text = rendered(client, "/api/chat", messages=[*HELLO, *rounds], options={"num_ctx": 44})
    assert text.replace("▁", "") == "<s>u:Hi</s>a:c8</s>t:r8</s>a:"


def test_a_prompt_that_is_still_too_long_keeps_its_start_and_its_end(llm, client):
    prompt = "".join(map(str, range(200)))
    tokens = llm.tokenize(prompt)
    for options, head, tail in (({}, 4, 126), ({"num_keep": 20, "num_ctx": 60}, 20, 20), ({"num_keep": -1}, 192, 32)):
        text = rendered(client, "/api/generate", prompt=prompt, raw=True, options=options)
        assert text == llm.tokenizer.decode(tokens[:head] + tokens[-tail:], special=True)
    for switch in ("truncate", "shift"):
        response = client.post("/api/generate", json={"prompt": prompt, switch: False})
        assert response.status_code == 400 and response.json()["error"].startswith(OVERFLOW)


def test_a_reply_shifts_the_context_unless_told_not_to(llm, client):
    def ask(prompt, shift=True, **options):
        return client.ask(
            "/api/generate", prompt=prompt, raw=True, stream=False, shift=shift, options=ENDLESS | options
        )

    room = CONTEXT - len(llm.tokenize(prompt := "a" * 240))
    expected = llm.generate(prompt, SamplingParams(**ENDLESS, max_tokens=40, context_shift=True, n_keep=4))
    assert ask(prompt, num_predict=40)["response"] == expected.text
    assert ask(prompt, shift=False, num_predict=40)["eval_count"] == room < 40
    assert ask("a", shift=False, num_ctx=9)["eval_count"] == 9 - len(llm.tokenize("a"))
    assert [ask("a", num_ctx=9, num_predict=count)["eval_count"] for count in (-1, 0)] == [90, 90]


def test_a_model_that_cannot_shift_is_left_room_for_its_reply():
    with LLM(tiny.path("gpt2"), device="reference", context_length=32, chat_template=TEMPLATE) as llm:
        assert not llm.can_shift
        with serving(llm) as client:
            reply = client.ask("/api/chat", messages=HELLO * 50, stream=False, options=ENDLESS)
            assert reply["prompt_eval_count"] + reply["eval_count"] == 32 and reply["eval_count"] >= 8


def test_nothing_is_cut_that_the_requested_context_would_have_held(pooled):
    sdk, *_ = pooled
    assert sdk.chat("m", HELLO, options={"num_ctx": 200}).done
    with pytest.raises(
        ollama.ResponseError, match="needs num_ctx of 200, and the model is loaded with a context of 64"
    ):
        sdk.chat("m", HELLO * 20, options={"num_ctx": 200})


def test_a_preset_gives_way_to_a_request(pooled):
    _, client, _ = pooled
    body = {"prompt": "a", "raw": True, "stream": False}
    assert client.ask("/api/generate", **body, options=ENDLESS)["eval_count"] == 2
    unlimited = ENDLESS | {"num_predict": -1, "num_ctx": 8, "stop": ["never"]}
    assert client.ask("/api/generate", **body, options=unlimited)["eval_count"] == 80
    assert rendered(client, "/api/generate", prompt="a" * 99).startswith("<s>▁systeaaa")  # nine tokens are kept


def test_keep_alive_works_on_every_route_and_unloading_loads_nothing(pooled):
    sdk, _, loads = pooled
    for call in (
        lambda **fields: sdk.generate("m", "a", **fields),
        lambda **fields: list(sdk.chat("m", HELLO, stream=True, **fields)),
        lambda **fields: sdk.embed("m", "a", **fields),
        lambda **fields: sdk.embeddings("m", "a", **fields),
    ):
        call(keep_alive="1h")
        (running,) = sdk.ps().models
        assert 3500 < running.expires_at.timestamp() - time.time() <= 3600 and running.context_length == 64
        call(keep_alive=0)
        until(lambda: not sdk.ps().models)
    before = len(loads)
    assert sdk.generate("m", keep_alive=0).done_reason == "unload" and len(loads) == before
    assert sdk.generate("m", "a").load_duration >= loads[before] * 1e9
    assert sdk.chat("m", keep_alive=-1).done_reason == "load" and sdk.ps().models[0].expires_at.year == 9999
    assert sdk.chat("m", keep_alive=0).done_reason == "unload" and not sdk.ps().models


def test_show_and_the_list_give_the_preset_and_the_file_without_loading(pooled, small, tmp_path):
    sdk, client, loads = pooled
    sdk.generate("m", keep_alive=0)
    before, shown, reply = len(loads), sdk.show("other:1b"), client.ask("/api/show", name="m")
    assert (shown.license, reply["system"], reply["messages"]) == ("MIT", PRESET.system, list(PRESET.messages))
    assert shown.template == PRESET.template + "{{/* .Suffix */}}" and shown.capabilities == ["completion", "insert"]
    assert [line.split() for line in shown.parameters.splitlines()[:3]] == [
        ["stop", '"\\""'],
        ["stop", '"東"'],
        ["top_p", "0.5"],
    ]
    assert {"name": "token_embd.weight", "type": "F32", "shape": [SHAPE.width, SHAPE.vocabulary]} in reply["tensors"]
    assert shown.modelinfo["general.parameter_count"] == sum(math.prod(one["shape"]) for one in reply["tensors"])
    assert [(one.model, one.size) for one in sdk.list().models] == [
        (name, small.stat().st_size) for name in ("m:latest", "other:1b")
    ]
    assert str(small.parent) not in json.dumps(reply) and len(loads) == before

    changed = client.ask("/api/show", model="m", system="S", options={"top_p": 0.1, "num_gpu": 1})["modelfile"]
    (modelfile := tmp_path / "Modelfile").write_text(changed.replace("FROM m:latest", f"FROM {small}"))
    assert store.resolve(modelfile).preset == Preset(system="S", parameters={"top_p": 0.1}).over(PRESET)


def test_show_lets_continue_offer_infill_and_gives_the_vocabulary_on_request(client):
    shown = client.ask("/api/show", model=NAME)
    assert shown["template"].startswith(TEMPLATE) and ".Suffix" in shown["template"]
    assert shown["model_info"]["llama.context_length"] == CONTEXT and not shown["model_info"]["tokenizer.ggml.tokens"]
    assert len(client.ask("/api/show", verbose=True)["model_info"]["tokenizer.ggml.tokens"]) == SHAPE.vocabulary


def test_the_probes_of_clients_are_answered(client):
    assert [client.head(route).status_code for route in ("/", "/api/version", "/api/tags")] == [200] * 3
    assert client.get("/").text == "Ollama is running" and client.get("/api/status").json()["cloud"]["disabled"]


@pytest.mark.parametrize(("file_type", "level"), [(15, "Q4_K_M"), (999, ""), (np.int32([15, 15]), "")])
def test_a_model_is_listed_whatever_its_file_type(file_type, level):
    overrides = {"general.file_type": file_type}
    with LLM(tiny.path("llama"), device="reference", metadata_overrides=overrides) as llm, serving(llm) as client:
        assert client.get("/api/tags").json()["models"][0]["details"]["quantization_level"] == level


def test_a_text_to_embed_is_cut_by_default_and_keeps_its_closing_token():
    with LLM(tiny.path("bert"), device="reference") as llm, serving(llm) as client:
        tokens = llm.tokenize(text := "a b c d e f g")
        body = {"input": text, "options": {"num_ctx": 5}}
        assert np.allclose(client.ask("/api/embed", **body)["embeddings"], llm.embed([tokens[:4] + tokens[-1:]]))
        assert client.post("/api/embed", json=body | {"truncate": False}).json()["error"].startswith(OVERFLOW)
        (whole,) = llm.embed([text])
        for dimensions, expected in ((0, whole), (10**6, whole), (3, whole[:3] / np.linalg.norm(whole[:3]))):
            assert np.allclose(client.ask("/api/embed", input=text, dimensions=dimensions)["embeddings"], [expected])
        assert [len(client.ask("/api/embed", input=given)["embeddings"]) for given in ("", [], [""])] == [0, 0, 1]
        assert np.allclose(client.ask("/api/embeddings", prompt=text)["embedding"], llm.embed([text], normalize=False))
        assert client.ask("/api/show")["capabilities"] == ["embedding"]
        assert "does not support generate" in client.post("/api/generate", json={"prompt": "a"}).json()["error"]


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, "template is not supported"),
        ("generate", {"prompt": "a", "raw": True, "context": [1]}, "raw mode does not support"),
        ("generate", {"prompt": "a", "context": [10**6]}, "1000000"),
        ("generate", {"prompt": "a", "format": "json", "options": {"json_schema": {}}}, "cannot be used together"),
        ("generate", {"prompt": "a", "format": "yaml"}, "format must be"),
        ("generate", {"keep_alive": "soon"}, "keep_alive must be"),
        ("generate", {"think": True}, f'"{NAME}" does not support thinking'),
        ("chat", {"messages": HELLO, "think": "much"}, "think must be"),
        ("chat", {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, "does not support tools"),
        ("chat", {"messages": [{"role": "user", "images": ["aGk="]}]}, "has no vision projector"),
        *((route, {"model": "other"}, "does not create") for route in ("push", "create", "copy", "blobs/sha256:0")),
        *((route, {}, "Ollama's cloud") for route in ("me", "experimental/web_search")),
    ],
)
def test_a_mistake_is_a_text(client, route, fields, words):
    response = client.post(f"/api/{route}", json=fields)
    assert response.status_code == 400 and words in response.json()["error"]
