"""Qwen3.8-Flash-Next's n-grams and selected blocks are right however a sequence is cut, and its table stays on disk."""

import gguf
import numpy as np
import pytest

from gpullm import LLM, UnsupportedError, loading
from gpullm.backends.buffers import resident_bytes
from gpullm.engine import model_runner
from gpullm.files import GgufFile, writer
from tests.comparing import relative_error
from tests.engine.small import IDS, assert_nothing_is_held, cached_tokens, greedy, watched
from tests.engine.test_overlap import counting
from tests.models import tiny

NAME, TABLE = "qwen4exp", "per_layer_token_embd.weight"
TEXT = [*IDS[:9], 2, *IDS[9:17], 2, 2, *IDS[17:60]]  # 2 is the end token, which no n-gram reaches across
FIRST_ROW = 48 * 2**30 // 128


@pytest.fixture(scope="module")
def whole():
    """Return the CPU's logits after each token, from one step."""
    with LLM(tiny.path(NAME), device="cpu", kv_cache_type="f32", threads=1) as llm:

        def logits(tokens):
            with llm.sequence() as sequence:
                return sequence.append(tokens, all_logits=True)

        yield logits


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """Return the tiny model with 48 GiB of unused rows before its table's own. They are a hole in the file."""
    source, path = GgufFile(tiny.path(NAME)), tmp_path_factory.mktemp("ngrams") / "huge.gguf"
    key, (rows, size) = f"{NAME}.ple.head_offsets", source.tensors[TABLE].shape
    entries = {**source.entries(), key: writer.encoded(source.metadata[key] + np.uint64(FIRST_ROW))}
    others = [
        writer.TensorStream(x.name, x.dtype, x.shape, [source.data(x.name)])
        for x in source.tensors.values()
        if x.name != TABLE
    ]
    writer.write(
        path,
        entries,
        [*others, writer.TensorStream(TABLE, "F32", (FIRST_ROW + rows, size), [])],
        gguf.GGUF_DEFAULT_ALIGNMENT,
    )
    with path.open("r+b") as file:
        file.seek(4 * size * FIRST_ROW, 2)
        file.write(source.data(TABLE).tobytes())
    yield path
    path.unlink()


@pytest.fixture
def unhashed(monkeypatch):
    """Spare a first load its one pass over the file."""
    monkeypatch.setattr(loading, "weights_digest", lambda *arguments: "")


def test_chunks_forks_prefixes_and_files_change_no_bit(load, whole, tmp_path):
    llm, expected, random = load(tiny.path(NAME)), whole(TEXT), np.random.default_rng(0)
    sequence, done = llm.sequence(), 0
    while done < len(TEXT):
        with sequence.fork() as fork:  # which goes elsewhere from the middle of a block and of an n-gram
            fork.append(IDS[100:103])
        if done % 3 == 1:
            sequence.save(tmp_path / "state"), sequence.close()
            sequence = llm.sequence(state=tmp_path / "state")
        chunk = slice(done, done := done + random.integers(1, 5))
        assert np.array_equal(sequence.append(TEXT[chunk], all_logits=True), expected[chunk])
    sequence.close()
    prompts = [TEXT[:30], TEXT[:30] + IDS[200:203], IDS[300:341]]
    assert cached_tokens(llm, prompts, 3, whole, tolerance=1e-30) == [0, 30, 0]


def test_rejected_drafts_leave_nothing_behind(load, tmp_path):
    similar = tiny.write(tmp_path / "draft.gguf", NAME, keys={"attention.layer_norm_rms_epsilon": 0.01})
    plain, drafting = load(tiny.path(NAME)), load(tiny.path(NAME), draft=similar)
    prompts, params = [TEXT[:9], TEXT[:22]], greedy(24, logprobs=0)
    completions = drafting.generate_batch(prompts, params)
    assert [x.logprobs for x in completions] == [x.logprobs for x in plain.generate_batch(prompts, params)]
    assert 0 < sum(x.usage.accepted_tokens for x in completions) < sum(x.usage.drafted_tokens for x in completions)
    assert_nothing_is_held(drafting)


def test_tokens_that_are_fed_back_on_the_device_join_their_ngrams(load, whole, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(model_runner, "can_overlap", lambda plan, config: True)
    llm = counting(load(tiny.path(NAME), device=device, context_length=tiny.CONTEXT), monkeypatch)
    tokens = llm.generate(TEXT[:4], greedy(10)).tokens
    assert tokens == (whole(TEXT[:4] + tokens)[3:-1, 3:].argmax(axis=1) + 3).tolist()
    assert sum(llm.ahead) >= 8


def test_hidden_states_have_every_stream(load):
    assert load(tiny.path(NAME)).sequence().hidden_states(TEXT[:3], layers=[0]).shape == (1, 3, 4 * tiny.HIDDEN_SIZE)


@pytest.mark.parametrize(
    "options", [{}, {"repack": True, "mlock": True}, pytest.param({"device": "cuda"}, marks=pytest.mark.cuda)]
)
def test_a_table_of_48_gib_is_read_on_demand(load, huge, whole, unhashed, options):
    before = resident_bytes()
    llm = load(huge, context_length=tiny.CONTEXT, **options)
    (completion,), (logits,) = watched(llm, [TEXT[:4]], greedy(2))
    assert relative_error(logits[:, 3:], whole(TEXT[:4] + completion.tokens[:1])[3:, 3:]) < 1e-4
    assert [share.device for share in llm.placement if share.mapped_bytes >= 48 * 2**30] == ["cpu"]
    assert sum(share.weight_bytes for share in llm.placement) < 2**24 and resident_bytes() - before < 2**31
    assert llm.placement[0].layers == (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mmap": False}, "so it needs mmap"),
        pytest.param(
            {"device": "cuda", "override_tensor": ".*=CUDA0"}, "cannot move per_layer", marks=pytest.mark.cuda
        ),
    ],
)
def test_options_that_would_load_the_table_are_refused(load, huge, unhashed, options, message):
    with pytest.raises(UnsupportedError, match=message):
        load(huge, **options)
