"""The engine: owns the model, its device and its sequences, and runs steps one at a time."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from gpullm.backends import Backend
from gpullm.engine.sizing import Limits, fit
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor
from gpullm.memory import Append, CachedStep, KeyValueCache, Memory, SequenceState
from gpullm.models import Decoder
from gpullm.progress import Progress
from gpullm.runtime import Placement, Program

Result = TypeVar("Result")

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
        self._lock = threading.RLock()
        self._is_busy = self._is_closed = False
        self.planning_seconds = 0.0

        # One trace, on a cache of one token, checks the file and measures the model before anything is allocated.
        probe = KeyValueCache(cache_type, slots=1, table_size=1)
        traced = [model.logits(CachedStep(probe, 1, 1))]
        self._placement.check(traced)
        sizes = fit(
            limits,
            trained_context=min(model.trained_context, model.window),
            weight_bytes=self._placement.constant_bytes(traced),
            bytes_per_token=probe.bytes_per_token,
            free_bytes=backend.buffer_type.memory.free_bytes(),
            device=backend.name,
        )
        if sizes.context_length > model.window:
            raise UnsupportedError(f"this model has a sliding window, so its context is at most {model.window} tokens")
        self.memory = Memory(**sizes._asdict())
        self._cache = KeyValueCache(cache_type, sizes.cache_tokens, sizes.max_sequences * sizes.context_length)
        # Every request decodes, and planning that now keeps a stream from stalling after its first token.
        self._program(1, 1)

    def open(self, owner: object) -> SequenceState:
        """A new sequence, which is closed at the latest when its owner is dropped."""
        sequence = SequenceState()
        weakref.finalize(owner, sequence.close)
        self._turn(lambda: self.memory.open(sequence))
        return sequence

    def append(self, sequence: SequenceState, tokens: np.ndarray, *, all_logits: bool = False) -> np.ndarray:
        """Run any number of tokens, in chunks. If that fails or is interrupted, the sequence stays as it was."""
        return self._turn(lambda: self._append(sequence, tokens, all_logits))

    def close(self) -> None:
        """From a signal handler or a callback in the middle of a step, this takes effect when the step ends."""
        self._is_closed = True
        with self._lock:
            if not self._is_busy:
                self._free()

    def require_open(self) -> None:
        if self._is_closed:
            raise ValueError("the model is closed")

    def _turn(self, work: Callable[[], Result]) -> Result:
        with self._lock:
            if self._is_busy:
                raise RuntimeError("a model cannot be used from a callback or a signal handler during its own step")
            self.require_open()
            try:
                self._is_busy = True
                self.memory.sweep()
                return work()
            except BaseException:
                self.memory.repair()
                raise
            finally:
                self._is_busy = False
                if self._is_closed:
                    self._free()

    def _free(self) -> None:
        self._programs.clear()
        self._placement.close()
        self._backend.close()

    def _append(self, sequence: SequenceState, tokens: np.ndarray, all_logits: bool) -> np.ndarray:
        if sequence.is_closed:
            raise ValueError("the sequence is closed")
        self.memory.check_room([Append(sequence, tokens, 0)])
        length = len(sequence.slots)
        try:
            logits = []
            for start in range(0, len(tokens), BUCKETS[-1]):
                self.require_open()
                chunk = tokens[start : start + BUCKETS[-1]]
                outputs = len(chunk) if all_logits else int(start + len(chunk) == len(tokens))
                logits.append(self._step([Append(sequence, chunk, outputs)]))
            return logits[0] if len(logits) == 1 else np.concatenate(logits)
        except BaseException:
            self.memory.truncate(sequence, length)
            raise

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
