"""The counts are held to arithmetic on the model's shape, which is written out here."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from bench.shapes import Shape
from gpullm import LLM, ModelError
from gpullm.benchmark import Bench, Ceilings, Measurement, Workload, room_for
from tests.models.tiny import write_model

SHAPE = Shape(2, 64, 96, heads=4, kv_heads=2, vocabulary=900, context=1024)

# Values. Q8_0 has 34 bytes for 32 of them.
ATTENTION, FEED_FORWARD, OUTPUT = 2 * 64 * 64 + 2 * 32 * 64, 3 * 96 * 64, 900 * 64
AFTER_ATTENTION = 64 * 64 + FEED_FORWARD  # which in the last layer only the tokens with logits need
# Bytes.
NORM, EMBEDDING_ROW, SLOT = 64 * 4, 64 * 34 // 32, 2 * 32 * 2
LAYER, HEAD = (ATTENTION + FEED_FORWARD) * 34 // 32 + 2 * NORM, OUTPUT * 34 // 32 + NORM
# Operations in a layer for a query and a key: a multiply-add for the score and one for the value, in 4 heads of 16.
PAIR = 2 * 2 * 4 * 16


@pytest.fixture
def measure(tmp_path):
    def run(workload, shape=SHAPE, dtype="Q8_0", *, is_profiled=False, metadata=None, tensors=None, **options):
        path = write_model(tmp_path / "model.gguf", shape, dtype, metadata=metadata, tensors=tensors)
        with LLM(path, **{"device": "cpu", **options}, **room_for([workload])) as llm:
            return Bench(llm).measure(workload, 1, is_profiled=is_profiled)

    return run


def test_a_decode_reads_the_weights_once_a_step_and_each_sequence_its_own_cache(measure):
    assert measure(Workload("decode", 2, depth=10, sequences=3)).demand == {
        ("cpu", "bytes"): 2 * (2 * LAYER + HEAD + 3 * EMBEDDING_ROW) + 3 * 2 * (11 + 12) * SLOT,
        ("cpu", "integer_operations"): 2 * 3 * 2 * (2 * (ATTENTION + FEED_FORWARD) + OUTPUT),
        ("cpu", "float_operations"): 3 * 2 * (11 + 12) * PAIR,
    }


def test_a_long_prefill_reads_the_layers_once_a_chunk_and_the_output_once(measure):
    skipped = AFTER_ATTENTION * 34 // 32 + NORM  # by the first chunk
    assert measure(Workload("prefill", 520, depth=4)).demand == {
        ("cpu", "bytes"): 2 * 2 * LAYER - skipped + HEAD + 520 * EMBEDDING_ROW + 2 * (516 + 524) * SLOT,
        ("cpu", "integer_operations"): 2 * (520 * 2 * (ATTENTION + FEED_FORWARD) - 519 * AFTER_ATTENTION + OUTPUT),
        ("cpu", "float_operations"): 2 * sum(range(5, 525)) * PAIR,
    }


def test_a_tied_embedding_counts_once_a_window_bounds_attention_and_floats_count_as_floats(measure):
    shape, metadata = dataclasses.replace(SHAPE, tied=True), {"llama.attention.sliding_window": 8}
    values = 2 * (ATTENTION + FEED_FORWARD)
    assert measure(Workload("prefill", 3, depth=20), shape, "F32", metadata=metadata, device="reference").demand == {
        ("reference", "bytes"): 4 * (values + OUTPUT) + 5 * NORM + 2 * (8 + 2) * SLOT,
        ("reference", "float_operations"): 2 * (3 * values - 2 * AFTER_ATTENTION + OUTPUT) + 2 * 3 * 8 * PAIR,
    }


@pytest.mark.parametrize(("tokens", "is_router_blind", "used"), [(1, False, 2), (40, True, 2), (40, False, 4)])
def test_only_the_experts_that_were_chosen_count(measure, tokens, is_router_blind, used):
    """In the last layer one token chooses, so two are used there."""
    shape, router = dataclasses.replace(SHAPE, experts=4, used_experts=2), 4 * 64
    tensors = {"blk.0.ffn_gate_inp.weight": np.zeros((4, 64), np.float32)} if is_router_blind else None
    demand = measure(Workload("prefill", tokens), shape, tensors=tensors, device="reference").demand
    matrices = (2 * ATTENTION + (used + 2) * FEED_FORWARD) * 34 // 32 + 2 * router * 4
    assert demand["reference", "bytes"] == matrices + 4 * NORM + HEAD + tokens * (EMBEDDING_ROW + 2 * SLOT)
    for_each_token = 2 * ATTENTION - 64 * 64 + 2 * FEED_FORWARD
    for_the_last = 64 * 64 + 2 * FEED_FORWARD + OUTPUT
    assert demand["reference", "integer_operations"] == 2 * (tokens * for_each_token + for_the_last)


def test_each_device_is_held_to_its_own_limits():
    demand = Counter({("cpu", "bytes"): 10, ("cuda:0", "bytes"): 100, ("cpu", "float_operations"): 7})
    ceilings = {"cpu": Ceilings(10, 1, 1), "cuda:0": Ceilings(50, 1, 1)}
    assert Measurement(Workload("decode", 1), [5, 6, 70], demand, []).share(ceilings, "bytes") == (1 + 2) / 6


def test_the_engine_runs_the_steps_that_are_counted_and_fills_a_depth_once(tmp_path, monkeypatch):
    workloads = [Workload("prefill", 520, 7), Workload("decode", 2, 7, sequences=3), Workload("decode", 2, 9)]
    with LLM(write_model(tmp_path / "model.gguf", SHAPE, "Q8_0"), device="cpu", **room_for(workloads)) as llm:
        steps, run = [], llm._engine.runner.launch

        def observed(key, items):
            chunks = [item.chunk for item in items]
            slots = [slot for chunk in chunks for slot in chunk.sequence.slots]
            assert len(set(slots)) == len(slots)
            steps.append([(len(sequence) - length, len(sequence), outputs) for sequence, length, outputs, *_ in chunks])
            return run(key, items)

        monkeypatch.setattr(llm._engine.runner, "launch", observed)
        bench = Bench(llm)
        for workload, fills in zip(workloads, ([[(0, 7, 1)]], [[(0, 7, 1)]] * 2, [[(7, 9, 1)]]), strict=True):
            steps.clear()
            bench.measure(workload, 2)
            end = workload.depth + workload.tokens
            one_round = [
                *((span.start, span.stop, outputs) for span, outputs in workload.steps(512)),
                (end, end + 1, 0),
            ]
            assert steps == fills + [[step] * workload.sequences for step in one_round] * 3


def test_a_failure_in_the_engine_reaches_the_caller(measure):
    with pytest.raises(ModelError, match="no token can be sampled"):
        measure(Workload("decode", 1), tensors={"output_norm.weight": np.full(64, np.nan, np.float32)})


@pytest.mark.cuda
def test_a_profile_has_every_call_of_every_device(tmp_path):
    """The simulator refuses a wild index, which the experts would find if they ran on what the arena last held."""
    shape, workload = dataclasses.replace(SHAPE, experts=4, used_experts=2), Workload("decode", 1, sequences=2)
    path = write_model(tmp_path / "model.gguf", shape, "Q8_0")
    with LLM(path, device="cuda", gpu_layers=1, **room_for([workload])) as llm:
        measured = Bench(llm).measure(workload, 1, is_profiled=True)
        program = next(reversed(llm._engine.runner.programs.values())).program
    profiled = Counter()
    for device, op, _, calls, _ in measured.profile:
        profiled[device, op] += calls
    segments = zip(program.segments, program.calls, strict=True)
    assert profiled == Counter((one.backend.name, call.output.tensor.op) for one, calls in segments for call in calls)
    layer = 2 * 2 * (ATTENTION + 2 * FEED_FORWARD)
    assert [measured.demand[at, "integer_operations"] for at in ("cpu", "cuda:0")] == [layer, layer + 2 * 2 * OUTPUT]
