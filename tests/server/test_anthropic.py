"""Tests of Anthropic's API through its SDK, which is told to check every response against its types."""

import json
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import anthropic
import pydantic
import pytest

from gpullm import LLM, Chat, DeviceError, SamplingParams
from gpullm.chat import ToolCall
from gpullm.engine import Chunk
from gpullm.server import Access, Defaults, ModelPool, limits
from gpullm.server.anthropic.bodies import MessagesBody
from gpullm.server.anthropic.responses import Reply
from gpullm.store import LocalModel
from tests.chat.replies import SAMPLE_FORMATS, WEATHER
from tests.server.conftest import EXACT
from tests.server.serving import CONTEXT, HELLO, NAME, serving, serving_pool

HERMES = SAMPLE_FORMATS["hermes"]
TEMPLATE = (
    "{# <think> #}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}{% for call in message.tool_calls %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
TOOLS = [{"name": "weather", "input_schema": WEATHER}, {"name": "now", "input_schema": {"type": "object"}}]
ASK = {"model": NAME, "messages": HELLO, "max_tokens": 200}


class Script:
    """A logits processor that makes the model say a text, a byte at a time, wherever a grammar lets it."""

    def __init__(self, tokenizer):
        self._spellings = {tokenizer.token_bytes(token): token for token in range(len(tokenizer))}
        self._end, self._tokens = tokenizer.eos_token, iter(())

    def say(self, text):
        self._tokens = iter([self._spellings[bytes([byte])] for byte in text.encode()])

    def __call__(self, _, logits):
        logits[next(self._tokens, self._end)] += 1e4
        return logits


def sdk(server, **options):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True} | options
    return anthropic.Anthropic(base_url=server.url, http_client=http, **options)


@pytest.fixture(scope="module")
def llm(small):
    with LLM(small, chat_template=TEMPLATE, **EXACT) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def script(llm):
    return Script(llm.tokenizer)


@pytest.fixture(scope="module")
def server(llm, script):
    with serving(llm, defaults=SamplingParams(temperature=0, logits_processor=script, stop="STOP")) as opened:
        yield opened


@pytest.fixture(scope="module")
def client(server):
    with sdk(server) as opened:
        yield opened


@pytest.fixture
def ask(client, script):
    """Return a function that asks for a scripted reply, whole and streamed, and checks that the two are the same."""

    def outcome(message):
        blocks = [block.model_dump(exclude_none=True, exclude={"id"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens_details

    def ask(text, **options):
        script.say(text)
        whole = client.messages.create(**ASK | options)
        script.say(text)
        with client.messages.stream(**ASK | options) as stream:
            assert outcome(stream.get_final_message()) == outcome(whole)
        return whole

    return ask


@pytest.fixture
def chat_of(client, llm, monkeypatch):
    """Return a function from a request's fields to the `Chat` that they become."""
    chats = []
    monkeypatch.setattr(llm, "tokenize", lambda chat: chats.append(chat) or [])
    return lambda **fields: client.messages.count_tokens(**{"model": NAME, "messages": HELLO} | fields) and chats.pop()


def text(words, **others):
    return {"type": "text", "text": words, **others}


def test_a_reply_has_thinking_text_and_calls(ask):
    message = ask(f"{HERMES.thought}Wait, é.\n{HERMES.calls}{HERMES.second}", tools=TOOLS)
    thinking, answer, first, second = message.content
    assert (thinking.thinking, answer.text, message.stop_reason) == ("Hm.", "Wait, é.", "tool_use")
    assert [(call.name, call.input) for call in (first, second)] == [
        ("weather", {"city": "Oslo", "days": 3}),
        ("now", {}),
    ]
    assert thinking.signature and first.id.startswith("toolu_") and first.id != second.id


def test_a_stream_has_the_events_in_their_order_and_the_prompt_s_usage_first(client, llm, script):
    script.say("<think>a</think>b")
    events = list(client.messages.create(**ASK, stream=True))
    assert [getattr(event.delta, "type", None) if hasattr(event, "delta") else event.type for event in events] == [
        *("message_start", "content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop", None, "message_stop"),
    ]
    for usage in (events[0].message.usage, events[-2].usage):
        assert usage.input_tokens + usage.cache_read_input_tokens == len(llm.tokenize(Chat(HELLO)))
    assert (events[0].message.usage.output_tokens, events[-2].usage.output_tokens) == (0, 18)


@pytest.mark.parametrize(
    ("said", "options", "expected"),
    [
        ("ab", {}, ("ab", "end_turn", None)),
        ("abSTOPc", {}, ("ab", "end_turn", None)),
        ("ab, c", {"stop_sequences": ["c", ", "]}, ("ab", "stop_sequence", ", ")),
        ("abc", {"max_tokens": 2}, ("ab", "max_tokens", None)),
        ("abc", {"max_tokens": 0}, ("", "max_tokens", None)),
        (
            "abc",
            {"messages": [{"role": "user", "content": "!" * (CONTEXT - 14)}]},
            ("ab", "model_context_window_exceeded", None),
        ),
    ],
)
def test_stop_reasons(ask, said, options, expected):
    message = ask(said, **options)
    assert ("".join(block.text for block in message.content), message.stop_reason, message.stop_sequence) == expected


@pytest.mark.parametrize(("end", "kept"), [("{", {}), ("Os", {}), ('"days":', {"city": "Oslo"})])
def test_a_call_that_is_cut_off_keeps_its_finished_values(ask, end, kept):
    message = ask(HERMES.calls, tools=TOOLS, max_tokens=HERMES.calls.rindex(end) + len(end))
    assert (message.content[0].input, message.stop_reason) == (kept, "max_tokens")


def test_tool_choice(ask, chat_of):
    assert [block.name for block in ask("No.", tools=TOOLS, tool_choice={"type": "tool", "name": "now"}).content] == [
        "now"
    ]
    for kind, choice in {"auto": "auto", "any": "required"}.items():
        chat = chat_of(tools=TOOLS, tool_choice={"type": kind, "disable_parallel_tool_use": True})
        assert (chat.tool_choice, chat.parallel_tool_calls) == (choice, False)
    assert chat_of(tools=TOOLS, tool_choice={"type": "none"}).tool_choice == "none"


def test_anthropic_s_own_tools_are_skipped_and_deferred_ones_wait(client, chat_of):
    def names(**fields):
        return [tool["function"]["name"] for tool in chat_of(**fields).tools]

    tools = [
        {"type": "web_search_20250305", "name": "web_search", "max_uses": 2},
        TOOLS[0],
        TOOLS[1] | {"defer_loading": True},
    ]
    assert names(tools=tools) == ["weather"]
    assert names(tools=[*tools, {"type": "tool_search_tool_bm25_20251119", "name": "search"}]) == ["weather", "now"]
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "now"}]}
    assert names(tools=tools, messages=[{"role": "user", "content": [found]}]) == ["weather", "now"]
    system = [text("a", cache_control={"type": "ephemeral"})]
    raw = client.messages.with_raw_response.create(**ASK, tools=tools, system=system, metadata={"user_id": "u"})
    assert raw.headers["x-gpullm-ignored-fields"] == "metadata, system.cache_control, tools.web_search_20250305"


def test_a_conversation_becomes_a_chat(chat_of):
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    hit = {"type": "search_result", "title": "Hit", "source": "here", "content": [text("R")]}
    thoughts = [
        {"type": "thinking", "thinking": "Hm.", "signature": "other"},
        {"type": "redacted_thinking", "data": "x"},
    ]
    calls = [{"type": "tool_use", "id": name, "name": "weather", "input": {"city": name}} for name in "ab"]
    searched = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [hit]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No such city.", "is_error": True},
    ]
    messages = [
        {"role": "user", "content": [document]},
        {"role": "user", "content": "Why?"},
        {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [*thoughts, searched, text("So"), text(" it is."), *calls]},
        {"role": "user", "content": [text("Thanks."), *results]},
        {"role": "system", "content": [text("Late.")], "clear_at": "next_user_message"},
    ]
    chat = chat_of(system=[text("One."), text("Two.")], messages=messages)
    functions = [{"id": name, "name": "weather", "arguments": {"city": name}} for name in "ab"]
    assert chat == Chat(
        [
            {"role": "system", "content": "One.\n\nTwo."},
            {"role": "user", "content": "T\n\nD\n\nWhy?"},
            {"role": "assistant", "content": "So it is.", "reasoning_content": "Hm.", "tool_calls": functions},
            {"role": "tool", "tool_call_id": "a", "content": "Hit (here)\n\nR"},
            {"role": "tool", "tool_call_id": "b", "content": "Error: No such city."},
            {"role": "user", "content": "Thanks."},
            {"role": "system", "content": "Late."},
        ]
    )


@pytest.mark.parametrize(
    ("kind", "effort", "reasoning"),
    [
        *((None, None, None), (None, "low", "low"), ("adaptive", None, True), ("adaptive", "max", "max")),
        *(("enabled", None, True), ("disabled", "high", False), ("between_tools", None, False)),
    ],
)
def test_thinking_and_effort_set_the_template_s_switch(chat_of, kind, effort, reasoning):
    assert chat_of(thinking=kind and {"type": kind}, output_config={"effort": effort}).reasoning == reasoning


@pytest.mark.parametrize("switch", [True, False])
def test_enable_thinking_is_the_switch_that_the_reply_s_parser_knows_of(chat_of, switch):
    chat = chat_of(extra_body={"chat_template_kwargs": {"enable_thinking": switch, "extra": 1}})
    assert (chat.reasoning, chat.template_variables) == (switch, {"extra": 1})


def test_thinking_has_a_budget_and_none_when_it_is_disabled(ask):
    limited = ask("<think>abcd", thinking={"type": "enabled", "budget_tokens": 3})
    assert (limited.content[0].thinking, limited.content[1].text) == ("abc", "d")
    assert limited.usage.output_tokens_details.thinking_tokens == 3
    assert [block.type for block in ask("<think>abcd", thinking={"type": "disabled"}).content] == ["text"]


@pytest.mark.parametrize("name", ["reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"])
def test_the_other_apis_share_the_budget(server, script, name):
    def said(route, **body):
        script.say("<think>abcd")
        return server.ask(route, model=NAME, **body)

    assert said("/v1/chat/completions", messages=HELLO, **{name: 3})["choices"][0]["message"]["content"] == "d"
    assert said("/api/chat", messages=HELLO, stream=False, options={name: 3})["message"]["content"] == "d"
    assert said("/completion", prompt="a", **{name: 3})["content"] == "<think>abc\n</think>d"


def test_omitted_thinking_comes_back_through_its_signature(ask, chat_of):
    message = ask("<think>Hm, é.</think>Yes.", thinking={"type": "adaptive", "display": "omitted"})
    assert message.content[0].thinking == ""
    chat = chat_of(messages=[*HELLO, {"role": "assistant", "content": message.content}, *HELLO])
    assert chat.messages[1] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm, é."}


def test_a_last_assistant_message_is_continued(ask, client, llm):
    messages = [*HELLO, {"role": "assistant", "content": "<think>So"}]
    assert ask(" it is</think>", messages=messages).content[0].thinking == " it is"
    count = client.messages.count_tokens(model=NAME, messages=messages).input_tokens
    assert count == len(llm.tokenize(Chat(messages, continues=True)))


def test_structured_output(client, script):
    class Answer(pydantic.BaseModel):
        yes: bool

    script.say('{"yes":true} and more')
    assert client.messages.parse(**ASK, output_format=Answer).parsed_output == Answer(yes=True)


def test_a_changing_billing_header_leaves_the_prefix_cached(client):
    header = "x-anthropic-billing-header: cc_version=2.1.9.{0}; cc_entrypoint=cli; cch={0}45;"
    systems = [[text(header.format("e51")), text("Be brief.")], header.format("0af") + "Be brief.", "Be brief."]
    first, *later = (client.messages.create(**ASK, system=system).usage for system in systems)
    count = client.messages.count_tokens(model=NAME, messages=HELLO, system=systems[0]).input_tokens
    assert first.input_tokens + first.cache_read_input_tokens == count
    assert [(usage.input_tokens, usage.cache_read_input_tokens) for usage in later] == [(1, count - 1)] * 2


@pytest.mark.parametrize(("length", "stream"), [(CONTEXT - 12, True), (CONTEXT * 3, False)])
def test_an_overlong_prompt_is_refused_in_anthropic_s_words(client, length, stream):
    messages = [{"role": "user", "content": "!" * length}]
    count = client.messages.count_tokens(model=NAME, messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(**ASK | {"messages": messages}, stream=stream)
    message = f"prompt is too long: {count} tokens > {CONTEXT - 1} maximum"
    assert refusal.value.body == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def test_a_huge_prompt_is_refused_in_those_words_without_being_counted(client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: the first 65536 of"):
        client.messages.create(**ASK, system="!" * 70_000)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages is wrong"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text.text is required"),
        ({"system": [{"type": "container_upload", "file_id": "a"}]}, "'container_upload' is not supported"),
        ({"system": [{"type": "document", "source": {"type": "base64", "data": ""}}]}, "PDFs"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not one of the tools"),
        ({"thread": {"id": "a"}}, "thread is not supported"),
        (
            {
                "messages": [*HELLO, {"role": "assistant", "content": "{"}],
                "output_format": {"type": "json_schema", "schema": {}},
            },
            "prefilled",
        ),
    ],
)
def test_what_cannot_be_done_is_named(server, fields, words):
    response = server.post("/v1/messages", json=ASK | fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_errors_have_anthropic_s_types_and_statuses(llm, small):
    def load(*_):
        raise DeviceError("there is too little memory")

    pool = ModelPool(load)
    pool.add(LocalModel(name=NAME, path=small, size=1, modified=0, owner="user"))
    with serving_pool(pool, access=Access(keys=["none"])) as server:
        for key, model, status, kind in [
            ("wrong", NAME, 401, "authentication_error"),
            ("none", "claude", 404, "not_found_error"),
            ("none", NAME, 529, "overloaded_error"),
        ]:
            with sdk(server, api_key=key) as client, pytest.raises(anthropic.APIStatusError) as refusal:
                client.messages.create(**ASK | {"model": model}, stream=True)
            body = anthropic.types.ErrorResponse.model_validate(refusal.value.body)
            assert (refusal.value.status_code, body.error.type) == (status, kind)


def test_pings_cover_a_slow_load_and_a_later_failure_is_an_event(llm, small, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    may_load = threading.Event()
    pool = ModelPool(lambda *_: may_load.wait(60) and nullcontext((llm, Defaults())))
    pool.add(LocalModel(name=NAME, path=small, size=1, modified=0, owner="user"))
    body = ASK | {"stream": True, "top_p": 2}
    with serving_pool(pool) as server, server.stream("POST", "/v1/messages", json=body) as response:
        lines = response.iter_lines()
        first = [next(lines), next(lines)]
        may_load.set()
        *_, name, data, _ = lines
    assert (first, name) == (["event: ping", 'data: {"type":"ping"}'], "event: error")
    assert "top_p" in json.loads(data.removeprefix("data: "))["error"]["message"]


def test_models_are_listed_in_pages_and_openai_s_clients_still_get_theirs(small, client):
    assert client.models.retrieve(NAME).max_input_tokens == CONTEXT
    pool = ModelPool(None)
    pool.add(LocalModel(name="a", path=small, size=1, modified=0, owner="user"), list("abcde"))
    with serving_pool(pool) as server, sdk(server) as other:
        assert [model.id for model in other.models.list(limit=2)] == list("abcde")
        assert [model.id for model in other.models.list(limit=2, before_id="e")] == list("cdab")
        assert [model["object"] for model in server.get("/v1/models").json()["data"]] == ["model"] * 5
        for query in ({"limit": 0}, {"after_id": "z"}):
            with pytest.raises(anthropic.BadRequestError, match=next(iter(query))):
                other.models.list(**query)


def test_a_chunk_may_have_the_end_of_a_call_and_the_text_after_it(llm):
    reply = Reply(SimpleNamespace(llm=llm), MessagesBody.model_validate(ASK))
    begun, rest = ToolCall(index=0, id="a", name="now", arguments="{"), ToolCall(index=0, id="", name="", arguments="}")
    usage = llm.generate([1], SamplingParams(max_tokens=1)).usage
    chunks = (
        Chunk(text="", tokens=[], tool_calls=[begun], usage_so_far=usage),
        Chunk(text="b", tokens=[], tool_calls=[rest]),
    )
    deltas = [(x["index"], x["delta"]["type"]) for chunk in chunks for x in reply.events(chunk) if "delta" in x]
    assert deltas == [(0, "input_json_delta"), (0, "input_json_delta"), (1, "text_delta")]
