"""One model on its devices: its cache, the Programs that run its steps, and the edits of that cache."""

import time
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from gpullm.backends import Devices
from gpullm.backends.discovery import simulated_gpus
from gpullm.engine.blueprints import MOVES_AT_ONCE, Blueprint, Moves
from gpullm.engine.footprint import Footprint
from gpullm.engine.graphs import BUCKETS, MAX_OUTPUTS, Bucket, build, is_whole, readout_of
from gpullm.engine.planning import Plan, Planner
from gpullm.engine.readout import Effects, Readout, Rows
from gpullm.engine.wishes import Wishes
from gpullm.engine.work import Outcome, Variant, Work
from gpullm.errors import CancelledError, UnsupportedError
from gpullm.graph import Tensor, ordered
from gpullm.memory import (
    VECTOR,
    Batch,
    Cache,
    CachedStep,
    CacheMoves,
    Memory,
    SequenceState,
    Shelf,
    Snapshots,
    Tail,
    Windows,
    whole_batch,
)
from gpullm.models import Adaptation, Model
from gpullm.progress import Progress
from gpullm.runtime import Placement, Program
from gpullm.sampling.params import MAX_ALTERNATIVES

_ALTERNATIVES = (0, 5, 20, MAX_ALTERNATIVES)  # that Programs are planned for
_MAX_PROGRAMS = 64
_MORE_FOR_EACH_ADAPTER = 24
_FEW_TOKENS = 4
_IDLE_CONTEXTS_ON_HOST = 2


def plan_model(
    model: Model, devices: Devices, wishes: Wishes, *, locks_weights: bool = False
) -> tuple[Plan, Placement, Footprint]:
    """Check the model, and decide where it goes. Nothing is allocated yet."""
    footprint = Footprint(model, wishes, devices.chosen[0])
    chosen = Planner(wishes, footprint, devices).plan()
    layers, cpu_experts = chosen.arrangement
    placement = Placement(
        layers[0], cpu=devices.cpu, layers=layers, cpu_experts=cpu_experts, locks_weights=locks_weights
    )
    placement.sites(ordered(footprint.outputs))
    return chosen, placement, footprint


class Planned(NamedTuple):
    step: CachedStep
    readout: Readout | Rows | Effects
    program: Program


class Runner:
    """For one thread at a time."""

    stages = 1  # how many steps may have begun and not ended

    def __init__(self, model: Model, devices: Devices, wishes: Wishes, progress: Progress, *, mlock: bool) -> None:
        self.model = model
        # A callback may refer to the model's owner, whom the engine's thread must not keep alive.
        self._progress = weakref.ref(progress)
        self.programs: OrderedDict[Bucket, Planned] = OrderedDict()  # the longest unused is first
        self.planning_seconds, self._most_programs = 0.0, _MAX_PROGRAMS
        self.is_abandoned: Callable[[], bool] = lambda: False  # asked while compiling, which may take many seconds
        self._movers: dict[Moves, tuple[CacheMoves, Program]] = {}

        chosen, self._placement, footprint = self._plan(devices, wishes, mlock)
        self.tasks, self.vector_width = tuple(footprint.tasks), footprint.vector_width
        _, context, sequences, tokens, shares, self.shares = chosen
        # On the CPU, a token's result does not depend on the size of its step.
        self.rounds_by_step = any("cuda" in share.device for share in self.shares)
        # The simulator compiles for no card, and has no card to check.
        self._is_on_card = self.rounds_by_step and not simulated_gpus()
        self._is_loading = False
        # The host pays for a page only once it is used, so old prefixes must not creep through a pool nobody asked for.
        is_lazy = not wishes.cache_tokens and any(one.layers and "cuda" not in one.device for one in self.shares)
        annex_slots = footprint.annex_slots(sequences, tokens)
        windows = Windows(annex_slots, footprint.window, BUCKETS[-1], is_lazy=is_lazy) if footprint.window else None
        self.memory = Memory(
            context_length=context,
            max_sequences=sequences,
            cache_tokens=tokens,
            most_idle=_IDLE_CONTEXTS_ON_HOST * context if is_lazy else None,
            annex=Snapshots(annex_slots, is_lazy=is_lazy) if footprint.is_recurrent else windows,
            learned_positions=model.longest_context,
        )
        self.cache = Cache(wishes.cache_type, tokens, annex_slots, context, sequences)
        try:
            for backend, share in shares.items():
                self._placement.residents.arena(backend.buffer_type, share.working_bytes)
            self._warm_up()
        except BaseException as error:
            # The caller may try again while it holds the traceback, and with it this object and all that was uploaded.
            traceback.clear_frames(error.__traceback__)
            self.close()
            raise

    def run(self, variant: Variant, works: Sequence[Work]) -> dict[SequenceState, Outcome]:
        return self.start(variant, works)()

    def start(self, variant: Variant, works: Sequence[Work]) -> Callable[[], dict[SequenceState, Outcome]]:
        """One step, of up to `MAX_OUTPUTS` outputs, and of up to `BUCKETS[-1]` tokens or one whole text.

        Gives the function that waits for the later `stages`, if there are any, and gives the outcomes.
        """
        works = sorted(works, key=lambda work: not work.wants_logits)
        tails = [work.tail for work in works]
        # Planning is what is likely to fail, and a recurrent state would not survive that once the step has begun.
        step, readout, program = self.planned(self._bucket(variant, works))
        with nullcontext(whole_batch(tails)) if is_whole(self.model, variant.task) else self.stepping(tails) as batch:
            inputs = step.inputs(batch) | readout.inputs(works)
            if step.vectors:
                inputs[step.vectors] = np.concatenate([work.vectors for work in works if work.vectors is not None])
            finish = program.start(inputs, readout.fetched(works)).result
        return lambda: dict(zip((tail.sequence for tail in tails), readout.outcomes(works, finish()), strict=True))

    @contextmanager
    def stepping(self, tails: Sequence[Tail]) -> Iterator[Batch]:
        """`Memory.stepping`, with the devices' tables brought up to date."""
        with self.memory.stepping(tails) as batch:
            for shelf, patches in ((self.cache.tokens, batch.table_patches), (self.cache.annex, batch.window_patches)):
                for start, slots in patches:
                    self._patch(shelf, start, slots)
            yield batch

    def require_edit(self, *, moves: bool, removes: bool) -> None:
        """Of tokens that others follow: that they can get other positions, or be removed."""
        if (moves or removes) and self.cache.is_recurrent:
            reason = "its recurrent state has all earlier tokens in it"
        elif (moves or removes) and self.model.start_token is not None:
            reason = "it is an encoder-decoder"
        elif moves and not self.cache.can_turn:
            reason = "its positions are not rotary"
        else:
            return
        wanted = "move tokens to other positions" if moves else "remove tokens but the last ones"
        raise UnsupportedError(f"{self.model.architecture} cannot {wanted}, since {reason}")

    def rearrange(self, sequence: SequenceState, places: Sequence[int | None], *, owned: range = range(0)) -> None:
        """`Memory.rearrange`, with its moves made. `owned` entries are to run again, so the annex holds none."""
        is_moving = any(place not in (None, old) for place, old in zip(places, sequence.positions, strict=True))
        self.require_edit(moves=is_moving, removes=None in places)
        # What can fail comes first, while nothing has changed.
        movers = {
            shelf: self._mover(shelf, is_long=bool(sequence.is_long))
            for shelf in (self.cache.tokens, self.cache.annex)
            if shelf.tensors and (is_moving or (owned and shelf is self.cache.tokens))
        }
        moves, annex_moves = self.memory.rearrange(sequence, places, owned=owned)
        for shelf, (graph, program) in movers.items():
            own = moves if shelf is self.cache.tokens else annex_moves
            for start in range(0, len(own), MOVES_AT_ONCE):
                program.run(graph.inputs(own[start : start + MOVES_AT_ONCE]), [0] * len(graph.outputs))

    def unshare(self, sequence: SequenceState, entries: range) -> None:
        """Give a sequence slots of its own for entries that are to run again, so that no fork notices."""
        if any(map(self.memory.is_shared, sequence.slots[entries.start : entries.stop])):
            self.rearrange(sequence, sequence.positions, owned=entries)

    def recompute(self, sequence: SequenceState, variant: Variant) -> None:
        """Run all of a caller's sequence again, for the other set of LongRoPE's factors. Other requests pause."""
        if VECTOR in sequence.tokens:
            raise UnsupportedError(
                f"LongRoPE computes a sequence again when it passes {self.model.short_positions} positions, which "
                "embeddings do not allow; stay on one side of that from the first call on"
            )
        self.memory.go_back(sequence, 0)
        self.unshare(sequence, range(len(sequence)))
        sequence.is_long, plain = None, Variant(variant.adaptations, is_long=variant.is_long)
        for start in range(0, len(sequence), BUCKETS[-1]):
            stop = min(len(sequence), start + BUCKETS[-1])
            self.run(plain, [Work(Tail(sequence, stop - start, 0, short_by=len(sequence) - stop))])
        sequence.is_long = variant.is_long

    def admit(self, adaptation: Adaptation) -> None:
        """Check an adapter against the model, and upload it."""
        for bucket in self._first_buckets((adaptation,)):
            build(self.model, self.cache, bucket)
        adaptation.refuse_unused()
        self._most_programs += _MORE_FOR_EACH_ADAPTER
        try:
            self._plan_ahead((adaptation,))
        except BaseException:
            Runner.dismiss(self, adaptation)
            raise

    def dismiss(self, adaptation: Adaptation) -> None:
        self._most_programs -= _MORE_FOR_EACH_ADAPTER
        for bucket in [bucket for bucket in self.programs if adaptation in bucket.variant.adaptations]:
            del self.programs[bucket]

    def planned(self, bucket: Bucket) -> Planned:
        if bucket not in self.programs:
            start = time.perf_counter()
            step, forward = build(self.model, self.cache, bucket)
            readout = readout_of(step, forward, bucket)
            with self._checked():  # several adapters at once fuse into kernels that no load has seen
                program = self.program(readout.outputs, bucket)
            self.programs[bucket] = Planned(step, readout, program)
            self.planning_seconds += time.perf_counter() - start
            while len(self.programs) > self._most_programs:
                self.programs.popitem(last=False)
        self.programs.move_to_end(bucket)
        return self.programs[bucket]

    def program(self, outputs: Sequence[Tensor], blueprint: Blueprint | None = None) -> Program:
        """Other ranks, if there are any, need the blueprint."""
        with self._watching_arena():
            return Program(outputs, self._placement, self._report)

    def interrupt(self) -> None:
        """From any thread, before `close`: end what would otherwise wait for ever."""

    def close(self) -> None:
        self._forget_programs()
        self.is_abandoned = lambda: True
        self._placement.residents.close()

    def _plan(self, devices: Devices, wishes: Wishes, mlock: bool) -> tuple[Plan, Placement, Footprint]:
        return plan_model(self.model, devices, wishes, locks_weights=mlock)

    def _warm_up(self) -> None:
        self._plan_ahead(())

    def _plan_ahead(self, adaptations: tuple[Adaptation, ...]) -> None:
        """Upload the weights, and plan the first steps.

        A card's kernels take seconds to compile, which would stall every stream. So there, this plans enough steps to
        have every kernel that a request can need.
        """
        if not self._is_on_card:
            for bucket in self._first_buckets(adaptations):
                self.planned(bucket)
            return
        with self._checked():
            for bucket in self._covering_buckets(adaptations):
                self.planned(bucket)
            for shelf in (self.cache.tokens, self.cache.annex):
                if shelf.tensors and not (adaptations or self.cache.is_recurrent):
                    self._mover(shelf)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        """Compile and self-check the GPU kernels of the Programs that are planned in this block.

        Blocks may nest, and the work is finished when the outermost one ends. With no GPU, it does nothing.
        """
        if self._is_loading or not self._is_on_card:
            yield
            return
        self._is_loading = True
        try:
            with self._loading():
                yield
        finally:
            self._is_loading = False

    def _loading(self) -> AbstractContextManager[None]:
        return self._placement.loading(self._report)

    def _patch(self, shelf: Shelf, start: int, slots: np.ndarray) -> None:
        self._placement.residents.write(shelf.table, start, slots)

    @contextmanager
    def _watching_arena(self) -> Iterator[None]:
        arena_bytes = self._placement.residents.arena_bytes
        yield
        if self._placement.residents.arena_bytes > arena_bytes:  # the others would keep the smaller arena alive
            self._forget_programs()

    def _forget_programs(self) -> None:
        self.programs.clear()
        self._movers.clear()

    def _first_buckets(self, adaptations: tuple[Adaptation, ...]) -> list[Bucket]:
        """Between them they read every weight. One token is the usual step only for logits."""
        variants = (Variant(adaptations, task=task) for task in self.tasks)
        return [Bucket(1 if variant.task == "logits" else BUCKETS[-2], variant=variant) for variant in variants]

    def _covering_buckets(self, adaptations: tuple[Adaptation, ...]) -> list[Bucket]:
        """Return the usual buckets, which between them have the kernels of all. The largest come first."""
        buckets = []
        for task in self.tasks:
            variant, context = Variant(adaptations, task=task), self.memory.context_length
            longest = [context] if is_whole(self.model, task) and context > BUCKETS[-1] else []
            for tokens in reversed([*BUCKETS, *longest]):
                outputs = min(tokens, MAX_OUTPUTS) if task in ("logits", "scores") else 1
                if task == "logits" and tokens > _FEW_TOKENS:
                    buckets.append(Bucket(tokens, outputs, variant, is_scattered=True))
                buckets += [Bucket(tokens, outputs, variant), Bucket(tokens, 1, variant)]
        if "logits" in self.tasks:
            buckets += [Bucket(1, 1, Variant(adaptations), count) for count in (_ALTERNATIVES[1], _ALTERNATIVES[-1])]
        return list(dict.fromkeys(buckets))

    def _bucket(self, variant: Variant, works: Sequence[Work]) -> Bucket:
        count = sum(work.tail.length for work in works)
        tokens = _round_up((*BUCKETS, self.memory.context_length), count)
        outputs = min(tokens, MAX_OUTPUTS) if sum(work.tail.outputs for work in works) > 1 else 1
        asked = [work.alternatives for work in works if work.alternatives is not None]
        alternatives = _round_up(_ALTERNATIVES, max(asked)) if asked else None
        is_scattered = variant.task == "logits" and _FEW_TOKENS < count <= _FEW_TOKENS * len(works)
        return Bucket(tokens, outputs, variant, alternatives, is_scattered)

    def _mover(self, shelf: Shelf, *, is_long: bool = False) -> tuple[CacheMoves, Program]:
        if (blueprint := Moves(shelf is self.cache.annex, is_long)) not in self._movers:
            graph = blueprint.graph(self.cache)
            self._movers[blueprint] = graph, self.program(graph.outputs, blueprint)
        return self._movers[blueprint]

    def _report(self, stage: str, done: int, total: int) -> None:
        if self.is_abandoned():
            raise CancelledError(f"{stage} was abandoned")
        if progress := self._progress():
            progress(stage, done, total)


def _round_up(buckets: Sequence[int], count: int) -> int:
    return next(bucket for bucket in buckets if bucket >= count)
