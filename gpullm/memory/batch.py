"""What one step must tell the device about the sequences in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpullm.memory.annex import Windows
from gpullm.memory.state import Tail

Patches = Sequence[tuple[int, np.ndarray]]
"""Earlier slots that a table lacks, and the index where they go."""

_NOTHING = np.empty(0, np.int32)


class Batch(NamedTuple):
    """Int32 arrays, most with one entry for each token. What the model has no use for is empty."""

    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray  # where the token's keys and values go
    table_indexes: np.ndarray  # where the slot table must learn of that slot
    spans: np.ndarray  # the start and stop of what the token attends to, in the slot table
    output_rows: np.ndarray
    table_patches: Patches = ()
    segments: np.ndarray = _NOTHING
    annex_slots: np.ndarray = _NOTHING  # where its keys and values go in layers with a window, or its state
    window_spans: np.ndarray = _NOTHING
    window_patches: Patches = ()
    runs: np.ndarray = _NOTHING  # as a `Recurrence` has them


def causal_batch(tails: Sequence[Tail], row_length: int) -> Batch:
    """A token attends to itself and to those before it. Each sequence appears once, and then counts as uploaded."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    indexes: list[int] = []
    starts: list[int] = []
    output_rows: list[int] = []
    patches = []
    for tail in tails:
        sequence, first, stop = tail.sequence, tail.entries.start, tail.entries.stop
        assert sequence.row is not None
        row_start = sequence.row * row_length
        if sequence.uploaded < first:
            patches.append((row_start + sequence.uploaded, _integers(sequence.slots[sequence.uploaded : first])))
        sequence.uploaded = stop
        tokens += sequence.tokens[first:stop]
        positions += sequence.positions[first:stop]
        slots += sequence.slots[first:stop]
        indexes += range(row_start + first, row_start + stop)
        starts += [row_start + sequence.second_part] * tail.length
        output_rows += range(len(tokens) - tail.outputs, len(tokens))
    entries = _integers([tokens, positions, slots, indexes])
    spans = _integers([(start, index + 1) for start, index in zip(starts, indexes, strict=True)])
    return Batch(entries[0], entries[1], entries[2], entries[3], spans, _integers(output_rows), patches)


def with_windows(batch: Batch, tails: Sequence[Tail], slots: Sequence[Sequence[int]], windows: Windows) -> Batch:
    """`slots` are what `Annex.stepping` gives. The windows have a table of their own, with the same indexes."""
    starts: list[int] = []
    patches = []
    for tail in tails:
        sequence, entries = tail.sequence, tail.entries
        row_start = int(batch.table_indexes[len(starts)]) - entries.start
        if (first := max(sequence.window_uploaded, sequence.held.start)) < entries.start:
            missing = [windows.attached[slot] for slot in sequence.slots[first : entries.start]]
            patches.append((row_start + first, _integers(missing)))
        sequence.window_uploaded = entries.stop
        starts += (row_start + max(sequence.held.start, windows.first_needed(sequence, at + 1)) for at in entries)
    spans = batch.spans.copy()
    spans[:, 0] = starts
    return batch._replace(annex_slots=_own_slots(slots), window_spans=spans, window_patches=patches)


def with_states(batch: Batch, slots: Sequence[Sequence[int]]) -> Batch:
    """`slots` are what `Annex.stepping` gives."""
    runs, first = [], 0
    for start, *own in slots:
        runs.append((first, first + len(own), start))
        first += len(own)
    return batch._replace(annex_slots=_own_slots(slots), runs=_integers(runs))


def whole_batch(tails: Sequence[Tail]) -> Batch:
    """Each tail is a whole text, whose tokens all attend to one another, and whose first token is its output.

    The step's own rows stand in for the slot table.
    """
    lengths = _integers([tail.length for tail in tails])
    stops = np.cumsum(lengths, dtype=np.int32)
    spans = np.repeat(np.column_stack([stops - lengths, stops]), lengths, axis=0)
    rows = np.arange(stops[-1], dtype=np.int32)
    positions = rows - spans[:, 0]
    second_parts = np.repeat([tail.sequence.second_part or tail.length for tail in tails], lengths)
    return Batch(
        tokens=_integers([token for tail in tails for token in tail.sequence.tokens]),
        positions=positions,
        slots=_integers([slot for tail in tails for slot in tail.sequence.slots]),
        table_indexes=rows,
        spans=spans,
        output_rows=(stops - lengths)[[bool(tail.outputs) for tail in tails]],
        segments=(positions >= second_parts).astype(np.int32),
    )


def _own_slots(slots: Sequence[Sequence[int]]) -> np.ndarray:
    return _integers([slot for run in slots for slot in run[1:]])


def _integers(values: Sequence[object]) -> np.ndarray:
    return np.array(values, np.int32)
