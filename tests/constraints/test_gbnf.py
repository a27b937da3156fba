"""Tests of GBNF parsing, and of the language that the translated grammar accepts."""

import itertools
import random

import pytest

from gpullm import UnsupportedError
from tests.constraints.walking import IDS, accepts, start

# A grammar, texts that llama.cpp's grammar sampler accepts, and texts that it rejects.
VERDICTS = [
    ('root ::= [a-z]+ "x" tail\ntail ::= "(" tail ")" | "."', ["ax.", "axx((.))"], ["x.", "ax(.", "ab."]),
    ('root ::= ("ab" | "abcd") "c" nest\nnest ::= "(" nest ")" |', ["abc", "abcdc()"], ["abcd"]),
    ('root ::= "ab"{2,3} [0-9]{2} "c"{1,} "d"{0}', ["abab12c", "ababab12cc"], ["ab12c", "abab1c", "abab12cd"]),
    ('root ::= "a"?{2} "b"{ 1 , 2 }', ["b", "aabb"], ["aaab", "aa"]),
    ("root ::= . .", ["a\n", "東🙂"], ["a", "abc"]),
    (r'root ::= "\x41\u00e9\U0001F642\t\"\\\[\]/#"', ['Aé🙂\t"\\[]/#'], ["A"]),
    (r"root ::= [-a] [a-] [a^] [\]\-x] [^\n\x00-\x20] [&&~]", ["--^]é&", "aaa-!~"], ["b-^]é&", "--^y!&", "--^] &"]),
    (r"root ::= [\u0080-\uDFFF]+ [z-ab] []", ["éb"], ["éa", "\ue000b"]),
    ('# one\r\nroot ::= # two\r\n  "a" |\r\n  ( "b" # three\r\n  | "c"\r\n )\r\n\r\n', ["a", "b", "c"], ["", "ab"]),
    ('root ::= gap "a" gap\ngap ::= | " " | ""', ["a", " a "], ["  a"]),
    ('root ::= item Item ITEM start\nitem ::= "a"\nItem ::= "b"\nITEM ::= "c"\nstart ::= "d"', ["abcd"], ["aaad"]),
    ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
    ('root ::= "[" gap "]"\ngap ::= ([ \\n] gap)?', ["[]", "[ \n ]"], ["[ "]),
    ('root ::= "a" rest\nrest ::= "," root | ";" root? | "."', ["a.", "a,a;", "a;a,a."], ["a", "a,", "a;;"]),
    ('root ::= ""', [""], ["a"]),
    ('root ::= "<think>" .*', ["<think>a", ["<think>", "a"]], ["a"]),
    (
        "root ::= <think> !</think>* </think> .*",
        [["<think>", "</think>"], ["<think>", "ab", "<think>", "</think>", "a"]],
        ["<think></think>", ["<think>", "a"], ["<think>", "</think>", "</think>"], ["<think>", "</s>"]],
    ),
    ('root ::= [a-z]* <|tool|> "a"', [["ab", "<|tool|>", "a"], ["<|tool|>", "a"]], ["<|tool|>a", ["<s>", "a"]]),
    ('root ::= !<think>* "abc"', [["ab", "abc"], ["a", "ab", "<0x63>"]], [["<think>", "abc"], ["abc", "a"]]),
    (
        f'root ::= <[{IDS["a"]}-{IDS["ab"]}]> "1" | <[{IDS["b"]},{IDS["ba"]}]> "2"',
        [["b", "<0x31>"], ["b", "<0x32>"], ["ab", "<0x31>"]],
        ["b1", ["ab", "<0x32>"], ["ba", "<0x31>"]],
    ),
]


@pytest.mark.parametrize(("grammar", "accepted", "rejected"), VERDICTS)
def test_a_grammar_means_what_it_does_in_llama_cpp(grammar, accepted, rejected):
    assert [text for text in accepted + rejected if accepts(text, grammar=grammar)] == accepted


def test_a_bom_underscores_and_left_recursion_are_accepted():
    grammar = '\ufeffroot ::= root a_b | a-b\r\na_b ::= "1"\r\na-b ::= "2"\r\n'
    assert accepts("211", grammar=grammar)
    assert not accepts("12", grammar=grammar)


LONGEST = 4
REPEATS = {"": (1, 1), "?": (0, 1), "*": (0, LONGEST), "+": (1, LONGEST), "{2}": (2, 2), "{0,2}": (0, 2)}
TERMINALS = {'"a"': {"a"}, '"b"': {"b"}, '"ab"': {"ab"}, '"aab"': {"aab"}, '""': {""}, "[ab]": {"a", "b"}}


def short_texts(rules):
    """Return every text of up to LONGEST letters that the rules derive, by expanding until nothing is new."""

    def join(left, right):
        return {first + second for first in left for second in right if len(first + second) <= LONGEST}

    texts, before = TERMINALS | {name: set() for name in rules}, None
    while texts != before:
        before = dict(texts)
        for name, items in ((name, items) for name, rule in rules.items() for items in rule):
            found = {""}
            for atom, repeat in items:
                least, most = REPEATS[repeat]
                for count in range(most):
                    found = join(found, texts[atom] if count < least else texts[atom] | {""})
            texts[name] = texts[name] | found
    return texts["root"]


def test_random_grammars_have_the_language_that_expanding_them_gives():
    candidates = ["".join(letters) for size in range(LONGEST + 1) for letters in itertools.product("ab", repeat=size)]
    for seed in range(120):
        draw, names = random.Random(seed), ["root", "x", "y"]
        rules = {}
        for index, name in enumerate(names):
            atoms = [*TERMINALS, *(names if seed % 3 else names[index + 1 :]) * 2]
            sizes = draw.choices(range(1, 4), k=draw.randint(1, 3))
            rules[name] = [
                [(draw.choice(atoms), draw.choice(["", "", *REPEATS])) for _ in range(size)] for size in sizes
            ]
        grammar = "\n".join(
            f"{name} ::= " + " | ".join(" ".join(map("".join, items)) for items in rule) for name, rule in rules.items()
        )
        if expected := short_texts(rules):
            assert {text for text in candidates if accepts(text, grammar=grammar)} == expected, grammar


def test_right_recursion_does_not_grow_the_parser_s_rows(monkeypatch):
    import llguidance

    limits = llguidance.LLParserLimits(max_items_in_row=40)
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **_: limits)
    assert accepts("a," * 100 + "a", grammar='root ::= "a" more\nmore ::= ("," root)?')


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("", "no rule named root"),
        ('root ::= "a"\n\nx ::= missing', "line 3, .*missing is not defined"),
        ('root = "a"', "expected ::="),
        ('root ::= "a"\n | "b"', "line 2, .*expected the name"),
        ('root ::= "a', "not closed"),
        ("root ::= [a", "not closed"),
        ('root ::= ("a"', r"expected \)"),
        ('root ::= "a")', "end of the line"),
        (r"root ::= [\d]", "unknown escape"),
        ("root ::= *", "nothing to repeat"),
        ('root ::= "a"{3,2}', "below the first"),
        ('root ::= "a"{,2}', "expected a count"),
        ("root ::= [z-a]", "holds no character"),
        (r'root ::= "\ud83d"', "a lone surrogate"),
        ("root ::= <nothing>", "not one token"),
        ("root ::= <[9999]>", "token id ranges must ascend"),
        ('root ::= "a" <|im_end|>', "end token"),
        ("root ::= root", "matches no text"),
    ],
)
def test_a_mistake_is_named(grammar, message):
    with pytest.raises(ValueError, match=message):
        start(grammar=grammar)


def chain(length):
    return "root ::= r0\n" + "".join(f'r{at} ::= "a" r{at + 1} "b"\n' for at in range(length)) + f'r{length} ::= ""'


LIMITS = {
    "nests more than": "root ::= " + "(" * 5000,
    "chain of more than": chain(600),
    "count above": 'root ::= "a"{' + "9" * 5000 + "}",
    "items in a row": "root ::= " + '"a"? ' * 3000,
    "tells apart": "root ::= " + " | ".join(f"<[{token}]>" for token in range(3, 270)),
    "characters": " " * 1_000_001,
}


@pytest.mark.parametrize("message", LIMITS)
def test_limits(message):
    with pytest.raises(UnsupportedError, match=message):
        start(grammar=LIMITS[message])


def test_grammars_within_the_limits_compile():
    assert accepts("a", grammar="root ::= " + "(" * 256 + '"a"' + ")" * 256)
    assert not accepts("ab", grammar=chain(490))
    doubling = "root ::= r0\n" + "".join(f"r{at} ::= r{at + 1} r{at + 1}\n" for at in range(40)) + 'r40 ::= "a"?'
    assert accepts("aaa", grammar=doubling)
