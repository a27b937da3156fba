"""docs/examples.md says what its examples show."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.hub

PAGE = (Path(__file__).parents[1] / "docs" / "examples.md").read_text("utf-8")
CLIENTS, PASSKEY = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_parallel_clients_compute_their_system_prompt_once(capsys):
    exec(CLIENTS, {})
    cached, lengths, answers = zip(*re.findall(r"(\d+) of (\d+) cached: (.*)", capsys.readouterr().out), strict=True)
    for answer, capital in zip(answers, ("Paris", "Tokyo", "Rome", "Cairo"), strict=True):
        assert capital in answer
    from_the_country_on = 8
    assert sorted(map(int, cached)) == [0, *[int(lengths[0]) - from_the_country_on] * 3]


def test_the_passkey_is_found_beyond_the_trained_context(capsys):
    exec(PASSKEY, names := {})
    length, key = re.fullmatch(r"After (\d+) tokens: (.*)\n", capsys.readouterr().out).groups()
    assert key == "60512"
    since_the_key = names["llm"].tokenizer.encode(names["prompt"].rpartition(key)[2])
    assert int(length) > len(since_the_key) > names["llm"].metadata["llama.context_length"]
