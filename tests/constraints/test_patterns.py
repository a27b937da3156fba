"""Tests of regex constraints."""

import re

import pytest

from gpullm import UnsupportedError
from tests.constraints.walking import accepts, random_texts, start

TEXTS = ["", "a", "ab", "AB", "aab", "b", "7", "a/b", "a{b}", "[", "]", "-", "&", "a b", "<a>", "\n", "é", "\b"]


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "a|b", "^a$|^b$", r"\Aab\Z", "a*?b", "a{,2}b", "a{2}b", "(?i)ab", "(?i:A)b", "(?s).", ".", "a(?#note)b"),
        *("(?P<first>a)(?:b)", "a/b", r"a\/b", "a{b}", r"\<a\>", "a b", "\n", r"\012", r"\xe9", r"\u00e9", r"[\b]"),
        *("[]a]", "[^]a]", "[a[]", "[a&b]", "[a-]", r"[\w-]+", r"[^\d\s]+", r"\d", r"\S+"),
    ],
)
def test_the_whole_text_matches_as_in_python(pattern):
    expected = [text for text in TEXTS if re.fullmatch(pattern, text, re.ASCII)]
    assert [text for text in TEXTS if accepts(text, regex=pattern)] == expected


@pytest.mark.parametrize("pattern", [r"\d\w\s", r"\D\W\S", r"[^\d][^\w][^\s]", r"[^\D][^\W][^\S]", r"[\W\d]{3}"])
def test_classes_satisfy_both_the_ascii_and_the_unicode_reading(pattern):
    for text in random_texts(25, regex=pattern):
        assert re.fullmatch(pattern, text) and re.fullmatch(pattern, text, re.ASCII)
    assert not accepts("٣", regex=r"\d|\D")
    assert not accepts("é", regex=r"\w|\W")


def test_what_json_schemas_bring_from_javascript():
    assert accepts("Köln", regex=r"(?<city>\p{Lu}\p{Ll}+)")
    assert accepts("a-.", regex=r"[\w-.]+")


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "a\\", "*a", "a**", "[z-a]", r"\q", "a{3,2}", "\ud800"])
def test_mistakes(pattern):
    with pytest.raises(ValueError, match="regex") as caught:
        start(regex=pattern)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "pattern",
    ["(?=a)a", "(?<!a)b", r"(a)\1", r"\ba", "a*+", "(?x)a", "a^b", "[[:alpha:]]", "a{9999999}", "(" * 99, "a?" * 2001],
    ids=lambda pattern: pattern[:12],
)
def test_what_cannot_be_enforced_is_refused(pattern):
    with pytest.raises(UnsupportedError, match="regex"):
        start(regex=pattern)
