"""`embed` and `rerank`. What the models compute is held to llama.cpp and transformers elsewhere."""

import numpy as np
import pytest

from gpullm import ContextOverflowError, ModelError, UnsupportedError
from tests.comparing import relative_error
from tests.engine.small import IDS, assert_nothing_is_held, greedy, lora_tensors, tokens_run, write_lora
from tests.models import tiny

TEXTS = [IDS[:9], IDS[20:21], IDS[30:55], IDS[:9]]


@pytest.mark.parametrize("name", ["bert", "nomic-bert", "qwen3-embedder", "gemma2", "mamba", "t5"])
def test_each_pooling_of_a_batch_is_that_of_each_text_alone(load, name):
    llm, reference = load(tiny.path(name)), load(tiny.path(name), device="reference")
    alone = [reference.embed([text], pooling="none", normalize=False) for text in TEXTS]
    pooled = {"none": np.concatenate(alone), "mean": [x.mean(0) for x in alone]}
    pooled |= {"cls": [x[0] for x in alone], "last": [x[-1] for x in alone]}
    for pooling, expected in pooled.items():
        actual = llm.embed(TEXTS, pooling=pooling, normalize=False)
        assert actual.dtype == np.float32 and relative_error(actual, np.array(expected)) < 1e-4
    usual = np.array(pooled["mean" if "bert" in name or name == "t5" else "last"])
    assert relative_error(llm.embed(iter(TEXTS)), usual / np.linalg.norm(usual, axis=1, keepdims=True)) < 1e-4
    assert llm.embed([]).shape == (0, usual.shape[1])
    assert_nothing_is_held(llm)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["bert", "qwen3-embedder"])
def test_a_batch_on_cuda(load, name):
    actual, expected = (load(tiny.path(name), device=device).embed(TEXTS[:2]) for device in ("cuda", "reference"))
    assert relative_error(actual, expected) < 3e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_bert_with_mpnet_s_bias_in_a_batch(load, device, tolerance, tmp_path):
    bias = np.random.default_rng(0).uniform(-3, 3, (32, 4)).astype(np.float32)
    changes = {"keys": {"attention.relative_buckets_count": 32}, "tensors": {"blk.0.attn_rel_b.weight": bias}}
    reference = load(path := tiny.write(tmp_path / "model.gguf", "bert", **changes), device="reference")
    expected = np.concatenate([reference.embed([text]) for text in TEXTS[:3]])
    assert relative_error(load(path, device=device).embed(TEXTS[:3]), expected) < tolerance


def test_an_encoder_packs_whole_texts_into_steps_and_gives_a_long_one_its_own(load, monkeypatch):
    options = {"context_length": 700, "cache_tokens": 1000, "max_sequences": 3}
    llm, texts = load(tiny.path("nomic-bert"), **options), [IDS[:size] for size in (300, 200, 20, 600, 1, 1, 1, 1)]
    counts, actual = tokens_run(llm, monkeypatch), llm.embed(texts)
    assert counts == [500, 20, 600, 3, 1]
    assert relative_error(actual, load(tiny.path("nomic-bert"), device="reference", **options).embed(texts)) < 1e-4


@pytest.mark.parametrize("pooling", ["mean", "none", "last"])
def test_a_decoder_s_text_may_take_several_steps_and_be_preempted(load, pooling, monkeypatch):
    llm, reference = (load(tiny.path("qwen3"), device=device, context_length=600) for device in ("cpu", "reference"))
    scheduler, step = llm._engine.scheduler, llm._engine.core.step
    monkeypatch.setattr(llm._engine.core, "step", lambda: (step(), scheduler._preempt_for_room()))
    actual, expected = (model.embed([IDS[:590]], pooling=pooling) for model in (llm, reference))
    assert scheduler.preemptions and relative_error(actual, expected) < 1e-4


def test_the_last_token_s_vector_and_a_score_reuse_prefixes(load, monkeypatch):
    llm = load(tiny.path("qwen3-reranker"))
    query, counts = "w260 w261 w262 w263 w264 w265", tokens_run(llm, monkeypatch)
    llm.generate(IDS[:30], greedy(1)), llm.embed([IDS[:33]], pooling="last"), llm.embed([IDS[:33]], pooling="mean")
    first, again = llm.rerank(query, ["w266"]), llm.rerank(query, ["w266"])
    assert counts[:3] == [30, 3, 33] and counts[4:] == [1] and np.allclose(first, again, atol=1e-5)


@pytest.mark.parametrize("name", ["bert-reranker", "qwen3-reranker"])
def test_documents_are_scored_together_as_they_are_alone(load, name, device, tolerance):
    llm, reference = load(tiny.path(name), device=device), load(tiny.path(name), device="reference")
    documents = ["w262 w263 w264", "", "w265"]
    actual, expected = llm.rerank("w260 w261", documents), [reference.rerank("w260 w261", [x])[0] for x in documents]
    assert actual.dtype == np.float32 and relative_error(actual[None], np.array([expected])) < tolerance
    assert len(set(expected)) == 3 and llm.rerank("w260", []).shape == (0,)


def test_truncating_keeps_a_text_s_start_and_its_closing_token(load):
    llm, words = load(tiny.path("bert-reranker"), context_length=12), [f"w{260 + at % 9}" for at in range(40)]
    long, fitting = " ".join(words), " ".join(words[:10])
    assert len(llm.tokenize(fitting)) == 12
    actual = llm.embed([long, llm.tokenize(long), "w260"], pooling="mean", truncate=True)
    assert np.array_equal(actual, llm.embed([fitting, fitting, "w260"], pooling="mean"))
    assert llm.rerank("w261", [long], truncate=True) == llm.rerank("w261", [" ".join(words[:8])])
    assert llm.rerank(long, [fitting], truncate=True) == llm.rerank(" ".join(words[:5]), [" ".join(words[:4])])


def test_adapters_change_vectors_and_scores(load, tmp_path):
    llm, shape = load(tiny.path("qwen3-reranker")), tiny.ROWS["qwen3-reranker"].shape
    adapters = [llm.load_adapter(write_lora(tmp_path / "lora.gguf", lora_tensors(shape), architecture="qwen3"))]
    assert relative_error(llm.embed(TEXTS, pooling="last", adapters=adapters), llm.embed(TEXTS, pooling="last")) > 0.01
    assert abs(llm.rerank("w260", ["w261"], adapters=adapters) - llm.rerank("w260", ["w261"])) > 1e-3


@pytest.mark.parametrize(
    ("name", "call", "error", "message"),
    [
        ("bert", lambda llm: llm.embed("one text"), TypeError, "texts must be a list of texts, not str"),
        (
            "bert",
            lambda llm: llm.embed([[5], IDS[:513]]),
            ContextOverflowError,
            "text 1 has 513 tokens, and the .* 512",
        ),
        ("bert", lambda llm: llm.embed([[5], []]), ValueError, "text 1 has no tokens"),
        ("bert", lambda llm: llm.embed([[5]], pooling="max"), ValueError, "one of mean, cls, last, none, not 'max'"),
        ("bert", lambda llm: llm.embed([[5]], normalize="no"), TypeError, "normalize"),
        ("bert", lambda llm: llm.rerank("a", ["b"]), UnsupportedError, "has no classifier"),
        ("bert", lambda llm: llm.generate([5]), UnsupportedError, "is an encoder, .* use embed$"),
        ("bert", lambda llm: llm.score([5, 6]), UnsupportedError, "is an encoder"),
        ("bert-reranker", lambda llm: llm.sequence(), UnsupportedError, "use embed or rerank"),
        ("bert-reranker", lambda llm: llm.embed([[5]]), ValueError, "use rerank, or name a pooling"),
        ("bert-reranker", lambda llm: llm.rerank("a", "b"), TypeError, "documents must be a list"),
        ("bert-reranker", lambda llm: llm.rerank(None, []), TypeError, "query must be a string"),
        ("bert-reranker", lambda llm: llm.rerank("a", ["b", 5]), TypeError, "document 1 must be a string"),
        ("bert-reranker", lambda llm: llm.rerank("a", ["b " * 600]), ContextOverflowError, "query with document 0"),
    ],
)
def test_a_mistake_is_named_and_runs_nothing(load, name, call, error, message):
    with pytest.raises(error, match=message):
        call(llm := load(tiny.path(name), device="reference"))
    assert not llm._engine.core.steps


def test_a_cross_encoder_that_has_lost_its_pooler_is_refused(load, tmp_path):
    classifier = {"cls.output.weight": np.ones((1, tiny.HIDDEN_SIZE), np.float32)}
    with pytest.raises(UnsupportedError, match=r"lacks its pooler.*`gpullm convert`"):
        load(tiny.write(tmp_path / "bert.gguf", "bert", tensors=classifier), device="reference")


def test_an_encoder_takes_no_draft(load):
    with pytest.raises(UnsupportedError, match="no use for a draft"):
        load(tiny.path("bert"), draft="lookup")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("name", "value"), [("token_embd_norm", np.nan), ("blk.1.layer_output_norm", np.inf)])
def test_damaged_weights_give_an_error_and_no_nan_or_warning(load, tmp_path, name, value):
    broken = {f"{name}.weight": np.full(tiny.HIDDEN_SIZE, value, np.float32)}
    with pytest.raises(ModelError, match="not finite"):
        load(tiny.write(tmp_path / "bert.gguf", "bert", tensors=broken)).embed(TEXTS)


def test_a_file_that_claims_to_rank_without_a_classifier_embeds_with_a_named_pooling(load):
    llm = load(tiny.path("bert"), device="reference", metadata_overrides={"bert.pooling_type": 4})
    with pytest.raises(ModelError, match="no classifier; name a pooling"):
        llm.embed(TEXTS)
    plain = load(tiny.path("bert"), device="reference")
    assert np.array_equal(llm.embed(TEXTS, pooling="cls"), plain.embed(TEXTS, pooling="cls"))
