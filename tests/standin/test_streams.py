"""Streams, events, graphs and the card's clock, through torch's and CuPy's own interfaces."""

import cupy
import numpy as np
import pytest
import torch

from tests.standin.raw import compiled

pytestmark = pytest.mark.standin

LONG = 1000.0  # seconds on the card's clock, which no test takes on the host


@pytest.fixture(scope="module")
def increment():
    kernel = compiled("a[i] += 1;", ["int"])
    return lambda tensor, stream: kernel(
        (1,), (len(tensor),), (np.uint64(tensor.data_ptr()),), stream=cupy.cuda.Stream.from_external(stream)
    )


@pytest.fixture
def counts():
    return torch.zeros(4, dtype=torch.int32, device="cuda")


def captured(work):
    recorder = cupy.cuda.Stream(non_blocking=True)
    recorder.begin_capture()
    try:
        work(recorder)
    finally:
        graph = recorder.end_capture()
    return graph


def test_the_host_sees_a_download_only_after_it_waits(increment, counts):
    stream, host = torch.cuda.Stream(), torch.zeros(4, dtype=torch.int32, pin_memory=True)
    with torch.cuda.stream(stream):
        increment(counts, stream)
        host.copy_(counts, non_blocking=True)
        downloaded = stream.record_event()
        increment(counts, stream)
        host.copy_(counts, non_blocking=True)
    assert host.tolist() == [0] * 4
    downloaded.synchronize()
    assert host.tolist() == [1] * 4
    stream.synchronize()
    assert host.tolist() == [2] * 4


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_sees_another_s_work_only_after_it_waits(increment, counts, waits):
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    increment(counts, producer)
    if waits:
        consumer.wait_stream(producer)
    with torch.cuda.stream(consumer):
        assert counts.cpu().tolist() == [int(waits)] * 4


def test_pinned_memory_that_is_reused_too_soon_spoils_an_upload(counts):
    host = torch.ones(4, dtype=torch.int32, pin_memory=True)
    counts.copy_(host, non_blocking=True)
    host.fill_(7)
    assert counts.cpu().tolist() == [7] * 4


def test_memory_is_freed_in_the_order_of_its_own_stream_only(increment):
    increment(torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.current_stream())
    torch.cuda.synchronize()
    increment(torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.Stream())
    with pytest.raises(torch.AcceleratorError, match="out of bounds"):
        torch.cuda.synchronize()


def test_a_graph_runs_when_it_is_replayed_and_not_when_it_is_captured(increment, counts):
    graph = captured(lambda recorder: [increment(counts, recorder) for _ in range(3)])
    assert counts.cpu().tolist() == [0] * 4
    graph.launch()
    graph.launch()
    assert counts.cpu().tolist() == [6] * 4


def test_what_capture_forbids_is_refused(increment, counts):
    for work in (
        lambda recorder: recorder.synchronize(),
        lambda recorder: torch.cuda.synchronize(),
        lambda recorder: torch.empty(1, device="cuda"),
        lambda recorder: compiled("a[i] = 2;", ["int"]),
        lambda recorder: increment(counts, torch.cuda.current_stream()),
    ):
        with pytest.raises(RuntimeError, match=r"(?i)captur"):
            captured(work)


def test_streams_overlap_on_the_clock_unless_one_waits_for_the_other(card, monkeypatch):
    monkeypatch.setattr(card, "replay_seconds", lambda kernels: LONG)
    graph, streams = captured(lambda recorder: None), [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    start = streams[0].record()
    graph.launch(streams[0])
    graph.launch(streams[1])
    streams[2].wait_event(streams[0].record())
    graph.launch(streams[2])
    ends, before = [stream.record() for stream in streams], card.clock.now()
    assert not any(end.done for end in ends)
    ends[2].synchronize()
    assert all(end.done for end in ends)
    assert [round(cupy.cuda.get_elapsed_time(start, end) / 1e3 / LONG) for end in ends] == [1, 1, 2]
    assert round((card.clock.now() - before) / LONG) == 2


def test_cupy_s_own_arrays_and_kernels_work():
    values = cupy.asarray(np.arange(8, dtype=np.int32))
    cupy.RawKernel('extern "C" __global__ void twice(int* a) { a[threadIdx.x] *= 2; }', "twice")((1,), (8,), (values,))
    assert values.get().tolist() == list(range(0, 16, 2))


def test_memory_runs_out(card):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(card.memory_bytes + 1, dtype=torch.uint8, device="cuda")


def test_torch_s_factories_still_follow_a_default_device():
    with torch.device("meta"):
        assert torch.arange(3).is_meta
