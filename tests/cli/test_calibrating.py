"""`gpullm quantize` with a calibration text, an importance matrix, types by name and a target size."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from bench.passages import PASSAGES
from bench.shapes import Shape
from gpullm import LLM
from gpullm.files import GgufFile, imatrix
from tests.checkpoints import save_checkpoint
from tests.models import tiny
from tests.models.test_layouts import with_a_tensor_for_each_expert

SHAPE = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=900, context=64)
CALIBRATE = "--calibrate", "text.txt", "--device", "reference"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpullm.conversion.sources.cache_root", lambda: tmp_path / "cache")
    Path("text.txt").write_text(PASSAGES[0][:1500])
    # As in a trained model, some channels are much larger than others, and a few directions carry most of the signal.
    random = np.random.default_rng(0)
    embedding = (
        random.standard_normal((900, 6)) @ random.standard_normal((6, 64)) + random.standard_normal((900, 64)) / 2
    )
    tensors = {"token_embd.weight": (embedding * random.lognormal(0, 0.7, 64)).astype(np.float32)}
    tensors["blk.1.ffn_down.weight"] = (
        random.standard_normal((64, 96), np.float32) / 1000
    )  # so its layer hardly matters
    tiny.write_model(Path("model.gguf"), SHAPE, "F32", tensors=tensors)


@pytest.fixture
def quantize(command_line):
    def run(output, *arguments):
        status, _, errors = command_line("quantize", "model.gguf", output, *arguments)
        assert status == 0, errors
        return {name: entry.dtype for name, entry in GgufFile(Path(output)).tensors.items()}

    return run


def error_of(path):
    def logits(path):
        with LLM(path, device="reference") as llm, llm.sequence() as sequence:
            return sequence.append(llm.tokenizer.encode(PASSAGES[1])[:64], all_logits=True)

    truth, actual = (torch.from_numpy(logits(x)).log_softmax(-1) for x in ("model.gguf", path))
    return (truth.exp() * (truth - actual)).sum().item()


def test_calibration_beats_its_importance_matrix_which_beats_neither(quantize):
    pure = "Q4_0", "--pure", "--tensor-type", "token_embd=f32"
    types = quantize("plain.gguf", *pure)
    assert quantize("calibrated.gguf", *pure, *CALIBRATE, "--imatrix", "imatrix.gguf") == types
    assert quantize("weighted.gguf", *pure, "--imatrix", "imatrix.gguf") == types
    assert error_of("calibrated.gguf") < 0.8 * error_of("weighted.gguf") < 0.8 * error_of("plain.gguf")
    metadata = GgufFile(Path("weighted.gguf")).metadata
    assert [metadata[f"quantize.imatrix.{key}"] for key in ("file", "dataset")] == ["imatrix.gguf", "text.txt"]


def test_a_text_is_cut_into_chunks_whichever_way_it_was_saved(quantize):
    quantize("clean.gguf", "Q4_0", *CALIBRATE, "--chunks", "2", "--imatrix", "imatrix.gguf")
    assert imatrix.read(Path("imatrix.gguf")).tensors["blk.1.attn_v.weight"].counts.tolist() == [128]
    Path("text.txt").write_text(Path("text.txt").read_text(), "utf-8-sig", newline="\r\n")
    quantize("windows.gguf", "Q4_0", *CALIBRATE, "--chunks", "2", "-t", "1")
    assert Path("windows.gguf").read_bytes() == Path("clean.gguf").read_bytes()


def test_each_expert_is_rounded_by_its_own_inputs(quantize, monkeypatch):
    monkeypatch.setattr("gpullm.conversion.rounding._VALUES_AT_A_TIME", 300)  # so that runs of rows cross experts
    Path("model.gguf").write_bytes(tiny.path("mixtral").read_bytes())
    name, squares = "blk.0.ffn_up_exps.weight", np.ones((5, 128))
    squares[range(5), range(5)] = 1e4
    imatrix.write(Path("imatrix.gguf"), imatrix.Imatrix({name: imatrix.Sums(squares, np.ones(5))}, "", 1), 512)
    quantize("out.gguf", "Q4_0", "--imatrix", "imatrix.gguf")
    before, after = (GgufFile(Path(path)).data(name) for path in ("model.gguf", "out.gguf"))
    errors = gguf.quants.dequantize(after, gguf.GGMLQuantizationType.Q4_0) - before.view(np.float32)
    assert np.median(np.abs(errors), axis=1).argmin(1).tolist() == list(range(5))


def test_the_first_pattern_that_matches_gives_the_type(quantize):
    types = quantize("out.gguf", "Q4_0", "--tensor-type", r"0\.attn_[qk]=f16", "--tensor-type", "attn=q5_k")
    names = "blk.0.attn_k", "blk.1.attn_k", "blk.1.attn_norm", "blk.1.ffn_up"
    assert [types[f"{name}.weight"] for name in names] == ["F16", "Q5_1", "F32", "Q4_0"]


@pytest.mark.parametrize(("spike", "expected"), [(1e3, "Q6_K"), (1e5, "Q5_1")])
def test_a_head_whose_inputs_have_spikes_gets_small_blocks(quantize, spike, expected):
    tiny.write_model(
        Path("model.gguf"), Shape(1, 256, 32, heads=4, kv_heads=1, vocabulary=300, context=64, tied=True), "F32"
    )
    squares = np.array([[spike] + [1] * 255])
    sums = {"token_embd.weight": imatrix.Sums(squares, np.ones(1))}
    imatrix.write(Path("imatrix.gguf"), imatrix.Imatrix(sums, "", 1), 512)
    assert quantize("out.gguf", "--imatrix", "imatrix.gguf")["token_embd.weight"] == expected


@pytest.mark.parametrize("options", [CALIBRATE, CALIBRATE[2:]])
@pytest.mark.slow
def test_a_target_size_is_spent_where_it_matters(quantize, options):
    quantize("even.gguf", "Q5_1", "--pure", *options * (len(options) > 2))
    size = Path("even.gguf").stat().st_size
    types = quantize("out.gguf", "--target-size", f"{size / 1024}K", "--tensor-type", "0.attn_k=Q5_0", *options)
    assert 0.99 * size < Path("out.gguf").stat().st_size <= size
    assert (types["blk.0.attn_k.weight"], types["blk.1.ffn_up.weight"][:3]) in (("Q5_0", "IQ4"), ("Q5_0", "Q4_"))
    assert error_of("out.gguf") < error_of("even.gguf")


@pytest.mark.parametrize("dtype", ["MXFP4", "Q4_0"])
def test_a_target_size_keeps_what_is_rounded_already_and_needs_no_long_context(quantize, dtype):
    """No other type is nearer to such weights, and rounding them again measures nothing."""
    shape = Shape(1, 64, 512, heads=4, kv_heads=2, vocabulary=300, context=16)
    tiny.write_model(Path("model.gguf"), shape, "F32")
    quantize("rounded.gguf", "F32", "--tensor-type", f"ffn={dtype}")
    Path("rounded.gguf").replace("model.gguf")
    types = quantize("out.gguf", "--target-size", "1M", "--allow-requantize", *CALIBRATE[2:])
    assert (types["blk.0.ffn_up.weight"], types["blk.0.attn_v.weight"]) == (dtype, "Q8_0")


def test_experts_that_are_stored_apart_get_no_types_of_their_own(refusal):
    tensors = tiny.weights("mixtral")
    with_a_tensor_for_each_expert(tensors)
    tiny.write(Path("model.gguf"), "mixtral", tensors=tensors)
    assert "has a tensor for each expert" in refusal("quantize", "model.gguf", "--target-size", "1M")
    assert "has a tensor for each expert" in refusal("quantize", "model.gguf", "--tensor-type", r"up\.0=Q8_0")


def test_a_folder_or_a_repository_gives_its_unrounded_weights(command_line, hub):
    save_checkpoint(Path("tiny"))
    assert command_line("convert", "tiny", "--outtype", "Q4_0", "-o", "direct.gguf")[0] == 0
    assert command_line("quantize", "tiny", "Q4_0")[0] == 0
    assert Path("tiny-Q4_0.gguf").read_bytes() == Path("direct.gguf").read_bytes()
    hub.files = {path.name: path.read_bytes() for path in Path("tiny").iterdir()}
    assert command_line("quantize", "owner/tiny", "Q5_0")[0] == 0
    assert GgufFile(Path("tiny-Q5_0.gguf")).tensors["blk.0.attn_q.weight"].dtype == "Q5_0"
    hub.branches["v1"] = "b" * 40, {"tiny-Q4_K_M.gguf": b"", "tiny-f32.gguf": Path("model.gguf").read_bytes()}
    assert command_line("quantize", "owner/tiny@v1", "Q5_1")[0] == 0
    assert GgufFile(Path("tiny-v1-Q5_1.gguf")).tensors["token_embd.weight"].shape == (900, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--calibrate absent.txt", "absent.txt"),
        ("--calibrate empty.txt", "the calibration text is empty"),
        ("F16 --calibrate text.txt", "nothing to calibrate"),
        ("text.txt --calibrate text.txt", "text.txt is an input"),
        ("--calibrate text.txt --imatrix other.gguf", "other.gguf would be lost"),
        ("--calibrate text.txt --imatrix absent/new.gguf", "its folder is missing"),
        ("--imatrix text.txt", "not an importance matrix"),
        ("--imatrix model.gguf", "not an importance matrix"),
        ("--imatrix other.gguf", "for another model: it has 32 sums for blk.0.attn_q.weight, not 64"),
        ("--chunks 3", "--chunks needs --calibrate"),
        ("--device cpu", "--device needs"),
        ("--tensor-type attn", "takes PATTERN=TYPE"),
        ("--tensor-type attn(=Q8_0", "not a regular expression"),
        ("--tensor-type attn=IQ2_S", "without --calibrate"),
        ("--tensor-type norm=Q8_0", "matches no matrix"),
        ("--tensor-type attn=Q8_0 --tensor-type attn_q=F16", "that an earlier one has"),
        ("Q4_0 --target-size 1G", "chooses the types itself"),
        ("--target-size 4", "sizes with a unit"),
        ("--target-size 9K", "takes at least 1 MiB"),
    ],
)
def test_a_wrong_job_is_refused_and_writes_nothing(refusal, arguments, message):
    Path("empty.txt").write_text("\n")
    sums = {"blk.0.attn_q.weight": imatrix.Sums(np.ones((1, 32)), np.ones(1))}
    imatrix.write(Path("other.gguf"), imatrix.Imatrix(sums, "", 1), 512)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in refusal("quantize", "model.gguf", *arguments.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
