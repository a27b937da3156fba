import io
import json

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers

from gpullm import LLM, ModelError, Tokenizer, UnsupportedError
from gpullm.conversion import locate
from gpullm.progress import no_progress
from tests.checkpoints import TEXT, logits_of, save_checkpoint
from tests.comparing import relative_error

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
    ],
    ids=["plain", "bfloat16-sharded-tied", "biases-head-size", "linear-rope", "llama3-rope", "yarn"],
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


def test_a_sentence_piece_vocabulary_keeps_its_ids(tmp_path):
    save_checkpoint(folder := tmp_path / "model", vocab_size=600)
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(TEXT).splitlines()),
        model_writer=trained,
        **{"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    )
    (source := tmp_path / "source").mkdir()
    (source / "tokenizer.model").write_bytes(trained.getvalue())
    transformers.LlamaTokenizer.from_pretrained(source, add_bos_token=True).save_pretrained(folder)
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    tokenizer = Tokenizer.from_file(locate(folder, no_progress))
    for text in (SAMPLE, *TEXT):
        assert tokenizer.encode(text) == original.encode(text, add_bos=True)


def test_the_default_is_q8_0_with_a_version_and_is_made_once(tmp_path):
    save_checkpoint(folder := tmp_path / "model")
    stages = []
    path = locate(folder, lambda stage, done, total: stages.append(stage))
    reader = gguf.GGUFReader(path)
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    assert [types[f"blk.0.{name}.weight"] for name in ("attn_q", "attn_norm", "ffn_down")] == ["Q8_0", "F32", "F16"]
    assert reader.fields["gpullm.converter_version"].contents() == 1
    assert set(stages) == {"Converting to Q8_0"}
    assert locate(folder, lambda *report: pytest.fail("converted again")) == path
    save_checkpoint(folder, rms_norm_eps=0.5)
    assert list(path.parent.iterdir()) == [path]
    newer = locate(folder, no_progress)
    assert list(path.parent.iterdir()) == [newer] != [path]


def test_every_end_token_of_the_configuration_is_kept(tmp_path):
    save_checkpoint(folder := tmp_path / "model", eos_token_id=[1, 77, 78])
    assert Tokenizer.from_file(locate(folder, no_progress)).end_tokens == {1, 77, 78}


def test_a_missing_output_matrix_is_not_taken_for_a_tied_one(tmp_path):
    save_checkpoint(folder := tmp_path / "model", tie_word_embeddings=True)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False})
    )
    with pytest.raises(ModelError, match="there is no lm_head"):
        locate(folder, no_progress)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_may_be_saved_by_any_editor(tmp_path, encoding):
    save_checkpoint(folder := tmp_path / "model")
    expected = locate(folder, no_progress).read_bytes()
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert locate(folder, no_progress).read_bytes() == expected


def test_an_abandoned_conversion_leaves_nothing(tmp_path):
    def interrupt(stage, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    save_checkpoint(folder := tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        locate(folder, interrupt)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model_type": "bloom"}, UnsupportedError, "model type 'bloom'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, UnsupportedError, "rope scaling 'longrope'"),
        ({"hidden_size": None}, ModelError, "hidden_size is missing"),
        ({"num_hidden_layers": -1}, ModelError, "num_hidden_layers must be a whole number"),
        ({"vocab_size": 10}, ModelError, "vocab_size is 10"),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_says_why(tmp_path, change, error, message):
    save_checkpoint(folder := tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(error, match=message):
        locate(folder, no_progress)


def test_truncated_safetensors_and_unknown_types_are_named(tmp_path):
    save_checkpoint(folder := tmp_path / "model")
    with pytest.raises(UnsupportedError, match="cannot write the type IQ2_XS; the choices are"):
        locate(f"{folder}:IQ2_XS", no_progress)
    (weights := folder / "model.safetensors").write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors: missing, truncated"):
        locate(folder, no_progress)
