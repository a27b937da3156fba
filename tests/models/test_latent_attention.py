"""Multi-head latent attention: what its cache holds, what can be done to that, and the layouts of its files."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from bench.synthetic import dequantize
from gpullm import LLM, ModelError, UnsupportedError
from gpullm.files import GgufFile
from gpullm.models.weights import Weights
from tests.comparing import relative_error
from tests.engine.small import IDS, greedy, lora_tensors, write_lora
from tests.models import tiny
from tests.models.llama_cpp_outputs import expected, run

NAME = "deepseek2"
ROW = tiny.ROWS[NAME]


def load(path=None, **options):
    return LLM(path or tiny.path(NAME), **{"device": "reference", "kv_cache_type": "f32", **options})


class Unsplit(type(ROW.shape)):
    """The layout from before llama.cpp had a latent cache."""

    def keys(self):
        keys = super().keys()
        sizes = {f"attention.{kind}_length": keys.pop(f"attention.{kind}_length_mla") for kind in ("key", "value")}
        return keys | sizes | {"attention.head_count_kv": self.heads}

    def block(self, index):
        kept = {name: sizes for name, sizes in super().block(index).items() if name not in ("attn_k_b", "attn_v_b")}
        return kept | {"attn_kv_b": (self.heads * (self.head_size + self.value_size), self.latent_size)}


@pytest.mark.parametrize(("cache_type", "row_bytes"), [("f16", 2 * 576), ("q8_0", 576 // 32 * 34)])
def test_a_token_takes_one_latent_in_each_layer(tmp_path, cache_type, row_bytes):
    shape = replace(ROW.shape, latent_size=512, rotated_size=64)
    path, sizes = tiny.write_model(tmp_path / "model.gguf", shape, "F16"), []
    for tokens in (1024, 2048):
        with load(path, kv_cache_type=cache_type, cache_tokens=tokens) as llm, llm.sequence() as sequence:
            sizes.append(llm.placement[0].cache_bytes)
            sequence.append(IDS[:3]), sequence.save(tmp_path / "state")
            held = llm._engine.runner.cache.tensors.values()
            assert [tensor.nbytes for tensor in held] == [tokens * row_bytes] * shape.layers
    assert sizes[1] - sizes[0] == 1024 * shape.layers * row_bytes
    saved = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(tmp_path / "state").tensors}
    assert saved["latents.0"] == saved["latents.1"] == 3 * row_bytes
    assert not any(name.startswith(("keys", "values")) for name in saved)


@pytest.mark.parametrize(("dtype", "tolerance"), [("F32", 1e-5), ("Q8_0", 2e-3)])  # whose keys become F16
def test_an_older_file_gives_the_same_as_its_split_matrices(tmp_path, dtype, tolerance):
    shape, keys = Unsplit(**vars(ROW.shape)), ROW.metadata(ROW.keys)
    old = tiny.write_model(tmp_path / "old.gguf", shape, lambda name: dtype if "kv_b" in name else "F32", metadata=keys)
    file, tensors = GgufFile(old), {}
    for name, entry in file.tensors.items():
        values = dequantize(file.data(name), entry.dtype).reshape(entry.shape)
        if "kv_b" in name:
            k, values = np.split(values.reshape(shape.heads, -1, shape.latent_size), [shape.head_size], axis=1)
            tensors[name.replace("kv_b", "k_b")] = k.swapaxes(1, 2).copy()
        tensors[name.replace("kv_b", "v_b")] = values.copy()
    new = tiny.write_model(tmp_path / "new.gguf", ROW.shape, "F32", metadata=keys, tensors=tensors)
    assert relative_error(run(NAME, old, steps=1), run(NAME, new, steps=1)) < tolerance
    sizes = shape.heads, shape.head_size + shape.value_size, shape.latent_size
    leaf = Weights(file).unflattened("blk.0.attn_kv_b.weight", *sizes, layer=0, rows=range(32), transposed=True)
    with leaf.reader(100, leaf.nbytes - 5000) as piece:  # an upload may ask for any range
        assert np.array_equal(piece, leaf.read().ravel()[100:-5000])


@pytest.mark.parametrize(
    ("key", "value", "is_noticed"),
    [
        ("rope.scaling.yarn_log_multiplier", 0.1, True),
        ("rope.scaling.yarn_attn_factor", 1.2, True),
        ("expert_gating_func", 1, True),
        ("expert_gating_func", None, False),  # as in GLM-4.7-Flash's first files
    ],
)
def test_which_settings_matter(key, value, is_noticed):
    actual = run(NAME, steps=0, metadata_overrides=ROW.metadata({key: value}))
    error = relative_error(actual, expected(NAME)[: len(actual)])
    assert error > 6e-3 if is_noticed else error < 1e-4


@pytest.mark.parametrize(
    ("device", "cache_type", "tolerance"),
    [("cpu", "f32", 1e-4), ("reference", "q8_0", 0.05), pytest.param("cuda", "f32", 3e-3, marks=pytest.mark.cuda)],
)
def test_a_shift_turns_only_the_end_of_a_latent(device, cache_type, tolerance):
    with load() as exact, load(device=device, kv_cache_type=cache_type, threads=1) as llm:
        (sequence := llm.sequence()).append(IDS[:3])
        sequence.shift(0, None, 30)
        assert relative_error(sequence.append(IDS[3:4]), exact.sequence().append(IDS[:4])) < tolerance


def test_chunks_and_threads_do_not_change_one_bit():
    tokens = IDS[:330]  # three splits
    with load(device="cpu", threads=1) as llm, llm.sequence() as sequence:
        alone = np.concatenate([sequence.append([token]) for token in tokens])
    with load(device="cpu", threads=2) as llm, llm.sequence() as sequence:
        chunks = [sequence.append(part, all_logits=True) for part in np.split(tokens, [17, 200, 203, 210])]
    assert np.array_equal(np.concatenate(chunks), alone)


def test_latents_come_back_from_the_prompt_cache(tmp_path):
    def ask():
        with load(prompt_cache=tmp_path) as llm:
            return llm.generate(IDS[:40], greedy(3, logprobs=0))

    first, again = ask(), ask()
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 39)
    assert [one.logprob for one in again.logprobs] == pytest.approx([one.logprob for one in first.logprobs], abs=1e-4)


def test_a_lora_may_change_all_but_the_up_projections(tmp_path):
    lora = {name: x for name, x in lora_tensors(ROW.shape).items() if ".attn_" in name}
    allowed, merged = (
        {name: x for name, x in lora.items() if "k_b" not in name and "v_b" not in name},
        tiny.weights(NAME),
    )
    for name in merged.keys() & {name.removesuffix(".lora_a") for name in allowed}:
        merged[name] += 2 * lora[f"{name}.lora_b"] @ lora[f"{name}.lora_a"]
    with load() as llm, load(tiny.write(tmp_path / "merged.gguf", NAME, tensors=merged)) as other:
        adapter = llm.load_adapter(write_lora(tmp_path / "lora.gguf", allowed, architecture=NAME))
        assert relative_error(llm.sequence(adapters=[adapter]).append(IDS[:5]), other.sequence().append(IDS[:5])) < 1e-4
        with pytest.raises((ModelError, UnsupportedError), match=r"attn_[kv]_b"):
            llm.load_adapter(write_lora(tmp_path / "all.gguf", lora, architecture=NAME))


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="one latent, with one type, and not Q8_0/F32"):
        load(key_cache_type="q8_0")
    with pytest.raises(ModelError, match="key_length is 64, but the latent and RoPE's dimensions imply 96"):
        load(metadata_overrides=ROW.metadata({"attention.key_length": 64}))
    path = tiny.write_model(tmp_path / "model.gguf", replace(ROW.shape, latent_size=48, rotated_size=16), "F32")
    with pytest.raises(UnsupportedError, match="multiples of 32, not 48 and 16"):
        load(path, kv_cache_type="q8_0")
