"""Damaged replies in every tool-call format. They must parse the same whole, token by token, and in random chunks."""

import re

from tests.chat.replies import KINDS, MARKERS, SAMPLE_FORMATS, WEATHER, Request, tool
from tests.constraints.walking import FIRST_BYTE

_PIECE = re.compile(r"<[^<>]*>|\[\w+\]|\w+|(?s:.)")
_ODDITIES = [
    *'{}[]<>",:\\ \n\t\0é🦙',
    *(
        '\\"',
        "\\\\",
        "\\ud800",
        '"\\ud800"',
        "null",
        "True",
        "NaN",
        "1e999",
        "-",
        "9" * 5000,
        "[]",
        "{}",
        "1.0",
        "\u2028",
    ),
    *("weather", "now", "city", "days", " to=", "functions.", "analysis", "final", "assistant", "<parameter=", "call:"),
]
_PROPERTIES = [
    *(True, False, {}, {"type": ["string", "integer", "null"]}, {"type": "array"}, {"type": "object"}, {"type": 5}),
    *({"type": "number"}, {"enum": [1, "1", None]}, {"anyOf": [{"type": "string"}, {"type": "array"}]}, {"type": [[]]}),
    *({"$ref": "#"}, {"$ref": "#/nowhere"}, {"$ref": "#/properties/days"}, {"allOf": []}, {"not": {}}, "integer", None),
]


def case(random, folder=None, *, may_compile=True):
    name, kind = random.choice(list(SAMPLE_FORMATS)), random.choice(list(KINDS))
    sample_format, other = SAMPLE_FORMATS[name], random.choice(list(SAMPLE_FORMATS.values()))
    parts = [
        sample_format.thought,
        sample_format.before_answer + "Wait.\n",
        sample_format.calls,
        sample_format.second or sample_format.calls,
    ]
    pieces = _PIECE.findall("".join(part for part in parts if random.random() < 0.7))
    spare = [*pieces, *MARKERS, *_ODDITIES, other.calls]
    for _ in range(random.choice([0, 1, 1, 2, 3, 8])):
        start = random.randrange(len(pieces) + 1)
        stop = start + random.choice([0, 1, 1, 2, 8])
        new = random.choices(spare, k=random.randrange(3))
        if random.random() < 0.01:  # deep nesting, and whatever takes quadratic time
            run = "".join(new or pieces[start:stop])
            new = [run * (random.choice([1_100, 1_100, 10_000]) // max(1, len(run)))]
        pieces[start:stop] = new

    properties = {
        key: random.choice([usual, random.choice(_PROPERTIES)]) for key, usual in WEATHER["properties"].items()
    }
    tools = random.choice([[], *[[tool("weather", WEATHER | {"properties": properties}), tool("now")]] * 9])
    before = sample_format.thought[: random.choice([0, 0, 0, random.randrange(len(sample_format.thought) + 1)])]
    options = {
        "choice": random.choice(["auto"] * 8 + ["none"]),
        "prompt": before,
        "said": random.choice(["", "", before]),
    }
    request, text = Request(sample_format.source, kind, tools=tools, **options), "".join(pieces)[:15_000]
    tokens = request.model.encode(text)
    if random.random() < 0.2:  # any token, or a byte that breaks a character
        stray = random.choice([random.randrange(len(request.model.tokenizer)), FIRST_BYTE + random.randrange(128, 256)])
        tokens.insert(random.randrange(len(tokens) + 1), stray)
    del tokens[random.randrange(3 * len(tokens) + 1) :]

    def run():
        said = request.read(tokens)
        assert said == request.read(tokens, random) == request.read(tokens, random, joining=1)
        assert all(name in ("weather", "now") and arguments.startswith("{") for name, arguments in said.calls)
        "".join([said.reasoning, said.text, *(arguments for _, arguments in said.calls)]).encode()  # no surrogates
        return "calls" if said.calls else "text"

    return f"{name}, with markers as {kind}, {options}, {properties}: {text!r:.400}", run
