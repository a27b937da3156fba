"""Placement by tensor name."""

import pytest

from gpullm.backends import is_gpu
from gpullm.config import EngineConfig
from tests.comparing import relative_error
from tests.models import tiny

TOKENS = [5, 6, 7]


def uploaded(llm):
    """Return the names of the matrices on the GPU and on the CPU, and the bytes of all constants on each."""
    runner, names, sizes = llm._engine.runner, (set(), set()), [0, 0]
    for leaf, buffers in runner._placement.persistent_buffers._buffers.items():
        for kind, buffer in buffers.items() if leaf.op == "constant" else ():
            side = kind.name.startswith(("cpu", "host"))
            sizes[side] += len(buffer)
            names[side].update([leaf.name] * bool(kind.pieces))
    return names, sizes


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("options", "on_cpu"),
    [
        ({"override_tensor": r"blk\.1\.attn_k=CUDA0,attn_k=CPU,^output=CPU"}, {"blk.0.attn_k", "output"}),
        ({"override_tensor": {"0.ffn_(up|gate)_exps": "cpu"}}, {"blk.0.ffn_up_exps", "blk.0.ffn_gate_exps"}),
        (
            {"override_tensor": "down=CUDA0", "cpu_experts": 1, "repack": False},
            {"blk.0.ffn_up_exps", "blk.0.ffn_gate_exps"},
        ),
    ],
)
def test_the_first_match_places_a_matrix_and_the_plan_counts_it(load, options, on_cpu):
    llm, on_cpu = load(tiny.path("qwen3moe"), device="cuda", **options), {f"{name}.weight" for name in on_cpu}
    expected = load(tiny.path("qwen3moe"), device="reference").sequence().append(TOKENS)
    assert relative_error(llm.sequence().append(TOKENS), expected) < 3e-3
    names, sizes = uploaded(llm)
    assert (names[1], names[0] & on_cpu) == (on_cpu, set())
    assert [share.weight_bytes + share.mapped_bytes for share in llm.placement] == pytest.approx(sizes, abs=1024)


@pytest.mark.cuda
def test_all_of_a_layer_s_experts_on_the_cpu_are_cached_as_with_cpu_experts(load):
    plans = [
        load(tiny.path("qwen3moe"), device="cuda", **options)._engine.runner.shares
        for options in ({"override_tensor": r"blk\.0\..*_exps\.=CPU"}, {"cpu_experts": 1})
    ]
    by_name, by_count = (
        [(x.total_bytes, x.expert_layers, x.expert_cache_layers) for x in plan.values()] for plan in plans
    )
    assert by_name == by_count
    assert [share.expert_cache_layers for backend, share in plans[0].items() if is_gpu(backend)] == [(0,)]


def test_a_pattern_that_places_nothing_is_said(load, caplog):
    load(device="reference", override_tensor="attn=CPU,attn_q=CPU,exps=CPU,output_norm=CPU")
    assert [record.args[0] for record in caplog.records if "matches no" in record.msg] == [
        "attn_q",
        "exps",
        "output_norm",
    ]


def test_a_device_must_be_in_use(load):
    with pytest.raises(ValueError, match=r"cuda:1, which is not one of the devices \(cpu\)"):
        load(override_tensor="attn=CUDA1")


@pytest.mark.parametrize("rules", ["", "exps", "=CPU", "exps=GPU", "a=CPU,", "(=CPU", {1: "cpu"}, ["a=CPU"]])
def test_a_malformed_rule_is_refused(rules):
    with pytest.raises((ValueError, TypeError), match="override_tensor"):
        EngineConfig(override_tensor=rules)
