"""The statistics of a model's activations, against hooks on transformers' model."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch

from gpullm.calibration import statistics
from gpullm.calibration.statistics import Statistics
from gpullm.calibration.subject import Subject
from gpullm.config import EngineConfig
from gpullm.conversion import locate
from gpullm.conversion.mixes import choose_types
from gpullm.files import GgufFile
from gpullm.progress import no_progress
from tests.checkpoints import save_checkpoint
from tests.comparing import relative_error
from tests.models import tiny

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
