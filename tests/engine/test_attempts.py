"""A value that breaks its schema is never returned: it is steered, sampled again, or the request's error."""

import enum
import json
from dataclasses import replace

import jsonschema
import numpy as np
import pydantic
import pytest

from bench.shapes import Shape
from gpullm import LLM, Chat, SamplingParams, SchemaViolationError
from gpullm.engine import model_runner
from gpullm.server.errors import as_api_error
from tests.chat.replies import SAMPLE_FORMATS, tool
from tests.constraints.schemas import DIGIT, FLAG, array, matching, record, whole
from tests.engine.small import assert_nothing_is_held
from tests.models import tiny

QUESTION = [{"role": "user", "content": "Hi"}]
PAIRS = array(record(on=FLAG), 2, 2) | {"uniqueItems": True}
# No grammar sees that three flags cannot all differ.
IMPOSSIBLE = array(record(on=FLAG), 3, 3) | {"uniqueItems": True}
# Only one digit in five will do.
RARE = array(matching("^[0-4](?<![0-3])$"), 2, 2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=400, context=400)
    return tiny.write_model(tmp_path_factory.mktemp("models") / "model.gguf", shape, "Q8_0")


@pytest.fixture(scope="module")
def llm(path):
    with LLM(path, device="cpu", threads=1) as loaded:
        yield loaded


def wanting(llm, text, prompt, **options):
    """Return parameters under which the model greedily says the text, as far as it may."""
    spellings = {llm.tokenizer.token_bytes(token): token for token in range(len(llm.tokenizer))}
    script, start = [spellings[bytes([byte])] for byte in text.encode()], len(llm._processor.tokens(prompt))

    def favour(tokens, logits):
        wanted = (script[len(tokens) - start :] or [llm.tokenizer.eos_token])[0]
        return logits + 1e4 * (np.arange(len(logits)) == wanted)

    return SamplingParams(temperature=0, logits_processor=favour, **options)


class Word(enum.Enum):
    READ = "read"
    READY = "ready"
    EAST = "東"
    TOKYO = "東京"


class Sets(pydantic.BaseModel):
    words: set[Word] | None = pydantic.Field(min_length=4)
    numbers: set[pydantic.conint(ge=1, le=11)] = pydantic.Field(min_length=11)
    letters: list[
        pydantic.conset(pydantic.constr(pattern="^a{1,3}$|^b+$", max_length=4), min_length=2, max_length=2)
    ] = pydantic.Field(min_length=1, max_length=2)
    codes: set[pydantic.constr(pattern="^[A-C]$")] = pydantic.Field(min_length=3, max_length=3)


@pytest.mark.parametrize("seed", range(3))
def test_a_set_is_steered_while_it_streams(llm, seed):
    chunks = list(llm.stream("Hi", SamplingParams(json_schema=Sets, seed=seed, temperature=seed)))
    jsonschema.validate(json.loads("".join(chunk.text for chunk in chunks)), Sets.model_json_schema())
    assert len(chunks) == chunks[-1].usage.completion_tokens


def test_steering_bans_only_the_duplicate(llm):
    schema = record(a=array({"type": "string", "maxLength": 3}, 3, 3) | {"uniqueItems": True}, b=array(DIGIT, 2, 2))
    distinct = '{"a": ["ab", "a", "\\""], "b": [1, 1]}'
    assert llm.generate("Hi", wanting(llm, distinct, "Hi", json_schema=schema)).text == distinct
    first, second, _ = json.loads(
        llm.generate("Hi", wanting(llm, '{"a": ["ab", "ab", "', "Hi", json_schema=schema)).text
    )["a"]
    assert first == "ab" != second and second.startswith("ab")


def test_a_greedy_failure_changes_only_the_part_at_fault(llm):
    schema = record(é=DIGIT, pairs=PAIRS)
    params = wanting(llm, '{"é": 7, "pairs": [{"on":true}, {"on":true}]}', "Hi", json_schema=schema, logprobs=1)
    completion, (chunk,) = llm.generate("Hi", params), llm.stream("Hi", params)
    assert json.loads(completion.text) == {"é": 7, "pairs": [{"on": True}, {"on": False}]}
    assert (chunk.text, chunk.tokens, chunk.finish_reason) == (completion.text, completion.tokens, "stop")
    assert completion.usage.completion_tokens == len(completion.tokens)
    scores = llm.score([*llm.tokenizer.encode("Hi"), *completion.tokens])[-len(completion.tokens) :]
    np.testing.assert_allclose([one.logprob for one in completion.logprobs], scores, atol=1e-5)


def test_an_omission_is_mended_at_the_end(llm):
    schema = array(whole(0, 1), 1, 9) | {"contains": {"const": 1}}
    items = json.loads(llm.generate("Hi", wanting(llm, "[0,0,0]1]", "Hi", json_schema=schema)).text)
    assert items == [0, 0, 0, 1]


@pytest.mark.parametrize("name", ["llama", "every-cache", "t5"])
def test_attempts_are_the_same_however_a_request_runs(load, monkeypatch, name):
    each = [SamplingParams(json_schema=RARE, seed=seed, temperature=seed % 2, max_tokens=50) for seed in range(6)]

    def outcomes(llm, run):
        results = [str(one) if isinstance(one, Exception) else one.tokens for one in run(llm)]
        assert_nothing_is_held(llm)
        return results

    def alone(generate):
        for params in each:
            try:
                yield generate(params)
            except SchemaViolationError as error:
                yield error

    def on_a_sequence(llm, params):
        with llm.sequence() as sequence:
            completion = sequence.generate([5, 6, 7], params)
            assert list(sequence.tokens)[-len(completion.tokens) :] == completion.tokens
            return completion

    def together(llm):
        return llm.generate_batch([[5, 6, 7]] * len(each), each, return_exceptions=True)

    plain = load(tiny.path(name), context_length=64)
    expected = outcomes(plain, lambda llm: alone(lambda params: llm.generate([5, 6, 7], params)))
    values = [json.loads(plain.tokenizer.decode(one)) for one in expected if isinstance(one, list)]
    assert values and values == [["4", "4"]] * len(values)
    assert outcomes(plain, lambda llm: alone(lambda params: on_a_sequence(llm, params))) == expected
    if name == "llama":
        assert outcomes(load(tiny.path(name), context_length=64, draft="lookup"), together) == expected
    monkeypatch.setattr(model_runner, "can_overlap", lambda plan, config: True)
    crowded = load(tiny.path(name), context_length=64, cache_tokens=64)
    assert outcomes(crowded, together) == expected
    assert outcomes(crowded, lambda llm: alone(lambda params: on_a_sequence(llm, params))) == expected


def test_a_failure_is_the_request_s_own_and_loses_nothing(llm):
    bad, good = SamplingParams(json_schema=IMPOSSIBLE, seed=0), SamplingParams(json_schema=PAIRS, seed=0)
    failed, passed, refused = llm.generate_batch(["Hi", "Hi", []], [bad, good, good], return_exceptions=True)
    assert (
        isinstance(failed, SchemaViolationError) and "uniqueItems" in str(failed) and as_api_error(failed).status == 400
    )
    assert passed.text == llm.generate("Hi", good).text and "no tokens" in str(refused)
    with pytest.raises(SchemaViolationError, match=r"the answer breaks its schema at #/\d, uniqueItems"):
        next(llm.stream("Hi", bad))
    with llm.sequence() as sequence:
        sequence.append(llm.tokenizer.encode("Hi"))
        before = list(sequence.tokens)
        with pytest.raises(SchemaViolationError):
            sequence.generate([], bad)
        assert list(sequence.tokens) == before
        odd = whole(1, 2) | {"not": {"multipleOf": 2}}
        assert sequence.generate([], wanting(llm, "2", "Hi", json_schema=odd)).text == "1"


def test_a_value_that_is_cut_off_says_so(llm):
    params = wanting(llm, '[{"on":true},{"on":true},{"on":true}]', "Hi", json_schema=IMPOSSIBLE)
    for cut in (replace(params, max_tokens=5), replace(params, stop=["}"])):
        assert llm.generate("Hi", cut).finish_reason == "length"


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
def test_a_call_is_held_back_until_its_arguments_pass(load, name):
    form = SAMPLE_FORMATS[name]
    llm = load(chat_template=form.source if name == "xml" else f"{{# {form.source} #}}{{{{ messages[-1].content }}}}")
    days = {"type": "integer", "minimum": 3, "maximum": 4, "not": {"multipleOf": 3}}
    chat = Chat(QUESTION, tools=[tool("weather", record(city={"const": "Oslo"}, days=days))], parallel_tool_calls=False)
    *early, last = llm.stream(chat, wanting(llm, f"{form.thought}Wait.{form.calls}", chat))
    assert "".join(chunk.reasoning + chunk.text for chunk in early) == "Hm.Wait." and not last.text + last.reasoning
    assert [json.loads(call.arguments) for call in last.tool_calls] == [{"city": "Oslo", "days": 4}]
    chat = replace(chat, tools=[tool("weather", record(city={"const": "Oslo"}, days=days | {"maximum": 3}))])
    with pytest.raises(SchemaViolationError, match="the call of 'weather' breaks its schema at #/days, not"):
        llm.generate(chat, wanting(llm, form.thought + form.calls, chat))
