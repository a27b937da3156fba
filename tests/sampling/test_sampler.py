import numpy as np
import pytest

from gpullm import ModelError
from tests.sampling.vocabulary import EOS, EOT, IDS, SIZE, start

pytestmark = pytest.mark.filterwarnings("error")

OFF = {"top_k": 0, "top_p": 1, "min_p": 0}


class Only:
    def __init__(self, *tokens):
        self.tokens, self.accepted = tokens, []

    def allowed(self):
        return np.isin(np.arange(SIZE), self.tokens)

    def accept(self, token):
        self.accepted.append(token)


def logits_of(probabilities):
    logits = np.full(SIZE, -np.inf, np.float32)
    logits[: len(probabilities)] = np.log(probabilities)
    return logits


def run(sampler, rows):
    tokens = []
    for logits in rows:
        tokens.append(sampler.sample(logits.copy()))
        sampler.accept(tokens[-1])
    return tokens


def draws(probabilities, count=50, **options):
    return run(start(**options), [logits_of(probabilities)] * count)


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_draws_follow_the_tempered_distribution(temperature):
    probabilities = np.array([0.1, 0.6, 0.3])
    expected = probabilities ** (1 / temperature) / (probabilities ** (1 / temperature)).sum()
    shares = np.bincount(draws(probabilities, 4000, temperature=temperature, **OFF)) / 4000
    assert np.abs(shares - expected).max() < 0.03  # four standard deviations


def test_the_coin_of_xtc_has_its_probability_and_is_not_the_draw():
    shares = np.bincount(draws([0.6, 0.4], 1000, samplers="x", xtc_probability=0.5)) / 1000
    assert abs(shares[0] - 0.3) < 0.06  # four standard deviations


@pytest.mark.parametrize("top_k", [0, -1, 9999])
def test_top_k_can_be_off(top_k):
    assert set(draws([0.3, 0.4, 0.3], **OFF | {"top_k": top_k})) == {0, 1, 2}
    assert start(top_k=top_k).device_sampling().top_k == 0


@pytest.mark.parametrize(
    "options",
    [
        *({"top_p": 0}, {"min_p": 1}, {"top_k": 1}, {"temperature": 0}, {"temperature": -1}, {"temperature": 1e-300}),
        {"temperature": 0, "dynatemp_range": 1, "xtc_probability": 1, "typical_p": 0.1, "mirostat": 2},
        {"metadata": {"general.sampling.top_k": 1}},
    ],
)
def test_the_narrowest_settings_leave_the_best_token(options):
    assert set(draws([0.3, 0.4, 0.3], **options)) == {1}


@pytest.mark.parametrize("route", [{}, {"temperature": 0}, {"mirostat": 1}, {"mirostat": 2}, {"samplers": "tked"}])
def test_a_penalty_changes_the_output_on_every_route(route):
    plain = draws([0.9, 0.06, 0.04], 20, **route)
    for penalty in ("repeat_penalty", "frequency_penalty", "presence_penalty", "dry_multiplier"):
        assert draws([0.9, 0.06, 0.04], 20, **route, **{penalty: 40}) != plain, penalty


def test_a_draw_depends_on_the_seed_and_its_number_alone():
    expected = draws([0.5, 0.5], seed=7)
    assert expected != draws([0.5, 0.5], seed=8)
    assert draws([0.5, 0.5], seed=None) != draws([0.5, 0.5], seed=None)
    assert expected == draws([0.5, 0.5], seed=7, history=[5] * 9, xtc_probability=0.5, min_keep=SIZE)
    sampler = start(seed=7)
    for token in expected[:20]:
        sampler.accept(token)
    assert len({sampler.sample(logits_of([0.5, 0.5])) for _ in range(20)}) == 1
    assert run(sampler, [logits_of([0.5, 0.5])] * 30) == expected[20:]


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_learns_only_from_a_sample_that_is_accepted(version):
    logits = -1.2 * np.log(np.arange(1, SIZE + 1, dtype=np.float32))
    sampler = start(mirostat=version, mirostat_tau=2, mirostat_eta=1, temperature=1)
    first = len(sampler.candidates(logits).tokens)
    sampler.accept(SIZE - 1)
    sampler.accept(0)
    assert len(sampler.candidates(logits).tokens) == len(sampler.candidates(logits).tokens) == first
    sampler.accept(0)
    assert len(sampler.candidates(logits).tokens) > first


def test_ignore_eos_bans_every_end_token():
    logits = np.zeros(SIZE, np.float32)
    logits[[EOS, EOT, 7]] = 90, 90, 50
    assert start(ignore_eos=True, logit_bias={EOS: 100}).sample(logits) == 7


def test_a_constraint_precedes_the_filters_and_never_sees_the_prompt():
    constraint = Only(1, 2)
    sampler = start([1], constraint, top_k=1, presence_penalty=0.5)
    assert run(sampler, [logits_of([0.9, 0.05, 0.04])] * 2) == constraint.accepted == [2, 1]


def test_a_processor_gets_the_tokens_so_far_and_the_biased_logits():
    seen, kept = [], np.zeros(SIZE)

    def processor(tokens, logits):
        assert (tokens.dtype, logits.dtype, logits[0], tokens.flags.writeable) == (np.int32, np.float32, 3, False)
        seen.append(tokens)
        kept[len(tokens) + 10] = len(tokens)
        return kept

    sampler = start([8], logits_processor=processor, logit_bias={0: 3}, temperature=0, presence_penalty=1)
    assert run(sampler, [logits_of([1])] * 4) == [11, 12, 13, 14]
    assert [tokens.tolist() for tokens in seen] == [[8], [8, 11], [8, 11, 12], [8, 11, 12, 13]]
    assert kept.min() == 0


def test_a_processor_can_force_a_token_but_not_lift_a_ban():
    def force(tokens, logits):
        logits[:4] = np.inf
        return logits

    options = {"logit_bias": {1: -np.inf}, "ignore_eos": True, "repeat_penalty": 0.5, "history": [3]}
    assert set(draws([0.2] * 5, constraint=Only(1, EOS, 3, 4), logits_processor=force, **options)) == {3}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("probabilities", "options", "error", "message"),
    [
        ([0.5, np.nan], {}, ModelError, "best logit is nan"),
        ([0.5, np.nan], {"constraint": Only(0), "logit_bias": {1: -np.inf}}, ModelError, "best logit is nan"),
        ([0.5, np.inf], {}, ModelError, "best logit is inf"),
        ([], {}, ModelError, "best logit is -inf"),
        ([1], {"logit_bias": {0: -np.inf}}, ValueError, "bans every one"),
        ([1], {"constraint": Only()}, ValueError, "allows none"),
        ([0.3] * 3, {"constraint": Only(EOS), "ignore_eos": True}, ValueError, "ignore_eos bans"),
        ([1], {"logits_processor": lambda _, logits: logits + np.nan}, ValueError, "logits_processor is nan"),
        ([1], {"logits_processor": lambda *_: np.full(SIZE, -3e38)}, ValueError, "logits_processor is -inf"),
        ([1], {"logits_processor": lambda _, logits: logits[None]}, ValueError, "must return the shape"),
        ([1], {"logits_processor": lambda *_: None}, TypeError, "not NoneType"),
    ],
)
def test_nothing_to_sample_is_an_error_that_names_the_cause(temperature, probabilities, options, error, message):
    with pytest.raises(error, match=message):
        draws(probabilities, 1, temperature=temperature, **options)


@pytest.mark.parametrize("bias", [{SIZE: 1}, dict.fromkeys(range(SIZE), -np.inf)])
def test_a_bias_that_cannot_work_is_refused_at_the_start(bias):
    with pytest.raises(ValueError, match="logit_bias"):
        start(logit_bias=bias)


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_samples_an_allowed_token(seed):
    random = np.random.default_rng(seed)
    choices = {
        **{"temperature": [0, 1e-300, 0.7, 1e300], "top_k": [0, 1, 5], "top_p": [0, 0.9, 1], "min_p": [0, 1e-300, 1]},
        **{"typical_p": [0, 0.9, 1], "top_n_sigma": [0, 1e-9, 1e308], "min_keep": [0, 3, 10**30]},
        **{
            "xtc_probability": [0, 1],
            "xtc_threshold": [0, 0.1],
            "dynatemp_range": [0, 9],
            "dynatemp_exponent": [0, 99],
        },
        **{"repeat_penalty": [1e-6, 1, 1e6], "frequency_penalty": [-1e6, 0, 1e6], "repeat_last_n": [-1, 2, 10**30]},
        **{"dry_multiplier": [0, 1e300], "dry_base": [1, 1e300], "dry_allowed_length": [0, 2]},
        **{"mirostat": [0, 0, 1, 2], "mirostat_tau": [0, 1e6], "mirostat_eta": [0, 1e6]},
    }
    for _ in range(50):
        options = {key: values[random.integers(len(values))] for key, values in choices.items()}
        allowed = random.choice([EOS, *range(IDS["a"], SIZE)], random.choice([1, 2, 30])).tolist()
        sampler = start(allowed * 3, Only(*allowed), samplers="".join(random.permutation([*"edskypmxti"])), **options)
        rows = random.normal(0, random.choice([0, 1, 300]), (4, SIZE)).astype(np.float32)
        assert set(run(sampler, rows)) <= set(allowed), options


def evaluate(chain, logits):
    logits = logits.copy()
    for token, (bias, repeat, subtracted) in zip(chain.tokens, chain.adjustments, strict=True):
        value = logits[token] + bias
        logits[token] = (value / repeat if value > 0 else value * repeat) - subtracted
    ranked = np.argsort(-logits, kind="stable")[: chain.top_k or None]
    if chain.temperature <= 0:
        return ranked[0]
    weights = np.exp(logits.astype(np.float64) - logits.max())
    if chain.top_p < 1:
        ranked = ranked[: np.argmax(weights[ranked].cumsum() >= chain.top_p * weights[ranked].sum()) + 1]
    survivors = np.sort(ranked[weights[ranked] >= chain.min_p])
    sums = (weights[survivors] ** (1 / chain.temperature)).cumsum()
    return survivors[np.argmax(sums > chain.draw * sums[-1])]


@pytest.mark.parametrize("seed", range(30))
def test_the_common_chain_gives_what_sample_gives_however_far_ahead(seed):
    random = np.random.default_rng(seed)
    choices = {
        **{"temperature": [0, 0.6, 1, 1.5], "top_k": [0, 3, 40], "top_p": [0.63, 0.97, 1], "min_p": [0, 0.05]},
        **{"repeat_penalty": [1, 1.4], "frequency_penalty": [0, 0.3], "presence_penalty": [0, -0.4]},
        **{"repeat_last_n": [-1, 1, 3, 64], "ignore_eos": [False, True], "logit_bias": [None, {1: 1.5, 4: -np.inf}]},
    }
    options = {key: values[random.integers(len(values))] for key, values in choices.items()}
    prompt, rows = random.integers(0, 9, seed % 7), random.normal(0, 1.5, (24, SIZE)).round().astype(np.float32)
    rows[:, 12:] -= 7
    expected, sampler = run(start(prompt, seed=seed, **options), rows), start(prompt, seed=seed, **options)
    for done, token in enumerate(expected):
        for position in range(done, min(done + 5, len(rows))):
            chain = sampler.device_sampling(expected[done:position])
            assert (chain.tokens.dtype, chain.adjustments.dtype) == (np.int32, np.float32)
            assert len(set(chain.tokens)) == len(chain.tokens) and float(np.float32(chain.draw)) == chain.draw < 1
            assert evaluate(chain, rows[position]) == expected[position]
        sampler.accept(token)


@pytest.mark.parametrize(
    "options",
    [
        *({"logits_processor": max}, {"dry_multiplier": 1}, {"mirostat": 2}, {"min_keep": 2}),
        *({"typical_p": 0.5}, {"top_n_sigma": 1}, {"xtc_probability": 0.1}, {"dynatemp_range": 0.1}),
        *({"samplers": order, "repeat_penalty": 1.1} for order in ("ke", "etk", "emp", "ei", "ee")),
    ],
)
def test_other_chains_are_not_common(options):
    assert not start(**options).runs_on_device()


def test_a_sampler_that_does_nothing_leaves_the_chain_common():
    assert start(samplers="xpkdte", top_p=1, min_keep=1).device_sampling()[:4] == (40, 1, 0, 0.8)
    assert start(temperature=0, typical_p=0.5, mirostat=1).device_sampling()[:4] == (0, 1, 0, 0)
