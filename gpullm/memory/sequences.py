"""Which sequence holds which slots, and what one step must therefore tell the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpullm.errors import ContextOverflowError
from gpullm.memory.slots import SlotPool


@dataclass(eq=False)
class SequenceState:
    """An ordered list of slots. The device has a copy of the list, from `table_start` on in its slot table."""

    table_start: int = 0
    slots: list[int] = field(default_factory=list)
    is_closed: bool = False

    def close(self) -> None:
        """Any thread may call this at any time, as the garbage collector does. `Memory.sweep` frees the slots."""
        self.is_closed = True


class Append(NamedTuple):
    sequence: SequenceState
    tokens: np.ndarray
    outputs: int  # how many of the last tokens need logits


class Batch(NamedTuple):
    """One step, as int32 arrays. All but the last have one entry for each token."""

    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray  # where the token's keys and values go
    table_indexes: np.ndarray  # where the slot table must learn of that slot
    spans: np.ndarray  # the start and stop of what the token attends to, in the slot table
    output_rows: np.ndarray


class Memory:
    def __init__(self, *, context_length: int, max_sequences: int, cache_tokens: int, window: int = 2**31) -> None:
        """A token attends to the last `window` of its sequence, itself among them."""
        self.context_length, self.max_sequences, self._window = context_length, max_sequences, window
        self.pool = SlotPool(cache_tokens)
        self._open: dict[int, SequenceState] = {}  # by row of the slot table

    def open(self, sequence: SequenceState) -> None:
        row = next((row for row in range(self.max_sequences) if row not in self._open), None)
        if row is None:
            raise ContextOverflowError(
                f"all {self.max_sequences} sequences are in use; close one, or raise max_sequences"
            )
        sequence.table_start = row * self.context_length
        self._open[row] = sequence

    def sweep(self) -> None:
        """Take back what closed sequences hold."""
        for row in [row for row, sequence in self._open.items() if sequence.is_closed]:
            self.truncate(self._open[row], 0)
            del self._open[row]

    def repair(self) -> None:
        """Rebuild the pool from the sequences' lists, since Ctrl-C can land between any two changes."""
        self.pool = SlotPool(self.pool.size, [slot for sequence in self._open.values() for slot in sequence.slots])

    def truncate(self, sequence: SequenceState, length: int) -> None:
        self.pool.give_back(sequence.slots[length:])
        del sequence.slots[length:]

    def check_room(self, appends: Sequence[Append]) -> None:
        for sequence, tokens, _ in appends:
            if (length := len(sequence.slots) + len(tokens)) > self.context_length:
                raise ContextOverflowError(f"{length} tokens do not fit in the context of {self.context_length}")
        if (count := sum(len(append.tokens) for append in appends)) > self.pool.free_count:
            raise ContextOverflowError(
                f"the cache has room for {self.pool.free_count} more of its {self.pool.size} tokens, not {count}; "
                "close a sequence, or raise cache_tokens"
            )

    def extend(self, appends: Sequence[Append]) -> Batch:
        """Give slots to all the tokens of one step, or to none. A sequence appears at most once."""
        self.check_room(appends)
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts: list[int] = []
        output_rows: list[int] = []
        for sequence, new, outputs in appends:
            taken = self.pool.take(len(new), sequence.slots[-1] if sequence.slots else None)
            tokens += new.tolist()
            positions += range(len(sequence.slots), len(sequence.slots) + len(new))
            slots += taken
            starts += [sequence.table_start] * len(new)
            output_rows += range(len(tokens) - outputs, len(tokens))
            sequence.slots += taken
        indexes = [start + position for start, position in zip(starts, positions, strict=True)]
        spans = [
            (max(start, index + 1 - self._window), index + 1) for start, index in zip(starts, indexes, strict=True)
        ]
        return Batch(
            *(np.array(values, np.int32) for values in (tokens, positions, slots, indexes, spans, output_rows))
        )
