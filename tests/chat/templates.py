"""Small chat templates, one for each shape of reply that gpullm derives."""

from functools import cache
from types import SimpleNamespace

from gpullm.chat import ChatTemplate, rendering
from gpullm.tokenizers.sealing import SEAL

_CHAT = """\
{%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + ':' }}
    {%- if m.reasoning_content %}THOUGHT{% endif %}ANSWER
    {%- if m.tool_calls %}START{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}END{% endif %}
    {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:PROMPT{% endif %}"""


def template(call, start="", end="", thought="<think>$</think>\n\n", answer="$", prompt=""):
    """Return a template's source. `$` stands for the reasoning or the answer, and `f` is a call's function."""
    thought = thought.replace("$", "{{ m.reasoning_content }}")
    wrapped = answer.replace("$", "{{ m.content }}")
    answer = "{% if m.role != 'assistant' %}{{ m.content }}{% elif m.content %}" + wrapped + "{% endif %}"
    source = _CHAT
    parts = {
        "THOUGHT": thought,
        "ANSWER": answer,
        "PROMPT": prompt,
        "END{": end + "{",
        "START": start,
        "CALL{": call + "{",
    }
    for name, part in parts.items():
        source = source.replace(name, part.replace("\n", "{{ '\\n' }}"), 1)
    return source


def each(parameter, separator=""):
    """Return the loop that writes a call's arguments, as `k` and `v`."""
    return "{% for k, v in f.arguments.items() %}" + parameter + between(separator) + "{% endfor %}"


def between(separator):
    return "{% if not loop.last %}" + separator + "{% endif %}"


NAME, JSON, VALUE = "{{ f.name }}", "{{ f.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + JSON
_BRACKETS = "[THINK]$[/THINK]"
_TAGGED = each('<p name="{{ k }}">' + VALUE + "</p>")
_NEXT = "<|eom|><|im_start|>assistant:"

XML = template(
    f"<tool_call>\n<function={NAME}>\n" + each("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n") + "</function>\n"
    "</tool_call>" + between("\n"),
    thought="<think>\n$\n</think>\n\n",
)
MISTRAL_LIST = template(OBJECT + ', "id": "{{ call.id }}"}' + between(", "), "[TOOL_CALLS][", "]", _BRACKETS)
MISTRAL_IDS = template(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{JSON}", thought=_BRACKETS)
MISTRAL = template(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", thought=_BRACKETS)

SHAPES = {
    "name as a key": template('{"' + NAME + '": ' + JSON + "}" + between(", "), "<|tools|>[", "]", "<|in|>$<|out|>"),
    "numbered": template(f"<|go|>functions.{NAME}:{{{{ loop.index0 }}}}<|args|>{JSON}<|done|>", "<|a|>", "<|z|>"),
    "named by the id": template(f"<|go|>{{{{ call.id }}}}<|args|>{JSON}<|done|>"),
    "fenced": template(f"<|go|>{NAME}\n```json\n{JSON}\n```<|done|>", thought="$\n[MY REPLY]\n", prompt="My steps:\n"),
    "keys and values": template(
        f"\n<call>{NAME}" + each("<k>{{ k }}</k><v>" + VALUE + "</v>") + "</call>", thought="\n<mull>$</mull>"
    ),
    "typed tags": template(
        f'<｜X｜call name="{NAME}">'
        + each('<｜X｜p name="{{ k }}" text="{{ v is string }}">' + VALUE + "</｜X｜p>")
        + "</｜X｜call>",
        "<｜X｜calls>",
        "</｜X｜calls>",
    ),
    "character data": template(
        f'<f name="{NAME}">'
        + each("<p name=\"{{ k }}\">{{ '<![CDATA[%s]]>' % v if v is string and '<' in v else v }}</p>")
        + "</f>"
    ),
    "python": template(
        NAME + "(" + each("{{ k }}={{ v | tojson if v is string else v }}", ", ") + ")" + between("\n"),
        "<|go|>",
        "<|done|>",
    ),
    "recipients": template(
        f" to={NAME}<|message|><invoke>{_TAGGED}</invoke>" + between(_NEXT),
        thought=f" to=self<|message|>${_NEXT}",
        answer=" to=user<|message|>${% if m.tool_calls %}" + _NEXT + "{% endif %}",
    ),
    "blocks": template(
        f"<|model|>{NAME}<|invoke|>{OBJECT}}}<|over|>",
        thought="<|model|><|thought|>$<|over|>",
        answer="<|model|><|text|>$<|over|>",
    ),
}

_compiled = cache(rendering._compile)


def rendered(source, variables, control=()):
    return rendering._render(_compiled(source, control, SEAL), variables, 10**6)


def in_process(source, tokenizer):
    """Return a `ChatTemplate` that renders in this process, which saves starting one."""

    def render(variables):
        try:
            return rendered(source, variables, tuple(tokenizer.control_tokens))
        except Exception as error:
            raise ValueError(error) from None

    made = ChatTemplate(source, tokenizer)
    made._sandbox = SimpleNamespace(render=render)
    return made
