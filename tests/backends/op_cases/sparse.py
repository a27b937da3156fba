"""Cases for the selection of blocks of keys, for hashed n-grams, and for the residual streams that go with them."""

import numpy as np
import torch

from gpullm.graph import constant, ops
from gpullm.graph.ops import sparse, streams
from gpullm.graph.ops.indexing import stored_rows
from tests.backends.op_cases.table import SMALL, add


def selected_slots(make, *, dtype, heads, size, sparsity, longest):
    """Small whole numbers give exact scores with many ties. The spans lie on both sides of what a token can keep."""
    sparsity = sparse.Sparsity(*sparsity)
    (block_size, kept), width = sparsity, sparsity.width
    lengths = [longest, width + 1, width, 1, longest - 1][: make.tokens]
    starts = make.random.integers(0, 9, make.tokens)
    (q, queries), (spans, _) = (
        make.feed(make.random.integers(-1, 2, (make.tokens, heads, size)) * 1.0),
        make.feed(np.column_stack([starts, starts + lengths])),
    )
    (keys, stored), slots = (
        make.hold(make.random.integers(-2, 3, (longest + 9, 1, size)) * 1.0),
        make.random.permutation(longest + 9),
    )
    table = sparse.select_blocks(q, ops.cpy(keys, dtype), constant(slots.astype(np.int32)), spans, sparsity, longest)

    expected = []
    for query, start, length in zip(queries, starts, lengths, strict=True):
        own = slots[start : start + length]
        scores = (stored[own[block_size - 1 :: block_size], 0] @ query.T).relu().sum(1)
        blocks = {*scores.argsort(descending=True, stable=True)[:kept].tolist(), length // block_size}
        chosen = [slot for index, slot in enumerate(own) if index // block_size in blocks]
        expected.append(np.pad(chosen, (0, width - len(chosen)), "edge"))
    firsts, stops = sparsity.spans(np.column_stack([starts, starts + lengths])).T[..., None]
    entries, _ = make.feed(np.minimum(firsts + np.arange(width), stops - 1))
    return stored_rows(table, entries), torch.from_numpy(np.stack(expected))


def hashed_rows(make):
    """The products overflow 64 bits, and the boundary, which is 7, comes at each place of an n-gram."""
    tokens = np.array([[250_000, 3, 9], [7, 5, 6], [4, 7, 6], [4, 5, 7], [0, 0, 1]])[: make.tokens]
    multipliers = make.random.integers(2**64, size=(5, 3), dtype=np.uint64)
    ranges = [(0, 1), (1, 7), (8, 11), (19, 13), (32, 64)]

    def row(ngram, factors, first, count):
        mixed = 0
        for back, (token, factor) in enumerate(zip(ngram, factors, strict=True)):
            mixed ^= (7 if 7 in ngram[1:back] else token) * factor % 2**64
        return first + mixed % count

    rows = [[row(x, y, *z) for y, z in zip(multipliers.tolist(), ranges, strict=True)] for x in tokens.tolist()]
    tables = constant(multipliers.view(np.int32).reshape(5, 3, 2)), constant(np.array(ranges, np.int32))
    matrix, values = make.matrix("Q8_0", 96, 64)
    hashed = sparse.hash_ngrams(make.feed(tokens - 7.0)[0], *tables, boundary=7)
    return ops.get_rows(matrix, hashed), values[torch.tensor(rows)]


def mix_streams(make):
    (x, values), (gates, logits) = make.rows(3, 300), make.rows(3, 300, spread=3)
    return streams.mix_streams(x, gates), (values * logits.sigmoid()).mean(1)


def add_to_streams(make):
    tensors, (x, y, gates) = zip(make.rows(3, 300), make.rows(300), make.rows(3, spread=5), strict=True)
    return streams.add_to_streams(*tensors), x + 2 * torch.einsum("ts,tc->tsc", (gates / 3).sigmoid(), y)


add(selected_slots, [(1, 1), (5, 8)], dtype="F32", heads=4, size=32, sparsity=(4, 2), longest=50)
add(selected_slots, [(5, 8)], dtype="F16", heads=5, size=44, sparsity=(3, 70), longest=900, repeats=False)
for case in (hashed_rows, mix_streams, add_to_streams):
    add(case, SMALL)
