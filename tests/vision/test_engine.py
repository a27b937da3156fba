"""Images in the engine: batching, the prefix cache, preemption, drafts, saved state, and the memory plan."""

import asyncio
import gc
import logging
import threading
import weakref
from concurrent.futures import wait

import numpy as np
import pytest

from gpullm import LLM, Chat, ContextOverflowError, DeviceError, ModelError, SharedResources, UnsupportedError
from gpullm.engine import image_encoding
from gpullm.engine.vision_runner import VisionRunner
from tests.comparing import relative_error
from tests.engine.small import assert_nothing_is_held, greedy, watched
from tests.vision.checkpoints import picture

# Tiles; M-RoPE with a recurrent state; deepstack; non-causal spans with windows; a span that has tokens in between.
KINDS = ["idefics3", "qwen35", "qwen3vl", "gemma3", "mistral3"]
A, B, C = picture(60, 40), picture(24, 50, 1), picture(33, 33, 2)


def user(*parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": "user", "content": content}


def ask(*parts):
    return Chat([user(*parts)])


@pytest.fixture
def load(ours, cuda_or_simulator):
    loaded = []

    def load(name, **options):
        ours(f"{name}+vision", mmproj=True)  # which is found beside the model
        usual = {"device": "cpu", "kv_cache_type": "f32", "threads": 1, "context_length": 256}
        loaded.append(LLM(ours(f"{name}+vision"), **usual | options))
        return loaded[-1]

    yield load
    for llm in loaded:
        llm.close()


@pytest.fixture
def encoded(monkeypatch):
    """Return a list to which each tile that is encoded appends itself."""
    tiles, encode = [], VisionRunner.encode
    monkeypatch.setattr(VisionRunner, "encode", lambda runner, tile: tiles.append(tile) or encode(runner, tile))
    return tiles


def alone(llm, prompt, count=4):
    return watched(llm, [prompt], greedy(count, cache_prompt=False))[1][0]


@pytest.mark.parametrize("name", KINDS)
def test_random_crowds_in_a_small_cache_give_the_bits_of_each_request_alone(load, ours, name):
    random, plain = np.random.default_rng(0), load(name)
    draft = ours("qwen35+vision") if name == "qwen35" else "lookup"  # either of which reads only the text
    crowded = load(name, batch_tokens=11, context_length=160, cache_tokens=160, draft=draft, cache_ram=0)
    parts = [A, B, C, "and", "What are these objects?"]
    chats = [ask(*(parts[at] for at in random.integers(0, 5, random.integers(1, 4)))) for _ in range(10)]
    completions, logits = watched(crowded, chats, greedy(40))
    assert crowded.activity.preemptions and any(completion.usage.drafted_tokens for completion in completions)
    for chat, actual in zip(chats, logits, strict=True):
        assert np.array_equal(actual, alone(plain, chat, 40))
    assert_nothing_is_held(crowded)


@pytest.mark.parametrize("name", KINDS)
def test_a_second_turn_neither_encodes_nor_prefills_its_image_again(load, name, encoded, monkeypatch):
    monkeypatch.setattr(image_encoding, "_CACHE_BYTES", 0)
    llm = load(name)
    first, tiles = llm.generate(ask(A, "What is it?"), greedy(2)), len(encoded)
    again = Chat([user(A.copy(), "What is it?"), {"role": "assistant", "content": "Noise"}, user("Why?")])
    (second,), (logits,) = watched(llm, [again], greedy(4))
    assert second.usage.cached_tokens >= first.usage.prompt_tokens - 4 and len(encoded) == tiles > 0
    assert np.array_equal(logits, alone(llm, again))

    changed = A.copy()
    changed.putpixel((0, 0), (1, 2, 3))
    before_image = next(at for at, token in enumerate(llm.tokenize(again)) if token < 0)
    assert llm.generate(ask(changed, "What is it?"), greedy(1)).usage.cached_tokens <= before_image


def test_an_image_after_other_text_is_not_encoded_again_unless_the_request_is_private(load, encoded):
    llm = load("qwen3vl")
    llm.generate(ask("Secret", A), greedy(1, cache_prompt=False))
    llm.generate_batch([ask("One", A), ask("Two", A, A)], greedy(1))
    llm.generate(ask("Three", A), greedy(1))
    assert len(encoded) == 2
    llm.generate(ask("Four", A), greedy(1, cache_prompt=False))
    assert len(encoded) == 3


def test_choices_for_one_chat_prefill_its_image_once(load):
    first, *others = load("idefics3").generate_batch([ask(A, "Describe it, and take your time.")] * 3, greedy(2))
    assert all(other.usage.cached_tokens >= first.usage.prompt_tokens - 1 for other in others)


@pytest.mark.parametrize("batch_tokens", [9, 16])
def test_a_non_causal_image_is_never_cut_and_shares_steps_with_a_stream(load, monkeypatch, batch_tokens):
    monkeypatch.setattr("gpullm.engine.core._MIN_ENCODING_SECONDS", 0)
    llm, steps = load("gemma3", batch_tokens=batch_tokens, mmproj=True), []
    chat, launch, posted = ask("Compare", A, "with", B), llm._engine.runner.launch, threading.Event()

    def recorded(key, items):
        assert posted.wait(60)
        wait(llm._engine.core._images.awaited() or ())  # or the stream might end while another thread resizes
        steps.append([0 if item.vectors is None else len(item.vectors) for item in items])
        return launch(key, items)

    monkeypatch.setattr(llm._engine.runner, "launch", recorded)
    requests = [llm._processor.generation(prompt, greedy(count)) for prompt, count in (("Count", 240), (chat, 1))]
    ended = threading.Semaphore(0)
    for request in requests:
        llm._engine.start([request], lambda output: ended.release())
    posted.set()
    assert ended.acquire(timeout=60) and ended.acquire(timeout=60)
    with_images = [sorted(step) for step in steps if any(step)]
    assert with_images == [[0, 9] if batch_tokens > 9 else [9]] * 2


def test_a_step_that_is_too_small_for_a_non_causal_image_is_named(load):
    with pytest.raises(UnsupportedError, match=r"9 tokens attend to each other.*batch_tokens is 8"):
        load("gemma3", batch_tokens=8).generate(ask(A))


def test_the_default_step_has_room_for_the_largest_non_causal_image(load):
    assert load("gemma4-large", image_max_tokens=560).batch_tokens == 560
    assert load("gemma4-large", image_max_tokens=16384).batch_tokens == 1120
    assert load("gemma4-small", image_max_tokens=560).batch_tokens == 512


@pytest.mark.parametrize("name", ["qwen35", "gemma3"])
def test_a_prefix_with_images_comes_back_from_disk_and_from_a_state_file(load, name, encoded, tmp_path):
    chat, llm = ask(A, "and", B, "What do they have in common?"), load(name, prompt_cache=tmp_path / "cache")
    first, (expected,) = watched(llm, [chat], greedy(4))
    with llm.sequence() as sequence:
        sequence.append(llm.tokenize(chat))
        assert min(sequence.tokens) == -1
        sequence.save(tmp_path / "state")
        following = sequence.append(first[0].tokens, all_logits=True)
    llm.close()
    encoded.clear()
    (completion,), (logits,) = watched(later := load(name, prompt_cache=tmp_path / "cache"), [chat], greedy(4))
    assert completion.usage.cached_tokens >= completion.usage.prompt_tokens - 4 and not encoded
    assert np.array_equal(logits, expected)
    with load(name, mmproj=False).sequence(state=tmp_path / "state") as sequence:
        assert np.array_equal(sequence.append(first[0].tokens, all_logits=True), following)
    assert_nothing_is_held(later)


def test_a_sequence_that_ends_within_an_image_goes_on_as_its_chat(load):
    llm, chat = load("mistral3"), ask(A, "What is it?")
    with llm.sequence() as sequence:
        sequence.append(llm.tokenize(chat))
        sequence.remove(sequence.tokens.index(-1) + 1)
        assert sequence.generate(chat, greedy(4)).tokens == llm.generate(chat, greedy(4)).tokens


def test_a_sequence_that_lost_its_checkpoint_computes_its_images_again(load):
    llm = load("gemma3", max_sequences=1, batch_tokens=12)
    tokens = llm.tokenize(ask(A, "x", B))
    with llm.sequence() as sequence:
        expected = sequence.append(tokens)
        sequence.append(range(20, 200))
        sequence.remove(len(tokens) - 1)
        assert np.array_equal(sequence.append(tokens[-1:]), expected)


def test_shifting_an_image_moves_all_its_axes(load):
    llm = load("qwen3vl")
    with llm.sequence() as sequence, llm.sequence() as shifted:
        for one in (sequence, shifted):
            one.append(llm.tokenize(ask(A)))
        assert sequence.positions[-1] < len(sequence) - 1
        shifted.shift(0, None, 17)
        assert relative_error(shifted.append([30]), sequence.append([30])) < 1e-4


def test_the_context_shifts_after_a_prompt_with_images_but_not_within_it(load):
    llm = load("gemma3", context_length=48)
    assert llm.generate(ask(A), greedy(60, context_shift=True)).usage.completion_tokens == 60
    with pytest.raises(ContextOverflowError):
        llm.generate(ask(A, B, C, A, B), greedy(1, context_shift=True))


@pytest.mark.cuda
def test_on_cuda_images_run_beside_steps_that_are_launched_ahead(load):
    prompts = ["Count", ask(A, "Hm?")]
    expected = load("gemma3").generate_batch(prompts, greedy(3, logprobs=0))
    for actual, wanted in zip(
        load("gemma3", device="cuda").generate_batch(prompts, greedy(3, logprobs=0)), expected, strict=True
    ):
        assert actual.tokens == wanted.tokens
        assert [x.logprob for x in actual.logprobs] == pytest.approx([x.logprob for x in wanted.logprobs], abs=0.03)


def test_the_projector_costs_nothing_until_the_first_image_and_is_then_counted(load):
    llm = load("idefics3", resources=(resources := SharedResources()))
    llm.generate("Text", greedy(1))
    before = resources.memory["cpu"]
    assert llm.reads_images and not llm._engine.projector and not llm.placement[0].vision_bytes
    llm.generate(ask(A), greedy(1))
    (share,) = llm.placement
    assert (
        resources.memory["cpu"] - before
        == share.vision_bytes
        == load("idefics3", mmproj=True).placement[0].vision_bytes
    )
    runner = llm._engine.core._images._runner._placement.persistent_buffers
    held = runner.arena_bytes + sum(len(x) for buffers in runner._buffers.values() for x in buffers.values())
    assert 0 < held < share.vision_bytes


@pytest.mark.cuda
def test_a_projector_that_the_gpu_has_no_room_for_runs_on_the_cpu(load, caplog):
    llm = load("gemma3", device="cuda", resources=(resources := SharedResources()))
    resources._budget._limits = {"cuda:0": resources.memory["cuda:0"] + 1}
    with caplog.at_level(logging.WARNING):
        llm.tokenize(ask(A))
    assert "so it runs on the CPU; mmproj=True" in caplog.text
    assert [(share.device, bool(share.vision_bytes)) for share in llm.placement] == [("cuda:0", False), ("cpu", True)]


def test_a_projector_that_fits_nowhere_fails_only_its_request(load):
    llm = load("idefics3", resources=(resources := SharedResources()))
    resources._budget._limits = {None: resources.memory["cpu"] + 1}
    with pytest.raises(DeviceError, match="the vision encoder needs"):
        llm.generate(ask(A))
    resources._budget._limits = {}
    assert llm.generate(ask(A), greedy(1)).tokens


def test_a_tile_that_fails_takes_only_its_own_request_along(load, monkeypatch):
    llm = load("gemma3", mmproj=True)
    tiles = llm._engine.projector.tiles
    monkeypatch.setattr(llm._engine.projector, "tiles", lambda x: tiles(x) if x.size == A.size else 1 / 0)
    good, bad = llm.generate_batch([ask(A), ask(B)], greedy(2), return_exceptions=True)
    assert len(good.tokens) == 2 and isinstance(bad, ZeroDivisionError)
    assert_nothing_is_held(llm)


def test_an_image_is_freed_with_its_chat_though_its_prefix_stays(load):
    llm, chat = load("qwen3vl"), ask(A, "Hm?")
    image = weakref.ref(chat.images[0])
    llm.generate(chat, greedy(2))
    del chat
    llm._engine.settle()
    gc.collect()
    assert image() is None and llm.generate(ask(A, "Hm?"), greedy(1)).usage.cached_tokens


def test_mistakes_are_named(load, ours):
    llm = load("qwen3vl")
    tokens, other = llm.tokenize(ask(A)), ours("gemma3+vision", mmproj=True)
    inside = next(at for at, token in enumerate(tokens) if token < 0) + 1
    for error, message, call in [
        (ValueError, "only a part of an image", lambda: llm.generate([*tokens[:inside], 30])),
        (ValueError, "only a part of an image", lambda: llm.generate(tokens[inside:])),
        (ValueError, "out of range", lambda: llm.generate(list(map(int, tokens)))),
        (ValueError, "another model has tokenized", lambda: load("qwen35").generate(tokens)),
        (UnsupportedError, "no probability", lambda: llm.score(ask(A))),
        (UnsupportedError, "all_logits is for text", lambda: llm.sequence().append(tokens, all_logits=True)),
        (
            UnsupportedError,
            "only for text",
            lambda: llm.generate(ask(A), greedy(1, self_extend=2, self_extend_width=8)),
        ),
        (UnsupportedError, "without its vision projector", lambda: load("qwen3vl", mmproj=False).generate(ask(A))),
        (UnsupportedError, "this qwen3 for text only", lambda: LLM(ours("qwen3"), device="cpu").generate(ask(A))),
        (ModelError, "this qwen3 for text only", lambda: LLM(ours("qwen3"), device="cpu", mmproj=True)),
        (ModelError, "is for gemma3, not for qwen3vl", lambda: load("qwen3vl", mmproj=other)),
        (ValueError, "mmproj=False leaves out", lambda: load("qwen3vl", mmproj=False, image_max_tokens=8)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("name", KINDS)
def test_a_placeholder_in_a_message_stays_text(load, name):
    llm = load(name, mmproj=True)
    projector = llm._engine.projector
    text = projector.placeholder + "".join(projector.special_tokens)

    def special(chat):
        return [x for x in llm.tokenize(chat) if x < 0 or x in llm.tokenizer.control_tokens.values()]

    assert special(ask(text, A, text)) == special(ask("Before", A, "after"))
    assert special(ask(text)) == special(ask("None"))


def test_a_request_that_waits_for_its_image_keeps_no_prefix_from_a_step_that_fails(load, monkeypatch):
    llm, preamble = load("qwen3vl", mmproj=True), "Here is a preamble that both of them have. "
    chat, launch, failures = ask(preamble, A, "Hm?"), llm._engine.runner.launch, [DeviceError("out of memory")]
    expected = alone(load("qwen3vl"), chat)

    def failing_once(key, items):
        if failures:
            raise failures.pop()
        return launch(key, items)

    monkeypatch.setattr(llm._engine.runner, "launch", failing_once)
    logits = []
    params = greedy(4, logits_processor=lambda _, x: logits.append(x.copy()) or x)
    failed, _ = llm.generate_batch([ask(preamble), chat], [greedy(1), params], return_exceptions=True)
    assert isinstance(failed, DeviceError) and np.array_equal(logits, expected)
    assert_nothing_is_held(llm)


def test_callers_take_turns_at_the_encoder_however_many_requests_one_has(load, encoded):
    llm, ended = load("qwen3vl", mmproj=True, max_sequences=32, cache_tokens=4096), threading.Semaphore(0)
    many = [llm._processor.generation(ask(picture(60, 40, seed)), greedy(1)) for seed in range(20)]
    latecomers, encoder = [llm._processor.generation(ask(B), greedy(1))], llm._engine.core._images

    def once_resized(running, seconds):
        if running and latecomers:
            latecomers[0].submit(lambda output: ended.release(), object())
            llm._engine.scheduler.add([latecomers.pop()])
        wait(encoder._tiles.values())
        type(encoder).advance(encoder, running, 0)

    encoder.advance = once_resized
    llm._engine.start(many, lambda output: ended.release())
    assert all(ended.acquire(timeout=60) for _ in range(21))
    assert [tile.width < tile.height for tile in encoded].index(True) <= 3


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_a_tile_under_way_ends_with_its_request(load, monkeypatch, ending):
    llm, began, encode = load("gemma3", mmproj=True), threading.Event(), VisionRunner.encode

    def endless(runner, tile):
        while not began.set():
            yield

    async def main():
        task = asyncio.create_task(llm.agenerate(ask(A)))
        assert await asyncio.to_thread(began.wait, 60)
        task.cancel() if ending == "cancel" else llm.close()
        with pytest.raises(asyncio.CancelledError if ending == "cancel" else ValueError):
            await task

    monkeypatch.setattr(VisionRunner, "encode", endless)
    asyncio.run(main())
    if ending == "cancel":
        assert_nothing_is_held(llm)
        monkeypatch.setattr(VisionRunner, "encode", encode)
        assert np.array_equal(alone(llm, ask(A)), alone(load("gemma3"), ask(A)))


def test_a_stream_does_not_load_the_projector_on_the_event_loop(load):
    async def tokens():
        chunks = llm.astream(ask(A), greedy(3))
        assert not llm._engine.projector
        return [token async for chunk in chunks for token in chunk.tokens]

    llm = load("qwen3vl")
    assert asyncio.run(tokens()) == llm.generate(ask(A), greedy(3)).tokens


def test_images_far_beyond_the_context_are_refused_before_they_have_tokens(load, monkeypatch):
    monkeypatch.setattr("gpullm.engine.image_prompts._LEAST_TOKEN_LIMIT", 0)
    llm = load("gemma3", context_length=48)
    assert len(llm.tokenize(ask(*[A] * 10))) > 90
    with pytest.raises(ContextOverflowError, match="the images have 99 tokens, and the context is 48"):
        llm.tokenize(ask(*[A] * 11))
