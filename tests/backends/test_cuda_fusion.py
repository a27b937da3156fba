"""Which kernels a graph becomes on CUDA, and that the fused ones compute what the reference's plain ops do."""

import numpy as np
import pytest

from bench.recorder import bound_launches
from bench.shapes import Shape
from gpullm.backends import open_backend
from gpullm.backends.multi_output import results_of
from gpullm.files import ModelFile
from gpullm.graph import constant, ops, state
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import stored_rows, write_rows
from gpullm.graph.ops.rotary import rope_by
from gpullm.kv_cache import FULL, CausalBatch, KVCache
from gpullm.models import load_model
from gpullm.runtime import Placement, Program
from kernels_cuda import tuning
from tests.backends.guards import compute_guarded
from tests.backends.op_cases.table import FLOAT16, FLOAT32, INT8, Maker
from tests.comparing import compute, relative_error
from tests.models import tiny
from tests.models.tiny import write_model

pytestmark = pytest.mark.cuda

LAYER = ["mat_vec", "rotate_and_store", "attention_splits", "mat_vec", "mat_vec", "mat_vec"]


@pytest.fixture
def cuda():
    backend = open_backend("cuda")
    yield backend
    backend.close()


def kernels(*outputs):
    """The recorder is shown each distinct kernel first, and then every launch."""
    launches = bound_launches(90, outputs)
    return [launch.kernel.name for launch in launches[len({launch.kernel for launch in launches}) :]]


def assert_agrees(output, make, cuda, tolerance):
    actual = compute_guarded(output, cuda, make.inputs)
    assert relative_error(actual, compute(output, inputs=make.inputs)) <= tolerance


def step_kernels(path, usual, others, cache_type="F16", tokens=1, biased=(), **step_options):
    shape = Shape(2, 256, 256, heads=4, kv_heads=2, vocabulary=300, context=64)
    biases = {
        f"blk.{layer}.{name}.bias": np.ones(shape.tensors()[f"blk.0.{name}.weight"][0], np.float32)
        for layer in range(2)
        for name in biased
    }
    file = ModelFile(write_model(path, shape, lambda name: others.get(name.split(".")[-2], usual), tensors=biases))
    step = CausalBatch(KVCache(cache_type, {FULL: 64}, row_length=64), tokens, 1, **step_options)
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
def test_a_layer_decodes_in_six_kernels(tmp_path, usual, others, options):
    names = step_kernels(tmp_path / "model.gguf", usual, others, **options)
    once = ["get_rows", "rope_table", "copy_rows"]  # the embedding, the angles, and the slot table's new entry
    assert sorted(names[:3]) == sorted(once)
    assert names[3:] == [*LAYER, *LAYER, "copy_rows", "mat_vec"]


@pytest.mark.parametrize(("is_decode", "attention"), [(True, "attention_splits"), (False, "attention")])
def test_many_tokens_reach_attention_in_one_kernel_too(tmp_path, is_decode, attention):
    names = step_kernels(tmp_path / "model.gguf", "Q4_0", {}, "Q8_0", tokens=64, is_decode=is_decode)
    around = [name for name in names if name.startswith(("attention", "rotate", "encode"))]
    assert around == ["rotate_and_store", attention] * 2


def settle(monkeypatch, **settings):
    """In place of the table's. With few blocks each takes several turns, as it does on a large matrix."""
    choose = tuning.choose
    monkeypatch.setattr(tuning, "choose", lambda *arguments, **facts: {**choose(*arguments, **facts), **settings})


def normed(make, columns):
    return ops.rms_norm(make.rows(columns, spread=7)[0], epsilon=3) * make.fixed(columns, mean=1, spread=0.3)[0]


@pytest.mark.parametrize("blocks", [2, 264], ids=["several-turns", "one-turn"])
@pytest.mark.parametrize(
    ("formats", "columns", "tolerance"),
    [(("Q4_K", "F16", "Q6_K"), 768, INT8), (("Q4_0",) * 3, 4384, INT8), (("F32",) * 2, 203, FLOAT32)],
)
def test_matmuls_side_by_side(cuda, monkeypatch, formats, columns, tolerance, blocks):
    """The results feed kernels that read them dense, as views, and in place."""
    settle(monkeypatch, blocks=blocks)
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
    settle(monkeypatch, threads=threads, in_flight=3, prefetched=0, blocks=7)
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
def test_gated_matmuls(cuda, monkeypatch, gate, formats, tolerance, is_routed):
    settle(monkeypatch, blocks=5)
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
def test_a_row_wider_than_shared_memory(cuda, monkeypatch, dtype, columns, tolerance):
    settle(monkeypatch, blocks=2)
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


def attention_after_rope(make, cache_type, size, pairs, neox, *, key_neox=None, epsilons=()):
    """Six heads over two KV heads. The tokens are one sequence, in scattered slots. `epsilons` are those of norms."""
    heads = [make.rows(count, size)[0] for count in (6, 2, 2)]
    for at, epsilon in enumerate(epsilons):
        heads[at] = ops.rms_norm(heads[at], epsilon=epsilon)
        heads[at] = heads[at] * make.fixed(size, mean=1, spread=0.5)[0] if at < 2 else heads[at]
    q, k, v = heads
    table = make.random.permutation(make.tokens + 5).astype(np.int32)
    positions, slots = (make.feed(x[: make.tokens])[0] for x in (np.arange(3, 99), table))
    frequencies = constant(make.random.random(pairs, np.float32))
    q, k = (
        rope_by(x, positions, frequencies, neox=is_neox, magnitude=1.2)
        for x, is_neox in ((q, neox), (k, neox if key_neox is None else key_neox))
    )
    keys, values = (write_rows(state(cache_type, (len(table), 2, size)), x, slots) for x in (k, v))
    spans = make.feed([(0, token + 1) for token in range(make.tokens)])[0]
    return attend(q, keys, values, constant(table), spans, scale=size**-0.5)


@pytest.mark.parametrize(
    ("cache_type", "size", "pairs", "neox", "sizes"),
    [
        ("F32", 100, 21, True, (3, 4)),
        ("F32", 100, 21, False, (3, 4)),
        ("F16", 64, 32, False, (1, 1)),
        ("F16", 64, 32, True, (9, 16)),
        ("Q8_0", 96, 48, True, (3, 4)),
        ("Q5_1", 96, 16, False, (3, 4)),
        ("IQ4_NL", 96, 48, False, (3, 4)),
    ],
)
def test_rope_and_both_cache_writes(cuda, cache_type, size, pairs, neox, sizes):
    make = Maker(*sizes)
    output = attention_after_rope(make, cache_type, size, pairs, neox)
    assert kernels(output)[:-1] == ["rope_table", "rotate_and_store"]
    assert_agrees(output, make, cuda, FLOAT32 if make.capacity <= 4 else FLOAT16)


@pytest.mark.parametrize(
    ("cache_type", "size", "epsilons", "apart"),
    [("F32", 100, (2, 2), 0), ("Q8_0", 96, (2, 2, 2), 0), ("F32", 100, (2, 3), 2), ("F32", 100, (2,), 1)],
)
def test_norms_of_each_head_join_the_rope(cuda, cache_type, size, epsilons, apart):
    make = Maker(3, 4)
    output = attention_after_rope(make, cache_type, size, 21, neox=True, epsilons=epsilons)
    assert sorted(kernels(output)[:-1]) == [*["normalize"] * apart, "rope_table", "rotate_and_store"]
    assert_agrees(output, make, cuda, FLOAT32)


def test_keys_with_a_rope_of_their_own_take_the_plain_kernels(cuda):
    make = Maker(3, 4)
    output = attention_after_rope(make, "F32", 100, 21, neox=True, key_neox=False)
    assert "rotate_and_store" not in kernels(output)
    assert_agrees(output, make, cuda, FLOAT32)


@pytest.mark.parametrize(("cache_type", "size"), [("F16", 64), ("Q8_0", 96), ("Q5_1", 96), ("Q4_0", 320)])
def test_a_long_context_is_split_and_merged_alike_whichever_block_is_last(cuda, cache_type, size):
    """The simulator runs the blocks in another order each time. The short contexts reuse the long one's counters."""
    make = Maker(3, 4)
    keys, values = (make.matrix(cache_type, 700, 2, size)[0] for _ in range(2))
    spans = make.feed([(0, 700), (5, 70), (9, 12)])[0]
    table = constant(make.random.permutation(700).astype(np.int32))
    output = attend(make.rows(6 if size < 256 else 4, size)[0], keys, values, table, spans, scale=size**-0.5)
    program = Program([output], Placement(cuda))
    _, partials = results_of(program.calls[0][-1].output)
    with cuda.device.writing(partials.memory) as host:
        host.view(np.float32)[:] = np.nan

    (first,) = program.run(make.inputs)
    with cuda.device.reading(partials.memory) as host:
        written = np.isfinite(host.view(np.float32).reshape(partials.tensor.shape)[:, 0, :, 0]).sum(1)
    assert written[0] > written[1] > 1
    assert not written[2:].any()  # one split is not merged, and the last token is not in use
    assert relative_error(first, compute(output, inputs=make.inputs)) <= FLOAT32
    make.inputs[spans] = make.inputs[spans][::-1].copy()
    assert relative_error(program.run(make.inputs)[0], compute(output, inputs=make.inputs)) <= FLOAT32
    make.inputs[spans] = make.inputs[spans][::-1].copy()
    assert np.array_equal(program.run(make.inputs)[0], first)


@pytest.mark.parametrize(
    ("name", "per_layer"),
    [("qwen3", 6), ("phi3", 6), ("gemma3", 8), ("qwen3moe", 9), ("gpt-oss", 10), ("mamba", 9), ("qwen35", 11.75)],
)
def test_the_kernels_in_a_layer_of_each_family(name, per_layer):
    """Qwen 3.5 has 13 in each of three layers, and 8 in the fourth."""
    file = ModelFile(tiny.path(name))
    model = load_model(file)
    step = CausalBatch(KVCache("F16", {FULL: 1}, row_length=64), 1, 1)
    ends = {"get_rows", "rope_table", "copy_rows"}
    in_layers = [kernel for kernel in kernels(model.forward(step).logits)[:-1] if kernel not in ends]
    assert len(in_layers) - name.startswith("gemma") == per_layer * model.layers  # Gemma scales its embedding
