"""The Responses API and OpenAI's kinds of tool, through the `openai` package, on a model that recites a script."""

import itertools
import json
import random
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

from gpullm import LLM, SamplingParams
from gpullm.server import Defaults, ModelPool, limits
from gpullm.server.errors import ApiError
from gpullm.server.openai import ResponseStore
from gpullm.server.openai.tools import InputDecoder
from gpullm.store import LocalModel
from tests.server.conftest import EXACT
from tests.server.serving import HELLO, NAME, serving, serving_pool

ROUTE = "/v1/responses"
TEMPLATE = (
    '{# <think> <tool_call> "arguments" #}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}'
    "{% for one in messages %}{{ one.role[0] }}:{% if one.reasoning_content %}({{ one.reasoning_content }}){% endif %}"
    "{{ one.content }}{% for call in one.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}|"
    "{% endfor %}$"
)
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}}
GRAMMAR = 'start: "Begin" LF line+ "End"\nline: "+" /.*/ LF\n%import common.LF'
EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR}}
PATCH = 'Begin\n+say("é\\n")\nEnd'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


class Reciter:
    """A logits processor under which a model says `script`, as far as a constraint lets it."""

    script = prompt = ""

    def __call__(self, tokens, logits):
        said = tokens[::-1].tolist().index(3 + ord("$"))
        self.prompt = bytes(token - 3 for token in tokens[: len(tokens) - said - 1] if 3 <= token < 259).decode()
        self.prompt = self.prompt.replace("▁", " ").strip()
        logits[[*(3 + byte for byte in self.script.encode()[said:]), 2][0]] += 1000
        return logits


@pytest.fixture(scope="module")
def served(small):
    with (
        LLM(small, chat_template=TEMPLATE, context_length=512, **EXACT) as llm,
        serving(llm, defaults=SamplingParams(logits_processor=(model := Reciter()))) as http,
    ):
        sdk = openai.OpenAI(
            base_url=f"{http.url}/v1",
            api_key="-",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        yield SimpleNamespace(llm=llm, model=model, http=http, sdk=sdk)


def events_of(response):
    """Return a stream's events, checked against the SDK's types."""
    frames = [frame.split("\n") for frame in response.text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [EVENT.validate_python(event) for event in events]


def both_ways(served, script, **body):
    """Return a response that is the same whole and streamed, and the stream's events."""
    served.model.script, body = script, {"input": "Hi", **body}
    whole = Response.model_validate(served.http.ask(ROUTE, **body))
    events = events_of(served.http.post(ROUTE, json={**body, "stream": True}))
    streamed, random_parts = events[-1].response, {"id", "call_id"}
    assert [x.model_dump(exclude=random_parts) for x in whole.output] == [
        x.model_dump(exclude=random_parts) for x in streamed.output
    ]
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    assert events[-1].type == f"response.{whole.status}"
    return whole, events


def deltas(events, name):
    return "".join(event.delta for event in events if event.type == f"response.{name}.delta")


def test_a_turn_has_reasoning_text_and_calls_and_is_continued_in_each_way(served):
    script = f"<think>Hm.</think>Wait é.{call('look', at='x')}{call('fs.edit', input=PATCH)}"
    tools = [LOOK, {"type": "web_search"}, {"type": "namespace", "name": "fs", "description": "", "tools": [EDIT]}]
    first, events = both_ways(served, script, tools=tools, instructions="Be", top_logprobs=1)
    thought, message, look, edit = first.output
    assert thought.content[0].text == deltas(events, "reasoning_text") == "Hm."
    assert first.output_text == deltas(events, "output_text") == "Wait é."
    assert b"".join(bytes(one.bytes) for one in message.content[0].logprobs).decode() == "Wait é."
    assert (look.name, look.arguments) == ("look", deltas(events, "function_call_arguments")) == ("look", '{"at": "x"}')
    assert (edit.namespace, edit.name, edit.input) == ("fs", "edit", PATCH)
    assert deltas(events, "custom_tool_call_input") == PATCH
    assert served.model.prompt == "look;fs.edit;s:Be|u:Hi|"
    usage = events[-1].response.usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1
    assert 3 <= usage.output_tokens_details.reasoning_tokens <= len("<think>Hm.</think>")
    counted = served.sdk.responses.input_tokens.count(input="Hi", instructions="Be", tools=tools)
    assert counted.input_tokens == usage.input_tokens
    with served.sdk.responses.stream(model=NAME, input="Hi", tools=tools) as stream:
        assert [item.type for item in stream.get_final_response().output] == [item.type for item in first.output]
    assert stream._raw_stream.response.headers["x-gpullm-ignored-fields"] == "tools.web_search"

    results = [
        {"type": "function_call_output", "call_id": look.call_id, "output": "1"},
        {"type": "custom_tool_call_output", "call_id": edit.call_id, "output": [{"type": "input_text", "text": "2"}]},
    ]
    served.model.script = "Done"
    for history in (
        {"previous_response_id": first.id, "input": results},
        {"input": [*HELLO, *first.output, {"type": "web_search_call", "action": {}}, *results]},
        {"input": [*HELLO, *({"id": item.id} for item in first.output), *results]},
    ):
        assert served.sdk.responses.create(model=NAME, **history).output_text == "Done"
        assert served.model.prompt == f"u:Hi|a:(Hm.)Wait é.{script.partition('é.')[2]}|t:1|t:2|"


@pytest.mark.parametrize(
    ("form", "content", "reasoning"),
    [
        ("auto", "So.", "Hm."),
        ("none", "<think>Hm.</think>So.", ""),
        ("deepseek-legacy", "<think>Hm.</think>So.", "Hm."),
    ],
)
def test_a_chat_s_reasoning_format_says_where_its_reasoning_goes(served, form, content, reasoning):
    served.model.script, body = "<think>Hm.</think>So.", {"messages": HELLO, "reasoning_format": form}
    whole = [served.http.ask("/chat/completions", **body)["choices"][0]["message"]]
    streamed = [event["choices"][0]["delta"] for event in served.http.events("/chat/completions", **body)[:-1]]
    for parts in (whole, streamed):
        assert ["".join(one.get(key, "") for one in parts) for key in ("content", "reasoning_content")] == [
            content,
            reasoning,
        ]


@pytest.mark.parametrize("kept", ["summary", "encrypted_content"])
def test_reasoning_comes_back_from_whichever_field_a_client_keeps(served, kept):
    options = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "store": False}
    first, events = both_ways(served, "<think>Hm é.</think>", **options)
    assert first.output[0].summary[0].text == deltas(events, "reasoning_summary_text") == "Hm é."
    thought = {"type": "reasoning", **first.output[0].model_dump(include={kept})}
    served.http.ask(ROUTE, input=[*HELLO, thought, {"role": "assistant", "content": "So"}, *HELLO], max_output_tokens=1)
    assert served.model.prompt == "u:Hi|a:(Hm é.)So|u:Hi|"


def test_a_format_constrains_the_text_and_a_grammar_a_custom_tool_s_input(served):
    class Answer(pydantic.BaseModel):
        is_sure: bool

    served.model.script = '{"is_sure":7'
    parsed = served.sdk.responses.parse(model=NAME, input="Hi", text_format=Answer, temperature=0)
    assert isinstance(parsed.output_parsed, Answer) and parsed.temperature == 0
    regex = {**EDIT, "format": {"type": "grammar", "syntax": "regex", "definition": r"[ab]\n\""}}
    forced = {"tool_choice": {"type": "custom", "name": "edit"}, "text": {"format": {"type": "json_object"}}}
    (item,) = both_ways(served, call("edit", input="zzzz"), tools=[LOOK, regex], **forced, seed=1)[0].output
    assert item.input in ('a\n"', 'b\n"')
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "look"}]}
    assert both_ways(served, call("look"), tools=[LOOK, EDIT], tool_choice=allowed)[0].output[0].name == "look"
    assert served.model.prompt == "look;u:Hi|"


def test_a_response_that_is_cut_off_is_incomplete(served):
    response, _ = both_ways(
        served, script := "A" + call("look", at="xyz"), tools=[LOOK], max_output_tokens=len(script) - 17
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_truncation_drops_the_oldest_items(served):
    old = [{"role": "user", "content": "x" * 999}, {"role": "assistant", "content": "y"}]
    served.http.ask(ROUTE, input=[*old, *HELLO], instructions="Be", truncation="auto", max_output_tokens=1)
    assert served.model.prompt == "s:Be|u:Hi|"


def test_a_stored_response_is_retrieved_listed_and_deleted(served):
    served.model.script, responses = "Yes", served.sdk.responses
    first = responses.create(model=NAME, input="a", instructions="Be", metadata={"k": "v"})
    second = responses.create(model=NAME, input="b", previous_response_id=first.id)
    assert responses.retrieve(first.id) == first and first.metadata == {"k": "v"}
    ResponseItemList.model_validate(served.http.get(f"{ROUTE}/{second.id}/input_items").json())
    assert [item.content[0].text for item in responses.input_items.list(second.id, limit=1)] == ["b", "Yes", "a"]
    responses.delete(first.id)
    unstored = responses.create(model=NAME, input="c", previous_response_id=second.id, store=False)
    assert served.model.prompt == "u:a|a:Yes|u:b|a:Yes|u:c|"
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.NotFoundError):
            responses.create(model=NAME, input=[{"type": "item_reference", "id": gone.output[0].id}])
        with pytest.raises(openai.BadRequestError, match=r"previous response .* not found"):
            responses.create(model=NAME, input="c", previous_response_id=gone.id, stream=True)
    for query in ("?stream=true", "/input_items?limit=0", "/input_items?limit=x", "/input_items?after=x"):
        assert served.http.get(f"{ROUTE}/{second.id}{query}").status_code == 400


def stored(store, number, conversation):
    answer = {"id": f"m{number}", "type": "reasoning"}
    response = {"id": str(number), "instructions": "i" * 10_000, "tools": [], "text": {}, "output": [answer]}
    return store.add(response, conversation)


def test_the_store_grows_with_a_conversation_s_length_and_not_with_its_square():
    store, history = ResponseStore(), []
    for turn in range(200):
        stored(store, turn, [bytes(bytearray(item)) for item in history] + [b"%1000d" % turn])
        history = store.conversation(str(turn))
    assert len(history) == 400 and store.size < 200 * 3000 + 20_000


def test_the_store_keeps_its_bounds_and_every_conversation_whole(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 60_000)
    monkeypatch.setattr(limits, "MAX_STORED_RESPONSES", 12)
    store, generator, expected = ResponseStore(), random.Random(0), {"": []}
    for number in range(500):
        earlier = generator.choice(list(expected))
        conversation = [*expected[earlier], b"1" * generator.choice((1, 2, 4000))]
        if stored(store, number, conversation):
            expected[str(number)] = [*conversation, store.item(f"m{number}")]
        for identifier in list(expected)[1:]:
            try:
                assert store.conversation(identifier) == expected[identifier]
            except ApiError:
                del expected[identifier]
        assert store.size <= 60_000 and 1 < len(expected) <= 13
    for identifier in list(expected)[1:]:
        store.delete(identifier)
    assert store.size == 0 and not stored(store, 0, [b"1" * 30_000])


def test_a_custom_tool_s_input_is_the_same_however_its_json_is_cut():
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices('a"\\\nué😀}', k=generator.randrange(12)))
        written, decoder = json.dumps({"input": text}, ensure_ascii=generator.random() < 0.5), InputDecoder()
        cuts = [0, *sorted(generator.choices(range(len(written)), k=9)), None]
        assert "".join(decoder.add(written[start:end]) for start, end in itertools.pairwise(cuts)) == text


@pytest.mark.parametrize("route", [ROUTE, "/v1/chat/completions", "/v1/completions"])
def test_keep_alives_cover_a_slow_load_and_a_later_error_ends_the_stream(llm, monkeypatch, route):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    heard = threading.Event()
    pool = ModelPool(lambda *_: heard.wait(60) and nullcontext((llm, Defaults())))
    pool.add(LocalModel(name=NAME, path=Path(), size=0, modified=0, owner="user"))
    body = {"input" if route == ROUTE else "prompt": "x" * 999, "messages": HELLO * 99, "stream": True}
    with serving_pool(pool) as client, client.stream("POST", route, json=body) as response:
        text = "".join(heard.set() or piece for piece in response.iter_text())
    assert "context_length_exceeded" in text
    if route != ROUTE:
        assert text.startswith(": keep-alive")
        return
    first, *others, last = events_of(SimpleNamespace(text=text.replace("context_length_exceeded", "invalid_prompt")))
    assert (first.type, last.type, last.response.status) == ("response.created", "response.failed", "failed")
    assert {event.type for event in others} == {"response.in_progress"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": "x" * 999}, "context_length_exceeded"),
        ({"input": None}, "input is required"),
        ({"input": HELLO * 10_001}, "10,000 items"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "needs call_id"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "takes only text"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, '"param":"text.format"'),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, '"param":"tool_choice"'),
        ({"tools": [{**EDIT, "format": {"type": "grammar", "definition": 'start: "(" start? ")"'}}]}, "recursive"),
    ],
)
def test_a_mistake_is_a_400_before_any_stream(served, fields, words):
    response = served.http.post(ROUTE, json={"input": "Hi", "stream": True, **fields})
    assert response.status_code == 400 and words in response.text


def test_chat_completions_have_custom_tools_and_the_older_functions(served):
    route, served.model.script = "/v1/chat/completions", call("edit", input=PATCH)
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": GRAMMAR}}
    body = {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "edit", "format": grammar}}]}
    message = ChatCompletion.model_validate(served.http.ask(route, **body)).choices[0].message
    assert message.tool_calls[0].custom.input == PATCH
    pieces = [
        x
        for event in served.http.events(route, **body)[:-1]
        for x in event["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert "".join(piece["custom"]["input"] for piece in pieces) == PATCH
    served.sdk.chat.completions.create(model=NAME, messages=[*HELLO, message, *HELLO], max_tokens=1)
    assert served.model.prompt == f"u:Hi|a:{served.model.script}|u:Hi|"

    served.model.script = call("look", at="x") * 2
    older = {"messages": HELLO, "functions": [{"name": "look", "parameters": LOOK["parameters"]}]}
    (choice,) = ChatCompletion.model_validate(served.http.ask(route, **older, function_call={"name": "look"})).choices
    assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", '{"at": "x"}')
