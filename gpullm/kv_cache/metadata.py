"""The attention metadata of one step: the arrays that tell the device about the sequences in a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpullm.kv_cache.images import has_images, image_runs, is_embedding, mrope_offsets
from gpullm.kv_cache.sequence import VECTOR, ScheduledChunk
from gpullm.kv_cache.spec import FULL, CacheSpec


class GroupMetadata(NamedTuple):
    """What a step must know of one cache group."""

    slots: np.ndarray  # where each token's keys and values go, or its state
    spans: np.ndarray  # what each token attends to in the slot table; or the runs, as a `Recurrence` has them
    table_patches: Sequence[tuple[int, np.ndarray]] = ()  # earlier slots that the table lacks, with their index


class VectorMetadata(NamedTuple):
    """What a step must know of images and input embeddings, with an entry for each token."""

    is_vector: np.ndarray
    mrope_offsets: np.ndarray  # from its position to its time, row and column
    lookahead: np.ndarray  # how many of the tokens after it are in the same non-causal span


class BatchMetadata(NamedTuple):
    """A batch as int32 arrays, most with one entry for each token."""

    tokens: np.ndarray
    positions: np.ndarray
    table_indexes: np.ndarray  # the token's place in each group's slot table
    output_rows: np.ndarray
    groups: dict[CacheSpec, GroupMetadata]
    token_types: np.ndarray | None = None  # only for an encoder
    vectors: VectorMetadata | None = None  # only if some tokens come with embeddings
    previous_slots: np.ndarray = np.empty(0, np.int32)  # in the full group, of the entry before each; or else -1
    chunks: Sequence[ScheduledChunk] = ()  # of a causal batch, for an input that depends on earlier tokens


def causal_metadata(chunks: Sequence[ScheduledChunk], row_length: int) -> BatchMetadata:
    """Return a batch in which a token attends to itself and to those before it, with only the full group.

    Each sequence appears once, and then counts as uploaded.
    """
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    previous: list[int] = []
    indexes: list[int] = []
    starts: list[int] = []
    output_rows: list[int] = []
    patches = []
    for chunk in chunks:
        sequence, first, stop = chunk.sequence, chunk.entries.start, chunk.entries.stop
        assert sequence.row is not None
        row_start = sequence.row * row_length
        if sequence.uploaded < first:
            patches.append((row_start + sequence.uploaded, integers(sequence.slots[sequence.uploaded : first])))
        sequence.uploaded = stop
        tokens += sequence.tokens[first:stop]
        positions += sequence.positions[first:stop]
        slots += sequence.slots[first:stop]
        previous += sequence.slots[first - 1 : stop - 1] if first else [-1, *sequence.slots[: stop - 1]]
        indexes += range(row_start + first, row_start + stop)
        starts += [row_start + sequence.encoder_length] * chunk.length
        output_rows += range(len(tokens) - chunk.outputs, len(tokens))
    vectors = _vector_metadata(chunks, tokens) if has_images(tokens) or VECTOR in tokens else None
    if vectors:
        tokens = [0 if is_embedding(token) else token for token in tokens]
    entries = integers([tokens, positions, indexes, slots, previous])
    spans = integers([(start, index + 1) for start, index in zip(starts, indexes, strict=True)])
    groups = {FULL: GroupMetadata(entries[3], spans, patches)}
    return BatchMetadata(
        entries[0], entries[1], entries[2], integers(output_rows), groups, None, vectors, entries[4], chunks
    )


def block_positions(chunks: Sequence[ScheduledChunk], block_size: int, axes: tuple[int, ...]) -> np.ndarray:
    """Return the position of the first token of each token's block: `[tokens]`, or by these `axes` of M-RoPE."""
    firsts = [(chunk.sequence, entry - entry % block_size) for chunk in chunks for entry in chunk.entries]
    positions = integers([sequence.positions[entry] for sequence, entry in firsts])
    if not axes:
        return positions
    offsets = integers([mrope_offsets(sequence.tokens[entry]) for sequence, entry in firsts])
    return positions[:, None] + offsets.take(axes, axis=1)


def _vector_metadata(chunks: Sequence[ScheduledChunk], tokens: list[int]) -> VectorMetadata:
    lookahead, first = np.zeros(len(tokens), np.int32), 0
    for chunk in chunks:
        for span, entries in image_runs(tokens[first : first + chunk.length]):
            if not span.is_causal:
                lookahead[first + entries.start : first + entries.stop] = range(len(entries))[::-1]
        first += chunk.length
    return VectorMetadata(
        np.array(list(map(is_embedding, tokens))), integers(list(map(mrope_offsets, tokens))), lookahead
    )


def encoder_metadata(chunks: Sequence[ScheduledChunk]) -> BatchMetadata:
    """Return a non-causal batch. Each chunk is a whole text, and its first token is its output.

    The step's own rows stand in for the slot table.
    """
    lengths = integers([chunk.length for chunk in chunks])
    stops = np.cumsum(lengths, dtype=np.int32)
    spans = np.repeat(np.column_stack([stops - lengths, stops]), lengths, axis=0)
    rows = np.arange(stops[-1], dtype=np.int32)
    positions = rows - spans[:, 0]
    second_texts = np.repeat([chunk.sequence.second_text_start or chunk.length for chunk in chunks], lengths)
    return BatchMetadata(
        tokens=integers([token for chunk in chunks for token in chunk.sequence.tokens]),
        positions=positions,
        table_indexes=rows,
        output_rows=(stops - lengths)[[bool(chunk.outputs) for chunk in chunks]],
        groups={FULL: GroupMetadata(integers([slot for chunk in chunks for slot in chunk.sequence.slots]), spans)},
        token_types=(positions >= second_texts).astype(np.int32),
    )


def integers(values: Sequence[object] | np.ndarray) -> np.ndarray:
    """Return values as the int32 array that a graph input takes."""
    return np.array(values, np.int32)
