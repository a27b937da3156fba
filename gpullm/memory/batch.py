"""What one step must tell the device about the sequences in it."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpullm.memory.sequences import SequenceState


class Tail(NamedTuple):
    """The end of a sequence, which a step computes. It has its slots already."""

    sequence: SequenceState
    length: int
    outputs: int  # how many of the last tokens need logits


class Batch(NamedTuple):
    """Int32 arrays. The first five have one entry for each token."""

    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray  # where the token's keys and values go
    table_indexes: np.ndarray  # where the slot table must learn of that slot
    spans: np.ndarray  # the start and stop of what the token attends to, in the slot table
    output_rows: np.ndarray
    table_patches: list[tuple[int, np.ndarray]]  # earlier slots that the table lacks, and the index where they go


def make_batch(tails: Iterable[Tail], row_length: int, window: int | None) -> Batch:
    """A token attends to itself, and to the earlier ones that are less than `window` positions away.

    A sequence appears at most once, and afterwards counts as being in the table.
    """
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    indexes: list[int] = []
    starts: list[int] = []
    output_rows: list[int] = []
    patches = []
    for sequence, length, outputs in tails:
        assert sequence.row is not None
        row_start, first = sequence.row * row_length, len(sequence) - length
        if sequence.uploaded < first:
            missing = np.array(sequence.slots[sequence.uploaded : first], np.int32)
            patches.append((row_start + sequence.uploaded, missing))
        sequence.uploaded = len(sequence)
        tokens += sequence.tokens[first:]
        positions += sequence.positions[first:]
        slots += sequence.slots[first:]
        indexes += range(row_start + first, row_start + len(sequence))
        if window:
            starts += (row_start + bisect_right(sequence.positions, at - window) for at in sequence.positions[first:])
        else:
            starts += [row_start] * length
        output_rows += range(len(tokens) - outputs, len(tokens))
    entries = np.array([tokens, positions, slots, indexes], np.int32)
    spans = np.array([(start, index + 1) for start, index in zip(starts, indexes, strict=True)], np.int32)
    return Batch(entries[0], entries[1], entries[2], entries[3], spans, np.array(output_rows, np.int32), patches)
