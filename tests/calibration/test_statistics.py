"""The statistics of a model's activations, against hooks on transformers' model."""

import weakref
from contextlib import closing, contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from bench.passages import PASSAGES
from gpullm.calibration import statistics
from gpullm.calibration.statistics import Statistics
from gpullm.calibration.subject import Subject
from gpullm.config import EngineConfig
from gpullm.conversion import locate
from gpullm.conversion.mixes import choose_types
from gpullm.files import GgufFile
from gpullm.progress import no_progress
from gpullm.runtime.persistent_buffers import PersistentBuffers
from tests.checkpoints import save_checkpoint
from tests.comparing import relative_error
from tests.models import tiny
from tests.models.test_ollama import LAYOUTS, rewritten

CHUNKS = [np.random.default_rng(seed).integers(3, 250, length).tolist() for seed, length in enumerate((24, 9))]


@contextmanager
def gathering(path, device="reference", progress=no_progress, cache="f16"):
    shapes = {name: entry.shape for name, entry in GgufFile(path).tensors.items()}
    shapes = {name: shapes[name] for name in choose_types("Q8_0", shapes, GgufFile(path).metadata)}
    with closing(Subject(path, EngineConfig(device=device, threads=1, kv_cache_type=cache), no_progress)) as subject:
        yield Statistics(subject, CHUNKS, shapes, progress), shapes


def hessians(path, device="reference", progress=no_progress, cache="f16"):
    with gathering(path, device, progress, cache) as (found, _):
        return {name: np.array([bands[0].products for bands in found(name)]) for name in found.names}


def test_the_hessians_are_those_of_the_inputs_in_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("gpullm.conversion.sources.cache_root", lambda: tmp_path / "cache")
    model, seen = save_checkpoint(tmp_path / "tiny", "Mixtral", num_local_experts=3, num_experts_per_tok=2), {}
    layer = model.model.layers[-1]
    modules = {"attn_k": layer.self_attn.k_proj, "attn_output": layer.self_attn.o_proj, "head": model.lm_head}
    for name, module in (modules | {"experts": layer.mlp.experts}).items():
        module.register_forward_pre_hook(lambda _, inputs, name=name: seen.setdefault(name, []).append(inputs))
    with torch.no_grad():
        for chunk in CHUNKS:
            model(torch.tensor([chunk]))

    def inputs(name, at=0):
        return torch.cat([call[at].reshape(-1, call[at].shape[-1]) for call in seen[name]]).numpy()

    found, block = (
        hessians(locate(f"{tmp_path / 'tiny'}:F32", no_progress), cache="f32"),
        f"blk.{len(model.model.layers) - 1}",
    )
    head = "output.weight" if "output.weight" in found else "token_embd.weight"
    for name in modules:
        ours = found[head if name == "head" else f"{block}.{name}.weight"][0]
        assert relative_error(ours, inputs(name).T @ inputs(name)) < 1e-4
    for expert in range(3):
        x = inputs("experts")[(inputs("experts", 1) == expert).any(1)]
        gate, up = (torch.from_numpy(x) @ layer.mlp.experts.gate_up_proj[expert].detach().T).chunk(2, -1)
        for name, rows in ("up", x), ("down", (torch.nn.functional.silu(gate) * up).numpy()):
            assert relative_error(found[f"{block}.ffn_{name}_exps.weight"][expert], rows.T @ rows) < 1e-4


def test_a_device_gathers_the_same(device):
    ours, expected = hessians(tiny.path("mixtral"), device), hessians(tiny.path("mixtral"))
    assert max(relative_error(ours[name], expected[name]) for name in expected) < 3e-3


@pytest.mark.parametrize("bound", ["MAX_HESSIAN_BYTES", "MAX_ACTIVATION_BYTES"])
def test_less_memory_takes_more_passes_for_the_same_result(monkeypatch, bound):
    expected, stages = hessians(tiny.path("qwen35")), []
    monkeypatch.setattr(statistics, bound, 700_000)
    ours = hessians(tiny.path("qwen35"), progress=lambda stage, done, total: done or stages.append(stage))
    assert len(stages) == len(set(stages)) > 1
    assert all(np.array_equal(ours[name], expected[name]) for name in expected)


@pytest.mark.parametrize("name", ["bert", "deepseek2", "gpt-oss", "nemotron_h"])
def test_every_matrix_that_a_matmul_reads_has_statistics(name):
    with gathering(tiny.path(name)) as (found, shapes):
        assert not [name for name in shapes if name not in found.names and "token_embd" not in name]
        assert all(sums.counts.sum() >= 33 and sums.squares.any() for sums in found.sums().values())


def test_a_chunk_has_nothing_of_the_recurrent_state_of_the_one_before(monkeypatch):
    both, alone = hessians(tiny.path("qwen35")), []
    for chunk in CHUNKS:
        monkeypatch.setitem(globals(), "CHUNKS", [chunk])
        alone.append(hessians(tiny.path("qwen35")))
    assert all(np.array_equal(both[name], alone[0][name] + alone[1][name]) for name in both)


def test_a_pass_s_activations_need_not_fit_beside_those_of_the_last(monkeypatch):
    arena, arenas = PersistentBuffers.arena, weakref.WeakValueDictionary()

    def watched(buffers, buffer_type, size):
        assert all(len(earlier) >= size for earlier in arenas.values())
        result = arena(buffers, buffer_type, size)
        arenas[id(result)] = result.base
        return result

    monkeypatch.setattr(PersistentBuffers, "arena", watched)
    monkeypatch.setattr(statistics, "MAX_HESSIAN_BYTES", 700_000)
    assert hessians(tiny.path("qwen35"))


def test_ollama_s_tensors_are_found_under_its_names(tmp_path):
    row, _, renames, keys = LAYOUTS["gptoss"]
    ours = hessians(rewritten(tiny.path(row), tmp_path / "ollama.gguf", renames, keys))
    assert np.array_equal(ours["blk.1.attn_out.weight"], hessians(tiny.path(row))["blk.1.attn_output.weight"])


def test_a_few_chunks_tokenize_only_the_start_of_a_long_text(monkeypatch):
    with closing(Subject(tiny.path("llama"), EngineConfig(device="reference"), no_progress)) as subject:
        expected, encode = subject.chunks(PASSAGES[0] * 3, None)[:2], Mock(wraps=subject.tokenizer._encode_text)
        monkeypatch.setattr(subject.tokenizer, "_encode_text", encode)
        assert subject.chunks(PASSAGES[0] * 1000, 2) == expected
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 100_000
