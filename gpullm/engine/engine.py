"""The engine: owns the model, its device and its sequences, and runs steps one at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from gpullm.backends import Backend
from gpullm.engine.sizing import Limits, fit
from gpullm.graph import Tensor
from gpullm.memory import Append, CachedStep, KeyValueCache, Memory, SequenceState
from gpullm.models import Decoder
from gpullm.progress import Progress
from gpullm.runtime import Placement, Program

BUCKETS = (1, 4, 16, 64, 512)
"""The capacities that Programs are planned for. Unused capacity is not computed, so they only choose kernels."""


class Engine:
    """Any thread may call it. A lock keeps steps apart, so sequences of different threads take turns."""

    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        limits: Limits,
        cache_type: str,
        progress: Progress,
        on_stored: Callable[[Tensor], None],
    ) -> None:
        self._model, self._backend, self._progress = model, backend, progress
        self._placement = Placement(backend, on_stored)
        self._programs: dict[tuple[int, int], tuple[CachedStep, Program]] = {}
        self._lock = threading.Lock()
        self._abandoned: deque[SequenceState] = deque()
        self._is_closed = False
        self.planning_seconds = 0.0

        # One trace, on a cache of one token, checks the file and measures the model before anything is allocated.
        probe = KeyValueCache(cache_type, slots=1, table_size=1)
        traced = [model.logits(CachedStep(probe, 1, 1))]
        self._placement.check(traced)
        sizes = fit(
            limits,
            trained_context=model.trained_context,
            weight_bytes=self._placement.constant_bytes(traced),
            bytes_per_token=probe.bytes_per_token,
            free_bytes=backend.buffer_type.memory.free_bytes(),
            device=backend.name,
        )
        self.memory = Memory(**sizes._asdict())
        self._cache = KeyValueCache(cache_type, sizes.cache_tokens, sizes.max_sequences * sizes.context_length)
        # Every request decodes, and planning that now keeps a stream from stalling after its first token.
        self._program(1, 1)

    def open(self) -> SequenceState:
        with self._lock:
            self._ready()
            return self.memory.open()

    def release(self, sequence: SequenceState) -> None:
        """The garbage collector may call this in the middle of a step, so it takes no lock and only leaves a note."""
        self._abandoned.append(sequence)

    def append(self, sequence: SequenceState, tokens: np.ndarray, *, all_logits: bool = False) -> np.ndarray:
        """Run any number of tokens, in chunks. If that fails or is interrupted, the sequence stays as it was."""
        with self._lock:
            self._ready()
            self.memory.check_room([Append(sequence, tokens, 0)])
            length = len(sequence.slots)
            try:
                logits = []
                for start in range(0, len(tokens), BUCKETS[-1]):
                    chunk = tokens[start : start + BUCKETS[-1]]
                    outputs = len(chunk) if all_logits else int(start + len(chunk) == len(tokens))
                    logits.append(self._step([Append(sequence, chunk, outputs)]))
                return logits[0] if len(logits) == 1 else np.concatenate(logits)
            except BaseException:
                self.memory.truncate(sequence, length)
                raise

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._programs.clear()
            self._placement.close()
            self._backend.close()

    def _ready(self) -> None:
        if self._is_closed:
            raise ValueError("the model is closed")
        while self._abandoned:
            self.memory.close(self._abandoned.popleft())

    def _step(self, appends: Sequence[Append]) -> np.ndarray:
        batch = self.memory.extend(appends)
        tokens = next(bucket for bucket in BUCKETS if bucket >= len(batch.tokens))
        step, program = self._program(tokens, tokens if len(batch.output_rows) > 1 else 1)
        return program.run(step.inputs(batch))[0]

    def _program(self, tokens: int, outputs: int) -> tuple[CachedStep, Program]:
        if (tokens, outputs) not in self._programs:
            start = time.perf_counter()
            step = CachedStep(self._cache, tokens, outputs)
            self._programs[tokens, outputs] = step, Program([self._model.logits(step)], self._placement, self._progress)
            self.planning_seconds += time.perf_counter() - start
        return self._programs[tokens, outputs]
