"""`gpullm quantize` and `gpullm convert`. What they write is read with the `gguf` package."""

import json
import os
import shutil
import signal
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from bench.synthetic import finish
from gpullm.conversion import locate
from gpullm.files import GgufFile
from gpullm.progress import no_progress
from tests.checkpoints import save_checkpoint
from tests.comparing import relative_error
from tests.conversion.configs import edit_json
from tests.vision import checkpoints

SHAPES = {
    "token_embd.weight": (70, 256),
    "blk.0.attn_norm.weight": (250,),
    "blk.0.attn_q.weight": (5, 96),
    "blk.0.attn_v.weight": (9, 512),
    "blk.0.ffn_gate_inp.weight": (4, 256),
    "blk.0.ffn_up_exps.weight": (4, 7, 256),
    "output.weight": (3, 256),
}
WEIGHTS = {name: np.random.default_rng(0).normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpullm.conversion.sources.cache_root", lambda: tmp_path / "cache")
    monkeypatch.setattr("gpullm.conversion.rounding._VALUES_AT_A_TIME", 1300)  # so that tensors take several chunks


@pytest.fixture
def gpullm(command_line):
    def run(command):
        status, output, errors = command_line(*command.split())
        assert not output
        return status, errors

    return run


def write_model(path="model-F32.gguf", changes=(), alignment=None, **splitting):
    writer = gguf.GGUFWriter(Path(path), "unheard-of", **splitting)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_int8("some.small", -3)
    writer.add_uint64("some.wide", 5)
    writer.add_float64("some.real", 0.1)
    writer.add_array("some.words", ["東京", ""])
    writer.add_key_value("some.shorts", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT16)
    for name, values in (WEIGHTS | dict(changes)).items():
        writer.add_tensor(name, values)
    finish(writer)


def fields_of(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


def types_of(path):
    return [tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors]


def values_of(path):
    return {item.name: gguf.quants.dequantize(item.data, item.tensor_type) for item in gguf.GGUFReader(path).tensors}


def files_here():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("alignment", [None, 256])
def test_quantizing_keeps_the_metadata_and_nearly_the_weights(gpullm, caplog, alignment):
    write_model(changes={"table.weight": np.arange(6, dtype=np.int32).reshape(2, 3)}, alignment=alignment)
    assert gpullm("quantize model-F32.gguf new/out.gguf q4_k -t 2")[0] == 0
    *floats, table = gguf.GGUFReader("new/out.gguf").tensors
    assert types_of("new/out.gguf") == ["Q4_K", "F32", "Q5_0", "Q6_K", "F32", "Q4_K", "Q6_K", "I32"]
    assert table.data.tolist() == [[0, 1, 2], [3, 4, 5]]
    for tensor in floats:
        values, bound = (
            gguf.quants.dequantize(tensor.data, tensor.tensor_type),
            0.1 * (tensor.tensor_type.name != "F32"),
        )
        assert relative_error(values, WEIGHTS[tensor.name]) <= bound
    uint32 = [gguf.GGUFValueType.UINT32]
    assert fields_of("new/out.gguf") == fields_of("model-F32.gguf") | {
        "general.file_type": (uint32, gguf.LlamaFileType.MOSTLY_Q4_K_M),
        "general.quantization_version": (uint32, 2),
    }
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert warning.startswith("1 of 5 matrices") and warning.endswith("1 Q5_0 for Q4_K")


def test_any_shard_gives_the_same_file_as_the_whole(gpullm):
    write_model("whole.gguf")
    write_model("split.gguf", split_max_tensors=3, small_first_shard=True)
    assert gpullm("quantize whole.gguf")[0] == gpullm("quantize split-00003-of-00004.gguf")[0] == 0
    assert Path("split-Q4_K_M.gguf").read_bytes() == Path("whole-Q4_K_M.gguf").read_bytes()
    assert "is the input" in gpullm("quantize split-00001-of-00004.gguf split-00002-of-00004.gguf Q8_0")[1]


def test_the_model_may_be_an_option(gpullm):
    write_model()
    assert gpullm("quantize -m model-F32.gguf Q8_0")[0] == gpullm("quantize -m model-F32.gguf other.gguf Q8_0")[0] == 0
    assert Path("model-Q8_0.gguf").read_bytes() == Path("other.gguf").read_bytes()


def test_being_terminated_leaves_no_half_written_file(gpullm, monkeypatch):
    write_model()
    monkeypatch.setattr(
        "gpullm.conversion.quantize.Source._read_rows", lambda *rows: signal.raise_signal(signal.SIGTERM)
    )
    assert gpullm("quantize model-F32.gguf")[0] == 143
    assert [path.name for path in Path().iterdir()] == ["model-F32.gguf"]


def test_pure_and_requantizing(gpullm):
    write_model()
    status, errors = gpullm("quantize model-F32.gguf Q4_0 --pure")
    assert status == 0 and "Wrote model-Q4_0.gguf" in errors
    assert set(types_of("model-Q4_0.gguf")) == {"F32", "Q4_0"}
    assert "already Q4_0" in gpullm("quantize model-Q4_0.gguf back.gguf F32")[1]
    assert gpullm("quantize model-Q4_0.gguf back.gguf F32 --allow-requantize")[0] == 0
    np.testing.assert_equal(values_of("back.gguf"), values_of("model-Q4_0.gguf"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize absent.gguf out.gguf IQ1_S", "cannot write the type IQ1_S; the choices are"),
        ("quantize absent.gguf out.gguf IQ2_XS", "cannot write the type IQ2_XS without `gpullm quantize --calibrate`"),
        ("quantize absent.gguf out.gguf Q4_0", "absent.gguf: no such file"),
        ("quantize model-F32.gguf ./model-F32.gguf Q4_0", "is the input"),
        ("quantize model-F32.gguf F32", "is the input"),
        ("quantize model-F32.gguf . Q4_0", "not a regular file"),
        ("quantize model-F32.gguf pipe Q4_0", "not a regular file"),
        ("quantize model-F32.gguf model-F32.gguf/out.gguf Q4_0", "cannot write model-F32.gguf/out.gguf"),
        ("quantize model-F32.gguf Q4_0 -t 0", "--threads"),
        ("convert owner/repo --outtype IQ3_S", "cannot write the type IQ3_S"),
        ("convert owner/repo:Q4_0 --outtype Q8_0", "asks for Q4_0, and --outtype for Q8_0"),
        ("convert model-F32.gguf", "`gpullm quantize` takes a GGUF file"),
        ("convert .", "a folder without config.json"),
        ("convert", "give one model"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(gpullm, command, message):
    write_model()
    os.mkfifo("pipe")
    before = files_here()
    status, errors = gpullm(command)
    assert status and errors.count("\n") == 1 and message in errors
    assert files_here() == before


@pytest.mark.parametrize(
    ("name", "weight", "mix", "message"),
    [
        ("output.weight", np.nan, "Q4_K_M", "NaN or infinite"),
        ("output.weight", -np.inf, "Q8_0", "NaN or infinite"),
        ("output.weight", np.nan, "BF16", "NaN or infinite"),
        ("blk.0.attn_norm.weight", np.nan, "Q8_0", "NaN or infinite"),
        ("token_embd.weight", 1e6, "Q4_0", "1e+06, too large for Q4_0"),
        ("token_embd.weight", -1e30, "Q4_K_M", "1e+30, too large for Q4_K"),
        ("token_embd.weight", 7e4, "F16", "7e+04, too large for F16"),
    ],
)
def test_a_weight_that_cannot_be_stored_is_named_and_the_old_output_survives(gpullm, name, weight, mix, message):
    damaged = WEIGHTS[name].copy()
    damaged.flat[-1] = weight
    write_model(changes={name: damaged})
    Path("out.gguf").write_text("older")
    before = files_here()
    status, errors = gpullm(f"quantize model-F32.gguf out.gguf {mix}")
    assert status == 1 and f"the tensor {name!r}" in errors and message in errors
    assert files_here() == before


def test_every_way_to_a_mix_gives_the_same_file(gpullm):
    model = save_checkpoint(Path("tiny"), dtype=torch.bfloat16, intermediate_size=256)
    assert gpullm("convert tiny")[0] == gpullm("quantize tiny-BF16.gguf Q4_K_M")[0] == 0
    assert gpullm("convert tiny --outtype q4_k_m -o direct.gguf")[0] == 0
    paths = "tiny-Q4_K_M.gguf", "direct.gguf", locate("tiny:Q4_K_M", no_progress)
    assert len({Path(path).read_bytes() for path in paths}) == 1
    assert set(types_of("direct.gguf")) == {"F32", "Q8_0", "Q6_K", "Q5_0", "Q4_K"}
    # Chunks end in the middle of heads here.
    queries = model.model.layers[1].self_attn.q_proj.weight.detach().numpy()
    paired = queries.reshape(6, 2, 8, 96).swapaxes(1, 2).reshape(96, 96)
    assert np.array_equal(values_of("tiny-BF16.gguf")["blk.1.attn_q.weight"], paired)
    assert "would be lost" in gpullm("convert tiny -o tiny/model.safetensors")[1]


def test_yarn_is_written_under_llama_cpps_keys(gpullm):
    save_checkpoint(Path("tiny"))
    yarn = {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 256,
        "attention_factor": 1.5,
        "beta_fast": 16,
    }
    config = Path("tiny/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_parameters": yarn}))
    assert gpullm("convert tiny")[0] == 0
    fields = fields_of("tiny-F32.gguf")
    assert {key.rpartition(".")[2]: value for key, (_, value) in fields.items() if "llama.rope.scaling." in key} == {
        "type": "yarn",
        "factor": 4.0,
        "original_context_length": 256,
        "yarn_attn_factor": 1.5,
        "yarn_beta_fast": 16.0,
    }


@pytest.fixture(scope="module")
def saved_with_tower(tmp_path_factory):
    checkpoints.CASES["idefics3"].save(folder := tmp_path_factory.mktemp("tower") / "tiny")
    return folder


@pytest.fixture
def with_tower(saved_with_tower):
    return shutil.copytree(saved_with_tower, Path("tiny"))


@pytest.mark.parametrize(
    ("flags", "written"),
    [
        ("", {"tiny-F32.gguf": "llama", "mmproj-tiny-F32.gguf": "clip"}),
        ("--outtype Q4_0 -o new/a.gguf", {"new/a.gguf": "llama", "new/mmproj-a.gguf": "clip"}),
        ("--no-mmproj", {"tiny-F32.gguf": "llama"}),
        ("--mmproj --outtype Q4_0", {"mmproj-tiny-Q8_0.gguf": "clip"}),
        ("--mmproj -o a.gguf", {"a.gguf": "clip"}),
    ],
)
def test_a_vision_tower_goes_into_a_file_beside_the_model(gpullm, with_tower, flags, written):
    for _ in range(2):  # the second replaces the first
        status, errors = gpullm(f"convert tiny {flags}")
        assert status == 0 and all(f"Wrote {name}" in errors for name in written)
    files = {str(path): GgufFile(path).metadata["general.architecture"] for path in Path().rglob("*.gguf")}
    assert files == written


@pytest.mark.parametrize("write", [write_model, Path.touch, Path.mkdir])
def test_another_file_with_the_mmproj_s_name_is_kept(gpullm, with_tower, write):
    write(Path("mmproj-a.gguf"))
    before = files_here()
    status, errors = gpullm("convert tiny -o a.gguf")
    assert status and "mmproj-a.gguf would be lost" in errors
    assert files_here() == before


def test_a_tower_that_is_refused_does_not_stop_the_language_model(gpullm, with_tower, caplog):
    edit_json(with_tower / "preprocessor_config.json", do_resize=False)
    status, errors = gpullm("convert tiny --mmproj")
    assert status == 1 and "do_resize is False" in errors
    assert gpullm("convert tiny")[0] == 0
    assert "will read only text" in caplog.text and "do_resize is False" in caplog.text
    assert list(Path().glob("*.gguf")) == [Path("tiny-F32.gguf")]


def test_an_mmproj_is_quantized_as_it_is_converted(gpullm, with_tower):
    assert gpullm("convert tiny --mmproj")[0] == gpullm("quantize mmproj-tiny-F32.gguf Q8_0")[0] == 0
    assert gpullm("convert tiny --mmproj --outtype Q8_0 -o direct.gguf")[0] == 0
    assert Path("direct.gguf").read_bytes() == Path("mmproj-tiny-Q8_0.gguf").read_bytes()
    assert "can be Q8_0, F16, BF16 or F32, but not Q4_K_M" in gpullm("quantize mmproj-tiny-F32.gguf")[1]


def test_towers_inside_a_model_get_eight_bits_and_leave_its_mix_alone(gpullm):
    rounded, kept = ["v.blk.0.attn_v.weight", "mm.0.weight"], ["mm.mm_input_projection.weight", "a.blk.0.ffn_up.weight"]
    write_model("text.gguf")
    write_model("both.gguf", dict.fromkeys(rounded + kept, WEIGHTS["output.weight"]))
    assert gpullm("quantize text.gguf")[0] == gpullm("quantize both.gguf")[0] == 0
    assert types_of("both-Q4_K_M.gguf") == [*types_of("text-Q4_K_M.gguf"), "Q8_0", "Q8_0", "F32", "F32"]
