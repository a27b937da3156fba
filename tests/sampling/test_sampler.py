import numpy as np
import pytest
import torch
import transformers

from gpullm import ModelError, SamplingParams
from gpullm.files import Metadata
from gpullm.sampling import Sampler
from gpullm.sampling.filters import Candidates, MinP, TopK, TopP

OFF = {"top_k": 0, "top_p": 1, "min_p": 0}


def draws(probabilities, count=50, metadata=None, end_tokens=(), **options):
    sampler = Sampler(SamplingParams(**{"seed": 0, **options}), Metadata(metadata or {}), end_tokens)
    return [sampler.sample(np.log(np.array(probabilities, np.float32))) for _ in range(count)]


@pytest.mark.parametrize("seed", range(30))
def test_each_filter_keeps_what_transformers_keeps(seed):
    random = np.random.default_rng(seed)
    logits = random.normal(0, random.uniform(0.5, 5), 3000).astype(np.float32)
    count, mass, ratio = int(random.integers(1, 200)), random.uniform(0.05, 0.99), random.uniform(0.001, 0.5)
    for ours, theirs in (
        (TopK(count), transformers.TopKLogitsWarper(count)),
        (TopP(mass), transformers.TopPLogitsWarper(mass)),
        (MinP(ratio), transformers.MinPLogitsWarper(ratio)),
    ):
        expected = theirs(None, torch.from_numpy(logits).double()[None])[0].isfinite().nonzero().flatten().tolist()
        assert sorted(ours(Candidates(np.arange(3000), logits)).tokens) == expected


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_draws_follow_the_tempered_distribution(temperature):
    probabilities = np.array([0.1, 0.6, 0.3])
    expected = probabilities ** (1 / temperature) / (probabilities ** (1 / temperature)).sum()
    shares = np.bincount(draws(probabilities, 4000, temperature=temperature, **OFF)) / 4000
    assert np.abs(shares - expected).max() < 0.03  # four standard deviations


def test_filters_come_before_the_temperature_as_in_llama_cpp():
    assert set(draws([0.1, 0.6, 0.3], temperature=100, top_p=0.8)) == {1, 2}


@pytest.mark.parametrize("top_k", [0, -1, 99])
def test_top_k_can_be_off(top_k):
    assert set(draws([0.3, 0.4, 0.3], **OFF | {"top_k": top_k})) == {0, 1, 2}


@pytest.mark.parametrize(
    "options",
    [{"top_p": 0}, {"min_p": 1}, {"top_k": 1}, {"temperature": 0}, {"temperature": -1}, {"temperature": 1e-300}],
)
def test_the_narrowest_settings_leave_the_best_token(options):
    assert set(draws([0.3, 0.4, 0.3], **options)) == {1}


def test_an_unset_sampler_takes_the_value_of_the_file():
    metadata = {"general.sampling.top_k": 1}
    assert set(draws([0.3, 0.4, 0.3], metadata=metadata)) == {1}
    assert set(draws([0.3, 0.4, 0.3], metadata=metadata, top_k=3)) == {0, 1, 2}


def test_a_seed_fixes_the_stream():
    assert draws([0.5, 0.5], seed=7) == draws([0.5, 0.5], seed=7) != draws([0.5, 0.5], seed=8)


def test_ignore_eos_bans_every_end_token():
    assert set(draws([0.5, 0.49, 0.01], end_tokens={0, 1}, ignore_eos=True, **OFF)) == {2}


def test_nothing_to_pick_is_an_error():
    with pytest.raises(ModelError, match="best logit is nan"):
        draws([0.5, np.nan])
    with pytest.raises(ModelError, match="best logit is -inf"):
        draws([0.5, 0.5], end_tokens={0, 1}, ignore_eos=True)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_tokens": -1}, ValueError),
        ({"max_tokens": 1.5}, TypeError),
        ({"temperature": float("nan")}, ValueError),
        ({"temperature": "hot"}, TypeError),
        ({"top_p": 1.5}, ValueError),
        ({"top_k": True}, TypeError),
        ({"stop": [""]}, ValueError),
        ({"stop": [1]}, TypeError),
        ({"ignore_eos": "no"}, TypeError),
    ],
)
def test_a_bad_parameter_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        SamplingParams(**options)
