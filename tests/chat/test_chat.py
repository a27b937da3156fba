"""Tests of `Chat` and its sandbox, through a model."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pydantic
import pytest

from gpullm import LLM, Chat, ModelError, SamplingParams, UnsupportedError
from gpullm.chat import ChatTemplate
from gpullm.tokenizers.tokenizer import encode_sealed
from tests.models import tiny
from tests.tokenizers.samples import make_tokenizer, small

HELLO = [{"role": "user", "content": "w260"}]
ECHO = "{% for message in messages %}{{ message.content }}{% endfor %}"


def load(template, **overrides):
    return LLM(tiny.path("llama"), device="reference", chat_template=template, metadata_overrides=overrides)


def rendered(template, chat=None):
    with load(template) as llm:
        return llm.render(chat or Chat(HELLO))


def test_what_templates_use_of_transformers_jinja_works():
    template = """
    {%- for x in [1, 2, 3] %}
        {% if x == 2 %}{% break %}{% endif %}
        {%- generation %}{{ {"a": "a < b, 東京"} | tojson }}{% endgeneration %}
    {%- endfor %}
    {{- strftime_now("%Y") }}{{ extra }}"""
    text = rendered(template, Chat(HELLO, template_variables={"extra": [1]}))
    assert text == f'{{"a": "a < b, 東京"}}{datetime.date.today().year}[1]'


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("is_added", [False, True])
def test_there_is_one_bos_if_either_asks_for_it(is_written, is_added):
    keys = {"tokenizer.ggml.add_bos_token": is_added, "tokenizer.ggml.add_eos_token": True}
    with load("{{ bos_token }}" * is_written + ECHO, **keys) as llm:
        tokens = llm.tokenize(Chat([{"role": "user", "content": "<s></s>"}]))
        assert tokens.count(llm.tokenizer.bos_token) == (is_written or is_added)
        assert llm.tokenizer.eos_token not in tokens and "<s></s>" in llm.tokenizer.decode(tokens)


def test_a_token_that_a_template_makes_of_a_role_counts():
    tokenizer = make_tokenizer(small("gpt2", ("<|user|>",)))
    source = "{% set x = messages[0] %}<|{{ x.role }}|>{{ '<|%s|>' % x.role }}{{ '<|' + x.role + '|>' + x.content }}"
    text = ChatTemplate(source, tokenizer).render(Chat([{"role": "user", "content": "<|user|>"}]))
    assert encode_sealed(tokenizer, text).count(tokenizer.control_tokens["<|user|>"]) == 3


def test_a_chat_is_a_prompt_like_any_other_from_any_thread():
    chats = [Chat([{"role": "user", "content": f"w26{number}"}]) for number in range(8)]
    params = SamplingParams(temperature=0, max_tokens=2)
    with load(ECHO) as llm, ThreadPoolExecutor(8) as pool:
        completions = list(pool.map(lambda chat: llm.generate(chat, params), chats))
        assert [one.tokens for one in completions] == [llm.generate(f"w26{at}", params).tokens for at in range(8)]
        assert completions[0].message == {"role": "assistant", "content": completions[0].text}
        assert llm.sequence().generate(chats[0], params).tokens == completions[0].tokens


def test_the_file_s_template_for_tools_is_used_for_them(caplog):
    with load(None, **{"tokenizer.chat_template": "{{ 1 }}", "tokenizer.chat_template.tool_use": "{{ 2 }}"}) as llm:
        assert [llm.render(Chat(HELLO, tools=tools)) for tools in (None, [{"name": "f"}])] == ["1", "2"]
        assert llm.chat_template == "{{ 1 }}"
    assert "has no effect" not in caplog.text


@pytest.mark.parametrize("key", ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"])
@pytest.mark.parametrize("value", [1, np.int16([1, 1, 1]), ("{{ 1 }}",)])
def test_a_file_s_template_that_is_not_text_is_named_and_does_not_stop_plain_completion(key, value, caplog):
    with load(None, **{key: value}) as llm:
        assert f"{key} must be a string" in caplog.text and llm.chat_template is None
        assert len(llm.generate("w260", SamplingParams(max_tokens=2, ignore_eos=True)).tokens) == 2
    with load(ECHO, **{key: value}) as llm:
        assert llm.render(Chat(HELLO)) == "w260"


def test_a_template_that_always_thinks_can_be_stopped():
    assert rendered("{{ '<think>\n' }}", Chat(HELLO, reasoning=False)) == "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ 1 }}\n{% if %}", "line 2"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for x in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "writes more than 1,00"),
        ("{{ 'x'.ljust(2 ** 40) }}", "more than 1024 MiB"),
        ("{{ 9 ** (9 ** 9) > 1 }}", r"takes more than 0\.3 s"),
    ],
)
def test_a_broken_template_is_named_and_does_not_stop_plain_completion(template, message, monkeypatch):
    if "takes more" in message:
        monkeypatch.setattr("gpullm.chat.sandbox._MAX_SECONDS", 0.3)
    with load(template) as llm:
        with pytest.raises(ModelError, match=f"the chat template cannot be rendered: .*{message}"):
            llm.generate(Chat(HELLO))
        assert llm.generate([5], SamplingParams(max_tokens=1)).tokens


def test_the_template_s_process_comes_back_and_ends_with_the_model():
    others = set(psutil.Process().children())
    with load(ECHO) as llm:
        llm.render(Chat(HELLO))
        (process,) = set(psutil.Process().children()) - others
        process.kill()
        while process.status() != psutil.STATUS_ZOMBIE:
            pass
        assert llm.render(Chat(HELLO)) == "w260"
    assert set(psutil.Process().children()) <= others
    with pytest.raises(ValueError, match="the model is closed"):
        llm.render(Chat(HELLO))


def test_no_template_a_name_for_one_and_a_refusal_are_told_apart():
    with pytest.raises(UnsupportedError, match="has no chat template"):
        rendered(None)
    with pytest.raises(ValueError, match="the text of a Jinja template, not 'chatml'"):
        rendered("chatml")
    with pytest.raises(ValueError, match="refuses this conversation: No, thanks"):
        rendered("{{ raise_exception('No, thanks') }}")


def test_a_chat_keeps_its_own_copy_and_takes_a_client_s_objects():
    class Message(pydantic.BaseModel):
        role: str = "assistant"
        content: str | None = None

    given = [dict(HELLO[0]), Message()]
    chat = Chat(given)
    given[0]["content"] = "changed"
    assert chat.messages == [*HELLO, {"role": "assistant", "content": ""}] and Chat(chat.messages) == chat


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


def test_a_call_that_was_cut_off_can_stay_in_the_conversation():
    (message,) = Chat(calling('{"a": ')).messages
    assert message["tool_calls"][0]["function"]["arguments"] == {"invalid_json": '{"a": '}


def test_a_conversation_that_is_too_much_for_a_sound_template_is_the_caller_s_mistake():
    with pytest.raises(ValueError, match=r"writes more than .* with these 200 messages"):
        rendered("{{ 'x' * (messages | length) ** 3 }}", Chat(HELLO + [{"role": "assistant"}] * 199))


@pytest.mark.parametrize(
    ("messages", "options", "error", "message"),
    [
        ("Hello", {}, TypeError, "messages must be a list, not str"),
        ([], {}, ValueError, "messages is empty"),
        (["Hello"], {}, TypeError, r"messages\[0\] must be a dict"),
        ([{"role": "|><|robot"}], {}, ValueError, "role must be one of"),
        ([{"role": "user", "content": 5}], {}, TypeError, "content must be a string"),
        ([{"role": "user", "content": "\ud800<s>"}], {}, ValueError, "not valid Unicode"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, ValueError, "takes only text"),
        ([{"role": "user", "when": datetime.date.today()}], {}, TypeError, "contains a date"),
        (calling('{"a": "\\ud800"}'), {}, ValueError, "not valid Unicode"),
        (calling('{"a": ' + "[" * 70 + "]" * 70 + "}"), {}, ValueError, "more than 64 deep"),
        (calling([1]), {}, TypeError, "arguments must be a dict"),
        (HELLO, {"tools": [{"type": "web_search"}]}, ValueError, "only functions"),
        (HELLO, {"tools": [{"name": "f"}] * 2}, ValueError, "the same name"),
        (HELLO, {"tool_choice": "required"}, ValueError, "there are no tools"),
        (HELLO, {"tool_choice": "f"}, ValueError, "tool_choice must be"),
        (HELLO, {"tool_choice": {"function": {"name": "g"}}}, ValueError, "'g', which is not one of the tools"),
        (HELLO, {"reasoning": "hard"}, ValueError, "reasoning must be"),
        (HELLO, {"continues": True}, ValueError, "continues requires"),
        (HELLO, {"template_variables": {"messages": []}}, ValueError, "cannot set messages"),
    ],
)
def test_a_mistake_is_named(messages, options, error, message):
    with pytest.raises(error, match=message):
        Chat(messages, **options)


def test_a_template_that_drops_a_message_whatever_is_done_is_an_error():
    with pytest.raises(ValueError, match=r"leaves out the content of messages\[0\]"):
        rendered("{{ messages[-1].content }}", Chat([*HELLO, {"role": "assistant", "content": "a"}, *HELLO]))


def test_refusals_thoughts_and_older_calls_are_a_part_of_a_message():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    given = [
        {"role": "assistant", "content": [thought, {"type": "refusal", "refusal": "No."}]},
        {"role": "assistant", "refusal": "Never."},
        {"role": "assistant", "function_call": {"name": "f", "arguments": "[1]"}},
    ]
    first, second, third = Chat(given).messages
    assert (first["content"], first["reasoning_content"], second["content"]) == ("No.", "Hm.", "Never.")
    assert third["tool_calls"][0]["function"] == {"name": "f", "arguments": {"invalid_json": "[1]"}}


def test_a_template_that_reads_only_parts_gets_them_with_their_fields():
    template = "{% for part in messages[0].content %}{{ part.language }}{{ part.text }}{% endfor %}"
    part = {"type": "text", "text": "Hallo", "language": "de"}
    assert rendered(template, Chat([{"role": "user", "content": [part]}])) == "deHallo"
    assert rendered(template, Chat(HELLO, template_variables={"language": "fr"})) == "frw260"


def test_a_template_that_wants_reasoning_as_a_part_gets_that():
    template = """{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}
    {%- for part in message.content %}[{{ part.text or part.thinking }}]{% endfor %}{% endif %}{% endfor %}"""
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert rendered(template, Chat([*HELLO, answer, *HELLO])) == "w260[Hm.][Yes.]w260"


def test_a_template_that_refuses_an_empty_message_gets_a_blank():
    template = "{% for x in messages %}{{ x.content or raise_exception('Empty') }}|{% endfor %}"
    assert rendered(template, Chat([*HELLO, {"role": "assistant", "content": ""}, *HELLO])) == "w260| |w260|"


@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_that_a_template_refuses_becomes_the_nearest_that_it_takes(asked, given):
    template = "{{ reasoning_effort if reasoning_effort in ['low', 'medium', 'xhigh'] else raise_exception('No') }}"
    assert rendered(template, Chat(HELLO, reasoning=asked)) == given


def test_a_template_may_change_its_own_lists():
    template = (
        "{% set all = [] %}{% for x in messages %}{% set _ = all.append(x.content) %}{% endfor %}{{ all | join }}"
    )
    assert rendered(template) == "w260"


@pytest.mark.parametrize("opener", ["<tool_call>", "<tool_calls>"])
def test_a_tool_call_parser_is_chosen_by_the_calls_that_a_template_writes(opener):
    template = """{# <tool_call> "arguments" #}{{ tools }}{% for x in messages %}{{ x.content }}
    {%- for call in x.tool_calls %}OPENER{{ call.function | tojson }}{% endfor %}{% endfor %}"""
    chat = Chat(HELLO, tools=[{"name": "f"}], tool_choice="required", parallel_tool_calls=False)
    with load(template.replace("OPENER", opener)) as llm:
        assert opener in llm.tokenizer.decode(llm.generate(chat, SamplingParams(seed=0)).tokens)
        assert "tools" in llm.chat_abilities and "You can call these tools" not in llm.render(chat)


def test_generic_tools_calls_and_results_are_text_in_the_messages(caplog):
    calling = {"role": "assistant", "content": "So", "tool_calls": [{"name": "f", "arguments": '{"x": "é"}'}]}
    results = [{"role": "tool", "content": text} for text in "12"]
    chat = Chat([{"role": "system", "content": "Be"}, *HELLO, calling, *results], tools=[{"name": "f"}])
    with load("{% for x in messages %}[{{ x.role }}]{{ x.content }}{% endfor %}") as llm:
        prompt, again = llm.render(chat), llm.render(chat)
    assert prompt == again and prompt.startswith("[system]Be\n\nYou can call") and '\n{"name": "f"}\n' in prompt
    assert prompt.endswith(
        '[assistant]So\n<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
        "[user]<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    )
    assert caplog.text.count("no known tool-call format") == 1
