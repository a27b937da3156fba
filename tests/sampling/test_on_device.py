"""The kernel picks what the host's samplers pick, which are held to llama.cpp's."""

import numpy as np
import pytest

from bench.synthetic import Shape, write_model
from gpullm import LLM, SamplingParams, Tokenizer
from gpullm.backends import open_backend
from gpullm.engine.readout import Readout
from gpullm.engine.work import Work
from gpullm.files import Metadata
from gpullm.graph import placeholder
from gpullm.memory import Tail
from gpullm.runtime import Placement, Program
from gpullm.sampling import Samplers

pytestmark = pytest.mark.cuda


def samplers_for(width):
    metadata = Metadata({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [f"t{at}" for at in range(width)]})
    return Samplers(metadata, Tokenizer(metadata))


def picks(device, logits, samplers):
    rows = placeholder("F32", logits.shape)
    readout = Readout(rows, [], alternatives=None)
    works = [Work(Tail(None, 1, 1), chains=[sampler.device_sampling()]) for sampler in samplers]
    program = Program(readout.outputs, Placement(open_backend(device)))
    after, picked = program.run({rows: logits} | readout.inputs(works))
    assert np.array_equal(after, logits, equal_nan=True)
    return picked.tolist()


def random_params(random, width):
    def one_of(*values):
        return values[random.integers(len(values))]

    return SamplingParams(
        seed=int(random.integers(1 << 30)),
        temperature=one_of(0, 1e-30, 0.3, 0.8, 1, 1, 5, 1e300),
        top_k=one_of(-1, 0, 1, 2, 40, 40, 100, 1500, width - 1, width + 1),
        top_p=one_of(0, 0.31, 0.951, 1, 1),
        min_p=one_of(0, 0, 0.05, 0.5, 1),
        ignore_eos=one_of(False, True),
        repeat_penalty=one_of(1, 1.3),
        frequency_penalty=one_of(0, 0.4),
        logit_bias={int(token): one_of(-np.inf, 4.0) for token in random.integers(3, width, one_of(0, 2, 150) % width)},
    )


@pytest.mark.parametrize(("width", "count"), [(5, 60), (333, 150), (5000, 24)])
def test_random_settings_pick_what_the_host_picks(width, count):
    """Every third row is rounded, so that many of its logits are equal."""
    random, samplers = np.random.default_rng(width), samplers_for(width)
    logits = random.normal(0, 3, (count, width)).astype(np.float32)
    logits[::3] = logits[::3].round()
    started = [
        samplers.start(random_params(random, width), np.argsort(-row)[random.integers(0, 5, 9)].tolist())
        for row in logits
    ]
    expected = [[sampler.sample(row.copy()), 1] for sampler, row in zip(started, logits, strict=True)]
    assert picks("reference", logits, started) == expected
    assert picks("cpu", logits, started) == expected
    assert picks("cuda", logits, started) == expected


@pytest.mark.parametrize("device", ["reference", "cpu", "cuda"])
def test_a_row_without_a_finite_best_fails_alone(device):
    logits = np.zeros((5, 200), np.float32)
    logits[0, 150], logits[1, 7], logits[2], logits[3, :199], logits[4, 9] = np.nan, np.inf, -np.inf, -np.inf, 50
    started = [samplers_for(200).start(SamplingParams(), [])] * 5
    assert picks(device, logits, started) == [[0, 0], [0, 0], [0, 0], [199, 1], [9, 1]]


def test_the_common_chain_leaves_the_logits_on_the_device(tmp_path, monkeypatch):
    path = write_model(
        tmp_path / "model.gguf", Shape(1, 64, 96, heads=2, kv_heads=1, vocabulary=300, context=16), "F32"
    )
    params, sizes = SamplingParams(max_tokens=6, seed=3, repeat_penalty=1.5, ignore_eos=True), []
    with LLM(path, device="cpu") as on_cpu, LLM(path, device="cuda") as llm:
        device = llm._engine.devices.chosen[0].device
        download = device.download
        monkeypatch.setattr(device, "download", lambda buffer: sizes.append(len(buffer)) or download(buffer))
        assert llm.generate([1, 5], params).tokens == on_cpu.generate([1, 5], params).tokens
    assert sum(sizes) == 6 * 8
