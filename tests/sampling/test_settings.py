import numpy as np
import pytest

from gpullm import ModelError, SamplingParams
from gpullm.files import Metadata
from gpullm.sampling.settings import Settings, file_settings, request_settings
from tests.sampling.vocabulary import SIZE, start


def of_file(**values):
    return file_settings(Metadata({f"general.sampling.{key}": value for key, value in values.items()}))


def test_every_key_that_llama_cpp_reads_is_a_default():
    shared = {"top_k": 3, "top_p": 0.5, "min_p": 0.2, "xtc_probability": 0.3, "xtc_threshold": 0.4}
    shared |= {"mirostat": 2, "mirostat_tau": 4.0, "mirostat_eta": 0.25}
    renamed = {"temperature": 0.6, "repeat_last_n": -1, "repeat_penalty": 1.2, "samplers": ("temperature", "top_k")}
    assert of_file(**shared, temp=0.6, penalty_last_n=-1, penalty_repeat=1.2, sequence="temp;top-k") == Settings(
        **vars(of_file()) | shared | renamed
    )


@pytest.mark.parametrize(("key", "value"), [("top_k", 1.5), ("temp", "hot"), ("mirostat", 3), ("sequence", 1)])
def test_a_bad_default_is_named(key, value):
    with pytest.raises(ModelError, match=f"general.sampling.{key}"):
        of_file(**{key: value})


def test_a_sampler_of_the_file_that_is_unknown_is_skipped_with_a_warning(caplog):
    assert of_file(sequence="adaptive_p;min_p").samplers == ("min_p",)
    assert "adaptive_p" in caplog.text


@pytest.mark.parametrize(
    ("file", "options", "running"),
    [
        ({}, {}, "top_k top_p min_p temperature"),
        ({"top_k": 0}, {"min_p": 0}, "top_p temperature"),
        ({"sequence": "top_k;temp"}, {"min_p": 0.1, "repeat_penalty": 1.1}, "penalties top_k min_p temperature"),
        ({"penalty_last_n": 0}, {"repeat_penalty": 1.1, "samplers": "e"}, "penalties"),
        ({"penalty_last_n": 0, "penalty_repeat": 1.1}, {"samplers": "e"}, ""),
        ({"xtc_threshold": 1.0}, {"xtc_probability": 0.5, "samplers": "x"}, "xtc"),
        ({"temp": 0.0}, {"samplers": "k"}, "top_k"),
        ({}, {"temperature": 0, "dry_multiplier": 1, "xtc_probability": 1, "mirostat": 2}, "dry"),
        ({}, {"mirostat": 2, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1}, "penalties temperature"),
        ({}, {"mirostat": 1, "samplers": "kt"}, "top_k temperature"),
        ({"mirostat": 2}, {"top_k": 3}, "top_k temperature"),
    ],
)
def test_which_samplers_run(file, options, running):
    assert request_settings(SamplingParams(**options), of_file(**file)).samplers == tuple(running.split())


def test_filters_that_mirostat_replaces_are_warned_of(caplog):
    start(mirostat=2, top_k=0)
    assert not caplog.records
    start(mirostat=2, top_k=40, top_p=0.9)
    assert "top_k and top_p" in caplog.text


def test_the_tokens_that_a_file_suppresses_are_banned():
    sampler = start(metadata={"tokenizer.ggml.suppress_tokens": np.array([0, 1, SIZE])}, temperature=0)
    assert sampler.sample(-np.arange(SIZE, dtype=np.float32)) == 2
    with pytest.raises(ModelError, match="suppress_tokens"):
        start(metadata={"tokenizer.ggml.suppress_tokens": ("a",)})
