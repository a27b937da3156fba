"""Forks and edits of sequences, and the two ways to extend a context that are made of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gpullm import ContextOverflowError, SamplingParams
from tests.checkpoints import save_checkpoint
from tests.comparing import relative_error
from tests.engine import llama_cpp_logits as stored
from tests.engine.small import TOKENS, assert_nothing_is_held, greedy, watched
from tests.models import formats


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Its keys depend only on their own token and position, so transformers can say what any edit must give."""
    model = save_checkpoint(folder := tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)

    @torch.no_grad()
    def last_logits(tokens, positions):
        tokens, positions = torch.tensor([tokens]), torch.tensor([positions])
        return model(tokens, torch.ones_like(tokens), position_ids=positions).logits[0, -1:].numpy()

    return f"{folder}:F32", last_logits


@pytest.mark.parametrize("edit", [stored.remove_and_shift, stored.divide_and_shift])
def test_edits_give_llama_cpp_s_logits(load, device, tolerance, edit):
    actual = edit(load(device=device).sequence(), TOKENS)
    assert relative_error(actual, np.load(stored.STORED)[edit.__name__]) < tolerance


def test_shifting_everything_changes_nothing_even_with_yarn(load):
    """Rotary attention sees only distances. llama.cpp is no oracle here: its logits move by a tenth."""
    sequence = load(metadata_overrides=formats.MODELS["experts"][2]).sequence()
    sequence.append(TOKENS[:20])
    fork = sequence.fork()
    fork.shift(0, None, 7)
    assert relative_error(fork.append([5]), sequence.append([5])) < 1e-4


@pytest.mark.parametrize(("cache", "allowed"), [("f16", 3e-3), ("q8_0", 0.05)])
def test_a_narrow_cache_is_turned_too(load, device, cache, allowed):
    expected = stored.remove_and_shift(load(device="reference").sequence(), TOKENS)
    actual = stored.remove_and_shift(load(device=device, kv_cache_type=cache).sequence(), TOKENS)
    assert relative_error(actual, expected) < allowed


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_of_forks_give_transformers_logits(load, one_layer, seed):
    random, llm = np.random.default_rng(seed), load(one_layer[0], context_length=400, cache_tokens=2000)
    lists = {llm.sequence(): []}
    for _ in range(40):
        sequence = list(lists)[random.integers(len(lists))]
        entries, (start, stop) = lists[sequence], sorted(random.integers(0, 80, 2))
        delta = int(random.integers(-start, 20))
        name, *amount = [("remove",), ("shift", delta), ("divide", 3), ("fork",)][random.integers(4)]
        if name == "fork":
            lists[sequence.fork()] = list(entries)
        else:
            getattr(sequence, name)(start, stop, *amount)
            change = {"remove": lambda at: None, "shift": delta.__add__, "divide": lambda at: at // 3}[name]
            entries[:] = [(change(at) if start <= at < stop else at, token) for at, token in entries]
            entries[:] = sorted((entry for entry in entries if entry[0] is not None), key=lambda entry: entry[0])
        tokens = random.integers(2, 400, random.integers(1, 30)).tolist()
        entries += enumerate(tokens, start=entries[-1][0] + 1 if entries else 0)
        actual = sequence.append(tokens)
        assert list(zip(sequence.positions, sequence.tokens, strict=True)) == entries
        assert relative_error(actual, one_layer[1](sequence.tokens, sequence.positions)) < 1e-4
    for sequence in lists:
        sequence.close()
    assert_nothing_is_held(llm)


@pytest.mark.parametrize(
    ("edit", "arguments", "error", "message"),
    [
        ("shift", (2, None, -3), ValueError, "a position would become -1"),
        ("shift", (0, None, 2**40), ValueError, "must be from 0 to"),
        ("shift", (0, None, 1), ContextOverflowError, "room for 24 more of its 64 tokens, not 40"),
        ("shift", (0, None, 1.5), TypeError, "delta must be an integer"),
        ("divide", (0, 5, 0), ValueError, "factor must be at least 1"),
        ("remove", (-1,), ValueError, "start must be at least 0"),
        ("remove", (5, 4), ValueError, "stop must be at least 5"),
        ("remove", (None,), TypeError, "start must be an integer"),
    ],
)
def test_an_edit_that_cannot_be_done_changes_nothing(load, edit, arguments, error, message):
    sequence = load(cache_tokens=64).sequence()
    sequence.append(TOKENS[:40])
    fork = sequence.fork()
    with pytest.raises(error, match=message):
        getattr(sequence, edit)(*arguments)
    assert np.array_equal(sequence.append([5]), fork.append([5]))


def shifted(tokens, context, keep):
    kept = []
    for token in tokens:
        if len(kept) == context:
            del kept[keep : keep + (context - keep) // 2]
        kept.append(token)
    return kept, list(range(len(kept)))


def grouped(tokens, factor, width):
    """As the Self-Extend loop of llama.cpp leaves the positions when the last token comes."""
    finished = (len(tokens) - 1) // width * width
    return tokens, [at // factor for at in range(finished)] + [
        finished // factor + at for at in range(len(tokens) - finished)
    ]


@pytest.mark.parametrize(
    ("options", "context", "layout"),
    [
        ({"context_shift": True, "n_keep": 5}, 24, lambda tokens: shifted(tokens, 24, 5)),
        ({"context_shift": True}, 24, lambda tokens: shifted(tokens, 24, 1)),
        ({"self_extend": 4, "self_extend_width": 8}, 72, lambda tokens: grouped(tokens, 4, 8)),
    ],
    ids=["shift", "shift keeps BOS", "self-extend"],
)
def test_a_context_is_extended_as_asked_even_when_preempted(load, one_layer, options, context, layout):
    """The prompts share a prefix, which an edit must copy. The last is longer than the context that shifts."""
    llm = load(one_layer[0], context_length=context, cache_tokens=context + 12, draft="lookup")
    prompts = [[0, *TOKENS[:length]] for length in (9, 12, 30)]
    for prompt, completion, logits in zip(prompts, *watched(llm, prompts, greedy(40, **options)), strict=True):
        expected = np.concatenate([one_layer[1](*layout(prompt + completion.tokens[:count])) for count in range(40)])
        assert relative_error(logits[:, 2:], expected[:, 2:]) < 1e-4
    assert llm._engine.scheduler.preemptions
    # What was edited is not found again.
    assert (
        relative_error(
            watched(llm, [prompts[2][:20]], greedy(1))[1][0][:, 2:],
            one_layer[1](prompts[2][:20], list(range(20)))[:, 2:],
        )
        < 1e-4
    )
    assert_nothing_is_held(llm)


def test_a_shifted_request_says_the_same_after_preemption(load):
    """With two layers the keys remember what was dropped, so running only what is left would not do."""
    params, prompts = greedy(50, context_shift=True, n_keep=-1), [TOKENS[:6], TOKENS[10:16]]
    roomy, tight = (load(context_length=20, cache_tokens=tokens) for tokens in (40, 35))
    assert relative_error(*(watched(llm, prompts, params)[1][1][:, 3:] for llm in (tight, roomy))) < 1e-4
    assert (roomy._engine.scheduler.preemptions, tight._engine.scheduler.preemptions) == (0, 1)


def test_a_context_is_not_extended_unless_asked(load):
    llm = load(context_length=20)
    completion = llm.generate(TOKENS[:15], greedy(30))
    assert (len(completion.tokens), completion.finish_reason) == (5, "length")
    with pytest.raises(ContextOverflowError, match="keeping 19 tokens leaves nothing to shift in the context of 20"):
        llm.stream(TOKENS[:19], greedy(30, context_shift=True, n_keep=-1))


@pytest.mark.parametrize(
    "options",
    [
        {"n_keep": 4},
        {"self_extend_width": 64},
        {"self_extend": 3},
        {"self_extend": 2, "context_shift": True},
    ],
)
def test_options_that_could_not_act_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingParams(**options)


def test_a_sequence_can_be_continued_in_parts(load, device):
    llm, params = load(device=device), greedy(3)
    whole, sequence = llm.generate(TOKENS[:3], replace(params, max_tokens=7)).tokens, llm.sequence()
    assert sequence.generate(TOKENS[:3], params).tokens == whole[:3]
    assert sequence.generate([], params).tokens == whole[3:6]
    assert sequence.generate(whole[6:], greedy(0)).tokens == []
    assert sequence.tokens == TOKENS[:3] + whole


def test_continuing_an_edited_fork_leaves_its_source_alone(load):
    llm = load()
    source, twin = llm.sequence(), llm.sequence()
    source.append(TOKENS[:10]), twin.append(TOKENS[:10])
    fork = source.fork()
    fork.remove(2, 8)
    fork.generate("", greedy(2))
    assert np.array_equal(source.append([5]), twin.append([5]))


def test_self_extend_goes_on_from_its_own_positions_and_from_no_others(load):
    llm, params = load(), greedy(9, self_extend=2, self_extend_width=8)
    sequence = llm.sequence()
    assert [*sequence.generate([5, 6], params).tokens, *sequence.generate([], params).tokens] == llm.generate(
        [5, 6], replace(params, max_tokens=18)
    ).tokens
    sequence.shift(3, None, 100)
    with pytest.raises(ValueError, match="would overwrite the positions"):
        sequence.generate([5], params)
    with pytest.raises(ValueError, match="must be under the context of 64, not 512"):
        llm.generate([5], greedy(1, self_extend=2))


def test_text_continues_a_sequence_without_a_space(load):
    sequence = (llm := load()).sequence()
    sequence.generate("foo", greedy(0)), sequence.generate("bar", greedy(0))
    assert sequence.tokens == llm.tokenizer.encode("foobar")


def test_a_sequence_gets_one_bos_and_can_shift(load):
    llm = load(context_length=16, cache_tokens=16)
    sequence = llm.sequence()
    sequence.generate("a", greedy(2))
    completion = sequence.generate("b", greedy(30, context_shift=True))
    assert (sequence.tokens.count(1), sequence.tokens[0], sequence.tokens[-5:]) == (1, 1, completion.tokens[-5:])
    assert sequence.positions == list(range(len(sequence)))


def test_a_sequence_streams_what_it_would_generate_and_forgets_a_stream_that_is_closed(load):
    llm = load()
    with llm.sequence() as sequence:
        sequence.append(TOKENS[:4])
        next(stream := sequence.stream(TOKENS[4:8], greedy(40)))
        with pytest.raises(ValueError, match="still open"):
            sequence.append(TOKENS[:1])
        stream.close()
        assert sequence.tokens == TOKENS[:4]
        streamed = [token for chunk in sequence.stream(TOKENS[4:8], greedy(9)) for token in chunk.tokens]
        assert streamed == sequence.tokens[8:] == llm.generate(TOKENS[:8], greedy(9)).tokens
