"""Tests of access, limits, cancellation and malformed bodies."""

import asyncio
import copy
import json
import random
import re
import socket
from contextlib import ExitStack, contextmanager

import pytest

from gpullm import ContextOverflowError, DeviceError, SamplingParams, Tokenizer
from gpullm.chat import ChatTemplate
from gpullm.constraints import Constraints
from gpullm.server import Access, limits
from gpullm.server.wire import Framing
from tests.engine.small import Gate, assert_nothing_is_held
from tests.server.serving import HELLO, NAME, serving, until

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 5}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}]
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {"a": 1}}}]}
SAMPLING = {"temperature": 1, "top_k": 5, "seed": 1, "stop": ["x"], "repeat_last_n": 8, "repeat_penalty": 1.1}
BLOCKS = [
    {"type": "thinking", "thinking": "", "signature": "Z3B1bGxtIDE6YQ=="},
    {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
    {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [{"type": "text", "text": "b"}]},
    {"type": "document", "title": "c", "source": {"type": "content", "content": "d"}},
]
BODIES = {
    "/v1/messages": {
        "messages": [*HELLO, {"role": "assistant", "content": BLOCKS[:2]}, {"role": "user", "content": BLOCKS[2:]}],
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
        **{"system": "a", "max_tokens": 2, "stop_sequences": ["b"], "stream": True},
    },
    "/v1/messages/count_tokens": {
        "messages": [*HELLO, {"role": "system", "content": "a", "clear_at": "never"}],
        "tools": [{"name": "f", "input_schema": SCHEMA, "input_examples": [{}], "defer_loading": True}],
        "tool_choice": {"type": "tool", "name": "f"},
    },
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            CALL,
            {"role": "tool", "content": "b"},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
        **{"tools": TOOLS, "tool_choice": "none", "reasoning_effort": "low", "chat_template_kwargs": {"extra": "x"}},
        **{"n": 2, "logprobs": True, "top_logprobs": 2, "stream": True, "stream_options": {"include_usage": True}},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}], "encrypted_content": "c"},
            {"type": "custom_tool_call", "call_id": "d", "namespace": "n", "name": "f", "input": "e"},
            {"type": "function_call_output", "call_id": "d", "output": "f"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "g", "parameters": SCHEMA}]},
            {"type": "custom", "name": "f", "format": {"type": "grammar", "definition": 'start: "a"+'}},
        ],
        **{"tool_choice": "none", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "top_logprobs": 1},
        **{"instructions": "g", "reasoning": {"effort": "low", "summary": "auto"}, "include": ["a"], "stream": True},
    },
    "/v1/responses/input_tokens": {
        "input": "a",
        "tools": TOOLS,
        "tool_choice": {"type": "allowed_tools", "tools": TOOLS},
    },
    "/v1/completions": {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "logit_bias": {"5": 1}, **SAMPLING},
    "/v1/embeddings": {"model": NAME, "input": ["a", "b"], "dimensions": 4, "encoding_format": "base64"},
    "/api/generate": {
        **{"prompt": "a", "system": "b", "format": SCHEMA, "think": False, "context": [5, 6], "keep_alive": "1m"},
        **{"truncate": True, "shift": True, "options": {"num_ctx": 9, "num_keep": 2, "top_p": 0.5}},
    },
    "/api/chat": {"messages": [*HELLO, CALL, {"role": "tool", "tool_name": "f"}], "tools": [], "options": SAMPLING},
    "/api/embed": {"input": ["a"], "truncate": True, "dimensions": 2, "options": {"num_ctx": 3}},
    "/api/embeddings": {"prompt": "a", "keep_alive": 0},
    "/api/show": {"name": NAME, "verbose": True, "system": "a", "options": {"stop": ["b"], "top_k": 1, "num_keep": 1}},
    "/api/pull": {"model": NAME, "stream": False},
    "/completion": {
        **{
            "prompt": [1, "a"],
            "logit_bias": [[5, False], ["a", 2]],
            "n_probs": 2,
            "n_cmpl": 1,
            "grammar": 'root ::= "a"+',
        },
        **{"dry_multiplier": 1, "dry_base": 2, "dry_penalty_last_n": 9, "dry_sequence_breakers": ["a"], "min_keep": 1},
        **{
            "mirostat": 1,
            "mirostat_tau": 2,
            "mirostat_eta": 0.1,
            "top_n_sigma": 1,
            "dynatemp_range": 1,
            "stream": True,
        },
    },
    "/infill": {
        **{"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "f", "text": "c"}], "prompt": "d"},
        **{"n_indent": 1, "t_max_predict_ms": 5, "samplers": ["infill"], "response_fields": ["timings/prompt_n"]},
    },
    "/tokenize": {"content": ["a", 5], "add_special": True, "with_pieces": True},
    "/detokenize": {"tokens": [5, 6]},
    "/apply-template": {"messages": HELLO, "tools": TOOLS, "tool_choice": TOOLS[0]},
    "/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
    "/reranking": {"query": {"text": "a"}, "texts": ["b", "c"], "return_text": True, "truncate": True},
    "/v2/rerank": {"query": "a", "documents": ["b c d"], "top_n": 1, "max_tokens_per_doc": 2},
    "/embedding": {"content": ["a", [5, "b"], {"prompt_string": "c"}], "embd_normalize": 3},
    "/completions": {
        **{"prompt": {"prompt_string": "a"}, "n_probs": 2, "post_sampling_probs": True, "top_p": 2, "stop": ["", "a"]},
        **{"stream": True, "timings_per_token": True, "return_progress": True, "sse_ping_interval": 1, "n_keep": 1},
        **{"lora": [{"id": 0, "scale": 0}], "samplers": ["top_k", "tfs_z"], "temperature": 0.5, "dry_base": 0},
    },
    "/chat/completions": {"messages": HELLO, "reasoning_format": "none", "n_probs": 1, "post_sampling_probs": True},
    "/chat/completions/input_tokens": {"messages": HELLO, "tools": TOOLS},
    "/models/load": {"model": NAME},
}
DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="  # a 1 x 1 PNG
DOT_URL = f"data:image/png;base64,{DOT}"
DOT_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DOT}}
DOT_PART = {"type": "input_image", "image_url": DOT_URL, "detail": "low"}
IMAGE_BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": DOT_URL, "detail": "low"}}]}
        ]
    },
    "/apply-template": {"messages": [{"role": "user", "content": [{"type": "image", "image": DOT}]}]},
    "/v1/responses": {
        "input": [{"role": "user", "content": [DOT_PART]}, {"type": "function_call_output", "output": [DOT_PART]}]
    },
    "/v1/messages/count_tokens": {
        "messages": [{"role": "user", "content": [DOT_BLOCK, BLOCKS[2] | {"content": [DOT_BLOCK]}]}]
    },
    "/api/chat": {"messages": [{"role": "user", "content": "a", "images": [DOT]}], "options": {"num_ctx": 99}},
    "/api/generate": {"prompt": "[img-0]a", "images": [DOT], "raw": True},
    "/completion": {"prompt": [{"prompt_string": "<__media__>a", "multimodal_data": [DOT]}], "stream": True},
}
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 2**31, 2**63, 2**64, -(2**64), 10**400, 0.5, -1e308, 1e308, 1e-320, float("nan")),
    *("", "a", "\0", "\ud800", "{{", "</s>", "../x", "9" * 5000, "東" * 300),
    *([], [[]], [None], [-1], [0.5], [""], [{}], [[1, 2]], {}, {"": None}, {"type": []}, {"$ref": "#"}, {"1": 1e308}),
]


@contextmanager
def sent(client, route, body, length=None):
    """Send a request whose client leaves when the block ends."""
    data = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", client.port), timeout=60) as connection:
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        yield connection


def mutated(body, generator):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    holder = [copy.deepcopy(body)]
    for _ in range(generator.choice((1, 1, 2))):
        parent, key = generator.choice(list(places(holder)))
        if parent is not holder and generator.random() < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(generator.choice(ODD_VALUES))
    data = bytearray(json.dumps(holder[0]).encode())
    if generator.random() < 0.1:
        start = generator.randrange(len(data))
        data[start : start + generator.randrange(9)] = generator.randbytes(generator.randrange(3))
    return bytes(data)


@pytest.mark.slow
def test_no_mutation_of_a_body_gives_a_5xx_or_the_message_of_a_python_fault(llm, reranker, vision, caplog):
    generator = random.Random(0)
    with serving(llm, defaults=SamplingParams(max_tokens=2)) as generating:
        cases = [(reranker[1] if "rerank" in route else generating, route, body) for route, body in BODIES.items()]
        for client, route, body in [*cases, *((vision[1], *each) for each in IMAGE_BODIES.items())]:
            assert client.post(route, json=body).status_code == 200, route
            for _ in range(8 + len(json.dumps(body).replace(DOT, "")) // 3):
                response = client.post(route, content=(data := mutated(body, generator)))
                assert response.status_code in (200, 400, 404, *[403] * (route == "/api/pull")), (route, data)
                assert ('{"error":' in response.text) == (response.status_code != 200), (route, data)
                assert not any(words in response.text for words in ("unhashable", "not iterable", "operand")), data
                assert response.status_code == 200 or DOT[:40] not in response.text, data
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert_nothing_is_held(llm)
    assert_nothing_is_held(vision[0])


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"content": "\xff"}', 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b"[" * 100_000, 400, "recursion"),
        (b'{"content":' + b"[" * 64 + b"]" * 64 + b"}", 400, "more than 64 levels"),
        (b'{"content": 1e999}', 400, "64 bits"),
        (b'\xef\xbb\xbf{"content": ""}', 200, "tokens"),
        (b'{"content": "%b"}' % (b" " * limits.MAX_TEXT_BYTES), 413, "8,388,608"),
        (iter([b" " * 2**20] * 10), 413, "9,437,184"),
    ],
    ids=range(9),
)
def test_a_body_s_form_and_size(client, data, status, words, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 9 * 2**20)
    response = client.post("/tokenize", content=data)
    assert response.status_code == status and words in response.text


def test_a_body_that_is_too_long_or_too_slow_is_not_waited_for(client, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    for length, status in ((10**12, b" 413 "), (100, b" 408 ")):
        with sent(client, "/tokenize", {}, length) as connection:
            assert status in connection.recv(4096)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        *(
            ("/v1/chat/completions", {"messages": HELLO, "n": n, "stream": stream})
            for n in (1, 6)
            for stream in (False, True)
        ),
        ("/api/generate", {"prompt": "a"}),
        ("/v1/completions", {"prompt": [5] * 200, "echo": True, "logprobs": 1}),
        ("/v1/embeddings", {"input": [letter * 200 for letter in "abcdefgh"]}),
    ],
)
def test_a_client_that_leaves_frees_its_work_within_a_step(llm, client, monkeypatch, route, body):
    gate, left = Gate(llm, monkeypatch), client.metric("gpullm:http_responses_total", status="499")
    try:
        with sent(client, route, body):
            gate.wait()
        until(lambda: client.metric("gpullm:http_responses_total", status="499") == left + 1)
    finally:
        gate.open()
    assert_nothing_is_held(llm)
    assert len(gate.steps) == 1


def test_a_full_queue_gives_a_429_until_a_client_leaves(llm, monkeypatch):
    gate, body = Gate(llm, monkeypatch), {"prompt": "a", "stream": True, "regex": "a+", "ignore_eos": True}
    with serving(llm, queue=1) as client, ExitStack() as stack:
        stack.callback(gate.open)
        first = stack.enter_context(sent(client, "/completion", body))
        gate.wait()
        gate.advance()
        assert b" 200 " in first.recv(4096)
        for _ in range(llm.max_sequences):
            stack.enter_context(sent(client, "/completion", body))
        until(lambda: client.post("/tokenize", json={}).status_code == 429)
        assert client.post("/api/chat", json={}).headers["retry-after"] == "1"
        assert client.get("/health").json() == {"status": "ok"} and client.metric("llamacpp:requests_processing") == 1
        first.close()
        until(lambda: client.post("/tokenize", json={}).status_code == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_each_completion_counts_toward_the_admission_limit_and_any_number_may_reach_it(llm, monkeypatch, stream):
    gate, body = Gate(llm, monkeypatch), {"prompt": "a", "n": llm.max_sequences + 1, "stream": stream}
    with serving(llm, queue=0) as client, ExitStack() as stack:
        stack.callback(gate.open)
        with sent(client, "/v1/completions", body):
            gate.wait()
            assert client.post("/tokenize", json={}).status_code == 429
        until(lambda: client.post("/tokenize", json={}).status_code == 200)


@pytest.mark.parametrize("route", ["/v1/completions", "/completion", "/api/generate"])
def test_a_stream_that_outlasts_the_drain_timeout_ends_in_an_error(llm, monkeypatch, route):
    gate, body = Gate(llm, monkeypatch), {"prompt": "a", "stream": True}
    options = {"regex": "a+", "ignore_eos": True}
    with ExitStack() as stack:
        stack.callback(gate.open)
        with serving(llm, drain_seconds=0) as client:
            extra = {"options": options} if "api" in route else options
            connection = stack.enter_context(sent(client, route, body | extra))
            gate.wait()
            gate.advance()
            assert b" 200 " in connection.recv(4096)
        received = b""
        while not received.endswith(b"0\r\n\r\n") and (part := connection.recv(4096)):
            received += part
    last = rb"%b{\"error\":.*the server is shutting down.*}\n+\r\n0\r\n\r\n$" % (b"" if "api" in route else b"data: ")
    assert re.search(b"\r\n" + last, received)


def test_a_device_that_fails_is_a_503(llm, client, monkeypatch):
    def lost(*_):
        raise DeviceError("rank 1 is gone")

    monkeypatch.setattr(llm._engine.runner, "launch", lost)
    response = client.post("/v1/completions", json={"prompt": "a"})
    assert response.status_code == 503 and response.json()["error"]["message"] == "rank 1 is gone"


def test_a_huge_prompt_is_refused_by_its_start(llm, client, reranker, monkeypatch):
    huge, lengths, encode = "ab " * 100_000, [], Tokenizer._encode_parts

    def counted(self, parts, *more):
        lengths.append(sum(len(part) for part in parts if isinstance(part, str)))
        return encode(self, parts, *more)

    monkeypatch.setattr(Tokenizer, "_encode_parts", counted)
    messages = [{"role": "user", "content": huge}]
    for route, body in (
        ("/v1/completions", {"prompt": huge}),
        ("/v1/completions", {"prompt": huge, "echo": True}),
        ("/v1/completions", {"prompt": "a", "suffix": huge}),
        ("/v1/chat/completions", {"messages": messages}),
        ("/v1/embeddings", {"input": huge}),
        ("/api/chat", {"messages": messages, "shift": False}),
        ("/completion", {"prompt": [5, huge]}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": huge}]}),
        ("/rerank", {"query": "a", "documents": [huge]}),
    ):
        response = (reranker[1] if route == "/rerank" else client).post(route, json=body)
        assert response.status_code == 400 and "characters already have" in response.text, route
    for call in (llm.score, lambda text: llm.embed([text])):
        with pytest.raises(ContextOverflowError, match="the first 65536 of 300000 characters"):
            call(huge)
    assert max(lengths) == 65536
    assert len(llm.tokenize(huge)) > len(huge)
    # WordPiece drops white space, so a text of any length may fit.
    reranker[1].ask("/rerank", query="a", documents=[" " * 200_000 + "b"])


def test_nothing_is_tokenized_rendered_or_compiled_on_the_event_loop(llm, client, monkeypatch):
    on_loop = []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            on_loop.append(asyncio._get_running_loop() is not None)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    for owner, name in ((Tokenizer, "encode"), (Tokenizer, "decode"), (ChatTemplate, "render"), (Constraints, "start")):
        watch(owner, name)
    for route, body in BODIES.items():
        client.post(route, json=body)
    assert len(on_loop) > len(BODIES) and not any(on_loop)


def test_a_model_s_name_is_no_path_and_a_url_is_not_fetched(client, small):
    assert client.post("/api/generate", json={"model": str(small), "prompt": "a"}).status_code == 404
    before, url = client.metric("gpullm:http_responses_total", route="/health"), f"{client.url}/health"
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    for body in ({"messages": image}, {"messages": HELLO, "json_schema": {"$ref": url}}):
        assert client.post("/v1/chat/completions", json=body).status_code == 400
    assert client.metric("gpullm:http_responses_total", route="/health") == before


def test_a_stranger_s_host_or_origin_is_refused(llm):
    with serving(llm, access=Access(hosts=["Box.test"], origins=["https://app.test/"])) as client:
        hosts = {
            "localhost:1": 200,
            "[::1]:80": 200,
            "box.test:8": 200,
            "localhost.other.test": 403,
            "a@localhost": 403,
        }
        assert {host: client.get("/props", headers={"host": host}).status_code for host in hosts} == hosts
        for origin in ("http://localhost:3000", "https://app.test"):
            asking = {"origin": origin, "access-control-request-method": "POST"}
            for response in (client.options("/tokenize", headers=asking), client.get("/props", headers=asking)):
                assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)
        for origin in ("null", "http://app.test", "http://127.0.0.1.other.test"):
            response = client.post("/tokenize", json={}, headers={"origin": origin})
            assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


def test_a_key_guards_every_route_but_health(llm):
    with serving(llm, access=Access(keys=["one", "two"])) as client:
        for headers in ({}, {"authorization": "Bearer on"}, {"authorization": "Basic one"}, {"x-api-key": b"\xe9"}):
            assert {client.post(route, headers=headers).status_code for route in BODIES} == {401}
            assert {client.get(route, headers=headers).status_code for route in ("/metrics", "/v1/models")} == {401}
        for headers in ({"authorization": "bearer one"}, {"x-api-key": "two"}):
            assert client.get("/metrics", headers=headers).status_code == 200
        assert client.get("/health").status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "box.test"])
def test_an_address_that_others_can_reach_needs_a_key_or_consent(host):
    with pytest.raises(ValueError, match="give --api-key, or --no-api-key"):
        Access(host)
    assert Access(host, keys=["key"]).host == Access(host, is_public=True).host == host


@contextmanager
def unread_stream(client):
    """Send a request whose response is far longer than the buffers between the server and a client."""
    body = {"prompt": "a", "stream": True, "ignore_eos": True, "n_probs": 64, "n_cmpl": 8}
    with sent(client, "/completion", body) as connection:
        yield connection


def test_a_client_that_does_not_read_stops_counting_toward_the_admission_limit(llm, monkeypatch):
    monkeypatch.setattr(limits, "WRITE_SECONDS", 1)
    with serving(llm, queue=0) as client, unread_stream(client):
        until(lambda: client.post("/tokenize", json={}).status_code == 429)
        until(lambda: client.metric("gpullm:http_responses_total", status="499"))
        assert client.post("/tokenize", json={}).status_code == 200


def test_a_stream_that_falls_far_behind_is_cancelled_and_ends_in_an_error(llm, client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BACKLOG", 2000)
    with unread_stream(client) as connection:
        until(lambda: llm.activity.running)
        until(lambda: not llm.activity.running)
        received = bytearray()
        while not received.endswith(b"0\r\n\r\n"):
            received += connection.recv(1 << 20)
    assert b"has left 2,000 tokens and log-probabilities unread" in received[-200:]


def test_a_backlog_is_not_written_out_to_a_client_that_has_left(llm, client, monkeypatch):
    written, frame = [], Framing.frame
    monkeypatch.setattr(Framing, "frame", lambda *arguments: written.append(0) or frame(*arguments))
    left = client.metric("gpullm:http_responses_total", status="499")
    with unread_stream(client):
        until(lambda: llm.activity.running)
        until(lambda: not llm.activity.running)
        before = len(written)
    until(lambda: client.metric("gpullm:http_responses_total", status="499") > left)
    assert len(written) - before < 200
