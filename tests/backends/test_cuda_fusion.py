"""Which kernels a graph becomes on CUDA, and that the fused ones compute what the reference's plain ops do."""

from dataclasses import replace

import numpy as np
import pytest

from bench.real_shapes import Mixture
from bench.shapes import Shape
from gpullm.files import ModelFile
from gpullm.graph import ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.kv_cache import FULL, CacheTypes, CausalBatch, KVCache
from gpullm.models import load_model
from gpullm.runtime import Placement, Program
from tests.backends.cuda_kernels import assert_agrees, kernels, settle
from tests.backends.op_cases.table import FLOAT32, INT8, Maker
from tests.comparing import compute, relative_error
from tests.models import tiny
from tests.models.tiny import write_model

pytestmark = pytest.mark.cuda

LAYER = ["mat_vec", "attention_splits", "mat_vec", "mat_vec", "mat_vec"]


def step_kernels(path, usual, others, cache_type="F16", tokens=1, biased=(), **step_options):
    shape = Shape(2, 256, 256, heads=4, kv_heads=2, vocabulary=300, context=64)
    biases = {
        f"blk.{layer}.{name}.bias": np.ones(shape.tensors()[f"blk.0.{name}.weight"][0], np.float32)
        for layer in range(2)
        for name in biased
    }
    file = ModelFile(write_model(path, shape, lambda name: others.get(name.split(".")[-2], usual), tensors=biases))
    step = CausalBatch(
        KVCache(CacheTypes(cache_type, cache_type), {FULL: 64}, row_length=64), tokens, 1, **step_options
    )
    return kernels(load_model(file).forward(step).logits)


@pytest.mark.parametrize(
    ("usual", "others", "options"),
    [
        ("Q4_0", {}, {}),
        ("Q4_K", {"attn_v": "Q6_K", "ffn_down": "Q6_K"}, {}),
        ("Q5_0", {"attn_v": "Q8_0", "ffn_down": "Q6_K"}, {}),
        ("Q4_K", {"ffn_gate": "IQ3_S", "attn_k": "F16"}, {}),
        ("F16", {}, {}),
        ("Q4_0", {}, {"cache_type": "Q8_0"}),
        ("Q4_0", {}, {"biased": ("attn_q", "attn_k", "attn_v", "ffn_up")}),
    ],
)
def test_a_layer_decodes_in_five_kernels(tmp_path, usual, others, options):
    names = step_kernels(tmp_path / "model.gguf", usual, others, **options)
    once = ["get_rows", "rope_table", "copy_rows"]  # the embedding, the angles, and the slot table's new entry
    assert sorted(names[:3]) == sorted(once)
    assert names[3:] == [*LAYER, *LAYER, "copy_rows", "mat_vec"]


@pytest.mark.parametrize(
    ("is_decode", "attention"), [(True, ["attention_splits"]), (False, ["rotate_and_store", "attention"])]
)
def test_only_a_prefill_has_a_kernel_between_its_projections_and_attention(tmp_path, is_decode, attention):
    names = step_kernels(tmp_path / "model.gguf", "Q4_0", {}, "Q8_0", tokens=64, is_decode=is_decode)
    around = [name for name in names if name.startswith(("attention", "rotate", "encode"))]
    assert around == attention * 2


def normed(make, columns):
    return ops.rms_norm(make.rows(columns, spread=7)[0], epsilon=3) * make.fixed(columns, mean=1, spread=0.3)[0]


@pytest.mark.parametrize("blocks", [2, 264], ids=["several-turns", "one-turn"])
@pytest.mark.parametrize(
    ("formats", "columns", "tolerance"),
    [(("Q4_K", "F16", "Q6_K"), 768, INT8), (("Q4_0",) * 3, 4384, INT8), (("F32",) * 2, 203, FLOAT32)],
)
def test_matmuls_side_by_side(cuda, formats, columns, tolerance, blocks):
    """The results feed kernels that read them dense, as views, and in place."""
    cuda.target = replace(cuda.target, multiprocessors=blocks // 2)
    make = Maker(1, 1)
    x = normed(make, columns)
    heights = zip(formats, (77, 34, 21), strict=False)
    sides = [ops.mul_mat(make.matrix(dtype, rows, columns)[0], x) for dtype, rows in heights]
    sides[1] = ops.rms_norm(ops.reshape(sides[1] + make.fixed(34, spread=20)[0], 1, 2, 17))[:, 1, ::-1] * 20
    output = ops.concat(sides, 1)
    assert kernels(output).count("mat_vec") == 1
    assert_agrees(output, make, cuda, tolerance)


@pytest.mark.parametrize("threads", [64, 512])
def test_other_settings_that_a_sweep_may_choose(cuda, monkeypatch, threads):
    cuda.target = replace(cuda.target, multiprocessors=7)
    settle(monkeypatch, "mat_vec", threads=threads, in_flight=3, prefetched=0, blocks_per_sm=1)
    settle(monkeypatch, "attention_splits", threads=threads, blocks_per_sm=1)
    make = Maker(1, 1)
    q = ops.mul_mat(make.matrix("F32", 8 * 32, 1056)[0], normed(make, 1056))
    keys, values = (make.fixed(1500, 1, 32)[0] for _ in range(2))
    assert_agrees(ops.flash_attn_ext(ops.reshape(q, 1, 8, 32), keys, values, scale=0.003), make, cuda, FLOAT32)


def test_each_of_four_matmuls_can_be_an_output(cuda):
    make = Maker(1, 1)
    x = make.rows(64)[0]
    outputs = [ops.mul_mat(make.matrix("F32", rows, 64)[0], x) for rows in (5, 40, 16, 9)]
    assert kernels(*outputs) == ["mat_vec"] * 2
    for output, actual in zip(outputs, Program(outputs, Placement(cuda)).run(make.inputs), strict=True):
        assert relative_error(actual, compute(output, inputs=make.inputs)) <= FLOAT32


@pytest.mark.parametrize(
    ("gate", "formats", "tolerance"),
    [
        (ops.swiglu, ("Q5_0", "Q8_0"), INT8),
        (lambda gate, up: ops.swiglu_oai(gate, up, alpha=0.7, limit=9), ("F32", "F32"), FLOAT32),
    ],
)
@pytest.mark.parametrize("is_routed", [False, True])
def test_gated_matmuls(cuda, gate, formats, tolerance, is_routed):
    cuda.target = replace(cuda.target, multiprocessors=3)
    make = Maker(3, 4) if is_routed else Maker(1, 1)
    x = normed(make, 160)
    if is_routed:
        ids = make.feed(make.random.integers(0, 9, (3, 2)))[0]
        sides = [ops.mul_mat_id(make.matrix(dtype, 9, 101, 160)[0], x, ids) for dtype in formats]
        sides = [side + stored_rows(make.fixed(9, 101, spread=5)[0], ids) for side in sides]
    else:
        sides = [ops.mul_mat(make.matrix(dtype, 101, 160)[0], x) + make.fixed(101, spread=5)[0] for dtype in formats]
    assert kernels(gate(*sides)) == ["mat_vec"]
    assert_agrees(gate(*sides), make, cuda, tolerance)


@pytest.mark.parametrize(
    ("dtype", "columns", "tolerance"), [("Q4_0", 29344 + 2080, INT8), ("F32", 11008 + 75, FLOAT32)]
)
def test_a_row_wider_than_shared_memory(cuda, dtype, columns, tolerance):
    cuda.target = replace(cuda.target, multiprocessors=1)
    make = Maker(1, 1)
    output = ops.mul_mat(make.matrix(dtype, 37, columns)[0], normed(make, columns)) + make.rows(37)[0]
    assert kernels(output) == ["mat_vec"]
    assert_agrees(output, make, cuda, tolerance)


def test_matmuls_that_do_not_match_stay_apart(cuda):
    make = Maker(1, 1)
    x, (first, second) = normed(make, 64), (make.matrix("F32", 64, 64)[0] for _ in range(2))
    gate, ids = ops.mul_mat(first, x), [make.feed([[chosen]])[0] for chosen in range(2)]
    experts = make.matrix("F32", 2, 64, 64)[0]
    per_head = ops.rms_norm(ops.reshape(make.rows(64)[0], 1, 2, 32)) * make.fixed(32)[0]
    for output, expected in [
        (ops.swiglu(gate, ops.mul_mat(second, x)) + gate, ["mat_vec", "elementwise"]),
        (ops.swiglu(gate, ops.mul_mat(second, make.rows(64)[0])), ["mat_vec", "mat_vec", "elementwise"]),
        (ops.swiglu(*(ops.mul_mat_id(experts, x, each) for each in ids)), ["mat_vec", "mat_vec", "elementwise"]),
        (ops.mul_mat(second, x) + ops.tanh(gate), ["mat_vec", "elementwise", "mat_vec"]),
        (gate + x, ["normalize", "mat_vec"]),
        (ops.mul_mat(first, ops.reshape(per_head, 1, 64)), ["normalize", "mat_vec"]),
    ]:
        assert kernels(output) == expected
        assert_agrees(output, make, cuda, FLOAT32)


def test_chains_around_a_norm_are_one_kernel(cuda):
    make = Maker(3, 4, is_strided=True)
    (x, gate), (weight, bias) = (make.rows(74, mean=1)[0] for _ in range(2)), (make.fixed(74)[0] for _ in range(2))
    by_head = ops.reshape(ops.norm(ops.reshape(ops.cont(x), 4, 2, 37), epsilon=0.5), 4, 74)
    for output, expected in [
        (ops.swiglu(gate, by_head * weight + bias), ["normalize"]),
        (ops.scale(ops.l2_norm(ops.leaky_relu(x, 0.3) + gate), 3) + x, ["normalize"]),
        (x + gate * ops.sigmoid(make.rows(1)[0]), ["elementwise"]),
        (ops.rms_norm(ops.rms_norm(x) + x), ["normalize"] * 2),
        (x * weight + bias + gate + x, ["elementwise"] * 2),
    ]:
        assert kernels(output) == expected
        assert_agrees(output, make, cuda, FLOAT32)


@pytest.mark.parametrize(
    ("name", "per_layer"),
    [("qwen3", 5), ("phi3", 5), ("gemma3", 7), ("qwen3moe", 8), ("gpt-oss", 9), ("mamba", 9), ("qwen35", 7)],
)
def test_the_kernels_in_a_layer_of_each_family(name, per_layer):
    """Qwen 3.5 has as many in its recurrent layers as in those with attention."""
    file = ModelFile(tiny.path(name))
    model = load_model(file)
    step = CausalBatch(KVCache(CacheTypes(), {FULL: 1}, row_length=64), 1, 1)
    ends = {"get_rows", "rope_table", "copy_rows"}
    in_layers = [kernel for kernel in kernels(model.forward(step).logits)[:-1] if kernel not in ends]
    assert len(in_layers) - name.startswith("gemma") == per_layer * model.layers  # Gemma scales its embedding


@pytest.mark.parametrize("tokens", [1, 64])
def test_no_kind_of_routing_costs_a_launch_and_a_shared_expert_only_its_matmuls(tokens):
    plain = Mixture("Q8_0", 16, 2, 256, 256)
    expected = [name.replace("select_best", "select_experts") for name in kernels(plain(tokens))]
    assert kernels(replace(plain, gating="sigmoid", groups=4)(tokens)) == expected
    with_shared = kernels(replace(plain, shared_size=256)(tokens))
    assert with_shared[-1] == "mix_experts" and "elementwise" not in with_shared
