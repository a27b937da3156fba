import math
import threading

import numpy as np
import pytest

from gpullm import Infill, SamplingParams
from gpullm.server.llama.early_stop import EarlyStop
from tests.engine.small import Gate
from tests.server.serving import CONTEXT, HELLO, NAME, TEMPLATE, until
from tests.server.test_gateway import sent


def test_llama_vim_warms_the_cache_and_then_reads_flat_keys(llm, client):
    extra = [{"text": "import os\n", "time": [1, 2], "filename": "a.py"}]
    usual = {"id_slot": 0, "input_extra": extra, "stream": False, "cache_prompt": True, "t_max_prompt_ms": 1}
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0, "samplers": []}
    assert client.ask("/infill", **usual, **warming, t_max_predict_ms=1, response_fields=[""]) == {}

    sampling = {"top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "stop": [], "seed": 3}
    fields = ["content", "timings/prompt_n", "timings/predicted_per_second", "truncated", "tokens_cached", "tokens"]
    gap = {"input_prefix": "a\n", "input_suffix": "\nb", "prompt": "xy", "n_indent": 2, "t_max_predict_ms": 10**6}
    reply = client.ask("/infill", **usual, **gap, **sampling, n_predict=8, return_tokens=True, response_fields=fields)
    prompt = llm.tokenize(Infill("a\n", "\nb", files={"a.py": "import os\n"})) + [3 + byte for byte in b"xy"]
    assert (
        list(reply) == fields
        and reply["tokens"] == llm.generate(prompt, SamplingParams(max_tokens=8, **sampling)).tokens
    )
    assert reply["tokens_cached"] > len("import os\n") and reply["tokens_cached"] + reply["timings/prompt_n"] == len(
        prompt
    )


def test_a_completion_ends_at_a_line_that_is_less_indented_or_too_late(client):
    # Each token is penalised once it is said, so the biases give their order.
    biases = [[3 + byte, 900 - 50 * place] for place, byte in enumerate(b"a\n\tbc")]
    body = {"prompt": [1], "logit_bias": biases, "presence_penalty": 1000, "temperature": 0, "n_predict": 5}
    for limit, text in (({"n_indent": 1}, "a\n\tbc"), ({"n_indent": 2}, "a\n\t"), ({"t_max_predict_ms": 1e-9}, "a\n")):
        reply = client.ask("/completion", **body, **limit)
        assert (reply["content"], reply["stop_type"]) == (text, "limit")
        assert "".join(event["content"] for event in client.events("/completion", **body, **limit)) == text


def test_what_is_kept_does_not_depend_on_the_pieces(llm):
    text, random = "f(\n    a,\n\n  \n\t\t\t\tb\n  c\n    d", np.random.default_rng(0)
    for _ in range(50):
        early_stop, cuts = EarlyStop(llm.tokenizer, 4, 0), sorted(random.integers(0, len(text), 6))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(map(early_stop.trim, pieces)) == text[: text.index("c")]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"regex": "abcd", "stop": ["d", "bc"]}, ("a", "word", "bc", False)),
        ({"logit_bias": {"2": 100}}, ("", "eos", "", False)),
        ({"logit_bias": [["a", 100], [3 + ord(" "), False]], "n_predict": 2}, ("aa", "limit", "", False)),
        ({"prompt": [5] * (CONTEXT - 1), "regex": "ab"}, ("a", "limit", "", True)),
    ],
)
def test_a_completion_says_why_it_ended(client, fields, ending):
    reply = client.ask("/completion", **{"prompt": "x", **fields})
    assert (reply["content"], reply["stop_type"], reply["stopping_word"], reply["truncated"]) == ending
    *events, last = client.events("/completion", **{"prompt": "x", **fields})
    assert not any(event["stop"] for event in events) and (last["stop"], last["content"]) == (True, "")
    assert (last["stop_type"], last["tokens_predicted"]) == (ending[1], reply["tokens_predicted"])


def test_prompts_may_be_several_and_mix_texts_with_ids(llm, client):
    replies = client.ask("/completion", prompt=["a", [7, "a"]], n_predict=1, n_cmpl=2, n_probs=3)
    length = len(llm.tokenize("a"))  # with a BOS, where the other has its id
    assert [(reply["index"], reply["tokens_evaluated"]) for reply in replies] == [(at, length) for at in range(4)]
    assert len(replies[3]["completion_probabilities"][0]["top_logprobs"]) == 3


def test_what_llama_server_passes_over_is_passed_over(llm, client):
    loose = {"top_p": 2, "min_p": -1, "dry_base": 0, "stop": [""], "json_schema": {}, "grammar": "root ::= [a-z]+"}
    loose |= {"samplers": ["tfs_z", "top_k"], "top_k": 3, "temperature": 0.1, "n_keep": 4, "n_discard": 2, "seed": 1}
    body = {"model": "gpt-3.5-turbo", "prompt": {"prompt_string": "a"}, "n_predict": 6, "return_tokens": True}
    reply = client.ask("/completion", **body, **loose)
    params = SamplingParams(samplers=["top_k"], top_k=3, seed=1, max_tokens=6, grammar=loose["grammar"])
    assert reply["tokens"] == llm.generate("a", params).tokens
    again = client.ask("/completion", **body | reply["generation_settings"], grammar=loose["grammar"])
    assert again["tokens"] == reply["tokens"]
    assert client.ask("/chat/completions", model="other", messages=HELLO, max_tokens=1)["object"] == "chat.completion"


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/completion", {"prompt": "a", "grammar_lazy": True}, "grammar_lazy is not supported"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["AA=="]}}, "has no vision projector"),
        ("/completion", {"prompt": "a", "lora": [{"id": 0, "scale": 1}]}, "the model has 0 LoRAs"),
        ("/completion", {"prompt": [5] * 300}, f'"n_prompt_tokens":300,"n_ctx":{CONTEXT}'),
        ("/embedding", {"content": [5] * 300}, "exceed_context_size_error"),
        ("/lora-adapters", [{"id": 0, "scale": 1e30}], "lora.0.scale is wrong"),
        ("/lora-adapters", {"id": 0}, "valid list"),
        ("/models/unload", {"model": NAME}, "never unloaded"),
        ("/slots/0?action=save", {"filename": "a"}, "see --prompt-cache"),
    ],
)
def test_what_cannot_be_done_is_named(client, route, body, words):
    response = client.post(route, json=body)
    assert response.status_code == 400 and words in response.text


@pytest.mark.parametrize(
    ("route", "body"), [("/completion", {"prompt": "b" * 30}), ("/v1/chat/completions", {"messages": HELLO})]
)
def test_a_stream_reports_its_progress_and_its_timings(client, route, body):
    body = body | {"n_predict": 3, "ignore_eos": True, "cache_prompt": False}
    first, *rest = (
        one for one in client.events(route, **body, return_progress=True, timings_per_token=True) if one != "[DONE]"
    )
    progress, length = first["prompt_progress"], rest[-1]["timings"]["prompt_n"]
    assert (progress["total"], progress["cache"], progress["processed"]) == (length, 0, length)
    assert [event["timings"]["predicted_n"] for event in rest][:3] == [1, 2, 3]
    for field, absent in (("return_progress", "timings"), ("timings_per_token", "prompt_progress")):
        assert not any(absent in event for event in client.events(route, **body, **{field: True})[:-2])


def test_a_request_sets_the_interval_of_its_keep_alives(llm, client, monkeypatch):
    gate = Gate(llm, monkeypatch)
    try:
        with sent(client, "/completion", {"prompt": "a", "stream": True, "sse_ping_interval": 1}) as connection:
            connection.settimeout(10)  # which is under the server's own interval
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    finally:
        gate.open()


def test_probabilities_after_sampling(client):
    body = {"n_predict": 1, "n_probs": 4, "top_k": 2, "temperature": 1, "top_p": 1, "min_p": 0}
    (raw,) = client.ask("/completion", prompt="a", **body)["completion_probabilities"]
    (drawn,) = client.ask("/completion", prompt="a", **body, post_sampling_probs=True)["completion_probabilities"]
    weights = [math.exp(one["logprob"]) for one in raw["top_logprobs"][:2]]
    assert [one["prob"] for one in drawn["top_probs"]] == pytest.approx([x / sum(weights) for x in weights], abs=1e-5)
    assert {key: drawn[key] for key in ("id", "token", "bytes", "prob")} in drawn["top_probs"]
    chat = client.ask("/v1/chat/completions", messages=HELLO, **body, post_sampling_probs=True)
    assert len(chat["choices"][0]["logprobs"]["content"][0]["top_probs"]) == 2


def test_embeddings_take_this_model_s_ids_and_any_norm(llm, client):
    (raw,) = llm.embed(["ab"], normalize=False).astype(float)
    sizes = {-1: 1, 0: abs(raw).max() / 32760, 1: abs(raw).sum(), None: math.hypot(*raw), 2**30: abs(raw).max()}
    for norm, size in sizes.items():
        replies = client.ask("/embedding", content=["ab", llm.tokenize("ab")], embd_normalize=norm)
        assert replies == [{"index": at, "embedding": [pytest.approx(raw / size, rel=1e-5)]} for at in range(2)]


def test_slots_show_only_how_many_are_busy(llm, client, monkeypatch):
    until(lambda: not llm.activity.running)
    assert client.get("/slots?fail_on_no_slot=1").json() == [
        {"id": at, "n_ctx": CONTEXT, "is_processing": False} for at in range(4)
    ]
    gate = Gate(llm, monkeypatch)
    asking = threading.Thread(
        target=client.ask, args=["/completion"], kwargs={"prompt": "a", "n_cmpl": 4, "n_predict": 1}
    )
    try:
        asking.start(), gate.wait()
        assert all(slot["is_processing"] for slot in client.get("/slots").json())
        assert client.get("/slots?fail_on_no_slot=1").status_code == 503
    finally:
        gate.open(), asking.join()


def test_tokenize_and_detokenize(llm, client):
    tokens = client.ask("/tokenize", content="é</s>")["tokens"]
    assert tokens == llm.tokenizer.encode("é</s>", add_special=False)
    assert client.ask("/detokenize", tokens=tokens[-3:]) == {"content": "é</s>"}
    pieces = client.ask("/tokenize", content="é</s>", add_special=True, parse_special=False, with_pieces=True)["tokens"]
    assert pieces[0] == {"id": 1, "piece": "<s>"} and [one["piece"] for one in pieces[-6:]] == [[195], [169], *"</s>"]


def test_documents_are_ranked_best_first(reranker, client):
    (llm, ranking), documents = reranker, ["a b", "c", "d e f"]
    scores = llm.rerank("q", documents)
    results = ranking.ask("/v1/rerank", query="q", documents=documents, top_n=2, return_documents=True)["results"]
    assert results == [
        {"index": index, "relevance_score": pytest.approx(scores[index]), "document": {"text": documents[index]}}
        for index in np.argsort(-scores)[:2]
    ]
    assert (
        "no reranker" in client.post("/rerank", json={"query": "q", "documents": documents}).json()["error"]["message"]
    )


def test_the_other_forms_of_reranking(reranker):
    (llm, client), long = reranker, "w260 w261 " * reranker[0].context_length
    texts, scores = ["w262", long], llm.rerank("w263", ["w262", long], truncate=True)
    assert client.post("/reranking", json={"query": "w263", "texts": texts}).status_code == 400
    assert client.ask("/reranking", query="w263", texts=texts, truncate=True, return_text=True) == [
        {"index": index, "score": pytest.approx(scores[index]), "text": texts[index]} for index in np.argsort(-scores)
    ]
    for options, logits in (({}, scores), ({"max_tokens_per_doc": 2}, llm.rerank("w263", ["w262", "w260 w261"]))):
        assert client.ask("/v2/rerank", model="rerank-v3.5", query="w263", documents=texts, **options)["results"] == [
            {"index": index, "relevance_score": pytest.approx(1 / (1 + math.exp(-logits[index])))}
            for index in np.argsort(-logits)
        ]


def test_properties_name_no_path(client, small):
    response = client.get("/props")
    properties = response.json()
    assert (properties["model_alias"], properties["chat_template"], properties["total_slots"]) == (NAME, TEMPLATE, 4)
    edited = properties["default_generation_settings"]["params"] | {"repeat_penalty": 2, "n_predict": 0}
    assert client.ask("/completion", prompt="a", **edited)["generation_settings"]["repeat_penalty"] == 2
    assert properties["default_generation_settings"]["n_ctx"] == CONTEXT and str(small.parent) not in response.text


def test_metrics_count_tokens_and_responses(client):
    def counts():
        tokens = ("llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total", "llamacpp:n_decode_total")
        return np.array(
            [*map(client.metric, tokens), client.metric("gpullm:http_responses_total", route="/completion")]
        )

    before, body = counts(), {"prompt": [5, 6, 7], "n_predict": 4, "ignore_eos": True, "cache_prompt": False}
    client.ask("/completion", **body)
    client.events("/completion", **body)
    assert (counts() - before).tolist() == [6, 8, 8, 2]
    assert client.get("/made/up").status_code == 404 and "made" not in client.get("/metrics").text
