import numpy as np
import pytest

from gpullm.sampling.candidates import top_indices
from tests.sampling.vocabulary import EOS, EOT, IDS, SIZE, start

pytestmark = pytest.mark.filterwarnings("error")

LARGE = 20_000


def left(logits, **options):
    padded = np.pad(np.array(logits, np.float32), (0, SIZE - len(logits)), constant_values=-np.inf)
    candidates = start(**options).candidates(padded)
    return candidates.tokens[candidates.logits > -np.inf].tolist()


@pytest.mark.parametrize("seed", range(6))
def test_the_top_indices_are_those_that_a_stable_sort_puts_first(seed):
    random = np.random.default_rng(seed)
    values = random.normal(0, 3, random.integers(9000, 20000)).round(seed % 3).astype(np.float32)
    values[random.random(len(values)) < (0.999 if seed % 2 else 0)] = -np.inf
    values[-1] = 20
    ranked = np.argsort(-values, kind="stable")
    for count in (1, 2, 40, 1024, 1025, len(values) - 1, len(values) + 1):
        assert np.array_equal(top_indices(values, count), np.sort(ranked[:count]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"samplers": "k", "top_k": 2}, [1, 2]),
        ({"samplers": "p", "top_p": 0.4}, [1, 2]),
        ({"samplers": "y", "typical_p": 0.4}, [1, 2]),
        ({"samplers": "m", "min_p": 1, "min_keep": 5}, [0, 1, 2, 3, 4]),
        ({"samplers": "x", "xtc_probability": 1}, [0, 4, 5]),
        ({"samplers": "x", "xtc_probability": 1, "xtc_threshold": 0}, [5]),
    ],
)
def test_of_equal_logits_the_lower_id_is_the_better(options, expected):
    assert left([-30, 0, 0, 0, 0, -30], **options) == expected


def test_typical_sampling_passes_over_banned_tokens():
    logits = np.log([0.4, 0.2, 0.2, 0.2])
    assert left(logits, samplers="y", typical_p=0.5) == [1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 0}, {"top_k": -1}, {"top_k": LARGE + 1}, {"top_k": 0, "typical_p": 0.9}, {"mirostat": 1}],
)
def test_nothing_sorts_the_vocabulary(options, monkeypatch):
    logits = -1.5 * np.log(np.random.default_rng(0).permutation(LARGE) + 1, dtype=np.float32)
    sampler, sizes = start(size=LARGE, **options), []

    def counted(sort):
        return lambda values: sizes.append(len(values)) or sort(values)

    for name in ("sort", "argsort"):
        monkeypatch.setattr(np, name, counted(getattr(np, name)))
    sampler.sample(logits)
    assert 0 < max(sizes) <= 1024


def test_infill_ends_when_unsure_but_never_with_a_banned_token():
    logits = np.full(SIZE, -np.inf)
    logits[[IDS[word] for word in "abcdxyz"]], logits[[EOS, EOT]] = 0, -20
    assert left(logits, samplers="i") == [EOT]
    assert left(logits, samplers="i", logit_bias={EOT: -np.inf}) == [EOS]
    assert left(logits, samplers="i", ignore_eos=True) == [IDS["a"]]
