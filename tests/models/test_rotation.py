"""Hadamard-rotated files. Rotating a tiny model's weights must leave its logits as llama.cpp gives them."""

import re
from functools import reduce

import numpy as np
import pytest

from gpullm import LLM, ModelError, UnsupportedError
from gpullm.calibration import Calibration, quantize
from gpullm.conversion.recoding import Options
from gpullm.progress import no_progress
from tests.comparing import relative_error
from tests.engine.small import lora_tensors, write_lora
from tests.models import tiny
from tests.models.llama_cpp_outputs import TOKENS, expected, run

BLOCK_SIZE = 32
ROTATED = r"(^output|token_embd|attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_out)\.weight"
_MATRIX = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / BLOCK_SIZE**0.5


def signs_of(width):
    return np.random.default_rng(width).choice([-1, 1], width)


def rotate(weight, *, has_signs=True):
    flipped = weight * signs_of(weight.shape[-1]) if has_signs else weight
    return (flipped.reshape(-1, BLOCK_SIZE) @ _MATRIX).reshape(weight.shape).astype(np.float32)


def write_rotated(path, name, *, has_signs=True, **changes):
    """Write a row's file with every matrix rotated that llama.cpp takes so. `changes` are to its keys."""
    row, tensors = tiny.ROWS[name], tiny.weights(name)
    names = list(filter(re.compile(ROTATED).search, tensors))
    for key in names:
        if "ssm_out" in key:  # whose columns are in the checkpoint's order when they are rotated
            heads = tensors[key].reshape(tiny.HIDDEN_SIZE, -1, row.shape.state_key_heads, row.shape.state_size)
            tensors[key] = heads.swapaxes(1, 2).reshape(tiny.HIDDEN_SIZE, -1)
        tensors[key] = rotate(tensors[key], has_signs=has_signs)
    widths = sorted({tensors[key].shape[-1] for key in names})
    keys = {
        **{"version": 1 + row.shape.tied, "tied_output": row.shape.tied or None, "block_size": BLOCK_SIZE},
        **{"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension", "gdn_v_grouped": True},
        "weight_names": [key for key in names if key != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "sign_mode": "explicit" if has_signs else "identity",
        "sign_widths": widths if has_signs else None,
        "sign_values": np.concatenate(list(map(signs_of, widths))) if has_signs else None,
    }
    metadata = row.metadata(row.keys) | {f"prism.hadamard.{key}": value for key, value in (keys | changes).items()}
    return tiny.write_model(path, row.shape, "F32", metadata=metadata, tensors=tensors)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_rotated(tmp_path_factory.mktemp("rotated") / "model.gguf", "qwen35moe")


def test_a_rotated_model_gives_the_plain_one_s_logits(hybrid, device):
    actual = run("qwen35moe", hybrid, device, steps=1, threads=1)
    assert relative_error(actual, expected("qwen35moe")[: len(actual)]) < (3e-3 if device == "cuda" else 1e-4)


@pytest.mark.parametrize("has_signs", [False, True])
def test_a_tied_embedding_is_rotated_back_and_its_head_forth(tmp_path, has_signs):
    path = write_rotated(tmp_path / "model.gguf", "qwen3-embedder", has_signs=has_signs)
    logits = []
    for file in (path, tiny.path("qwen3-embedder")):
        with LLM(file, device="reference", kv_cache_type="f32") as llm:
            logits.append(llm.sequence().append(TOKENS[:5], all_logits=True))
    assert relative_error(*logits) < 1e-4


@pytest.mark.parametrize("name", ["qwen35moe", "qwen3"])
def test_llama_cpp_reads_these_files_alike(tmp_path, name):
    pytest.importorskip("llama_cpp")
    from bench.peer import Peer

    path = write_rotated(tmp_path / "model.gguf", name)
    peer = Peer(path, context=64, threads=1, flash_attention=False, float32_cache=True)
    with LLM(path, device="reference", kv_cache_type="f32") as llm:
        assert relative_error(*(one.append(TOKENS[:9], all_logits=True) for one in (llm.sequence(), peer))) < 1e-4


def test_matrices_of_one_input_share_its_transform(tmp_path):
    with LLM(write_rotated(tmp_path / "model.gguf", "qwen3"), device="reference") as llm:
        llm.sequence().append(TOKENS[:1])
        (planned,) = llm._engine.runner.programs.values()
        ops = [call.output.tensor.op for calls in planned.program.calls for call in calls]
    assert ops.count("hadamard") == 2 + 4 * tiny.ROWS["qwen3"].shape.layers


def test_a_lora_applies_in_the_model_s_own_basis(hybrid, tmp_path):
    tensors = {key: x for key, x in lora_tensors(tiny.ROWS["qwen35moe"].shape).items() if re.search(ROTATED, key)}
    lora, logits = write_lora(tmp_path / "lora.gguf", tensors, architecture="qwen35moe"), []
    for file in (hybrid, tiny.path("qwen35moe")):
        with LLM(file, device="reference", kv_cache_type="f32") as llm:
            logits.append(llm.sequence(adapters=[llm.load_adapter(lora)]).append(TOKENS[:13]))
    assert relative_error(*logits) < 1e-4 < relative_error(logits[0][:, ::4], expected("qwen35moe")[6:7]) / 100


def test_a_quantized_copy_stays_rotated(tmp_path):
    source, copy = write_rotated(tmp_path / "model.gguf", "qwen3"), tmp_path / "Q8_0.gguf"
    quantize(source, copy, "Q8_0", Options(1), Calibration(), no_progress)
    assert relative_error(run("qwen3", copy), expected("qwen3")) < 0.05


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"version": 3}, UnsupportedError, "version is 3"),
        ({"version": None}, UnsupportedError, "prism.hadamard.* asks for what"),
        ({"new_trick": 1}, UnsupportedError, "prism.hadamard.new_trick asks for what"),
        ({"axis": "output"}, UnsupportedError, "axis is 'output'"),
        ({"block_size": 48}, UnsupportedError, "block_size is 48, and must be a power of two"),
        ({"block_size": 64}, ModelError, "does not divide the rows of blk.0.ffn_down"),
        ({"sign_widths": [64, 224]}, ModelError, "sign_widths lacks 128"),
        ({"sign_values": [1, 0]}, ModelError, "sign_values must have 288 values"),
        ({"weight_names": ["blk.9.attn_q.weight"]}, ModelError, "no tensor of this file"),
        ({"weight_names": ["blk.0.attn_norm.weight"]}, UnsupportedError, "attn_norm.weight, which gpullm cannot run"),
        ({"inverse_weight_names": ["output.weight"]}, UnsupportedError, "is for token_embd.weight"),
        ({"tied_output": True}, ModelError, "and no output.weight"),
    ],
)
def test_a_rotation_that_cannot_be_applied_is_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        LLM(write_rotated(tmp_path / "model.gguf", "qwen3", **changes), device="reference")
