"""Tests of checkpoint conversion and of the cache of converted models."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

from gpullm import LLM, ModelError, SamplingParams, Tokenizer, UnsupportedError
from gpullm.conversion import locate
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.files import GgufFile
from gpullm.files.checkpoint import Checkpoint
from gpullm.progress import no_progress
from gpullm.sampling.settings import file_settings
from tests.checkpoints import logits_of, save_checkpoint
from tests.comparing import relative_error
from tests.conversion.cases import CASES
from tests.conversion.configs import edit_json
from tests.conversion.configs.routed import LLAMA4

SAMPLE = "Objects are 12345 things,  naïve 東京 🦙\n\tand so on."
YARN = {"factor": 4.0, "original_max_position_embeddings": 32, "mscale": 2.0, "mscale_all_dim": 0.5}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture(autouse=True)
def own_models(tmp_path, monkeypatch):
    monkeypatch.setattr("gpullm.conversion.sources.cache_root", lambda: tmp_path / "cache")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.bfloat16, "shard_size": "100KB", "tie_word_embeddings": True},
        {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True, "head_dim": 24},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **YARN}},
        {
            "family": "Ministral",
            "sliding_window": 8,
            "layer_types": ["full_attention", "sliding_attention"],
            "head_dim": 16,
        },
    ],
    ids=["plain", "bfloat16-sharded-tied", "biases-head-size", "linear-rope", "llama3-rope", "yarn", "some-windows"],
)
def test_a_converted_checkpoint_gives_transformers_logits(tmp_path, settings):
    model, tokens = save_checkpoint(tmp_path / "model", **settings), np.random.default_rng(0).integers(0, 400, 70)
    with LLM(f"{tmp_path}/model:f32", device="cpu", kv_cache_type="f32") as llm, llm.sequence() as sequence:
        assert relative_error(sequence.append(tokens, all_logits=True), logits_of(model, tokens)) < 1e-4
        assert llm.tokenizer.encode(SAMPLE) == transformers.AutoTokenizer.from_pretrained(tmp_path / "model").encode(
            SAMPLE
        )


@pytest.mark.parametrize("length", [7, 8, 9, 25])
def test_a_window_of_8_gives_the_same_logits_however_the_tokens_come(tmp_path, device, length):
    model = save_checkpoint(tmp_path / "model", family="Mistral", sliding_window=8, num_hidden_layers=1)
    tokens = np.random.default_rng(0).integers(0, 400, length)
    with LLM(f"{tmp_path}/model:f32", device=device, kv_cache_type="f32") as llm, llm.sequence() as other:
        for cuts in ([], [3, 4, 6, *range(10, length, 11)]):
            with llm.sequence() as sequence:
                steps = [(sequence.append(part, all_logits=True), other.append([7])) for part in np.split(tokens, cuts)]
            error = relative_error(np.concatenate([logits for logits, _ in steps]), logits_of(model, tokens))
            assert error < (3e-3 if device == "cuda" else 1e-4)


def test_llama_4_s_chunks_and_temperature_are_those_of_transformers(tmp_path):
    """The other tests of it end long before the 8,192 tokens that llama.cpp takes for both lengths."""
    settings = LLAMA4 | {"attention_chunk_size": 8, "floor_scale": 5, "attn_scale": 0.3}
    model, tokens = save_checkpoint(tmp_path / "model", "Llama4", **settings), np.arange(5, 45)
    with LLM(f"{tmp_path}/model:f32", device="reference", kv_cache_type="f32") as llm, llm.sequence() as sequence:
        logits = [sequence.append(part, all_logits=True) for part in np.split(tokens, [7, 8, 9, 30])]
    assert relative_error(np.concatenate(logits), logits_of(model, tokens)) < 1e-4


def test_the_default_is_q8_0_with_a_version_and_is_made_once(tmp_path):
    save_checkpoint(folder := tmp_path / "model")
    stages = []
    path = locate(folder, lambda stage, done, total: stages.append(stage))
    reader = gguf.GGUFReader(path)
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    assert [types[f"blk.0.{name}.weight"] for name in ("attn_q", "attn_norm", "ffn_down")] == ["Q8_0", "F32", "F16"]
    assert reader.fields["gpullm.converter_version"].contents() == 3
    assert set(stages) == {"Converting to Q8_0"}
    assert locate(folder, lambda *report: pytest.fail("converted again")) == path
    save_checkpoint(folder, rms_norm_eps=0.5)
    assert set(path.parent.iterdir()) == {path, path.with_suffix(".json")}
    newer = locate(folder, no_progress)
    assert newer != path
    assert set(path.parent.iterdir()) == {newer, newer.with_suffix(".json")}


def test_every_end_token_of_the_configuration_is_kept(tmp_path):
    save_checkpoint(folder := tmp_path / "model", eos_token_id=[1, 77, 78])
    assert Tokenizer.from_file(locate(folder, no_progress)).end_tokens == {1, 77, 78}


def test_the_recommended_samplers_become_the_files_defaults(ours):
    settings = file_settings(GgufFile(ours("llama3")).metadata)
    assert (settings.temperature, settings.top_k, settings.repeat_penalty) == pytest.approx((0.6, 20, 1.05))


def test_a_change_of_pooling_converts_a_folder_again(tmp_path, saved):
    shutil.copytree(saved("bert")[0], folder := tmp_path / "model")
    assert GgufFile(locate(folder, no_progress)).metadata["bert.pooling_type"] == gguf.PoolingType.CLS
    edit_json(folder / "1_Pooling/config.json", pooling_mode="mean")
    assert GgufFile(locate(folder, no_progress)).metadata["bert.pooling_type"] == gguf.PoolingType.MEAN


@pytest.mark.parametrize("name", ["mixtral", "qwen3moe"])
def test_experts_give_the_same_tensors_saved_one_by_one_or_in_stacks(tmp_path, saved, ours, name):
    shutil.copytree(saved(name)[0], folder := tmp_path / "model")
    saved(name)[1].save_pretrained(folder, save_original_format=False)
    assert Checkpoint(folder).shapes.keys() != Checkpoint(saved(name)[0]).shapes.keys()
    files = GgufFile(ours(name)), GgufFile(locate(f"{folder}:F32", no_progress))
    apart, stacked = ({tensor: file.data(tensor).tobytes() for tensor in file.tensors} for file in files)
    assert apart == stacked


@pytest.mark.parametrize("name", ["mixtral", "qwen35moe", "gpt-oss", "gpt-oss-mxfp4", "qwen35", "gpt2"])
def test_tensors_are_read_a_few_rows_at_a_time(tmp_path, monkeypatch, saved, ours, name):
    """Pieces of seven rows or so straddle every seam between experts, heads and joined matrices."""
    expected, sizes, stored = ours(name).read_bytes(), [], LazyTensor.stored

    def watched(*arguments, **options):
        part = stored(*arguments, **options)

        def read(rows):
            sizes.append((values := part.read(rows)).size)
            return values

        return replace(part, read=read)

    monkeypatch.setattr(LazyTensor, "stored", watched)
    monkeypatch.setattr("gpullm.conversion.rounding._VALUES_AT_A_TIME", 700)
    assert locate(f"{saved(name)[0]}:F32", no_progress).read_bytes() == expected
    assert max(sizes) <= 700


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_may_be_saved_by_any_editor(tmp_path, encoding):
    save_checkpoint(folder := tmp_path / "model")
    (template := folder / "chat_template.jinja").write_text("Grüße\n{{ messages }}", "utf-8")
    expected = locate(folder, no_progress).read_bytes()
    assert template.read_bytes() in expected
    for path in (*folder.glob("*.json"), template):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert locate(folder, no_progress).read_bytes() == expected
    template.write_text("Grüße", "latin-1")
    with pytest.raises(ModelError, match="jinja is neither UTF-8 nor UTF-16"):
        locate(folder, no_progress)


def test_an_abandoned_conversion_leaves_nothing(tmp_path):
    def interrupt(stage, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    save_checkpoint(folder := tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        locate(folder, interrupt)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_truncated_safetensors_and_unknown_types_are_named(tmp_path):
    save_checkpoint(folder := tmp_path / "model")
    with pytest.raises(UnsupportedError, match="cannot write the type IQ2_XS without"):
        locate(f"{folder}:IQ2_XS", no_progress)
    (weights := folder / "model.safetensors").write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors: missing, truncated"):
        locate(folder, no_progress)


def test_a_damaged_conversion_is_made_again(tmp_path):
    save_checkpoint(folder := tmp_path / "model")
    sound = (path := locate(folder, no_progress)).read_bytes()
    changed = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (sound.index(b"</s>"), len(sound) // 2)]
    for damaged in (b"", sound[: len(sound) // 2], *changed):
        path.write_bytes(damaged)
        assert locate(folder, no_progress).read_bytes() == sound


@pytest.mark.parametrize(("name", "is_made_again"), [("mixtral", True), ("qwen2", False)])
def test_a_conversion_of_version_1_is_made_again_only_if_it_may_lack_keys(tmp_path, monkeypatch, name, is_made_again):
    CASES[name].save(folder := tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr("gpullm.conversion.convert.FORMAT_VERSION", 1)
        (path := locate(folder, no_progress)).with_suffix(".json").unlink()

    def unreachable(*arguments):
        raise ModelError("the source is gone")

    with monkeypatch.context() as patch:
        patch.setattr("gpullm.conversion.cached.convert_folder", unreachable)
        assert locate(folder, no_progress) == path
    assert GgufFile(locate(folder, no_progress)).metadata["gpullm.converter_version"] == (3 if is_made_again else 1)


def test_every_end_token_ends_generation(tmp_path):
    save_checkpoint(folder := tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=(ends := [1, 20, 21, 22, 23]))
    with LLM(folder, device="reference") as llm:
        assert llm.tokenizer.end_tokens == set(ends)
        assert llm.generate([5], SamplingParams(max_tokens=2, logit_bias={23: 1000})).finish_reason == "stop"


@pytest.mark.parametrize("scheme", ["first", "always", "never", "prepend"])
def test_spaces_around_added_tokens_are_the_checkpoint_s_own(tmp_path, scheme):
    CASES["mixtral"].save(folder := tmp_path / "model")
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    theirs.normalizer = tokenizers.normalizers.Sequence(steps) if scheme == "prepend" else None
    theirs.pre_tokenizer = (
        None if scheme == "prepend" else tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)
    )
    definition = json.loads(theirs.to_str())
    next(token for token in definition["added_tokens"] if token["content"] == "<unk>")["single_word"] = True
    (folder / "tokenizer.json").write_text(text := json.dumps(definition))
    theirs, ours = tokenizers.Tokenizer.from_str(text), Tokenizer.from_file(locate(folder, no_progress))
    for sample in ("<s>user\nhello</s>", "a<s> b </s>c", " a", "the <unk> the<unk> (<unk>)"):
        assert ours.encode(sample, add_special=False) == theirs.encode(sample, add_special_tokens=False).ids, sample
