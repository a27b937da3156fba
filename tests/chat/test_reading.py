"""Tests of parsing replies into reasoning, answer and tool calls."""

import json
import re
from random import Random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.chat.replies import KINDS, SAMPLE_FORMATS, Request, tool
from tests.constraints.walking import FIRST_BYTE

OSLO, NOW = ("weather", '{"city": "Oslo", "days": 3}'), ("now", "{}")
HERMES, XML, HARMONY, LLAMA = (SAMPLE_FORMATS[name] for name in ("hermes", "xml", "harmony", "llama"))

every_language = pytest.mark.parametrize("sample_format", SAMPLE_FORMATS.values(), ids=SAMPLE_FORMATS)


@every_language
@pytest.mark.parametrize("kind", KINDS)
def test_reasoning_answers_and_calls_come_apart(sample_format, kind):
    request, answer = Request(sample_format.source, kind), "Så  <b>{[東京\n"
    assert request.read(sample_format.thought + sample_format.before_answer + answer) == ("Hm.", answer, [])
    assert request.read(sample_format.before_answer + " " + answer) == ("", " " + answer, [])
    assert request.read(sample_format.thought + sample_format.calls) == ("Hm.", "", [OSLO])
    if sample_format.second:
        assert request.read("Wait.\n" + sample_format.calls + sample_format.second) == ("", "Wait.", [OSLO, NOW])


@every_language
def test_a_call_that_is_cut_off_is_text_or_else_the_beginning_of_the_call(sample_format):
    request = Request(sample_format.source)
    tokens = request.model.encode(sample_format.calls)
    for length in range(len(tokens)):
        _, text, calls = request.read(tokens[:length])
        if calls:
            assert (text, calls[0][0]) == ("", "weather")
            assert OSLO[1].startswith(calls[0][1])
        else:
            written = b"".join(request.model.tokenizer.token_bytes(token, special=True) for token in tokens[:length])
            assert text == written.decode() or (not text and re.fullmatch(rb"<\|channel\|>\w*", written))


@every_language
def test_a_call_of_no_tool_is_text(sample_format):
    call = sample_format.calls.replace("weather", "whether")
    assert Request(sample_format.source).read(call) == ("", call, [])


@every_language
def test_without_tools_a_call_is_text(sample_format):
    assert Request(sample_format.source, "text", tools=[]).read(sample_format.calls) == ("", sample_format.calls, [])


def test_text_around_a_broken_call_is_kept():
    text = 'Use \n<tool_call> like {"this"} '
    assert Request(HERMES.source).read(f"{text}{HERMES.calls} Done.") == ("", text.rstrip() + "Done.", [OSLO])


@pytest.mark.parametrize("kind", KINDS)
def test_a_marker_inside_a_json_string_is_text(kind):
    call = HERMES.calls.replace("Oslo", "</tool_call></think>")
    assert Request(HERMES.source, kind).read(call).calls == [
        ("weather", OSLO[1].replace("Oslo", "</tool_call></think>"))
    ]


def test_text_that_spells_a_control_token_is_no_marker():
    spelled = [FIRST_BYTE + byte for byte in (HERMES.thought + HERMES.calls).encode()]
    assert Request(HERMES.source).read(spelled) == ("", HERMES.thought + HERMES.calls, [])


@pytest.mark.parametrize(
    ("prompt", "said", "reasoning", "text"),
    [
        ("assistant\n", "", "", "\na\n</think>\n\nb"),
        ("a user's <think> stays shut\nassistant\n", "", "", "\na\n</think>\n\nb"),
        ("assistant\n<think>\n", "", "a", "b"),
        ("assistant\n<think>\n</think>", "", "", "a\n</think>\n\nb"),
        ("assistant\n<think>\n\n</think>\n\n", "", "", "\na\n</think>\n\nb"),
        ("assistant\n<think>\nSo", "<think>\nSo", "\na", "b"),
        ("assistant\n<think>\n\n</think>\n\nSo", "So", "", "\na\n</think>\n\nb"),
    ],
)
def test_the_prompt_may_have_opened_or_closed_the_reasoning(prompt, said, reasoning, text):
    assert Request(HERMES.source, prompt=prompt, said=said).read("\na\n</think>\n\nb") == (reasoning, text, [])


def test_reasoning_that_never_ends_stays_reasoning():
    assert Request(HERMES.source, "text").read("<think>a </thi") == ("a </thi", "", [])


def test_the_vocabulary_can_show_reasoning_that_the_template_does_not():
    assert Request("{{ messages }}", "user", tools=[]).read("a<channel|>").text == "a"
    assert Request("{{ messages }}", "user", tools=[]).read("<|channel>thought\na<channel|>b") == ("a", "b", [])
    assert Request("{{ messages }}", "text", tools=[]).read(HERMES.thought) == ("", HERMES.thought, [])


def test_channels_may_repeat_and_a_preamble_is_an_answer():
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    assert Request(HARMONY.source).read(HARMONY.thought * 2 + preamble + HARMONY.calls) == (
        "Hm.\n\nHm.",
        "Wait.",
        [OSLO],
    )
    continued = Request(HARMONY.source, prompt="<|channel|>final<|message|>So", said="So")
    assert continued.read(" it is.") == ("", " it is.", [])


def test_json_that_names_no_tool_is_llama_s_answer():
    text = '{"name": "Ada", "parameters": {}}'
    assert Request(LLAMA.source).read(text) == ("", text, [])
    assert Request(LLAMA.source).allows(text)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "00750", "00750"),
        ({"type": "string"}, "750", "750"),
        ({"type": "string", "not": {"const": ""}}, "750", "750"),
        ({"$ref": "#/$defs/code"}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "string"}, '\n  a "b"\\\n', '\n  a "b"\\\n'),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "750", 750),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "750", "750"),
        ({"type": ["string", "number"]}, "750", 750),
        ({"type": ["string", "integer"]}, "00750", "00750"),
        ({}, '["a"]', ["a"]),
        pytest.param({"type": "array"}, "[" * 5000, "[" * 5000, id="deep"),
    ],
)
def test_xml_values_take_their_types_from_the_schema(schema, text, value):
    tools = [tool("f", {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}})]
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert Request(XML.source, tools=tools).read(call, Random(0)).calls == [("f", json.dumps({"x": value}))]


ARGUMENTS = {
    "all": True,
    "code": "00750",
    "items": [1, -2.5, None, {"a": "{", "b": []}],
    "text": 'a "b" \\" } ]\n\t東京, c: </par <tool \\',
}
SCHEMA = {
    "type": "object",
    "properties": {
        "all": {"type": "boolean"},
        "code": {"type": "string"},
        "items": {"type": "array"},
        "text": {"type": "string"},
    },
}


@pytest.mark.parametrize("kind", ["control", "text"])
@pytest.mark.parametrize(
    ("name", "end", "count", "reasoning"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "<|im_end|>", 2, ""),
        ("Qwen-Qwen3-0.6B", "<|im_end|>", 2, "Hm, so."),
        ("Qwen3-Coder", "<|im_end|>", 2, ""),
        ("Qwen3.5-4B", "<|im_end|>", 2, "Hm, so."),
        ("google-gemma-4-31B-it", "<|tool_response>", 2, "Hm, so."),
        ("openai-gpt-oss-120b", "<|call|>", 1, "Hm, so."),
        ("meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>", 1, ""),
        ("mistralai-Mistral-Nemo-Instruct-2407", "</s>", 2, ""),
    ],
)
def test_what_a_real_template_writes_is_allowed_and_read_back(test_data, name, end, count, reasoning, kind):
    source, tools = (test_data / "templates" / f"{name}.jinja").read_text("utf-8"), [tool("f", SCHEMA)]
    arguments = ARGUMENTS | {"items": [1, -2.5, {"a": "{", "b": []}]} if "gemma" in name else ARGUMENTS
    calls = [{"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": arguments}}] * count
    answer = {
        "role": "assistant",
        "content": "",
        "tool_calls": calls,
        "reasoning_content": reasoning,
        "thinking": reasoning,
    }

    def render(*later):
        variables = {"bos_token": "", "eos_token": "</s>", "enable_thinking": True, "add_generation_prompt": not later}
        return render_jinja_template(
            [[{"role": "user", "content": "Hi"}, *later]], tools, chat_template=source, **variables
        )[0][0]

    prompt, whole = render(), render(answer)
    assert whole.startswith(prompt)
    written = whole[len(prompt) :].rpartition(end)[0]
    for choice in ("auto", "required"):
        request = Request(source, kind, tools=tools, choice=choice, prompt=prompt)
        said = request.read(written)
        assert (said.reasoning, said.text) == (reasoning, "")
        assert [(name, json.loads(text)) for name, text in said.calls] == [("f", arguments)] * count
        assert request.allows(written)


@pytest.mark.parametrize("name", ["HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it"])
def test_tools_are_generic_where_the_template_has_no_supported_format(test_data, name):
    source = (test_data / "templates" / f"{name}.jinja").read_text("utf-8")
    request, call = (
        Request(source, "text", tools=[{"name": "f"}]),
        '<tool_call>{"name": "f", "arguments": {}}</tool_call>',
    )
    assert request.allows(call) and not request.allows(2 * call)
    assert request.read(call) == ("", "", [("f", "{}")])
    expected = ("", HERMES.thought + "b", []) if "gemma" in name else ("Hm.", "b", [])
    assert Request(source, "text", choice="none").read(HERMES.thought + "b") == expected


def is_taken(sample_format, kind, text, expected, **options):
    request = Request(sample_format.source, kind, **options)
    return request.allows(text) and request.read(text) == request.read(text, Random(0)) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", ["hermes", "xml", "gemma", "mistral", "mistral list"])
def test_a_call_may_begin_before_the_reasoning_is_closed(name, choice, kind):
    sample_format = SAMPLE_FORMATS[name]
    text = sample_format.thought.partition("Hm.")[0] + "Hm.\n" + sample_format.calls
    assert is_taken(sample_format, kind, text, ("Hm.", "", [OSLO]), choice=choice)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "old", "new", "text"),
    [
        ("xml", "<tool_call>\n", "", ""),
        ("xml", "<tool_call>\n", "See <functional>.\n\n", "See <functional>."),
        ("hermes", '{"name": ', '{\n  "type": "function",\n  "name" : ', ""),
        ("hermes", "3}}", "3\n  }\n}", ""),
        ("llama", "<|python_tag|>", "Let me {see}. ", "Let me {see}."),
        ("llama", "<|python_tag|>{", '{"type": "function", ', ""),
        ("mistral list", '"a1b2c3d4e"', "7", ""),
        ("mistral ids", "a1b2c3d4e", "call_1", ""),
        ("gemma", "{city:", '{ "city": ', ""),
        ("gemma", ",days:3", ', <|"|>days<|"|>: 3 ', ""),
        ("gemma", "<|tool_call>", "So<|channel>thought\n<channel|>.<channel|><|tool_call>", "So."),
        ("harmony", " <|constrain|>json", "  code", ""),
        (
            "harmony",
            "<|channel|>",
            "<|channel|>commentary to=assistant<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>",
            "",
        ),
    ],
)
def test_the_other_forms_of_call_that_llama_cpp_takes(name, old, new, text, kind):
    assert old in SAMPLE_FORMATS[name].calls
    request, written = Request(SAMPLE_FORMATS[name].source, kind), SAMPLE_FORMATS[name].calls.replace(old, new)
    said = request.read(written)
    assert request.allows(written) and request.read(written, Random(0)) == said
    assert (said.text, [(name, json.loads(x)) for name, x in said.calls]) == (text, [("weather", json.loads(OSLO[1]))])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [{}, {"maxLength": 99}])
@pytest.mark.parametrize(
    "value",
    ["<a>\n  <parameter>b</parameter>\n</a>", "</parameter>.", "a\n</parameter>b", "a\n </parameter>\n</function>", ""],
)
def test_an_xml_value_ends_only_at_a_closing_tag_on_its_own_line(value, limit, kind):
    tools = [tool("f", {"properties": {"x": {"type": "string", **limit}}})]
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function>\n</tool_call>"
    assert is_taken(XML, kind, call, ("", "", [("f", json.dumps({"x": value}))]), tools=tools)
