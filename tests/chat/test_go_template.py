"""Ollama's Go templates, translated to Jinja. Each expected prompt is the one that Ollama 0.24 renders."""

import random

import pytest

from gpullm import UnsupportedError
from gpullm.chat import rendering
from gpullm.chat.go_template import to_jinja

CHAT = [
    {"role": role, "content": text}
    for role, text in (("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("user", "{{ .System }}"))
]
LAST = "c\n\n{{ .System }}"
CASES = {
    "{{ if .System }}({{ .System }}){{ end }}Q:{{ .Prompt }} A:": f"(S)Q:a A:bQ:{LAST} A:",
    "<{{ .Prompt }}>{{ if .Response }}[{{ .Response }}]{{ end }}.": f"<a>[b].<{LAST}>",
    "{{- range .Messages }}\n  {{ .Role }}={{ .Content -}}  \n;{{ end }}\n": (
        f"\n  system=S;\n  user=a;\n  assistant=b;\n  user={LAST};\n"
    ),
    '{{ $n := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "user" "tool" }}{{ $n = $i }}'
    "{{ end }}{{ end }}{{ $n }}": "3",
    "{{ $x := 1 }}{{ range .Messages }}{{ $x := 2 }}{{ end }}{{ $x }}": "1",
    "{{ range $i, $_ := .Messages }}{{ eq (len (slice $.Messages $i)) 1 }} {{ end }}": "false false false true ",
    '{{ range .Messages }}{{ if eq .Role "system" }}{{ continue }}{{ else if ne .Role "user" }}{{ break }}{{ end }}'
    "{{ .Content }}{{ else }}none{{ end }}": "a",
    "{{ range .Tools }}t{{ else }}{{ len .Messages }}{{ (index .Messages 1).Content }}{{ end }}": "4a",
    "{{ with .Tools }}t{{ else with .System }}{{ . }}{{ len $.Messages }}{{ end }}": "S4",
    '{{ printf "%s\\t%*s|%d" .System 3 "é" (len .Messages) }}': "S\t  é|4",
    "{{ len .Messages }}{{ or .Tools `}}\\n` }}{{ .System | json }}": '4}}\\n"S"',
    '{% raw %} {# {"a": { {{- /* .Messages }} */ -}} {{ len .Messages }}}': '{% raw %} {# {"a": {4}',
}


def rendered(source, messages=CHAT, **variables):
    return rendering._compile(to_jinja(source), [], "").render(messages=messages, **{"tools": None} | variables)


@pytest.mark.parametrize(("source", "prompt"), CASES.items())
def test_the_prompt_is_ollama_s(source, prompt):
    assert rendered(source) == prompt


@pytest.mark.parametrize(
    ("shows_thoughts", "variables", "expected"),
    [(False, {}, "false false"), (True, {}, "true true"), (True, {"enable_thinking": False}, "true false")],
)
def test_thinking_is_on_by_default_if_the_template_shows_it(shows_thoughts, variables, expected):
    source = "{{ .IsThinkSet }} {{ .Think }}" + "{{ range .Messages }}{{ .Thinking }}{{ end }}" * shows_thoughts
    assert rendered(source, [{"role": "user", "content": "a"}], **variables) == expected


def test_tools_and_calls_are_json_and_a_schema_s_details_are_refused():
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"é": 1}}}]}
    source = (
        "{{ range .Tools }}{{ .Function }}{{ end }}{{ range .Messages }}{{ range .ToolCalls }}{{ .Function.Arguments }}"
    )
    assert (
        rendered(source + "{{ end }}" * 2, [call], tools=tools) == '{"name":"f","parameters":{"properties":{}}}{"é":1}'
    )
    detailed = "{{ len .Messages }}{{ range .Tools }}{{ .Function.Parameters.Properties }}{{ end }}"
    assert rendered(detailed) == "4"
    with pytest.raises(Exception, match="describes tools in a way that gpullm cannot"):
        rendered(detailed, tools=tools)


@pytest.mark.parametrize(
    "source",
    [
        *("{{ .Prompt", "{{ if .Prompt }}", "{{ end }}", "{{ $x }}", "{{ .__class__ }}", "{{ (len .Prompt }}"),
        *('{{ template "x" }}', '{{ printf "%q" .Prompt }}', "{{ not }}", "{{ .Prompt .System }}"),
        pytest.param("{{ " + "(" * 5000 + " }}", id="deep"),
    ],
)
def test_what_cannot_be_translated_is_refused(source):
    with pytest.raises(UnsupportedError):
        to_jinja(source)


def test_any_text_is_translated_or_refused():
    draw, translated = random.Random(0), 0
    words = [*'$.,=()|"`-1', ".Messages", "$x", ":=", '"%s"', "}}{{"]
    words += ["if", "else", "end", "range", "with", "eq", "and", "len", "index", "printf"]
    for _ in range(3000):
        try:
            source = to_jinja("{{" + " ".join(draw.choices(words, k=draw.randint(1, 5))) + "}}")
        except UnsupportedError:
            continue
        if (translated := translated + 1) % 10 == 0:
            rendering._compile(source, [], "")
    assert translated > 50


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ if .System }}a{{ else }}b{{ else }}c{{ end }}", "follows another"),
        ("{{ range .Messages }}a{{ else }}b{{ else if .System }}c{{ end }}", "follows another"),
        ("{{ if .System }}{{ break }}{{ end }}", "outside any range"),
        ("{{ range .Messages }}a{{ else }}{{ continue }}{{ end }}", "outside any range"),
    ],
)
def test_a_misplaced_keyword_is_refused_here_and_not_left_to_jinja(source, message):
    with pytest.raises(UnsupportedError, match=message):
        to_jinja(source)
