"""The engine: owns the model, its devices and its sequences, and runs steps one at a time."""

import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from gpullm.backends import Devices
from gpullm.engine.footprint import BUCKETS, MOST_OUTPUTS, Footprint
from gpullm.engine.planning import Plan, plan
from gpullm.engine.wishes import Wishes
from gpullm.graph import ordered
from gpullm.memory import Append, CachedStep, KeyValueCache, Memory, SequenceState
from gpullm.models import Decoder
from gpullm.progress import Progress
from gpullm.runtime import Placement, Program

Result = TypeVar("Result")


def plan_model(
    model: Decoder, devices: Devices, wishes: Wishes, *, locks_weights: bool = False
) -> tuple[Plan, Placement]:
    """Check the model, and decide where it goes. Nothing is allocated yet."""
    footprint = Footprint(model, wishes.cache_type, devices.chosen[0])
    chosen = plan(wishes, footprint, devices)
    layers, cpu_experts = chosen.arrangement
    placement = Placement(
        layers[0], cpu=devices.cpu, layers=layers, cpu_experts=cpu_experts, locks_weights=locks_weights
    )
    placement.sites(ordered([footprint.largest_step]))
    return chosen, placement


class Engine:
    """Any thread may call it. A lock keeps steps apart, so sequences of different threads take turns."""

    def __init__(self, model: Decoder, devices: Devices, wishes: Wishes, progress: Progress, *, mlock: bool) -> None:
        self._model, self.devices, self._progress = model, devices, progress
        self._programs: dict[tuple[int, int], tuple[CachedStep, Program]] = {}
        self._lock = threading.RLock()
        self._is_busy = self._is_closed = False
        self.planning_seconds = 0.0

        chosen, self._placement = plan_model(model, devices, wishes, locks_weights=mlock)
        _, context, sequences, tokens, shares = chosen
        self.shares = tuple(shares.values())
        self.memory = Memory(context_length=context, max_sequences=sequences, cache_tokens=tokens, window=model.window)
        self._cache = KeyValueCache(wishes.cache_type, tokens, sequences * context)
        try:
            for backend, share in shares.items():
                self._placement.residents.arena(backend.buffer_type, share.working_bytes)
            # Every request decodes, and planning that now keeps a stream from stalling after its first token.
            self._program(1, 1)
        except BaseException as error:
            # The caller may try again while it holds the traceback, and with it this object and all that was uploaded.
            traceback.clear_frames(error.__traceback__)
            self._free()
            raise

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
        self._placement.residents.close()
        self.devices.close()

    def _append(self, sequence: SequenceState, tokens: np.ndarray, all_logits: bool) -> np.ndarray:
        if sequence.is_closed:
            raise ValueError("the sequence is closed")
        self.memory.check_room([Append(sequence, tokens, 0)])
        length = len(sequence.slots)
        try:
            logits, at_once = [], MOST_OUTPUTS if all_logits else BUCKETS[-1]
            for start in range(0, len(tokens), at_once):
                self.require_open()
                chunk = tokens[start : start + at_once]
                outputs = len(chunk) if all_logits else int(start + len(chunk) == len(tokens))
                logits.append(self._step([Append(sequence, chunk, outputs)]))
            return logits[0] if len(logits) == 1 else np.concatenate(logits)
        except BaseException:
            self.memory.truncate(sequence, length)
            raise

    def _step(self, appends: Sequence[Append]) -> np.ndarray:
        batch = self.memory.extend(appends)
        tokens = next(bucket for bucket in BUCKETS if bucket >= len(batch.tokens))
        step, program = self._program(tokens, min(tokens, MOST_OUTPUTS) if len(batch.output_rows) > 1 else 1)
        return program.run(step.inputs(batch))[0]

    def _program(self, tokens: int, outputs: int) -> tuple[CachedStep, Program]:
        if (tokens, outputs) not in self._programs:
            start = time.perf_counter()
            step = CachedStep(self._cache, tokens, outputs)
            self._programs[tokens, outputs] = step, Program([self._model.logits(step)], self._placement, self._progress)
            self.planning_seconds += time.perf_counter() - start
        return self._programs[tokens, outputs]
