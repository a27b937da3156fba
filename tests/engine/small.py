"""A small model, adapters for it, and ways to watch the engine."""

import threading
from dataclasses import replace

import gguf
import numpy as np

from bench.shapes import Shape
from bench.synthetic import finish
from gpullm import SamplingParams
from tests.comparing import relative_error
from tests.models import tiny

SHAPE = Shape(2, 64, 96, heads=2, kv_heads=1, vocabulary=300, context=64)
TOKENS = np.random.default_rng(0).integers(3, SHAPE.vocabulary, 2000).tolist()
IDS = [3 + token % (tiny.VOCABULARY - 3) for token in TOKENS]  # for the tiny models of each architecture


def greedy(max_tokens, **options):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **options)


def watched(llm, prompts, params):
    """Generate, and return the completions and for each the logits that its tokens were sampled from."""
    seen = [[] for _ in prompts]
    each = [replace(params, logits_processor=lambda _, x, rows=rows: rows.append(x.copy()) or x) for rows in seen]
    return llm.generate_batch(prompts, each), list(map(np.array, seen))


def assert_nothing_is_held(llm):
    scheduler, kv = llm._engine.scheduler, llm._engine.runner.kv
    state = llm._engine.call(lambda: (len(scheduler.running), scheduler.num_waiting, kv.room, kv.free_sequences))
    assert state == (0, 0, kv.pool.size, kv.max_sequences)
    assert all(group.room == group.pool.size for group in kv.groups)


def cached_tokens(llm, prompts, count, cold, tolerance=1e-4):
    """Run requests, check that their logits match a cold run's, and return how many tokens each found cached."""
    completions, logits = watched(llm, prompts, greedy(count))
    for prompt, completion, actual in zip(prompts, completions, logits, strict=True):
        expected = cold(prompt + completion.tokens[:-1])[-count:]
        assert relative_error(actual[:, 3:], expected[:, 3:]) < tolerance  # the end token is banned
    assert_nothing_is_held(llm)
    return [completion.usage.cached_tokens for completion in completions]


def tokens_run(llm, monkeypatch):
    """Return a list to which each later step appends its number of tokens."""
    counts, run = [], llm._engine.runner.launch

    def counted(key, items):
        counts.append(sum(item.chunk.length for item in items))
        return run(key, items)

    monkeypatch.setattr(llm._engine.runner, "launch", counted)
    return counts


class Gate:
    """Holds the engine before each step, until a test lets it go on. `steps` has each one's tokens, by sequence."""

    def __init__(self, llm, monkeypatch):
        self.steps, self._permits, self._arrivals = [], threading.Semaphore(0), threading.Semaphore(0)
        run = llm._engine.runner.launch

        def gated(key, items):
            self.steps.append([item.chunk.length for item in items])
            self._arrivals.release()
            assert self._permits.acquire(timeout=60)
            return run(key, items)

        monkeypatch.setattr(llm._engine.runner, "launch", gated)

    def wait(self):
        """Wait until a step is held."""
        assert self._arrivals.acquire(timeout=60)

    def advance(self):
        """Let the step that is held run, and hold the next."""
        self._permits.release()
        self.wait()

    def open(self):
        self._permits.release(100_000)


def write_gguf(path, architecture, texts, tensors, alpha=None):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in texts.items():
        writer.add_string(key, value)
    if alpha is not None:
        writer.add_float32("adapter.lora.alpha", alpha)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    finish(writer)
    return path


def lora_tensors(shape, seed=0, rank=4, dtype=np.float32):
    """Return a LoRA for every matrix, in llama.cpp's layout, where the embedding's `a` has a row for each token."""
    random, tensors = np.random.default_rng(seed), {}
    for name, (*leading, columns) in shape.tensors().items():
        if leading:
            *experts, rows = leading
            is_embedding = name == "token_embd.weight"
            down, up = ((rows, rank), (columns, rank)) if is_embedding else ((rank, columns), (rows, rank))
            tensors[f"{name}.lora_a"] = random.normal(0, columns**-0.5, (*experts, *down)).astype(dtype)
            tensors[f"{name}.lora_b"] = random.normal(0, 0.1, (*experts, *up)).astype(dtype)
    return tensors


def write_lora(path, tensors, alpha=8.0, architecture="llama", kind="lora"):
    return write_gguf(path, architecture, {"general.type": "adapter", "adapter.type": kind}, tensors, alpha)


def directions(shape):
    """Return a control vector's direction for each block but the first."""
    return np.random.default_rng(5).normal(0, 0.5, (shape.layers - 1, shape.width)).astype(np.float32)


def write_control_vector(path, shape):
    tensors = {f"direction.{layer}": row for layer, row in enumerate(directions(shape), start=1)}
    return write_gguf(path, "controlvector", {"controlvector.model_hint": "llama"}, tensors)
