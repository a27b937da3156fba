"""Each architecture against llama.cpp, and the proof that the comparison would notice the usual mistakes."""

import numpy as np
import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

from bench import architecture_table
from gpullm import LLM
from gpullm.graph import ops
from gpullm.models import architecture_modules
from gpullm.models.architectures import gemma3, gpt_oss, qwen35
from gpullm.models.distances import buckets
from gpullm.models.rope import Rope
from tests.comparing import relative_error
from tests.models import tiny
from tests.models.llama_cpp_outputs import expected, run

ON_THE_CPU, ON_CUDA = 1e-4, 3e-3
NOTICED = 2 * ON_CUDA

# The simulator is slow, and these differ from another row in ways that no back end sees, or in one common op.
MINOR_VARIANTS = (
    "qwen3-embedder",
    "phi3-long",
    "falcon-mamba",
    "rwkv6-unfused",
    "t5-relu",
    "mixtral",
    "granitemoe",
    "smollm3",
    *("mamba2", "nemotron_h", "lfm2"),  # whose layers the rows with experts have too
)


def error(name, *arguments, **options):
    actual = run(name, *arguments, **options)
    return relative_error(actual, expected(name)[: len(actual)] if "steps" in options else expected(name))


def test_every_architecture_has_a_row():
    assert {row.shape.architecture for row in tiny.ROWS.values()} == set(architecture_modules())


def test_the_table_in_the_docs_is_current():
    assert architecture_table.PAGE.read_text("utf-8") == architecture_table.page(), "python -m bench.architecture_table"


@pytest.mark.parametrize("name", tiny.EVERY_ROW)
def test_the_reference_gives_llama_cpp_s_outputs(name):
    assert error(name) < ON_THE_CPU


@pytest.mark.parametrize("name", tiny.ROWS)
def test_the_cpu_gives_llama_cpp_s_outputs(name):
    assert error(name, device="cpu", threads=1) < ON_THE_CPU


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in tiny.ROWS if name not in MINOR_VARIANTS])
def test_cuda_gives_llama_cpp_s_outputs(name, card, caplog):
    if card:
        pytest.skip("over the stand-in, the next test runs these steps and more")
    assert error(name, device="cuda", steps=1) < ON_CUDA
    assert "so the CPU does" not in caplog.text


@pytest.mark.standin
@pytest.mark.compiles_ahead(chip=89)
@pytest.mark.parametrize("name", tiny.ROWS)
def test_the_compiled_kernels_give_llama_cpp_s_outputs_at_every_step(name, card, caplog):
    if card.chip == (89 if name in MINOR_VARIANTS else 120):
        pytest.skip("the other RTX chip has this row")
    assert error(name, device="cuda") < ON_CUDA
    assert "so the CPU does" not in caplog.text


@pytest.mark.parametrize("name", ["llama", "mistral3", "qwen2", "qwen35", "gemma4", "phi3", "gpt-oss", "nomic-bert"])
def test_the_other_style_of_rope_fails(name, monkeypatch):
    read = Rope.read
    monkeypatch.setattr(Rope, "read", lambda *sizes, neox, **options: read(*sizes, neox=not neox, **options))
    assert error(name) > NOTICED


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4", "gpt-oss"])
@pytest.mark.parametrize("window", [tiny.WINDOW - 1, tiny.WINDOW + 1])
def test_a_window_that_is_off_by_one_fails(name, window):
    assert error(name, metadata_overrides={f"{name}.attention.sliding_window": window}) > NOTICED


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "gpt2", "mamba", "rwkv6", "bert", "t5"])
def test_the_other_kind_of_norm_fails(name, monkeypatch):
    norm, rms_norm = ops.norm, ops.rms_norm
    monkeypatch.setattr(ops, "norm", rms_norm)
    monkeypatch.setattr(ops, "rms_norm", norm)
    assert error(name) > NOTICED


@pytest.mark.parametrize(("name", "model"), [("gemma3", gemma3.MODEL), ("gpt-oss", gpt_oss.MODEL)])
def test_scaling_the_rope_of_the_wrong_layers_fails(name, model, monkeypatch):
    monkeypatch.setattr(model, "scales_local_rope", not model.scales_local_rope)
    assert error(name) > NOTICED


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mistral3", {"rope.scaling.yarn_log_multiplier": 0.0}),
        ("mistral3", {"attention.temperature_scale": 0.0}),
        ("granite", {"embedding_scale": 1.0}),
        ("granite", {"attention.scale": 0.0}),
        ("granite", {"residual_scale": 1.0}),
        ("granite", {"logit_scale": 1.0}),
        ("granite", {"rope.scaling.finetuned": True}),
        ("olmo2", {"attention.sliding_window": 0}),
        ("glm4", {"rope.dimension_sections": np.array([4, 4, 4, 0])}),
        ("glm4moe", {"expert_group_count": 1}),
        ("glm4moe", {"expert_weights_norm": False}),
        ("minimax-m2", {"expert_gating_func": 1}),
        ("llama4", {"attention.sliding_window": 0}),
        ("modern-bert", {"attention.sliding_window": 6}),
        ("modern-bert", {"attention.full_layer_first": False}),
        ("modern-bert", {"classifier.pooling_type": 2}),
        ("gemma-embedding", {"attention.sliding_window": 2}),
        ("qwen3next", {"ssm.v_head_reordered": True}),
        ("qwen4exp", {"attention.indexer.top_k": 12}),
        ("qwen4exp", {"attention.compress_ratios": 2}),
        ("qwen4exp", {"ple.eos_token_id": 3}),
        ("gemma2", {"attn_logit_softcapping": 50.0}),
        ("gemma4", {"attention.shared_kv_layers": 0}),
        ("phi3", {"attention.sliding_window": tiny.WINDOW}),
        ("phi3-long", {"rope.scaling.original_context_length": tiny.CONTEXT}),
        ("falcon-mamba", {"ssm.dt_b_c_rms": False}),
        ("granitehybrid", {"rope.scaling.finetuned": True}),
        ("nemotron_h_moe", {"expert_gating_func": 1}),
        ("lfm2moe", {"expert_gating_func": 1}),
        ("rwkv6", {"rescale_every_n_layers": 0}),
        ("muse-glimmer", {"attention.sliding_window_pattern": 4}),
        ("inkling2", {"attention.log_scale_alpha": 0.0}),
        ("inkling2", {"attention.relative_clip": 99.0}),
        ("inkling2", {"activation.situ_beta": 99.0}),
        ("inkling2", {"attn_res.block_size": 1}),
        ("inkling2_loop", {"loop.count": 1, "loop.varying": True}),
    ],
)
def test_a_wrong_setting_fails(name, keys):
    assert error(name, metadata_overrides=tiny.ROWS[name].metadata(keys)) > NOTICED


def test_more_passes_of_a_loop_take_more_cache_but_no_more_weights():
    shares = []
    for passes in (2, 3):
        with LLM(
            tiny.path("inkling2_loop"), device="reference", metadata_overrides={"inkling2_loop.loop.count": passes}
        ) as llm:
            shares += llm.placement
    assert shares[0].weight_bytes == shares[1].weight_bytes < 1.05 * tiny.path("inkling2_loop").stat().st_size
    assert shares[1].cache_bytes > 1.3 * shares[0].cache_bytes


def test_shifting_gemma_s_norms_again_fails(tmp_path):
    shifted = {name: values + ("norm" in name) for name, values in tiny.weights("gemma3").items()}
    assert error("gemma3", tiny.write(tmp_path / "model.gguf", "gemma3", tensors=shifted)) > NOTICED


def test_grouping_qwen_3_5_s_value_heads_as_its_checkpoints_do_fails(monkeypatch):
    def grouped(q, k, *others):
        q, k = (ops.concat([x[:, at : at + 1] for at in (0, 0, 1, 1)], axis=1) for x in (q, k))
        return delta_net(q, k, *others)

    delta_net = qwen35.gated_delta_net
    monkeypatch.setattr(qwen35, "gated_delta_net", grouped)
    assert error("qwen35") > NOTICED


@pytest.mark.parametrize("count", [8, 32, 64])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_t5_s_buckets_are_those_of_transformers_at_any_distance(count, bidirectional):
    distances = np.arange(-300, 301 if bidirectional else 1)
    theirs = T5Attention._relative_position_bucket(torch.tensor(distances), bidirectional, count)
    assert np.array_equal(buckets(count, bidirectional)[distances.clip(-128, 128) + 128], theirs)


@pytest.mark.parametrize("has_copy", [False, True])
def test_the_first_t5_from_llama_cpp_s_converter_gets_its_scale(tmp_path, has_copy):
    tensors = {"output.weight": tiny.weights("t5-relu")["token_embd.weight"]} if has_copy else {}
    path = tiny.write(tmp_path / "model.gguf", "t5-relu", keys={"gpullm.converter_version": None}, tensors=tensors)
    assert relative_error(run("t5-relu", path) * tiny.HIDDEN_SIZE**0.5, expected("t5-relu")) < 1e-4


def test_the_real_gpt_oss_does_not_round_yarn_s_ramp_though_its_file_does_not_say_so(tmp_path):
    keys = {"rope.freq_base": 150000.0, "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    path = tiny.write(tmp_path / "model.gguf", "gpt-oss", keys=keys)
    unsaid, exact, rounded = (
        run("gpt-oss", path, metadata_overrides={"gpt-oss.rope.scaling.yarn_truncate": one})
        for one in (None, False, True)
    )
    assert np.array_equal(unsaid, exact) and not np.array_equal(unsaid, rounded)
