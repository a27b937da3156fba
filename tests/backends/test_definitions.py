"""The table of ops agrees with the builders, the passes and the back ends."""

import numpy as np
import pytest

from bench.recorder import Recorder
from gpullm.backends import cpu, open_backend, reference
from gpullm.backends.cuda import CudaBackend, launchers
from gpullm.graph import Tensor, constant, ops, ordered, placeholder, state
from gpullm.graph.definitions import OPS
from gpullm.graph.ops import exchanges, sampling
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.rotary import rope_by
from gpullm.runtime.fusion import fuse, lower
from tests.backends.op_cases import CASES, Maker


def cuda_backend():
    return CudaBackend("recorder", Recorder(90))


def decoder_layer(tokens):
    """Return a graph with the patterns that only whole models have: every wide fusion, sampling and exchanges."""
    make = Maker(tokens, tokens)
    x, positions = make.rows(64)[0], make.feed([0] * tokens)[0]

    def project(x):
        return ops.mul_mat(make.matrix("F16", 64, 64)[0], x)

    normed = ops.rms_norm(x) * make.fixed(64)[0]
    q, k, v = (ops.reshape(project(normed), tokens, 2, 32) for _ in range(3))
    frequencies = constant(np.ones(16, np.float32))
    q, k = (rope_by(heads, positions, frequencies) for heads in (q, k))
    keys, values = (write_rows(state("Q8_0", (8, 2, 32)), rows, positions) for rows in (k, v))
    attended = attend(q, keys, values, placeholder("I32", (8,)), make.feed([[0, 1]] * tokens)[0], scale=1)
    x = x + exchanges.all_reduce(project(ops.reshape(attended, tokens, 64)), 0)
    logits = ops.swiglu(project(x), project(x)) + exchanges.receive(x, 1)
    tables = placeholder("F32", (tokens, 8)), placeholder("F32", (1, 4)), placeholder("I32", (1, 2))
    return exchanges.send(sampling.sample(logits, *tables), 1, 1)


def test_every_implemented_op_has_a_definition():
    assert {*reference._OPS, *cpu._LAUNCHERS, *launchers._TUNED, *launchers._FIXED} <= OPS.keys()


def test_the_reference_has_exactly_the_elementwise_ops():
    assert reference.ELEMENTWISE_FUNCTIONS.keys() == {name for name, op in OPS.items() if op.is_elementwise}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_traits_name_only_the_ops_own_inputs(op):
    assert {op.in_place, op.repacked, *op.copies} <= {None, *op.inputs}
    assert not op.fuses or (op.inputs[:-1] == OPS[op.unfused].inputs and len(OPS[op.fuses[1]].inputs) == 2)


def test_nodes_have_the_inputs_that_their_definition_names():
    graphs = [[case.build(Maker(case.tokens, case.capacity))[0]] for case in CASES.values()]
    graphs += [decoder_layer(1)], [decoder_layer(70)]
    backends = open_backend("cpu", threads=1), cuda_backend()
    graphs += [lower(fuse(graph, backend.supports), backend) for graph in graphs for backend in backends]
    nodes = [node for graph in graphs for node in ordered(graph)]
    for node in nodes:
        op, names = node.definition, node.input_names
        assert len(names) == len(node.inputs), node
        assert set(op.inputs) <= set(names) <= {*op.inputs, *op.optional_inputs}, node
    # Lowering replaces the first, and only the engine's memory planner makes the second.
    assert OPS.keys() - {node.op for node in nodes} == {"rope_and_store", "elsewhere", "host_call", "merge_experts"}


def test_inputs_are_found_by_name_after_repeated_and_optional_ones():
    first, second, x, ids = (placeholder("F32", (1,)) for _ in range(4))
    node = Tensor("products", "F32", (1,), (first, second, x, ids), {"extras": ("ids",)})
    assert node.inputs_named("matrix") == (first, second)
    assert (node.input("x"), node.input("ids")) == (x, ids)
