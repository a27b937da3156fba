"""The stored figures are from `python -m bench.perplexity`, with llama.cpp's build 9222, on these models and text."""

import codecs
import json
import this
from dataclasses import replace

import pytest

from tests.cli.conftest import SHAPE
from tests.engine import small
from tests.models import tiny
from tests.models.tiny import write_model

TEXT = codecs.decode(this.s, "rot13") + " </s>"  # the Zen of Python, and what must stay text


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("perplexity")
    return [write_model(folder / f"{seed}.gguf", replace(SHAPE, context=512), "F32", seed=seed) for seed in (0, 1)]


@pytest.fixture
def measure(command_line):
    def run(*flags):
        status, output, errors = command_line("perplexity", "-dev", "cpu", "-p", TEXT, "-o", "json", *flags)
        assert status == 0, errors
        return json.loads(output)

    return run


def test_the_perplexity_is_llama_cpp_s(measure, models):
    figures = measure(models[0], "-c", 64)
    assert [figures["perplexity"], figures["perplexity_error"]] == pytest.approx([1576.75, 63.6801], rel=1e-4)


def test_the_divergence_is_llama_cpp_s(measure, models):
    """A chunk's second half takes two steps."""
    figures = measure(models[0], "--kl-divergence-base", models[1], "-c", 320, "--chunks", 2)
    stored = {
        "perplexity": 1595.52,
        "base_perplexity": 1324.33,
        "kl_divergence": 1.11826,
        "kl_divergence_median": 1.08763,
        "kl_divergence_99": 1.35589,
        "kl_divergence_maximum": 1.36596,
    }
    assert {name: figures[name] for name in stored} == pytest.approx(stored, rel=1e-4)
    assert figures["perplexity_ratio"] == pytest.approx(figures["perplexity"] / figures["base_perplexity"])
    assert figures["scored_tokens"] == 2 * 159


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_model_s_is_llama_cpp_s(measure):
    figures = measure("HuggingFaceTB/SmolLM2-135M-Instruct:F16", "-c", 64)
    assert figures["perplexity"] == pytest.approx(8.6821, rel=1e-3)


def test_only_the_model_gets_the_adapters(measure, models, tmp_path):
    plain = models[0], "-c", 64, "--chunks", 1
    base, vector = ("--kl-divergence-base", models[0]), small.write_control_vector(tmp_path / "vector.gguf", SHAPE)
    same, changed = measure(*plain, *base), measure(*plain, *base, "--control-vector", vector)
    assert (same["kl_divergence"], same["same_best_token"], same["probability_change_rms"]) == (0, 1, 0)
    assert changed["base_perplexity"] == same["perplexity"] != changed["perplexity"]
    assert measure(*plain, "--control-vector", vector)["perplexity"] == pytest.approx(changed["perplexity"], rel=1e-4)


def test_only_the_result_goes_to_standard_output(command_line, models):
    flags = models[0], "-dev", "cpu", "-c", 64, "--chunks", 3, "--kl-divergence-base", models[1]
    _, output, errors = command_line("perplexity", *flags, stdin=TEXT.encode())
    assert output.startswith("Perplexity  ")
    assert output.endswith("  93 tokens, in 3 chunks of 64\n")
    assert "after 2 of 3 chunks" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{model} -p abc", "the text has 7 tokens, and one chunk takes 512"),
        ("{model} -p abc -c 4", "at least 8"),
        ("{model} -p abcdefgh -c 8 --kl-divergence-base {llama}", "different vocabularies"),
        ("{t5} -p abcdefgh -c 8", "has no perplexity"),
    ],
)
def test_a_mistake_is_one_clear_line(refusal, models, arguments, message):
    words = arguments.format(model=models[0], llama=tiny.path("llama"), t5=tiny.path("t5")).split()
    assert message in refusal("perplexity", "-dev", "cpu", *words)
