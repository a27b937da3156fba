"""On the CPU, a token's logits are the same bit for bit however its step came about.

On CUDA a repeat's are, and with `deterministic` all of them.
"""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.small import IDS, greedy, lora_tensors, watched, write_lora
from tests.models import tiny
from tests.models.tiny import write_model

CONTEXT = 1400  # so that splits grow beyond their shortest length
LONG_WINDOW = 333  # which spans several splits, and is no multiple of a block

# The row, its weight format, and its KV cache's type.
KINDS = {
    "dense": ("llama", "Q8_0", "f16"),
    "windowed": ("gemma2", "Q4_0", "q8_0"),
    "long window": ("gpt-oss", "MXFP4", "f16"),
    "recurrent": ("qwen35", "Q4_0", "f16"),
    "experts": ("qwen3moe", "Q8_0", "f16"),
    "every cache": ("every-cache", "Q8_0", "f16"),
    "mamba": ("mamba", "F16", "f16"),
    "mamba-2": ("nemotron_h", "Q8_0", "f16"),
    "rwkv": ("rwkv6", "Q8_0", "f16"),
    "floats": ("gemma4-experts", "F32", "f32"),
}


@pytest.fixture(params=KINDS)
def load_kind(request, load, tmp_path):
    name, dtype, cache_type = KINDS[request.param]
    keys = {"context_length": CONTEXT} | ({"attention.sliding_window": LONG_WINDOW} if name == "gpt-oss" else {})
    path = tiny.write(tmp_path / "model.gguf", name, dtype=dtype, keys=keys)
    return lambda **options: load(path, kv_cache_type=cache_type, **options)


def alone(llm, tokens):
    """The logits after each token, from steps of that one token."""
    with llm.sequence() as sequence:
        return np.concatenate([sequence.append([token]) for token in tokens])


def test_chunks_and_threads(load_kind):
    random, tokens = np.random.default_rng(0), IDS[:1300]
    expected = alone(load_kind(), tokens)
    for threads in (2, 3):
        sequence, start = load_kind(threads=threads).sequence(), 0
        while start < len(tokens):
            stop = min(len(tokens), start + random.choice([2, 3, 4, 5, 16, 17, 60, 128, 300]))
            has_all = random.random() < 0.7
            actual = sequence.append(tokens[start:stop], all_logits=bool(has_all))
            assert np.array_equal(actual, expected[start if has_all else stop - 1 : stop]), (start, stop)
            start = stop


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_batches_prefix_reuse_preemption_and_drafts(load_kind, draft):
    random = np.random.default_rng(1)
    shared = [IDS[:0], IDS[:40], IDS[:400]]
    prompts = [shared[random.integers(3)] + IDS[at : at + random.integers(1, 60)] for at in range(500, 1400, 75)]
    params = greedy(24, logit_bias=dict.fromkeys(range(260, 263), 30.0))  # a text that repeats itself gets drafts
    reference = load_kind()
    expected = [watched(reference, [prompt], replace(params, cache_prompt=False))[1][0] for prompt in prompts]

    llm = load_kind(threads=2, draft=draft, context_length=512, cache_tokens=600)
    for _ in range(2):
        completions, logits = watched(llm, prompts, params)
        assert [np.array_equal(*pair) for pair in zip(logits, expected, strict=True)] == [True] * len(prompts)
    assert llm.activity.preemptions
    assert any(completion.usage.cached_tokens for completion in completions)
    assert bool(draft) == any(completion.usage.accepted_tokens for completion in completions)


@pytest.mark.parametrize("name", ["bert", "nomic-bert", "qwen3-embedder", "gemma-embedding"])
def test_a_text_has_the_same_vector_in_any_batch(load, name, tmp_path):
    keys = {"attention.sliding_window": 90} if name == "gemma-embedding" else {}  # which spans blocks of keys
    llm = load(tiny.write(tmp_path / "model.gguf", name, dtype="Q8_0", keys=keys), threads=2)
    texts = [IDS[at : at + length] for at, length in enumerate([1, 3, 200, 47, 4, 160, 31])]
    assert np.array_equal(llm.embed(texts), np.concatenate([llm.embed([text]) for text in texts]))


def test_an_encoder_decoder_in_any_batch(load, tmp_path):
    llm = load(tiny.write(tmp_path / "model.gguf", "t5", dtype="Q8_0"), threads=2)
    prompts = [IDS[at : at + length] for at, length in enumerate([2, 200, 47, 4, 160, 31])]
    for prompt, actual in zip(prompts, watched(llm, prompts, greedy(5))[1], strict=True):
        assert np.array_equal(actual, watched(llm, [prompt], greedy(5, cache_prompt=False))[1][0])


def test_with_a_lora(load, tmp_path):
    shape = tiny.ROWS["mixtral"].shape
    llm = load(write_model(tmp_path / "model.gguf", shape, "Q8_0"), threads=2)
    adapters = [llm.load_adapter(write_lora(tmp_path / "lora.gguf", lora_tensors(shape)))]
    whole = llm.sequence(adapters=adapters).append(IDS[:40], all_logits=True)
    sequence = llm.sequence(adapters=adapters)
    assert np.array_equal(whole, np.concatenate([sequence.append([token]) for token in IDS[:40]]))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "has_draft"), [("llama", False), ("gemma4", False), ("mamba", False), ("llama", True)]
)
def test_on_cuda_a_request_that_is_repeated_gives_the_same_bits(load, name, has_draft):
    llm = load(tiny.path(name), device="cuda", context_length=64, draft=tiny.path(name) if has_draft else None)
    ((first,), (expected,)), ((second,), (actual,)) = (watched(llm, [IDS[:12]], greedy(3)) for _ in range(2))
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 11)
    assert np.array_equal(actual, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_deterministic_reaches_the_card_for_a_model_and_its_draft(load, path, device):
    llm = load(device=device, deterministic=True, draft=path)
    assert llm._engine.devices.chosen[0].target.deterministic
    assert [runner.is_batch_invariant for runner in llm._engine._runners] == [True, True]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "kind", ["dense", *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS if kind != "dense")]
)
def test_deterministic_cuda_gives_the_same_bits_in_any_chunks_and_batch_and_after_reuse(load, tmp_path, kind):
    name, dtype, cache_type = KINDS[kind]
    path = tiny.write(tmp_path / "model.gguf", name, dtype=dtype, keys={"context_length": 128})
    llm, tokens = load(path, device="cuda", deterministic=True, kv_cache_type=cache_type), IDS[:70]
    with llm.sequence() as sequence:
        expected = sequence.append(tokens, all_logits=True)
    with llm.sequence() as sequence:
        chunks = [
            sequence.append(part.tolist(), all_logits=True) for part in np.split(np.array(tokens), [3, 20, 21, 69])
        ]
    assert np.array_equal(np.concatenate(chunks), expected)

    prompts = [tokens[:9], IDS[100:105], tokens[:30]]
    batched = watched(llm, prompts, greedy(2, cache_prompt=False))[1]
    expected[:, np.isinf(batched[0][0])] = -np.inf  # the end of the text, which these requests rule out
    assert np.array_equal(batched[0][0], expected[8]) and np.array_equal(batched[2][0], expected[29])
    assert np.array_equal(watched(llm, prompts[2:], greedy(2))[1][0], batched[2])
    (completion,), (reused,) = watched(llm, [tokens[:33]], greedy(1))
    assert completion.usage.cached_tokens and np.array_equal(reused[0], expected[32])


@pytest.mark.cuda
@pytest.mark.slow
def test_deterministic_cuda_gives_the_same_bits_beside_a_request_with_a_lora(load, tmp_path):
    shape = tiny.ROWS["llama"].shape
    llm = load(write_model(tmp_path / "model.gguf", shape, "Q8_0"), device="cuda", deterministic=True)
    adapters = [llm.load_adapter(write_lora(tmp_path / "lora.gguf", lora_tensors(shape)))]
    params = [greedy(2, cache_prompt=False, logprobs=3, adapters=own) for own in ([], adapters)]
    alone = [llm.generate(IDS[:5], own).logprobs for own in params]
    assert [completion.logprobs for completion in llm.generate_batch([IDS[:5]] * 2, params)] == alone
    assert alone[0] != alone[1]
