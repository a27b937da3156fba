"""What makes the library at home in a notebook: bars, reprs, JSON, and the error for bare messages."""

import asyncio
import json
import math
import sys
from dataclasses import fields, is_dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from ollama import Message
from PIL import Image

import gpullm
from gpullm import LLM, Chat, Infill, Preset, SamplingParams, SharedResources, TokenLogprob, ToolCall
from gpullm.records import Record
from tests.engine.small import SHAPE
from tests.models.tiny import write_model

PARAMS = SamplingParams(max_tokens=40, temperature=0, logprobs=5, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "model.gguf", SHAPE, "Q8_0")


@pytest.fixture(scope="module")
def llm(path):
    with LLM(path, device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def results(llm):
    completion, call = llm.generate("Hi", PARAMS), ToolCall(index=0, id="a", name="f", arguments='{"x": 1}')
    parts = completion.usage, completion.timings, completion.logprobs[0], call
    reply = replace(completion, text="long " * 10_000, tool_calls=[call])
    return [reply, *llm.stream("Hi", PARAMS), *parts, llm.activity, *llm.placement, gpullm.DeviceInfo(name="cpu")]


@pytest.mark.parametrize(
    ("shell", "progress", "has_bars"),
    [
        (SimpleNamespace(kernel=None), None, True),
        (SimpleNamespace(kernel=None), False, False),
        (SimpleNamespace(), None, False),  # IPython in a terminal
        (None, None, False),  # a script that has imported IPython
        (None, True, True),
    ],
)
def test_a_load_has_bars_by_default_only_in_a_notebook(path, monkeypatch, capsys, shell, progress, has_bars):
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    LLM(path, device="cpu", progress=progress).close()
    output, errors = capsys.readouterr()
    assert (output, bool(errors), "Loading weights: 100%" in errors) == ("", has_bars, has_bars)


def test_every_public_object_has_a_short_repr_that_names_its_class(llm, results):
    text = "long " * 10_000
    messages = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (3, 2))}]}, *MESSAGES * 500]
    others = Chat(messages), Infill(text, text), Preset(license=text), SamplingParams(grammar=text), SharedResources()
    with llm.sequence() as sequence:
        objects = *results, *others, llm, llm.tokenizer, sequence, llm.control_vector({1: np.ones(64)})
        for one in objects:
            assert repr(one).startswith(f"{type(one).__name__}(") and len(repr(one)) < 420, repr(one)
    classes = {one for name in gpullm.__all__ if isinstance(one := getattr(gpullm, name), type)}
    untried = {one for one in classes - set(map(type, objects)) if not issubclass(one, Exception)}
    assert not untried


def test_a_repr_shows_what_was_set_and_what_was_said(path, llm, results):
    assert repr(SamplingParams(temperature=0, stop="x")) == "SamplingParams(stop=('x',), temperature=0.0)"
    assert repr(Chat(MESSAGES)) == "Chat(messages=[{'role': 'user', 'content': 'Hi'}])"
    assert repr(replace(results[0], text="Hello", tool_calls=[])) == (
        "Completion(text='Hello', finish_reason='length', "
        f"prompt_tokens={len(llm.tokenize('Hi'))}, completion_tokens=40)"
    )
    assert "layers=range(0, 2)" in repr(llm.placement[0])
    with llm.sequence() as sequence:
        sequence.append_embeddings(np.ones((1, 64)))
        sequence.append(tokens := llm.tokenize("Hi"))
        ending = llm.tokenizer.decode(tokens, special=True)
        assert repr(sequence) == f"TokenSequence(length={1 + len(tokens)}, ending={ending!r})"
    assert repr(sequence) == "TokenSequence(closed=True)"
    with LLM(path, device="cpu") as other:
        assert repr(other) == f"LLM(model='{path}', architecture='llama', device='cpu', context_length=64)"
    assert repr(other) == f"LLM(model='{path}', architecture='llama', closed=True)"


def test_every_result_turns_into_json_with_all_its_fields(results):
    def assert_same(plain, value):
        if is_dataclass(value):
            assert list(plain) == [field.name for field in fields(value)]
            assert_same(list(plain.values()), list(vars(value).values()))
        elif isinstance(value, list | tuple | bytes):
            for pair in zip(plain, value, strict=True):
                assert_same(*pair)
        else:
            assert plain == value

    assert set(map(type, results)) == set(Record.__subclasses__())
    for result in results:
        assert json.loads(result.to_json(), parse_constant=pytest.fail) == result.to_dict()
        assert_same(result.to_dict(), result)


def test_an_impossible_token_is_strict_json_too():
    record = TokenLogprob(token=7, bytes=b"\xe2\x82", logprob=-math.inf)
    assert record.to_json() == '{"token": 7, "bytes": [226, 130], "logprob": -9999.0, "alternatives": []}'


@pytest.mark.parametrize("prompt", [MESSAGES, MESSAGES[0], {"messages": MESSAGES}, [Message(role="user")]])
def test_messages_in_place_of_a_prompt_get_an_error_that_names_chat(llm, prompt):
    with llm.sequence() as sequence:
        in_sequence = sequence.generate, lambda x: next(sequence.stream(x))
        for call in (llm.generate, llm.stream, llm.astream, llm.score, llm.tokenize, *in_sequence):
            with pytest.raises(TypeError, match=r"pass gpullm\.Chat\(messages\)"):
                call(prompt)
    others = [lambda x, call=call: asyncio.run(call(x)) for call in (llm.agenerate_batch, llm.alogprobs, llm.aembed)]
    others.append(partial(llm.hidden_states, layers=[0]))
    ((_, error),) = llm.generate_as_completed([prompt])
    assert "Chat(messages)" in str(error)
    for call in (llm.generate_batch, llm.logprobs, llm.embed, lambda x: asyncio.run(llm.agenerate(x[0])), *others):
        for prompts in ([prompt], MESSAGES):
            with pytest.raises(TypeError, match=r"pass gpullm\.Chat\(messages\)"):
                call(prompts)
