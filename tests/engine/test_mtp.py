"""Drafting with a model's own head: against llama.cpp's drafts, and against the same requests without any."""

import logging
import os
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from gpullm import LLM, ModelError, SamplingParams, SharedResources
from gpullm.engine import footprint, model_runner, mtp
from gpullm.engine.draft_length import DraftRecord, WeightReads
from gpullm.engine.generation import Generation
from gpullm.engine.mtp import HeadDrafter
from gpullm.files import ModelFile
from gpullm.runtime import Program
from tests.engine import llama_cpp_drafts
from tests.engine.llama_cpp_drafts import GUESSES, PROMPT, STEPS, files
from tests.engine.small import IDS, assert_nothing_is_held, greedy
from tests.engine.test_attempts import PAIRS, wanting
from tests.models import tiny

WITH_HEADS = sorted(path.stem for path in llama_cpp_drafts.STORED.iterdir())
EACH_KIND = ["qwen35", "gemma4"]
SEEDED = SamplingParams(max_tokens=40, seed=1, top_k=6, ignore_eos=True)


def load(name, **options):
    path, draft = files(name)
    return LLM(path, **{"draft": draft, "device": "cpu", "threads": 1, "kv_cache_type": "f32"} | options)


@contextmanager
def drafts_seen(length=None, *, rests=False):
    """Yield a list that gets each draft. With a `length`, every step drafts that many.

    If it `rests`, a step after a miss has no draft, as where llama.cpp must run the accepted tokens again.
    """
    seen, propose, hoped = [], HeadDrafter.propose, {}

    def watched(self, wanted, sequences):
        wanted = {one: count for one, count in wanted.items() if not rests or len(one.tokens) >= hoped.pop(one, 0)}
        drafts = propose(self, wanted, sequences)
        hoped.update({one: len(one.tokens) + len(draft) + 1 for one, draft in drafts.items()})
        seen.extend(drafts.values())
        return drafts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HeadDrafter, "propose", watched)
        if length:
            patch.setattr(HeadDrafter, "_plan", lambda self, *_: (length, self._runner.model.vocabulary))
        yield seen


def drafts_as_llama_cpp_s(llm, steps=STEPS):
    """Return a request's drafts from the second on. llama.cpp's program drafts from the prompt's last token on."""
    *prompt, last = llm.tokenizer.encode(PROMPT)
    forced = {
        "logits_processor": lambda tokens, x: x + 1e3 * (np.arange(len(x)) == last) * (len(tokens) == len(prompt))
    }
    with drafts_seen(GUESSES, rests=llm.metadata["general.architecture"] == "qwen3next") as seen:
        llm.generate(prompt, greedy(steps * (GUESSES + 1) + 2, presence_penalty=3, repeat_last_n=2, **forced))
    return seen[1:steps]


def test_every_architecture_with_a_head_has_llama_cpp_s_drafts():
    with_head = {tiny.ROWS[name].shape.architecture for name in tiny.ROWS if llama_cpp_drafts.has_head(name)}
    assert with_head | {"gemma4"} == {tiny.ROWS[name].shape.architecture for name in WITH_HEADS}


@pytest.mark.parametrize("name", WITH_HEADS)
def test_drafts_are_llama_cpp_s(name):
    with load(name) as llm:
        assert drafts_as_llama_cpp_s(llm) == llama_cpp_drafts.expected(name)


@pytest.mark.parametrize("name", EACH_KIND)
def test_another_place_in_the_cache_gives_other_drafts(name, monkeypatch):
    def misplaced(*arguments, **options):
        batch = drafting(*arguments, **options)
        return batch._replace(positions=batch.positions + 1)

    with load(name) as llm:
        drafting = llm._engine.runner.kv.drafting
        monkeypatch.setattr(llm._engine.runner.kv, "drafting", misplaced)
        assert drafts_as_llama_cpp_s(llm) != llama_cpp_drafts.expected(name)


@pytest.mark.parametrize("name", WITH_HEADS)
def test_a_crowd_in_a_small_cache_says_what_each_says_without_drafts(name):
    prompts = [IDS[:9], IDS[:20], IDS[30:33], IDS[:9] + IDS[40:45], IDS[50:51]]
    params = [replace(SEEDED, seed=at, draft_tokens=(None, 1, 0)[at % 3]) for at in range(len(prompts))]
    with load(name, draft=None) as llm:
        expected = [one.tokens for one in llm.generate_batch(prompts, [replace(x, draft_tokens=0) for x in params])]
    with load(name, context_length=64, cache_tokens=128, batch_tokens=16) as llm, drafts_seen(GUESSES):
        completions = llm.generate_batch(prompts, params)
        assert [one.tokens for one in completions] == expected
        assert llm.activity.preemptions and sum(one.usage.accepted_tokens for one in completions) > 0
        assert not completions[2].usage.drafted_tokens
        assert_nothing_is_held(llm)


@pytest.mark.parametrize("name", EACH_KIND)
def test_drafts_do_not_depend_on_the_prefix_cache_the_chunks_or_the_batch(name):
    def drafts(llm, *others):
        with drafts_seen(GUESSES) as seen:
            completion, *_ = llm.generate_batch(
                [IDS[:30], *others], [SEEDED] + [greedy(30, draft_tokens=0)] * len(others)
            )
        return seen, completion.usage.cached_tokens

    with load(name) as llm, load(name, batch_tokens=8) as chunked:
        (cold, _), (again, cached) = drafts(llm), drafts(llm, IDS[40:47])
        assert cached and again == cold == drafts(chunked)[0]


@pytest.mark.cuda
@pytest.mark.parametrize("name", EACH_KIND)
def test_on_cuda_the_host_waits_only_for_the_last_guess(name, monkeypatch, cuda_or_simulator):
    def start(self, *arguments):
        run = started(self, *arguments)
        if not any(self is program for _, program in llm._engine.runner._draft_programs.values()):
            return run
        events.append("start")
        return run._replace(result=lambda: events.append("wait") or run.result())

    events, started = [], Program.start
    with load(name, device="cuda") as llm:
        monkeypatch.setattr(Program, "start", start)
        assert llm._engine.runner.overlaps
        assert drafts_as_llama_cpp_s(llm, 2) == llama_cpp_drafts.expected(name)[:1]
        assert events[: 2 * GUESSES] == ["start"] * GUESSES + ["wait"] * GUESSES


@pytest.mark.cuda
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="it needs two GPUs, which are simulated")
def test_a_head_drafts_alike_on_a_gpu_where_no_layer_attends(monkeypatch):
    def drafts(**options):
        with load("qwen35", **options) as llm, drafts_seen(2) as seen:
            llm.generate(IDS[:3], greedy(4))
            return seen, [share.layers for share in llm.placement]

    monkeypatch.setenv("GPULLM_SIMULATE_CUDA", "2")
    assert drafts(device=["cuda:0", "cuda:1"], tensor_split=[1, 3]) == (drafts()[0], [(0,), (1, 2, 3)])


@pytest.mark.parametrize("name", EACH_KIND)
def test_steps_are_launched_ahead_again_whenever_nothing_is_drafted(name, monkeypatch):
    monkeypatch.setattr(model_runner, "can_overlap", lambda *_: True)
    monkeypatch.setattr(HeadDrafter, "_plan", lambda _, limits, count: (2 * (count < 3), tiny.VOCABULARY))
    params = [replace(SEEDED, max_tokens=count) for count in (40, 12, 20)]
    prompts, ahead, run_ahead = [IDS[:5], IDS[5:9], IDS[9:20]], [], Generation.run_ahead
    with load(name, draft=None) as llm:
        expected = [one.tokens for one in llm.generate_batch(prompts, params)]
    monkeypatch.setattr(Generation, "run_ahead", lambda self: ahead.append(self) or run_ahead(self))
    with load(name) as llm:
        completions = llm.generate_batch(prompts, params)
        assert [one.tokens for one in completions] == expected
        assert len(ahead) >= 30 and completions[0].usage.accepted_tokens and not completions[1].usage.drafted_tokens
        assert_nothing_is_held(llm)


def test_drafts_evict_no_checkpoint_of_a_recurrent_model():
    prompts = [IDS[:30], IDS[40:60], IDS[70:90], IDS[40:57] + IDS[:2], IDS[:27] + IDS[:2]]

    def results(draft):
        with load("qwen35", draft=draft, max_sequences=1, cache_tokens=256, cache_ram=0) as llm, drafts_seen(8):
            usages = [llm.generate(prompt, greedy(10)).usage for prompt in prompts]
            assert all(bool(usage.drafted_tokens) == bool(draft) for usage in usages)
            with llm.sequence() as sequence:  # whose second attempt goes back to before its prompt
                sequence.append(IDS[:10])
                repeating = wanting(llm, '[{"on":true},{"on":true}]', IDS[:11], json_schema=PAIRS)
                return [usage.cached_tokens for usage in usages], sequence.generate(IDS[10:11], repeating).text

    assert results("auto") == results(None) == ([0, 0, 0, 16, 26], '[{"on":true},{"on":false}]')


def test_by_default_the_head_never_shortens_the_context(tmp_path):
    shape = replace(tiny.ROWS["glm4moe"].shape, has_mtp=True, layers=4, context=32768)
    path = tiny.write(tmp_path / "model.gguf", "glm4moe", shape=shape)

    def loaded(draft, limit=None):
        with LLM(path, device="reference", draft=draft, resources=SharedResources(max_memory=limit)) as llm:
            return llm.context_length, llm.has_draft, llm.placement[0]

    share = loaded(None)[2]
    fixed, one_context = share.total_bytes - share.cache_bytes, share.cache_bytes // 8
    for limit, has_draft in (fixed + one_context, True), (fixed + one_context // 8, False):
        assert (context := loaded(None, limit)[0]) < shape.context
        assert loaded("auto", limit)[:2] == (context, has_draft)


def test_a_model_that_is_run_as_an_encoder_leaves_its_head_out():
    with load("glm4moe", draft="auto", device="reference", metadata_overrides={"glm4moe.attention.causal": False}) as x:
        assert not x.has_draft and np.isfinite(x.embed([IDS[:5]], pooling="mean")).all()


def test_drafts_go_on_through_a_context_shift():
    params = replace(SEEDED, max_tokens=70, context_shift=True)
    with load("gemma4", draft=None, context_length=32) as plain, load("gemma4", context_length=32) as llm:
        with drafts_seen(GUESSES):
            completion = llm.generate(IDS[:9], params)
        assert completion.tokens == plain.generate(IDS[:9], params).tokens and completion.usage.drafted_tokens > 70


@pytest.mark.parametrize("name", EACH_KIND)
def test_a_state_file_opens_with_or_without_the_head_and_keeps_its_drafts(name, tmp_path):
    def continued(llm, path):
        with drafts_seen(GUESSES) as seen, llm.sequence(state=path) as sequence:
            return sequence.generate(IDS[20:22], SEEDED).tokens, seen

    with load(name) as llm, load(name, draft=None) as plain:
        for one, path in (llm, tmp_path / "with"), (plain, tmp_path / "without"):
            with one.sequence() as sequence:
                sequence.append(IDS[:20])
                sequence.save(path)
        with drafts_seen(GUESSES) as seen:
            expected = llm.generate(IDS[:22], SEEDED).tokens
        assert continued(llm, tmp_path / "with") == (expected, seen)
        assert continued(llm, tmp_path / "without")[0] == continued(plain, tmp_path / "with")[0] == expected


@pytest.mark.parametrize("name", EACH_KIND)
def test_a_state_file_has_nothing_of_the_request_that_had_its_slots(name, tmp_path):
    def saved(llm):
        with llm.sequence() as sequence:
            sequence.append(IDS[:40])
            sequence.save(tmp_path / "state")
        return (tmp_path / "state").read_bytes()

    with load(name, context_length=64, cache_tokens=64) as llm:
        first = saved(llm)
        llm.generate(IDS[50:55], replace(SEEDED, max_tokens=55))
        assert saved(llm) == first


def test_a_head_in_a_file_of_its_own_drafts_as_it_does_inside(tmp_path):
    whole, shape = files("qwen35")[0], replace(tiny.ROWS["qwen35"].shape, has_mtp=True)
    with closing(ModelFile(whole)) as file:
        tensors = {name: file.data(name).view("f4").reshape(x.shape).copy() for name, x in file.tensors.items()}
    head = {name: None for name in tensors if name.startswith(f"blk.{shape.layers}.")}
    trunk = {name: None for name in tensors if name.startswith("blk.") and name not in head}
    main = tiny.write(tmp_path / "main.gguf", "qwen35", tensors=tensors | head)
    sidecar = tiny.write(tmp_path / "mtp.gguf", "qwen35", shape=shape, tensors=tensors | trunk)
    with LLM(main, draft=sidecar, device="cpu", threads=1, kv_cache_type="f32") as llm:
        assert drafts_as_llama_cpp_s(llm) == llama_cpp_drafts.expected("qwen35")
    with pytest.raises(ModelError, match=r"the MTP head is for a qwen35 with 4 layers .* this is a llama"):
        LLM(tiny.path("llama"), draft=sidecar, device="cpu")


def test_what_cannot_be_drafted_with_is_refused_by_name():
    assistant = files("gemma4")[1]
    with pytest.raises(ModelError, match="no multi-token prediction head"):
        LLM(tiny.path("qwen35"), draft="mtp", device="cpu")
    with pytest.raises(ModelError, match=r"the assistant is for a gemma4 .* this is a gemma3"):
        LLM(tiny.path("gemma3"), draft=assistant, device="cpu")
    with pytest.raises(ModelError, match="no KV cache suits its layer 0"):
        LLM(tiny.path("gemma4-experts"), draft=assistant, device="cpu")
    with pytest.raises(ModelError, match="give it as the draft"):
        LLM(assistant, device="cpu")


def test_a_faulty_head_is_an_error_only_if_it_was_asked_for(tmp_path, caplog):
    shape = replace(tiny.ROWS["qwen35"].shape, has_mtp=True)
    path = tiny.write(tmp_path / "model.gguf", "qwen35", shape=shape, tensors={"blk.4.nextn.enorm.weight": None})
    with pytest.raises(ModelError, match=r"enorm\.weight is missing"):
        LLM(path, draft="mtp", device="cpu")
    with caplog.at_level(logging.WARNING), LLM(path, device="cpu") as llm:
        assert not llm.has_draft and "enorm.weight is missing" in caplog.text


@pytest.fixture(scope="module")
def guessing_zero(tmp_path_factory):
    """Load a model that says what its sampler's biases tell it to, and whose head always guesses token 0."""
    shape = replace(tiny.ROWS["qwen35"].shape, has_mtp=True, layers=12, vocabulary=4096)
    zeros = dict.fromkeys(("output_norm.weight", "blk.12.nextn.shared_head_norm.weight"), np.zeros(shape.width, "f4"))
    path = tiny.write(tmp_path_factory.mktemp("mtp") / "model.gguf", "qwen35", shape=shape, tensors=zeros)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(footprint, "_SHORTLIST", 256)
        with LLM(path, device="cpu", threads=1, kv_cache_type="f32") as llm:
            yield llm


def saying(token, count=200):
    return greedy(count, logit_bias={token: 10})


def test_by_default_drafts_stop_when_they_miss_and_when_the_batch_grows(guessing_zero):
    right, wrong = (guessing_zero.generate(IDS[:4], saying(token)).usage for token in (0, 9))
    assert right.accepted_tokens == right.drafted_tokens >= 140
    assert wrong.accepted_tokens == 0 and 3 <= wrong.drafted_tokens <= 20
    crowd = guessing_zero.generate_batch([IDS[:4]] * (mtp.MAX_SEQUENCES + 1), saying(0, 20))
    assert not any(one.usage.drafted_tokens for one in crowd)


@pytest.mark.parametrize(("token", "vocabulary"), [(9, 256), (3000, 4096)])
def test_the_shortlist_is_for_text_that_keeps_to_it(guessing_zero, monkeypatch, token, vocabulary):
    runner, keys = guessing_zero._engine.runner, []
    planned = runner.planned_draft
    monkeypatch.setattr(runner, "planned_draft", lambda key: keys.append(key) or planned(key))
    guessing_zero.generate(IDS[:4], SamplingParams(max_tokens=60, seed=0, logit_bias={0: 31, token: 30}))
    assert keys[-1].vocabulary == vocabulary


def test_the_hit_rate_follows_the_guesses_and_returns_to_its_prior():
    random, record, tokens = np.random.default_rng(0), DraftRecord(), 0
    for rate in (0.9, 0.3):
        for _ in range(300):
            accepted = min(3, random.geometric(1 - rate) - 1)
            record.add(3, accepted, tokens := tokens + accepted + 1)
        assert record.hit_rate(tokens) == pytest.approx(rate, abs=0.15)
    assert record.hit_rate(tokens + 2000) == pytest.approx(DraftRecord().hit_rate(0), abs=1e-3)


def test_a_draft_costs_more_where_its_tokens_read_other_experts():
    dense, sparse = WeightReads(100, 0, 1), WeightReads(20, 80, 8 / 128)
    assert dense.cost(1, is_on_gpu=True) == sparse.cost(1, is_on_gpu=True) == 100
    assert sparse.cost(4, is_on_gpu=True) > 2 * dense.cost(4, is_on_gpu=True)
