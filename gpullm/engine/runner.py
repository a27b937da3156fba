"""One model on its devices: its cache, the Programs that run its steps, and the edits of that cache."""

import time
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpullm.backends import Devices, is_gpu
from gpullm.engine.footprint import BUCKETS, MOST_OUTPUTS, Footprint
from gpullm.engine.planning import Plan, plan
from gpullm.engine.readout import Readout
from gpullm.engine.wishes import Wishes
from gpullm.engine.work import Outcome, Variant, Work
from gpullm.errors import CancelledError
from gpullm.graph import Tensor, ordered
from gpullm.memory import CachedStep, CacheMoves, KeyValueCache, Memory, SequenceState, make_batch
from gpullm.models import Adaptation, Model
from gpullm.progress import Progress
from gpullm.runtime import Placement, Program
from gpullm.sampling.params import MOST_ALTERNATIVES

_ALTERNATIVES = (0, 5, 20, MOST_ALTERNATIVES)  # that Programs are planned for
_MOST_PROGRAMS = 64
_MORE_FOR_EACH_ADAPTER = 8
_MOVES_AT_ONCE = 64
_FEW_TOKENS = 4
_IDLE_CONTEXTS_ON_HOST = 2


def plan_model(
    model: Model, devices: Devices, wishes: Wishes, *, locks_weights: bool = False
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


class Bucket(NamedTuple):
    """What one Program is planned for."""

    tokens: int = 1
    outputs: int = 1
    variant: Variant = Variant()
    alternatives: int | None = None
    is_scattered: bool = False  # many sequences with few tokens each, as in decoding


class Planned(NamedTuple):
    step: CachedStep
    readout: Readout
    program: Program


class Runner:
    """For one thread at a time."""

    def __init__(self, model: Model, devices: Devices, wishes: Wishes, progress: Progress, *, mlock: bool) -> None:
        self.model = model
        # A callback may refer to the model's owner, whom the engine's thread must not keep alive.
        self._progress = weakref.ref(progress)
        self.programs: OrderedDict[Bucket, Planned] = OrderedDict()  # the longest unused is first
        self.planning_seconds, self._most_programs = 0.0, _MOST_PROGRAMS
        self.is_abandoned: Callable[[], bool] = lambda: False  # asked while compiling, which may take many seconds
        self._mover: tuple[CacheMoves, Program] | None = None

        chosen, self._placement = plan_model(model, devices, wishes, locks_weights=mlock)
        _, context, sequences, tokens, shares = chosen
        model.fit_context(context)
        self.shares = tuple(shares.values())
        # The host pays for a page only once it is used, so old prefixes must not creep through a pool nobody asked for.
        is_lazy = not wishes.cache_tokens and any(share.layers and not is_gpu(at) for at, share in shares.items())
        most_idle = _IDLE_CONTEXTS_ON_HOST * context if is_lazy else None
        self.memory = Memory(context_length=context, max_sequences=sequences, cache_tokens=tokens, most_idle=most_idle)
        self.cache = KeyValueCache(wishes.cache_type, tokens, sequences * context)
        try:
            for backend, share in shares.items():
                self._placement.residents.arena(backend.buffer_type, share.working_bytes)
            # This uploads the weights, and keeps a stream from stalling after its first token.
            self.planned(Bucket())
        except BaseException as error:
            # The caller may try again while it holds the traceback, and with it this object and all that was uploaded.
            traceback.clear_frames(error.__traceback__)
            self.close()
            raise

    def run(self, variant: Variant, works: Sequence[Work]) -> dict[SequenceState, Outcome]:
        """One step, of up to `BUCKETS[-1]` tokens and `MOST_OUTPUTS` outputs."""
        works = sorted(works, key=lambda work: not work.wants_logits)
        batch = make_batch((work.tail for work in works), self.memory.context_length, self.cache.window)
        tokens = _round_up(BUCKETS, len(batch.tokens))
        outputs = min(tokens, MOST_OUTPUTS) if len(batch.output_rows) > 1 else 1
        asked = [work.alternatives for work in works if work.alternatives is not None]
        alternatives = _round_up(_ALTERNATIVES, max(asked)) if asked else None
        is_scattered = _FEW_TOKENS < len(batch.tokens) <= _FEW_TOKENS * len(works)
        step, readout, program = self.planned(Bucket(tokens, outputs, variant, alternatives, is_scattered))

        for start, slots in batch.table_patches:
            self._placement.residents.write(self.cache.table, start, slots)
        inputs = step.inputs(batch) | readout.inputs(works)
        if step.vectors:
            inputs[step.vectors] = np.concatenate([work.vectors for work in works if work.vectors is not None])
        outcomes = readout.outcomes(works, program.run(inputs, readout.fetched(works)))
        return {work.tail.sequence: outcome for work, outcome in zip(works, outcomes, strict=True)}

    def rearrange(self, sequence: SequenceState, places: Sequence[int | None], *, owns_last: bool = False) -> None:
        """`Memory.rearrange`, with its moves made."""
        if owns_last or any(place not in (None, old) for place, old in zip(places, sequence.positions, strict=True)):
            # What can fail comes first, while nothing has changed.
            self._mover = self._mover or self._plan_moves()
        moves = self.memory.rearrange(sequence, places, owns_last=owns_last)
        for start in range(0, len(moves), _MOVES_AT_ONCE):
            assert self._mover
            graph, program = self._mover
            program.run(graph.inputs(moves[start : start + _MOVES_AT_ONCE]), [0] * len(graph.writes))

    def admit(self, adaptation: Adaptation) -> None:
        """Check an adapter against the model, and upload it."""
        self.model.forward(CachedStep(self.cache, 1, 1), [adaptation])  # type: ignore[arg-type]
        adaptation.refuse_unused()
        self.planned(Bucket(variant=Variant((adaptation,))))
        self._most_programs += _MORE_FOR_EACH_ADAPTER

    def dismiss(self, adaptation: Adaptation) -> None:
        self._most_programs -= _MORE_FOR_EACH_ADAPTER
        for bucket in [bucket for bucket in self.programs if adaptation in bucket.variant.adaptations]:
            del self.programs[bucket]

    def planned(self, bucket: Bucket) -> Planned:
        if bucket not in self.programs:
            start, (adaptations, takes_vectors, hidden_layers) = time.perf_counter(), bucket.variant
            width = self.model.width if takes_vectors else None
            step = CachedStep(self.cache, bucket.tokens, bucket.outputs, width, is_scattered=bucket.is_scattered)
            hidden_states, _, logits, _ = self.model.forward(step, adaptations)  # type: ignore[arg-type]
            assert logits
            chosen = [hidden_states[layer] for layer in hidden_layers]
            readout = Readout(logits, chosen, alternatives=bucket.alternatives)
            self.programs[bucket] = Planned(step, readout, self.program(readout.outputs))
            self.planning_seconds += time.perf_counter() - start
            while len(self.programs) > self._most_programs:
                self.programs.popitem(last=False)
        self.programs.move_to_end(bucket)
        return self.programs[bucket]

    def program(self, outputs: Sequence[Tensor]) -> Program:
        arena_bytes = self._placement.residents.arena_bytes
        program = Program(outputs, self._placement, self._report)
        if self._placement.residents.arena_bytes > arena_bytes:  # the others would keep the smaller arena alive
            self.programs.clear()
            self._mover = None
        return program

    def close(self) -> None:
        self.programs.clear()
        self._mover, self.is_abandoned = None, lambda: True
        self._placement.residents.close()

    def _plan_moves(self) -> tuple[CacheMoves, Program]:
        graph = CacheMoves(self.cache, _MOVES_AT_ONCE)
        return graph, self.program(graph.writes)

    def _report(self, stage: str, done: int, total: int) -> None:
        if self.is_abandoned():
            raise CancelledError(f"{stage} was abandoned")
        if progress := self._progress():
            progress(stage, done, total)


def _round_up(buckets: Sequence[int], count: int) -> int:
    return next(bucket for bucket in buckets if bucket >= count)
