import re
import sys

import numpy as np
import pytest
import torch

from bench.shapes import Shape
from gpullm import LLM
from gpullm.cli.tables import format_size
from gpullm.files import writer
from tests.models.tiny import write_model

SHAPE = Shape(5, 64, 96, heads=2, kv_heads=1, vocabulary=900, context=64, experts=4, used_experts=2)


@pytest.fixture
def gpullm(command_line):
    def run(*arguments):
        status, output, errors = command_line(*arguments)
        return status, re.sub(" {2,}", " | ", output), errors

    return run


def test_info_shows_the_metadata_and_the_formats(gpullm, tmp_path):
    metadata = {"general.name": "two\nlines \x1b[2J", "general.description": "x" * 5000}
    status, output, errors = gpullm(
        "info", write_model(tmp_path / "a.gguf", SHAPE, "Q4_0", metadata=metadata), "--tensors"
    )
    assert (status, errors) == (0, "")
    for line in (
        "llama.block_count | 5",
        r"general.name | two\nlines \x1b[2J",
        f"general.description | {'x' * 100}... 5,000 characters in all",
        "tokenizer.ggml.token_type | [2, 3, 3, 6, 6, 6, ... 900 in all]",
        "blk.4.ffn_up_exps.weight | Q4_0 | [4, 96, 64] | 13.5 KiB",
        "Q4_0 | 37 | 545,280 | 299.5 KiB | 4.50",
    ):
        assert line in output.splitlines()


@pytest.mark.cuda
def test_info_shows_the_plan_that_a_load_follows_and_allocates_nothing(gpullm, tmp_path, monkeypatch):
    path = write_model(tmp_path / "a.gguf", SHAPE, "Q4_0")
    with LLM(path, device="cuda", gpu_layers=3, cpu_experts=3, context_length=50, max_sequences=1) as llm:
        gpu, _ = llm.placement
    monkeypatch.setattr("gpullm.runtime.persistent_buffers.allocate_together", None)
    status, output, _ = gpullm("info", "-m", path, "--device", "cuda", "-ngl", 3, "-ncmoe", 3, "-c", 50)
    assert (status, "A context of 50 tokens" in output) == (0, True)
    sizes = f"{(gpu.weight_bytes + gpu.expert_cache_bytes) / 1024:.1f} KiB | {gpu.cache_bytes / 1024:.1f} KiB"
    assert (
        f"cuda:0 | layers 2-4, experts 3-4, {gpu.cached_experts} cached experts each of 2, output | {sizes} |" in output
    )
    assert "cpu | embedding, layers 0-1, experts 0-2 |" in output


def test_info_on_a_model_that_cannot_run_shows_what_it_can(gpullm, tmp_path):
    path = write_model(tmp_path / "a.gguf", SHAPE, "F16", metadata={"general.architecture": "other"})
    status, output, errors = gpullm("info", path, "--device", "cpu")
    assert (status, "general.architecture | other" in output) == (1, True)
    assert errors.startswith("gpullm: error: unknown architecture 'other'; gpullm runs bert, ")
    assert errors.count("\n") == 1


def test_info_shows_a_model_s_projector_and_describes_one(gpullm, tmp_path):
    tokens = [*SHAPE.tokenizer()["tokens"][:-1], "[IMG_END]"]
    path = write_model(tmp_path / "a.gguf", SHAPE, "F16", metadata={"tokenizer.ggml.tokens": tokens})
    keys = {"general.architecture": "clip", "clip.projector_type": "pixtral", "clip.vision.projection_dim": 64}
    tensors = [writer.TensorStream("mm.1.bias", "F32", (512,), [np.zeros(512, np.float32)])]
    writer.write(mmproj := tmp_path / "mmproj-a.gguf", {key: writer.encoded(x) for key, x in keys.items()}, tensors, 32)
    described = "type pixtral, 2.0 KiB, for embeddings of 64 values"
    for given, line in (
        (path, f"Vision projector: {mmproj} ({described})"),
        (mmproj, f"A vision projector: {described}"),
    ):
        status, output, errors = gpullm("info", given, "--device", "cpu")
        assert (status, errors, line in output) == (0, "", True)


def test_info_plans_for_a_named_projector_as_run_does(gpullm, vision_model):
    mmproj = vision_model.with_name("mmproj-seeing.gguf")
    status, output, _ = gpullm("info", vision_model, "--device", "cpu", "--mmproj", mmproj)
    with LLM(vision_model, device="cpu", mmproj=mmproj) as llm:
        (share,) = llm.placement
    (row,) = (line for line in output.splitlines() if "vision encoder" in line)
    assert status == 0 and format_size(share.weight_bytes + share.vision_bytes) in row


@pytest.mark.cuda
def test_devices_shows_the_cpu_and_each_gpu(gpullm):
    status, output, _ = gpullm("devices")
    assert status == 0
    assert re.match(
        r"cpu: .* usable cores.*\n.*GiB free of .*\n.*features: .*\ncuda:0: .*\n.* free of .*\n.*sm_\d+", output
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_devices_says_exactly_why_cuda_cannot_be_used(gpullm, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpullm("devices")[1].endswith("cuda: CUDA cannot be used: CUDA_VISIBLE_DEVICES hides every GPU\n")
    monkeypatch.setattr("gpullm.backends.discovery._missing_driver", lambda: None)
    assert "cuda: CUDA cannot be used: torch " in gpullm("devices")[1]
    monkeypatch.setitem(sys.modules, "gpullm.backends.cuda", None)
    assert gpullm("devices")[1].endswith("install gpullm with its cuda extra\n")
