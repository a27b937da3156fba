"""Kernels reach what lies more than 2**31 values, and bytes, into a tensor. Only the pages in use are ever touched."""

import ctypes
import mmap

import numpy as np
import pytest
import torch

from bench.standin import process
from bench.synthetic import dequantize, random_matrix
from gpullm.backends import BufferType
from gpullm.graph import Tensor, constant, ops, state
from gpullm.graph.ops.attention import attend
from gpullm.graph.ops.indexing import write_rows
from gpullm.graph.ops.recurrence import Recurrence, saved_states, ssm_conv, ssm_scan
from gpullm.graph.ops.sparse import Sparsity, select_blocks
from tests.backends.guards import address
from tests.comparing import compute, relative_error

RANDOM = np.random.default_rng(0)
_HUGE_PAGE = 2 << 20


@pytest.fixture(autouse=True)
def sparse_memory(monkeypatch):
    def allocate(self, size):
        padded = np.empty(size + 256, np.uint8)
        allocation = padded[-padded.ctypes.data % 256 :][:size]
        self._allocations[allocation.ctypes.data] = allocation
        return torch.from_numpy(allocation)

    monkeypatch.setattr("kernels_cuda.simulator.device.SimulatedGpu.allocate", allocate)
    if process.card:
        monkeypatch.setattr(process.card, "memory_bytes", 1 << 40)
        monkeypatch.setattr(process.card, "poisons", False)


def touched_pages(buffer):
    """Even a read maps a page. A real GPU's memory cannot be asked."""
    if isinstance(buffer, torch.Tensor) and buffer.is_cuda:
        return 0
    flags = np.zeros(len(buffer) // mmap.PAGESIZE, np.uint8)
    start, size = address(buffer) // mmap.PAGESIZE * mmap.PAGESIZE, len(flags) * mmap.PAGESIZE
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(size), flags.ctypes)
    return np.count_nonzero(flags & 1)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("dtype", ["F16", "Q8_0"])
def test_the_last_slot_of_a_cache(backend, dtype, tokens):
    slot_count = 2**31 // 64 + 10
    q, k, v = (constant(values) for values in RANDOM.standard_normal((3, tokens, 1, 64), np.float32))
    spans = constant(np.array([(0, tokens)] * tokens, np.int32))

    def attended(count):
        slots = constant(np.arange(count - tokens, count, dtype=np.int32))
        caches = (write_rows(state(dtype, (count, 1, 64)), rows, slots) for rows in (k, v))
        return attend(q, *caches, slots, spans, scale=0.125)

    assert relative_error(compute(attended(slot_count), backend), compute(attended(tokens))) < 3e-3


def test_the_last_slots_of_a_cache_of_latents(backend):
    q, k = (constant(RANDOM.standard_normal(shape, np.float32)) for shape in ((1, 4, 96), (3, 1, 96)))

    def attended(count):
        slots = constant(np.arange(count - 3, count, dtype=np.int32))
        latents = write_rows(state("F32", (count, 1, 96)), k, slots)
        return attend(q, latents, latents, slots, constant(np.array([(0, 3)], np.int32)), scale=0.1, latent_size=64)

    assert relative_error(compute(attended(2**31 // 96 + 10), backend), compute(attended(3))) < 3e-3


def test_the_last_slots_of_an_indexer(backend):
    q, k = (constant(RANDOM.standard_normal(shape, np.float32)) for shape in ((1, 4, 32), (39, 1, 32)))

    def selected(count):
        slots = constant(np.arange(count - 39, count, dtype=np.int32))
        keys = write_rows(state("F32", (count, 1, 32)), k, slots)
        return select_blocks(q, keys, slots, constant(np.array([(0, 39)], np.int32)), Sparsity(4, 2), 39)

    count = 2**31 // 32 + 39
    assert np.array_equal(compute(selected(count), backend) - (count - 39), compute(selected(39)))


@pytest.mark.parametrize(("op", "rows"), [(ssm_conv, 3), (ssm_scan, 16)])
def test_the_last_slots_of_a_recurrent_state(backend, op, rows):
    """The other recurrent ops find their states as the scan does."""
    x, start, a, b = (
        constant(RANDOM.random(shape, np.float32)) for shape in ((2, 128), (1, rows, 128), (16, 128), (2, 16))
    )

    def saved(count):
        first, last, runs, saves = (
            constant(np.array(indexes, np.int32))
            for indexes in ([count - 2], [count - 1], [[0, 2, count - 2]], [-1, count - 1])
        )
        states = write_rows(state("F32", (count, rows, 128)), start, first)
        inputs = (x, a[:4]) if op is ssm_conv else (x, x, a, b, b)
        return saved_states(op(*inputs, Recurrence(states, runs, saves)), last)

    assert relative_error(compute(saved(2**31 // (rows * 128) + 10), backend), compute(saved(2))) < 1e-5


@pytest.mark.parametrize("capacity", [1, 3])
@pytest.mark.parametrize("dtype", ["F16", "Q8_0"])
def test_the_last_expert_is_read_and_no_other(backend, dtype, capacity, monkeypatch):
    """A stack that is all holes but for its last matrix, as a mat-vec and sorted by expert."""
    experts, rows, columns = 2049, 1024, 1024
    last, store = constant(random_matrix(RANDOM, dtype, rows, columns), dtype), BufferType.store
    stack = Tensor("constant", dtype, (experts, rows, columns))

    holes = []

    def store_the_last(buffer_type, tensor, buffer):
        holes.extend([buffer[_HUGE_PAGE : -last.nbytes - _HUGE_PAGE]] if tensor is stack else [])
        store(buffer_type, *((last, buffer[-last.nbytes :]) if tensor is stack else (tensor, buffer)))

    monkeypatch.setattr(BufferType, "store", store_the_last)
    monkeypatch.setattr("gpullm.backends.lowering.streams_weights", lambda node, max_tokens: capacity == 1)
    x = RANDOM.standard_normal((capacity, columns), np.float32)
    product = ops.mul_mat_id(stack, constant(x), constant(np.full((capacity, 1), experts - 1, np.int32)))
    assert relative_error(compute(product, backend)[:, 0], x @ dequantize(last.read(), dtype).T) < 1.5e-2
    assert [touched_pages(hole) for hole in holes] == [0]
