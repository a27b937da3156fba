"""Whatever a model keeps of its tokens, it batches, reuses prefixes, goes back, drafts and saves."""

import numpy as np
import pytest

from gpullm import ContextOverflowError, ModelError, SamplingParams, UnsupportedError
from gpullm.files import writer
from gpullm.kv_cache import sliding_window
from tests.comparing import relative_error
from tests.engine.small import IDS, assert_nothing_is_held, cached_tokens, greedy, lora_tensors, tokens_run, write_lora
from tests.models import tiny

DECODERS = [name for name, row in tiny.ROWS.items() if row.task == "logits" and not name.startswith("t5")]
DECODERS += tiny.MIXED_ROWS
WINDOWED, RECURRENT = ["gemma2", "gemma4", "two-windows", "chunks"], ["qwen35moe", "mamba", "rwkv6", "every-cache"]
ON_CUDA = [
    *(pytest.param(name, "cuda", marks=pytest.mark.cuda) for name in ("gemma4", "every-cache")),
    *(
        pytest.param(name, "cuda", marks=[pytest.mark.cuda, pytest.mark.rare])
        for name in ("qwen35moe", "mamba", "rwkv6")
    ),
]


@pytest.fixture
def llm(load, name):
    return load(tiny.path(name))


@pytest.fixture
def cold(load, name):
    """The reference's logits after each token."""
    reference = load(tiny.path(name), device="reference")
    return lambda tokens: reference.sequence().append(tokens, all_logits=True)


@pytest.mark.parametrize(("name", "device"), [*((name, "cpu") for name in DECODERS), *ON_CUDA])
def test_in_a_batch_from_a_prefix_and_from_a_file(load, name, device, cold, tolerance, tmp_path):
    llm = load(tiny.path(name), device=device, context_length=tiny.CONTEXT)
    assert cached_tokens(llm, [IDS[:10], IDS[30:33], IDS[:12]], 2, cold, tolerance) == [0, 0, 10]
    with llm.sequence() as sequence:
        sequence.append(IDS[:10])
        sequence.save(tmp_path / "state")
    for model in (load(tiny.path(name)), llm):
        actual = model.sequence(state=tmp_path / "state").append(IDS[10:12], all_logits=True)
        assert relative_error(actual, cold(IDS[:12])[10:]) < tolerance


@pytest.mark.parametrize("name", ["gemma2", "gemma4", "gpt-oss"])
def test_lengths_around_the_window_whole_chunked_and_beside_others(llm, cold):
    prompts = [IDS[length : 2 * length] for length in (7, 8, 9, 25)]
    cached_tokens(llm, prompts, 2, cold)
    for prompt in prompts:
        for size in (len(prompt), 3):
            sequence = llm.sequence()
            chunks = [sequence.append(prompt[at : at + size], all_logits=True) for at in range(0, len(prompt), size)]
            assert relative_error(np.concatenate(chunks), cold(prompt)) < 1e-4


def test_a_windowed_layer_keeps_only_its_window(load):
    """Five of its six layers have one, and a token's key and value take 256 bytes."""
    short, long = (load(tiny.path("gemma3"), cache_tokens=size, max_sequences=2) for size in (1000, 9000))
    assert long.placement[0].cache_bytes - short.placement[0].cache_bytes == 8000 * 256
    group = long._engine.runner.cache.groups[sliding_window(tiny.WINDOW)]
    assert [x.shape[0] for x in group.tensors.values()] == [3 * tiny.WINDOW + 512] * 10


@pytest.mark.parametrize("name", RECURRENT)
def test_a_state_is_found_again_where_prompts_part(llm, cold):
    shared, endings = IDS[:40], [IDS[at : at + 8] for at in (100, 200)] + [IDS[300:330], IDS[400:405]]
    assert [cached_tokens(llm, [shared + ending], 2, cold) for ending in endings[:2]] == [[0], [40]]
    # Here the first prompt left no state at that place, so the second goes back a little, and leaves one.
    shared = IDS[500:600]
    counts = [cached_tokens(llm, [shared + ending], 2, cold)[0] for ending in (endings[2], endings[3], endings[0])]
    assert counts == [0, 98, 100]


@pytest.mark.parametrize("name", WINDOWED + RECURRENT)
def test_the_next_turn_and_the_same_prompt_are_not_computed_again(llm, cold):
    answer = llm.generate(IDS[:30], greedy(20)).tokens
    assert cached_tokens(llm, [IDS[:30] + answer + IDS[50:53]], 2, cold) == [49]
    assert cached_tokens(llm, [IDS[:30]], 2, cold) == [29]


@pytest.mark.parametrize(("options", "count"), [({}, 10), ({"max_sequences": 10, "cache_tokens": 9000}, 5)])
@pytest.mark.parametrize("name", ["gemma2", "mamba"])
def test_conversations_that_take_turns_keep_their_ends(load, name, options, count):
    llm, histories = load(tiny.path(name), context_length=4096, **options), [IDS[at : at + 300] for at in range(count)]
    for turn in range(3):
        for history in histories:
            completion = llm.generate(history, greedy(3))
            assert not turn or completion.usage.cached_tokens == len(history) - 21
            history += completion.tokens + IDS[:20]


@pytest.mark.parametrize("options", [{}, {"max_sequences": 1, "cache_tokens": 9000}])
@pytest.mark.parametrize("name", ["gemma2", "mamba"])
def test_long_endings_do_not_push_out_a_prompt_s_end_or_a_parting(load, name, options):
    llm, prompt = load(tiny.path(name), context_length=1400, **options), IDS[:100]
    llm.generate(prompt, greedy(600))
    assert llm.generate(prompt[:-2] + IDS[200:210], greedy(1)).usage.cached_tokens >= 96
    completions = [llm.generate(IDS[300:400] + IDS[at : at + 1200], greedy(1)) for at in (500, 600, 700, 750)]
    assert [completion.usage.cached_tokens for completion in completions][2:] == [100, 100]


@pytest.mark.parametrize("name", WINDOWED + RECURRENT)
def test_after_preemption(load, name, cold):
    llm = load(tiny.path(name), context_length=32, cache_tokens=48)
    cached_tokens(llm, [IDS[:22], IDS[50:72]], 6, cold)
    assert llm._engine.scheduler.preemptions


@pytest.mark.parametrize("name", ["gemma2", "qwen35moe"])
def test_going_back_computes_again_only_what_was_lost_and_leaves_a_fork_alone(load, name, monkeypatch):
    llm, cold = (load(tiny.path(name), context_length=700, max_sequences=3) for _ in range(2))
    (sequence := llm.sequence()).append(IDS[:650])
    fork, twin, counts = sequence.fork(), sequence.fork(), tokens_run(llm, monkeypatch)
    undisturbed = twin.append([5])
    sequence.remove(646)
    assert relative_error(sequence.append([7]), cold.sequence().append([*IDS[:646], 7])) < 1e-4
    sequence.remove(21)
    assert relative_error(sequence.append([7]), cold.sequence().append([*IDS[:21], 7])) < 1e-4
    assert counts == [1, 1, 21, 1]
    assert np.array_equal(fork.append([5]), undisturbed)


@pytest.mark.parametrize("name", ["mamba"])
def test_a_state_is_computed_again_under_its_adapter_and_is_shared_with_no_other(llm, name, tmp_path):
    tensors = {key: x for key, x in lora_tensors(tiny.ROWS[name].shape).items() if "ssm_out" in key}
    adapters = [llm.load_adapter(write_lora(tmp_path / "lora.gguf", tensors, architecture=name))]
    (sequence := llm.sequence(adapters=adapters)).append(IDS[:30])
    sequence.remove(5)
    assert relative_error(sequence.append([7]), llm.sequence(adapters=adapters).append([*IDS[:5], 7])) < 1e-4
    counts = [llm.generate(IDS[:30], greedy(1, adapters=own)).usage.cached_tokens for own in ([], adapters, adapters)]
    assert counts == [0, 0, 29]


@pytest.mark.parametrize("name", WINDOWED + RECURRENT)
def test_a_sequence_goes_on_without_a_prompt_here_and_from_a_file(llm, load, name, monkeypatch, tmp_path):
    expected = llm.generate(IDS[:20], greedy(9)).tokens
    sequence, other = llm.sequence(), load(tiny.path(name))
    first = sequence.generate(IDS[:20], greedy(5)).tokens
    sequence.save(tmp_path / "state")
    for model, resumed in ((llm, sequence.fork()), (other, other.sequence(state=tmp_path / "state"))):
        counts = tokens_run(model, monkeypatch)
        assert first + resumed.generate([], greedy(4)).tokens == expected
        assert counts == [1] * 5


@pytest.mark.parametrize("name", ["gemma2", "qwen35moe"])
@pytest.mark.parametrize("is_by_model", [False, True])
def test_drafts_change_nothing(llm, load, name, is_by_model, tmp_path):
    """The draft model has another epsilon in its norms, so that it is often right and often wrong."""
    similar = tiny.write(tmp_path / "draft.gguf", name, keys={"attention.layer_norm_rms_epsilon": 0.01})
    drafting = load(tiny.path(name), draft=similar if is_by_model else "lookup", max_sequences=3)
    few = {} if is_by_model else dict.fromkeys(range(260, 263), 30.0)  # so that the text repeats itself
    params = greedy(30, logit_bias=few, frequency_penalty=0.3, logprobs=0)
    prompts = [IDS[:count] for count in (3, 9, 20, 11)]
    completions = drafting.generate_batch(prompts, params)
    for one, other in zip(completions, llm.generate_batch(prompts, params), strict=True):
        assert one.tokens == other.tokens
        assert np.allclose(*([record.logprob for record in side.logprobs] for side in (one, other)), atol=1e-3)
    assert 5 < sum(x.usage.accepted_tokens for x in completions) < sum(x.usage.drafted_tokens for x in completions)
    assert_nothing_is_held(drafting)


@pytest.mark.parametrize("name", ["gemma2", "gemma4", "smollm3"])
def test_windows_are_turned_with_the_rest_and_an_edit_survives_a_file(llm, cold, tmp_path):
    (sequence := llm.sequence()).append(IDS[:20])
    with sequence.fork() as fork:
        fork.shift(0, None, 30)
        assert relative_error(fork.append(IDS[20:22], all_logits=True), cold(IDS[:22])[20:]) < 1e-4
    sequence.remove(10, 17), sequence.shift(17, None, -7), sequence.save(tmp_path / "state")
    assert np.array_equal(llm.sequence(state=tmp_path / "state").append([5]), sequence.append([5]))


def test_a_windowed_model_shifts_its_context_alike_when_it_is_preempted(load):
    params, prompts = greedy(40, context_shift=True, n_keep=2), [IDS[:20], IDS[50:70]]
    roomy, tight = (load(tiny.path("gemma2"), context_length=32, cache_tokens=size) for size in (64, 48))
    expected, actual = ([one.tokens for one in llm.generate_batch(prompts, params)] for llm in (roomy, tight))
    assert actual == expected and tight._engine.scheduler.preemptions


@pytest.mark.parametrize(("name", "reason"), [("qwen35moe", "recurrent state"), ("gpt2", "not rotary")])
def test_what_cannot_be_moved_says_why_and_changes_nothing(llm, cold, name, reason):
    (sequence := llm.sequence()).append(IDS[:9])
    attempts = [
        lambda: sequence.shift(3, None, 2),
        lambda: sequence.divide(0, None, 2),
        lambda: llm.generate([5], SamplingParams(context_shift=True)),
        lambda: llm.generate([5], SamplingParams(self_extend=2, self_extend_width=16)),
    ]
    for attempt in attempts + [lambda: sequence.remove(2, 4)] * (name != "gpt2"):
        with pytest.raises(UnsupportedError, match=f"{name} cannot .* since .*{reason}"):
            attempt()
    assert relative_error(sequence.append(IDS[9:10]), cold(IDS[:10])[-1:]) < 1e-4


def test_learned_positions_end(load):
    with pytest.raises(UnsupportedError, match="context_length is 513, but the model has learned only 512"):
        load(tiny.path("gpt2"), context_length=513)
    (sequence := load(tiny.path("gpt2")).sequence()).append(IDS[:512])
    sequence.remove(0, 100)
    with pytest.raises(ContextOverflowError, match="has learned 512 positions"):
        sequence.append([5])


def test_embeddings_cannot_be_computed_again(load):
    (sequence := load(tiny.path("mamba")).sequence()).append_embeddings(np.ones((30, tiny.HIDDEN_SIZE)))
    with pytest.raises(UnsupportedError, match="has not kept its state after 5 tokens"):
        sequence.remove(5)
    assert len(sequence) == 30


@pytest.mark.parametrize("name", ["gemma2", "mamba"])
def test_a_step_that_fails_half_way_spoils_no_sequence(llm, cold, monkeypatch):
    (sequence := llm.sequence()).append(IDS[:12])
    program = llm._engine.runner.programs[next(reversed(llm._engine.runner.programs))].program
    with monkeypatch.context() as patch:
        patch.setattr(program, "start", lambda *arguments, run=program.start: run(*arguments) and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            sequence.append(IDS[100:112])
    assert relative_error(sequence.append(IDS[12:13]), cold(IDS[:13])[-1:]) < 1e-4


@pytest.mark.parametrize("name", ["gemma2", "mamba"])
def test_a_file_with_impossible_counts_is_refused(llm, tmp_path, monkeypatch):
    (sequence := llm.sequence()).append(IDS[:12])
    write, changed = writer.write, {"gpullm.state.source": writer.uint32(3)}
    with monkeypatch.context() as patch:
        patch.setattr(writer, "write", lambda path, entries, *rest: write(path, entries | changed, *rest))
        sequence.save(tmp_path / "source")
    monkeypatch.setattr(llm._engine.runner.kv.groups[0], "recent", lambda sequence: [0] * 10)
    sequence.save(tmp_path / "rows")
    for name, message in (("source", "its count of source tokens"), ("rows", "the tensor .* has more rows")):
        with pytest.raises(ModelError, match=f"damaged: {message}"):
            llm.sequence(state=tmp_path / name)
