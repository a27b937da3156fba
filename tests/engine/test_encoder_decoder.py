"""A sequence of T5 is the encoder's input, the start token, and what the decoder has said."""

import numpy as np
import pytest

from gpullm import ContextOverflowError, SamplingParams, UnsupportedError
from gpullm.graph import constant
from gpullm.graph.ops.recurrence import ssm_conv
from gpullm.models.architectures.t5 import T5
from gpullm.models.layers import Layer
from tests.comparing import relative_error
from tests.engine.small import IDS, assert_nothing_is_held, greedy, tokens_run, watched
from tests.models import tiny


@pytest.fixture
def llm(load):
    return load(tiny.path("t5"))


@pytest.fixture
def cold(load):
    """The reference's logits after the start, and after each token that is said."""
    reference = load(tiny.path("t5"), device="reference")

    def logits(source, said):
        with reference.sequence() as sequence:
            return np.concatenate([sequence.append(source), sequence.append(said, all_logits=True)])

    return logits


def cached_tokens(llm, prompts, count, cold, tolerance=1e-4):
    completions, logits = watched(llm, prompts, greedy(count))
    for prompt, completion, actual in zip(prompts, completions, logits, strict=True):
        assert relative_error(actual[:, 3:], cold(prompt, completion.tokens[:-1])[:, 3:]) < tolerance
        assert completion.usage.prompt_tokens == len(prompt)
    assert_nothing_is_held(llm)
    return [completion.usage.cached_tokens for completion in completions]


def test_an_input_is_reused_whole_or_not_at_all(load, device, cold, tolerance):
    llm = load(tiny.path("t5"), device=device, context_length=32)
    assert cached_tokens(llm, [IDS[:9], IDS[30:33]], 2, cold, tolerance) == [0, 0]
    assert cached_tokens(llm, [IDS[:8], IDS[:9], IDS[:10]], 2, cold, tolerance) == [0, 9, 0]


def test_after_preemption(load, cold):
    llm = load(tiny.path("t5"), context_length=32, cache_tokens=48)
    cached_tokens(llm, [IDS[:20], IDS[50:70], IDS[100:105]], 10, cold)
    assert llm._engine.scheduler.preemptions


def test_an_input_longer_than_a_step_is_still_one(llm, cold, monkeypatch):
    counts = tokens_run(llm, monkeypatch)
    cached_tokens(llm, [IDS[:5], IDS[:520]], 2, cold)
    assert 520 in counts


def test_a_sequence_forks_goes_back_and_is_saved(load, device, cold, tolerance, tmp_path):
    sequence, expected = load(tiny.path("t5"), device=device, context_length=32).sequence(), cold(IDS[:9], IDS[20:23])
    sequence.append(IDS[:9]), sequence.append([IDS[20], 5, 6]), sequence.remove(11)
    assert sequence.tokens == [*IDS[:9], 0, IDS[20]]
    sequence.save(tmp_path / "state")
    for copy in (sequence.fork(), load(tiny.path("t5")).sequence(state=tmp_path / "state")):
        assert relative_error(copy.append(IDS[21:23], all_logits=True), expected[2:]) < tolerance
    sequence.remove(0)
    assert relative_error(sequence.append(IDS[:9]), expected[:1]) < tolerance


def test_penalties_and_lookups_and_a_sequence_all_say_the_same(llm, load):
    params = greedy(20, logit_bias=dict.fromkeys(range(260, 263), 30.0), frequency_penalty=0.5, repeat_last_n=-1)
    prompt, sequence = [260] * 20 + [261, 262, 260, 261], llm.sequence()
    expected, drafted = llm.generate(prompt, params), load(tiny.path("t5"), draft="lookup").generate(prompt, params)
    assert 260 in expected.tokens[:10]  # which the input's twenty would have banished
    assert drafted.tokens == expected.tokens and drafted.usage.accepted_tokens
    sequence.append(prompt)
    assert sequence.generate([], params).tokens == expected.tokens


def test_what_it_cannot_do_is_named(llm, load):
    empty, sequence = llm.sequence(), llm.sequence()
    sequence.append(IDS[:9]), sequence.append(IDS[20:24])
    for attempt, message in [
        (lambda: llm.score(IDS[:5]), "does not predict its input"),
        (lambda: llm.generate([5], SamplingParams(context_shift=True)), "it is an encoder-decoder"),
        (lambda: empty.append([5, 6], all_logits=True), "must be a plain append"),
        (lambda: empty.hidden_states([5], layers=[0]), "must be a plain append"),
        (lambda: sequence.remove(9), "first 10 tokens are the encoder's input and the decoder's start"),
        (lambda: sequence.remove(11, 12), "it is an encoder-decoder"),
        (lambda: load(tiny.path("t5"), draft=tiny.path("llama")), "t5 has an encoder"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            attempt()
    with pytest.raises(ContextOverflowError, match="1025 tokens do not fit in the context of 1024"):
        empty.append(IDS[:1024])
    assert (len(empty), len(sequence)) == (0, 14)


def test_cross_attention_mixes_with_windows_and_a_recurrent_state(load, monkeypatch, tmp_path):
    """No published model does that, so this one is T5 with other layers of self-attention in its decoder."""

    def block(self, x, layer, bias=None):
        if layer.index:
            x = self.attention(x, layer, None)
        else:
            taps = constant(np.linspace(-1, 1, 3 * x.width, dtype=np.float32).reshape(3, -1), layer=0)
            x = self.attention(x + ssm_conv(x, taps, layer.state("convolution", 2, x.width)), layer, bias)
        q = layer.project(layer.rms_norm(x, "cross_attn_norm"), "cross_attn_q", layer.heads)
        return self.feed_forward(x + layer.linear(layer.attend_cross(q), "cross_attn_o"), layer)

    def load_mixed(window, **options):
        monkeypatch.setattr(Layer, "window", property(lambda x: window if x.prefix == "dec.blk.1." else None))
        return load(tiny.path("t5"), **options)

    monkeypatch.setattr(T5, "block", block)
    prompts = [IDS[:9], IDS[20:23], IDS[:9], IDS[40:60]]
    unwindowed = watched(load_mixed(None), prompts[:1], greedy(12))[1][0]
    roomy = load_mixed(4)
    expected = [watched(roomy, [prompt], greedy(12, cache_prompt=False))[1][0] for prompt in prompts]
    assert np.array_equal(expected[0][:4], unwindowed[:4]) and not np.array_equal(expected[0][4], unwindowed[4])
    tight = load_mixed(4, context_length=40, cache_tokens=48)
    completions, actual = watched(tight, prompts, greedy(12))
    assert all(map(np.array_equal, actual, expected)) and tight.activity.preemptions
    assert tight.generate(prompts[-1], greedy(1)).usage.cached_tokens >= len(prompts[-1])

    (sequence := roomy.sequence()).append(prompts[0])
    sequence.append(completions[0].tokens[:7])
    sequence.save(tmp_path / "state")
    restored = tight.sequence(state=tmp_path / "state")
    assert np.array_equal(restored.append(completions[0].tokens[7:8])[0, 3:], expected[0][8, 3:])
    restored.remove(len(prompts[0]) + 2)
    assert np.array_equal(restored.append(completions[0].tokens[1:2])[0, 3:], expected[0][2, 3:])
