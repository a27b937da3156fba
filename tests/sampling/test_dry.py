import numpy as np
import pytest

from gpullm.sampling.dry import suffix_match_lengths
from tests.sampling.vocabulary import IDS, SIZE, start


def adjusted(sampler):
    return sampler.candidates(np.zeros(SIZE, np.float32)).logits


@pytest.mark.parametrize("seed", range(4))
def test_suffix_match_lengths_are_those_of_a_plain_comparison(seed):
    random = np.random.default_rng(seed)
    for count in (0, 1, 2, 3, 16, 17, 70):
        tokens = np.resize(random.integers(0, 2, random.integers(1, 4**seed + 1)), count).tolist()
        expected = [max(n for n in range(i + 1) if tokens[i - n : i] == tokens[count - n :]) for i in range(count)]
        assert suffix_match_lengths(np.array(tokens, np.int32)).tolist() == expected


@pytest.mark.parametrize("span", [-1, 1, 3, 12])
def test_tokens_count_alike_in_the_prompt_and_after_it(span):
    text = np.random.default_rng(0).choice([IDS[word] for word in "dxdxdx:"], 60).tolist()
    options = {"samplers": "ed", "frequency_penalty": 0.5, "repeat_last_n": span, "dry_penalty_last_n": span}
    options |= {"dry_multiplier": 1, "dry_allowed_length": 1, "dry_sequence_breakers": [":", "dxxd"]}
    sampler = start(**options)
    for count, token in enumerate(text):
        assert np.array_equal(adjusted(sampler), adjusted(start(text[:count], **options)))
        sampler.accept(token)


@pytest.mark.filterwarnings("error")
def test_a_long_run_of_one_token_is_penalised_but_never_banned():
    options = {"samplers": "ed", "repeat_last_n": -1, "dry_penalty_last_n": -1, "frequency_penalty": 1}
    token = IDS["a"]
    sampler = start([token] * 30_000, dry_multiplier=1, dry_base=1.0001, **options)
    sampler.accept(token)
    assert adjusted(sampler)[token] == pytest.approx(-30_001 - 1.0001**29_998)
    assert -np.inf < adjusted(start([token] * 2000, dry_multiplier=5, **options))[token] < -1e29
