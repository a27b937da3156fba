import dataclasses
import math
import pickle

import numpy as np
import pytest

from gpullm import SamplingParams


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_tokens": -1}, ValueError),
        ({"max_tokens": 1.5}, TypeError),
        ({"temperature": math.nan}, ValueError),
        ({"temperature": "hot"}, TypeError),
        ({"top_p": 1.5}, ValueError),
        ({"top_k": True}, TypeError),
        ({"stop": [""]}, ValueError),
        ({"stop": [1]}, TypeError),
        ({"ignore_eos": "no"}, TypeError),
        ({"repeat_penalty": 0}, ValueError),
        ({"repeat_last_n": -2}, ValueError),
        ({"frequency_penalty": 1e300}, ValueError),
        ({"dry_base": 0.5}, ValueError),
        ({"dry_sequence_breakers": [""]}, ValueError),
        ({"dry_sequence_breakers": ["\ud800"]}, ValueError),
        ({"dry_sequence_breakers": list(map(str, range(65)))}, ValueError),
        ({"mirostat": 3}, ValueError),
        ({"min_keep": -1}, ValueError),
        ({"logit_bias": [(1, 2.0)]}, TypeError),
        ({"logit_bias": {"1": 2.0}}, TypeError),
        ({"logit_bias": {1: None}}, TypeError),
        ({"logit_bias": {1: False}}, TypeError),
        ({"logit_bias": {-1: 2.0}}, ValueError),
        ({"logit_bias": {1: math.inf}}, ValueError),
        ({"logit_bias": {1: math.nan}}, ValueError),
        ({"samplers": ["top_q"]}, ValueError),
        ({"samplers": {"top_k"}}, TypeError),
        ({"logits_processor": 3}, TypeError),
        ({"json_schema": "{}"}, TypeError),
        ({"json_schema": int}, TypeError),
        ({"grammar": b"root"}, TypeError),
        ({"json_schema": {}, "regex": ""}, ValueError),
        ({"repeat_penalty": 1.1, "samplers": ["top_k"]}, ValueError),
        ({"dynatemp_range": 0.1, "samplers": []}, ValueError),
    ],
)
def test_a_bad_parameter_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        SamplingParams(**options)


def test_a_sampler_that_is_off_may_be_left_out_of_the_order():
    SamplingParams(samplers=[], top_k=0, top_p=1, temperature=1, repeat_penalty=1.1, repeat_last_n=0)


@pytest.mark.parametrize("given", [["Top-K", "nucleus", "typ", "temp"], "topk; top_p;typ-p;temperature", "kpyt"])
def test_samplers_have_the_spellings_of_llama_cpp(given):
    assert SamplingParams(samplers=given).samplers == ("top_k", "top_p", "typ_p", "temperature")


def test_params_are_a_value_that_later_changes_do_not_reach():
    bias, schema, breakers = {np.int64(3): np.float32(-np.inf)}, {"required": ["a"]}, ["\n"]
    params = SamplingParams(logit_bias=bias, json_schema=schema, dry_sequence_breakers=breakers)
    for container in (bias, schema["required"], breakers):
        container.clear()
    same = SamplingParams(logit_bias={3: -math.inf}, json_schema={"required": ["a"]}, dry_sequence_breakers="\n")
    assert len({params, same, pickle.loads(pickle.dumps(params)), dataclasses.replace(params)}) == 1
    with pytest.raises(TypeError):
        params.logit_bias[4] = 1.0


def test_a_schema_may_be_a_class_that_gives_one():
    model = type("Model", (), {"model_json_schema": classmethod(lambda cls: {})})
    assert SamplingParams(json_schema=model).json_schema is model
