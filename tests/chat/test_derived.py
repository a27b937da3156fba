"""Tests of the formats that are derived from templates: what a template writes for a reply must be read back.

The small templates always run. llama.cpp's real ones run where `GPULLM_TEST_LLAMA_CPP` names its source.
"""

import json
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random

import jsonschema
import pytest

from gpullm import LLM, Chat, UnsupportedError
from gpullm.files import Metadata
from gpullm.tokenizers.sealing import SEAL, unsealed
from gpullm.tokenizers.tokenizer import encode_sealed
from gpullm.tokenizers.vocabulary import Vocabulary
from tests.chat.replies import Model, Request, tool
from tests.chat.templates import JSON, NAME, SHAPES, between, each, rendered, template
from tests.chat.test_budget import rambling
from tests.chat.test_choices import RICH
from tests.chat.test_replying import saying
from tests.models import tiny

ARGUMENTS = {
    "all": True,
    "code": "00750",
    "count": -3,
    "empty": "",
    "items": [1, -2.5, None, {"a": "{'", "b": [False]}],
    "text": ' a "b" } ]\n\t東京 & c: </par <tool (d), e=1\n',
}
TYPES = {bool: "boolean", str: "string", int: "integer", list: "array"}
PROPERTIES = {key: {"type": TYPES[type(value)], "description": key} for key, value in ARGUMENTS.items()}
PROPERTIES["items"]["items"] = {"type": ["number", "null", "object"]}
TOOLS = [tool(name, {"type": "object", "properties": PROPERTIES, "required": []}) for name in ("get", "get_all.v2")]
CALLS = [("get_all.v2", ARGUMENTS), ("get", {}), ("get", {"code": "true"})]
WALKED = ["zip", "short", "unit", "mixed", "count", "flag", "maybe", "list", "map", "tree"]
QUESTION, THOUGHT, ANSWER = {"role": "user", "content": "Hi?"}, "Hm, so.", "Rain to <b>all\n\ntoday."

# What real vocabularies have as tokens, and those of them that end a turn.
TOKEN = re.compile(
    r"<[|｜][^<>\s]+[|｜]>|</?[\w:|]*(?:think|mull|call|arg_|sep)[\w:|]*>|｜[A-Z]+｜|\[/?(?!CDATA)[A-Z_]{4,}\]"
)
OPENED = re.compile(r"(<think>|<\|START_THINKING\|>|<ifm\|think>|(My|Here are my reasoning) steps:)\n?$")
ENDS = (
    *("<|im_end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|observation|>", "<|return|>"),
    *("<|call|>", "<|calls|>", "<|flush|>", "<|content_model_end_sampling|>", "<|END_OF_TURN_TOKEN|>", "<|role_end|>"),
    *("<｜end▁of▁sentence｜>", "<end_of_sentence>", "<seed:eos>", "<SPECIAL_12>", "<|end_of_msg|>", "<|ifm|im_end|>"),
    *(
        "</assistant>",
        "<sep>",
        "[e~[",
        "<turn|>",
        "<end_of_turn>",
        "<|tool_response>",
        "<|message_sep|>",
        "<｜hy_eos:opensource｜>",
    ),
)


class Family:
    """A template on a vocabulary of its own, and the replies that it writes."""

    def __init__(self, source, kind):
        self.source = source
        self.prompt = self.render()
        shown = source + self.render(self.reply(THOUGHT, "", CALLS)) + self.render(self.reply(THOUGHT, ANSWER))
        ends = ["</s>", *(end for end in ENDS if end in shown), "<|flush|>", *["<|end|>"] * ("BEGIN FINAL" in source)]
        self.model = Model(kind, tuple(sorted(set(TOKEN.findall(shown)) - set(ends))), tuple(dict.fromkeys(ends)))
        self.template, self.format = self.model.template(source), self.model.replies(source)
        self._end = re.compile("|".join(map(re.escape, ends)))

    def reply(self, thought, text, calls=()):
        is_named = "{{ call.id }}<|args" in self.source
        ids = [f"functions.{name}:{at}" if is_named else f"abcdefgh{at}" for at, (name, _) in enumerate(calls)]
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        calls = [{"id": one, "type": "function", "function": x} for one, x in zip(ids, functions, strict=True)]
        given = {"content": text, "tool_calls": calls, "reasoning_content": thought}
        given |= {"thinking": thought, "reasoning": thought}
        return {"role": "assistant"} | {key: value for key, value in given.items() if value}

    def render(self, reply=None):
        """Return what follows the question, or "" if the template takes the reply in none of the usual spellings."""
        spellings = [[]]
        if reply:
            calls = [
                x
                | {
                    "function": x["function"]
                    | {"arguments": json.dumps(x["function"]["arguments"], ensure_ascii=False)}
                }
                for x in reply.get("tool_calls", ())
            ]
            filled = {"content": "", "reasoning_content": ""} | reply
            spellings = [
                [reply],
                [filled],
                [filled | {"tool_calls": calls}],
                [reply | {"content": None, "tool_calls": calls}],
            ]
        variables = {"tools": TOOLS, "add_generation_prompt": not reply, "bos_token": "", "eos_token": "</s>"}
        variables |= {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
        for later in spellings:
            with suppress(Exception):
                text = rendered(self.source, variables | {"messages": [QUESTION, *later]}).rpartition("Hi?")[2]
                if "tool_calls" not in (reply or {}) or "get" in text:
                    return text
        return ""

    def turn(self, thought, text, calls=()):
        """Return the prompt after which a model would write a reply, and that reply up to the end of its turn."""
        prompt, whole = self.prompt, self.render(self.reply(thought, text, calls))
        if not whole.startswith(prompt):  # since only the prompt opens the reasoning
            header = OPENED.sub("", prompt)
            prompt, whole = (prompt, prompt + whole[len(header) :]) if thought and thought in whole else (header, whole)
        assert whole.startswith(prompt)
        return prompt, self._end.split(whole[len(prompt) :])[0].rstrip("\n")

    def request(self, prompt, **options):
        return Request(self.source, self.model, prompt=prompt, **{"tools": TOOLS} | options)

    def check(self, thought, text, calls=(), choices=("auto",)):
        """Check that the grammar allows what the template writes, and that it is read back in any chunks."""
        prompt, written = self.turn(thought, text, calls)
        expected = [part if part in written else "" for part in (thought, text)]
        for choice in choices:
            request = self.request(prompt, **{"choice": choice} if choice else {"tools": None})
            said = request.read(written)
            assert [said.reasoning, said.text.strip()] == expected, written
            assert [(name, json.loads(arguments)) for name, arguments in said.calls] == list(calls), written
            assert said == request.read(written, Random(0)) == request.read(written, Random(0), joining=1)
            assert not choice or request.allows(written), written

    def check_calls(self, calls):
        self.check(THOUGHT, "", calls, ("auto", "required"))
        self.check("", "", calls[:1], ("auto",))

    def check_sealing(self):
        """Check that the template's control tokens are encoded as tokens, and a caller's as text."""
        tokenizer = self.model.tokenizer

        def prompt(text):
            messages = [QUESTION | {"content": text}, self.reply(THOUGHT, "", [("get", {"code": text})])]
            chat = Chat([*messages, {"role": "tool", "content": text}], tools=TOOLS, reasoning=True)
            return self.template.render(self.format.for_template(chat))

        def control(tokens):
            return [tokenizer.decode([x], special=True) for x in tokens if x in tokenizer.control_tokens.values()]

        own = control(encode_sealed(tokenizer, harmless := prompt("a < b")))
        assert own == control(tokenizer.encode(unsealed(harmless)))
        assert own == control(encode_sealed(tokenizer, prompt(" ".join(tokenizer.control_tokens))))


family = cache(Family)
every_shape = pytest.mark.parametrize("shape", SHAPES)


@every_shape
@pytest.mark.parametrize("kind", ["control", "text"])
def test_what_a_template_writes_is_allowed_and_read_back(shape, kind):
    one = family(SHAPES[shape], kind)
    assert one.format.has_tool_calls and THOUGHT in one.turn(THOUGHT, ANSWER)[1]
    one.check_calls(CALLS)
    one.check(THOUGHT, ANSWER, choices=("auto", "none", None))
    one.check(THOUGHT, "Wait.", CALLS[1:])


@every_shape
def test_each_choice_allows_what_it_should(shape):
    one = family(SHAPES[shape], "control")
    turns = {"answer": one.turn(THOUGHT, "No."), "call": one.turn(THOUGHT, "", CALLS[1:2])}
    turns |= {"two calls": one.turn(THOUGHT, "", CALLS[1:]), "wrong": one.turn(THOUGHT, "", [("get", {"count": "x"})])}

    def allowed(**options):
        return {name for name, (prompt, text) in turns.items() if one.request(prompt, **options).allows(text)}

    assert allowed(parallel=False) == {"answer", "call"}
    assert allowed(choice="none") == allowed(tools=None, regex=r"\s*No\.") | {"answer"} == {"answer"}
    assert allowed(choice={"type": "function", "function": {"name": "get"}}) == {"call"}
    assert allowed(regex="Yes") == {"call", "two calls"}


@every_shape
def test_forced_calls_and_constrained_answers_follow_their_schemas(shape):
    one, random = family(SHAPES[shape], "control"), Random(0)
    schema = RICH | {"properties": {key: RICH["properties"][key] for key in WALKED}, "required": WALKED}
    request = one.request(one.prompt, tools=[tool("f", schema)], choice="required", parallel=False)
    ends = ["</p>", "</v>", "</｜X｜p>", "]]></p>", "[MY REPLY]", "'", ")"] * 3
    _, text, [(_, arguments)] = request.read(request.walk(random, ends))
    jsonschema.validate(json.loads(arguments), schema)
    request = one.request(one.prompt, tools=None, regex="[ab]{2}")
    assert not text and re.fullmatch("[ab]{2}", request.read(request.walk(random, ends)).text)


@every_shape
def test_a_reply_that_is_cut_off_leaks_no_reasoning_and_has_the_start_of_its_call(shape):
    one = family(SHAPES[shape], "control")
    prompt, written = one.turn(THOUGHT, "", [("get", {"code": "a", "count": 12})])
    request, tokens = one.request(prompt), one.model.encode(written)
    for length in range(len(tokens)):
        _, text, calls = request.read(tokens[:length])
        assert "Hm" not in text and all('{"code": "a", "count": 12}'.startswith(arguments) for _, arguments in calls)
    assert request.read(written.replace("get", "got")).calls == []


@every_shape
def test_a_damaged_reply_is_read_the_same_in_any_chunks(shape):
    one, random = family(SHAPES[shape], "text"), Random(0)
    prompt, written = one.turn(THOUGHT, "Wait.", [("get", {"items": ["a"], "code": "<"}), ("get", {})])
    request = one.request(prompt)
    for _ in range(8):
        start, other = random.randrange(len(written)), random.randrange(len(written))
        damaged = (
            written[:start] + written[other : other + random.randrange(9)] + written[start + random.randrange(9) :]
        )
        assert request.read(damaged) == request.read(damaged, random) == request.read(damaged, random, joining=1)


@pytest.mark.parametrize(
    ("shape", "closing"),
    [
        ("keys and values", "</mull>"),
        ("fenced", "\n[MY REPLY]"),
        ("recipients", "<|eom|><|im_start|>assistant: to=user<|message|>"),
        ("blocks", "<|over|><|model|><|text|>"),
    ],
)
@pytest.mark.parametrize("kind", ["control", "text"])
def test_the_budget_closes_derived_reasoning_as_its_grammar_allows(shape, closing, kind):
    one = family(SHAPES[shape], kind)
    prompt, written = one.turn("a" * 9, ANSWER)
    for options in ({}, {"tools": None, "json_schema": {"type": "boolean"}}):
        budget, forced = rambling(one.request(prompt, **options), written, 4)
        assert (budget.used, forced) == (4, closing)


@every_shape
def test_only_the_template_writes_control_tokens(shape):
    family(SHAPES[shape], "control").check_sealing()


@pytest.mark.parametrize("shape", ["recipients", "blocks"])
def test_messages_may_reason_again_and_an_answer_may_be_continued(shape):
    one = family(SHAPES[shape], "control")
    prompt, written = one.turn(THOUGHT, ANSWER)
    assert one.request(prompt).read(
        written.partition(ANSWER)[0].rpartition(" to=" if "to=" in written else "<|model|>")[0] + written
    ) == (2 * THOUGHT, ANSWER, [])
    request = one.request(prompt + written.partition("all")[0], said="Rain to <b>")
    assert request.allows(" all") and request.read(" all") == ("", " all", [])


def test_a_joint_that_is_plain_text_stays_in_an_answer():
    source = template(
        between(">>>").replace("not loop.last", "not loop.first or m.content") + f"{NAME}\n{JSON}", answer="all\n$"
    )
    request = family(source, "text").request("")
    assert request.read("all\nType\n>>> 1\nall\n>>>get\n{}") == ("", "Type\n>>> 1\nall\n", [("get", "{}")])


@pytest.mark.parametrize(
    ("prompt", "written", "reasoning"),
    [("", "<reasons>a</reasons>b", "a"), ("<think_fast>\n", "a</think_fast>b", "a"), ("", "</reasons>b", "")],
)
def test_tags_that_no_probe_shows_are_known_by_their_names(prompt, written, reasoning):
    assert Request("{# </reasons> #}", "text", prompt=prompt).read(written) == (reasoning, "b", [])


@pytest.mark.parametrize(
    ("words", "written"),
    [
        ("<think></think> <response></response>", "<think>a</think><response>b</response>"),
        (
            "[BEGIN FINAL RESPONSE] [END FINAL RESPONSE]",
            "Here are my reasoning steps:\na\n[BEGIN FINAL RESPONSE]\nb[END FINAL RESPONSE]",
        ),
    ],
)
def test_tags_that_the_system_message_asks_for_are_no_text(words, written):
    assert Request(words, "text", tools=None, prompt=f"{words}.").read(written) == ("a", "b", [])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (f"<go>{NAME}" + each("<{{ k }}>{{ v }}</{{ k }}>") + "</go>", "no tags of a fixed spelling"),
        (f"<go>{NAME}" + each("<k>{{ k }}<v>{{ v | e }}</v>") + "</go>", "type string in a notation of its own"),
        (f"<go>{JSON}{NAME}</go>", "does not name the tool before"),
        (f"<|im_end|><go>{NAME}{JSON}", "ends the turn before a call"),
        (f"<go>{NAME}{JSON}{{{{ 'x' * f.arguments | length }}}}", "does not read its calls back"),
    ],
)
def test_a_format_that_cannot_be_read_back_is_refused_with_its_reason(call, reason):
    one = family(template(call), "text")
    with pytest.raises(UnsupportedError, match=reason):
        one.format.for_template(Chat([QUESTION], tools=TOOLS))
    assert not one.format.has_tool_calls
    one.check(THOUGHT, ANSWER, choices=[None])


def prompt_after_a_call(source, markers):
    model = Model("control", markers, ("<|im_end|>",))
    messages = [QUESTION, {"role": "assistant", "tool_calls": [{"name": "get", "arguments": {"code": markers[0]}}]}]
    chat = Chat([*messages, {"role": "tool", "content": "Done"}], tools=TOOLS)
    return model.template(source).render(model.replies(source).for_template(chat)).replace(SEAL, "§")


def test_tools_that_a_template_does_not_list_are_described_with_a_call_in_its_format():
    source = (
        SHAPES["numbered"].replace("{{ tool.function.name }}", "").replace("if m.tool_calls", "if m.content is none")
    )
    prompt = prompt_after_a_call(source, ("<|go|>",))
    assert 'write this:\n\n<|a|>§<|go|>functions.tool_name:0<|args|>{"parameter": "value"}<|done|><|z|>' in prompt
    assert '"name": "get_all.v2"' in prompt and '§<|go|>functions.get:0<|args|>{"code": "<|go|>"}' in prompt


def test_calls_that_a_template_does_not_write_are_text_in_the_model_s_format():
    source = "List of tools: {{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    call = '<|tool_call_start|>[get(code="<|tool_call_start|>")]<|tool_call_end|>'
    assert prompt_after_a_call(source, ("<|tool_call_start|>",)).endswith(f"Hi?§{call}Done")
    assert Request(source, "text", tools=TOOLS).read(call).calls == [("get", '{"code": "<|tool_call_start|>"}')]


def test_a_list_of_calls_has_commas_even_if_its_template_leaves_them_out():
    request = Request(template('{"' + NAME + '": ' + JSON + "}", "<go>[", "]"), "text", tools=TOOLS)
    written = '<go>[{"get": {}}, {"get": {}}]'
    assert request.allows(written) and request.read(written) == ("", "", [("get", "{}")] * 2)


def test_llama_4_s_calls_are_read_as_llama_3_s():
    call = '{"name": "' + NAME + '", "parameters": ' + JSON + "}"
    source = "{# <|eot|> ipython #}" + template(call, "<|python_start|><|python_end|>")
    request, written = Request(source, "text", tools=TOOLS), '{"name": "get", "parameters": {}}'
    assert request.allows(written) and request.read(written) == ("", "", [("get", "{}")])


def test_a_call_that_is_named_by_its_id_gets_such_an_id():
    assert "<|go|>functions.get:0<|args|>" in prompt_after_a_call(SHAPES["named by the id"], ("<|go|>",))


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"'it\'s \x41\u00e9\n\d\\'", "it's Aé\n\\d\\"),
        ('"say "hi""', 'say "hi"'),
        (r'"a\", b"', 'a", b'),
        ("'a\nb'", "a\nb"),
    ],
)
def test_python_strings_have_escapes_or_do_without(written, value):
    request, call = family(SHAPES["python"], "control").request(""), f"<|go|>get(code={written})<|done|>"
    assert request.allows(call) and json.loads(request.read(call, Random(0)).calls[0][1]) == {"code": value}


@pytest.mark.parametrize(
    ("keys", "ends", "others"),
    [
        ({"tokenizer.ggml.pre": "glm4"}, "<|user|> <|observation|>", "<|assistant|>"),
        ({"general.architecture": "llama4"}, "<|eot|> <|eom|>", "<|python_end|>"),
        ({"tokenizer.ggml.eom_token_id": 1}, "<|eot|>", "<|eom|> <|start|> <|message|>"),  # Muse
        ({"tokenizer.ggml.eos_token_id": 0}, "<|content_model_end_sampling|>", "<|end_message|>"),
        ({}, "[e~[ <|im_end|> [EOS] <|end_of_text|> <｜end▁of▁sentence｜>", "<|tool_call_end|> <|im_middle|>"),
    ],
)
def test_the_end_of_a_turn_ends_generation_and_the_end_of_a_message_does_not(keys, ends, others):
    vocabulary = Vocabulary(Metadata({"tokenizer.ggml.tokens": f"{ends} {others}".split(), **keys}))
    assert vocabulary.end_tokens() == set(range(len(ends.split())))


def test_a_derived_format_works_through_the_engine():
    one = family(SHAPES["recipients"], "text")
    source, script = one.source, one.turn(THOUGHT, "Wait.", CALLS[2:])[1]
    with LLM(tiny.path("llama"), device="reference", chat_template=source, context_length=400) as llm:
        completion = llm.generate(Chat([QUESTION], tools=TOOLS[:1]), saying(llm, script))
        assert llm.chat_abilities == {"tools", "reasoning"}
        assert (completion.reasoning, completion.text, completion.finish_reason) == (THOUGHT, "Wait.", "tool_calls")
        assert script in llm.render(Chat([QUESTION, completion.message]))


FOLDER = Path(os.environ.get("GPULLM_TEST_LLAMA_CPP", "/nonexistent"), "models", "templates")
# The others are for speech and translation, or need variables of their own.
REAL = sorted(x.stem for x in FOLDER.glob("*.jinja") if not re.search("-tts|translate|firefunction", x.stem))
REFUSED = {
    "CohereForAI-c4ai-command-r-plus-tool_use": "its calls do not follow its generation prompt",
    "GigaChat3-10B-A1.8B": "it ends the turn before a call",
    "MiniMax-M3": "its parameters have no tags of a fixed spelling",
}
every_real = pytest.mark.parametrize("name", REAL)


def real(name, kind):
    return family((FOLDER / f"{name}.jinja").read_text("utf-8"), kind)


@pytest.mark.parametrize("kind", ["control", "text"])
@every_real
def test_a_real_template_s_calls_are_read_back(name, kind):
    one = real(name, kind)
    if name in REFUSED or not one.render(one.reply("", "", CALLS[:1])):
        assert name not in REFUSED or one.format._calls == REFUSED[name]
        pytest.skip(REFUSED.get(name, "it writes no calls"))
    # Gemma 4's template writes Python's None, and Reka's escapes what is not ASCII. The grammar steers from both.
    plainer = {"items": [1]} if "gemma" in name else {"text": "a"} if "Reka" in name else {}
    calls = [(CALLS[0][0], ARGUMENTS | plainer), *CALLS[1:]]
    count = 1 if re.search("gpt-oss|llm-jp|meta-llama|GigaChat", name) else 2 if "Distill-Llama" in name else 3
    one.check(THOUGHT, "", calls[:count], ("auto", "required"))


@pytest.mark.parametrize("kind", ["control", "text"])
@every_real
def test_a_real_template_s_reasoning_stays_out_of_the_text(name, kind):
    if re.search("command-r-plus|Nemotron-Nano-v2", name):
        pytest.skip("it writes no reasoning, and a last answer not as the model would")
    real(name, kind).check(THOUGHT, ANSWER, choices=[None] if name in REFUSED else ["auto", None])


@every_real
def test_a_real_template_s_control_tokens_are_sealed(name):
    if name in ("IFM-K2-Horizon", "tencent-Hy3"):
        pytest.skip("it computes some of its tokens, which then stay text")
    if name in REFUSED:
        pytest.skip(REFUSED[name])
    real(name, "control").check_sealing()
