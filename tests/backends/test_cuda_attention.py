"""The CUDA attention kernels, with the RoPE and the KV cache writes that they take over."""

import numpy as np
import pytest

from gpullm.backends import open_backend
from gpullm.backends.multi_output import results_of
from gpullm.graph import constant, ops, state
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.rotary import rope_by
from gpullm.runtime import Placement, Program
from tests.backends.cuda_kernels import assert_agrees, kernels
from tests.backends.op_cases.table import FLOAT16, FLOAT32, Maker
from tests.comparing import compute, relative_error

pytestmark = pytest.mark.cuda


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
    types = zip((cache_type.split("/") * 2)[:2], (k, v), strict=True)
    keys, values = (write_rows(state(dtype, (len(table), 2, size)), x, slots) for dtype, x in types)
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
        ("Q8_0", 96, 48, True, (9, 16)),
        ("Q5_1", 96, 16, False, (3, 4)),
        ("IQ4_NL", 96, 48, False, (3, 4)),
        ("Q8_0/Q4_1", 96, 48, True, (3, 4)),
        ("F32/IQ4_NL", 96, 48, True, (3, 4)),
        ("Q5_1/BF16", 96, 48, True, (9, 16)),
    ],
)
def test_rope_and_both_cache_writes(cuda, cache_type, size, pairs, neox, sizes):
    make = Maker(*sizes)
    output = attention_after_rope(make, cache_type, size, pairs, neox)
    assert kernels(output)[1:] == (["attention_splits"] if make.capacity <= 4 else ["rotate_and_store", "attention"])
    assert_agrees(output, make, cuda, FLOAT32 if make.capacity <= 4 else FLOAT16)


@pytest.mark.parametrize(
    ("cache_type", "size", "epsilons", "apart"),
    [("F32", 100, (2, 2), 0), ("Q8_0", 96, (2, 2, 2), 0), ("F32", 100, (2, 3), 2), ("F32", 100, (2,), 1)],
)
def test_norms_of_each_head_join_the_rope(cuda, cache_type, size, epsilons, apart):
    make = Maker(3, 4)
    output = attention_after_rope(make, cache_type, size, 21, neox=True, epsilons=epsilons)
    assert sorted(kernels(output)[:-1]) == [*["normalize"] * apart, "rope_table"]
    assert_agrees(output, make, cuda, FLOAT32)


def test_keys_with_a_rope_of_their_own_take_the_plain_kernels(cuda):
    make = Maker(3, 4)
    output = attention_after_rope(make, "F32", 100, 21, neox=True, key_neox=False)
    assert kernels(output).count("rotate") == 2
    assert_agrees(output, make, cuda, FLOAT32)


@pytest.mark.parametrize(
    ("cache_type", "size", "heads", "sizes"), [("F16", 64, 20, (4, 4)), ("Q8_0", 96, 6, (35, 64))], ids=["few", "batch"]
)
def test_split_attention_sees_every_row_that_its_own_launch_stores(cuda, cache_type, size, heads, sizes):
    """The new slots lie anywhere in the table, as if sequences shared them, and the first token's is in no span.

    They hold older rows, and blocks run in any order, so one that counted on another's write would read a stale row.
    """
    make, length = Maker(*sizes), 160
    caches = [state(cache_type, (length, 2, size)) for _ in "kv"]
    table = make.random.permutation(length).astype(np.int32)
    slots = make.feed(table[[0, *1 + make.random.choice(length - 1, make.tokens - 1, replace=False)]])[0]
    starts = make.random.integers(1, length - 20, make.tokens)
    spans = np.column_stack([starts, starts + 20])
    spans[:4] = 1, length
    positions, frequencies = make.feed(np.arange(make.tokens))[0], constant(make.random.random(size // 2, np.float32))
    q, k = (rope_by(make.rows(count, size)[0], positions, frequencies) for count in (heads, 2))
    written = (write_rows(cache, x, slots) for cache, x in zip(caches, (k, make.rows(2, size)[0]), strict=True))
    output = attend(q, *written, constant(table), make.feed(spans)[0], scale=size**-0.5, is_decode_batch=True)
    assert kernels(output) == ["rope_table", "attention_splits"]
    older = [write_rows(cache, make.fixed(length, 2, size)[0], constant(table)) for cache in caches]

    def step_on(backend):
        placement = Placement(backend)
        Program([ops.cpy(cache, "F32") for cache in older], placement).run({})
        (attended,) = Program([output], placement).run(make.inputs)
        return attended, *Program([ops.cpy(cache, "F32") for cache in caches], placement).run({})

    for actual, expected in zip(step_on(cuda), step_on(open_backend("reference")), strict=True):
        assert relative_error(actual, expected) <= (FLOAT16 if cache_type == "F16" else FLOAT32)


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


def test_huge_scores_still_pick_the_best_key(cuda):
    """Only compiled code can fail this, where the scaling of a score and the peak's subtraction become one FMA."""
    make = Maker(9, 16)
    keys, values = (ops.cpy(make.fixed(40, 1, 64, spread=spread)[0], "F16") for spread in (1e4, 1))
    table, spans = constant(np.arange(40, dtype=np.int32)), make.feed([(0, 40)] * 9)[0]
    output = attend(make.rows(1, 64, spread=1e5)[0], keys, values, table, spans, scale=0.125)
    assert_agrees(output, make, cuda, FLOAT16)
