"""The model runner, which owns a model's weights and KV cache on its devices, and launches its steps."""

import time
import traceback
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from gpullm.backends import Backend, Devices, WrongKernelError, is_gpu
from gpullm.backends.discovery import simulated_gpus
from gpullm.backends.protocol import GpuBackend
from gpullm.backends.row_tables import RowTables
from gpullm.config import EngineConfig
from gpullm.engine.batch import MAX_OUTPUTS, BatchItem, BatchKey, ItemOutput, is_non_causal
from gpullm.engine.footprint import Footprint
from gpullm.engine.graphs import (
    BUCKETS,
    CPU_BUCKETS,
    FEW_TOKENS,
    GPU_BUCKETS,
    MOVES_AT_ONCE,
    DraftGraph,
    DraftKey,
    GraphKey,
    MovesKey,
    StepGraph,
    StepKey,
    moves_graph,
)
from gpullm.engine.mapping_plan import mapped_matrices
from gpullm.engine.memory_plan import (
    DevicePlan,
    Plan,
    Planner,
    Tune,
    adapter_bytes,
    make_room,
    require_adapter_room,
    untuned,
)
from gpullm.engine.sampler import Head, SamplerTables, TokenFeedback
from gpullm.engine.tuner import Tuner
from gpullm.errors import CancelledError, UnsupportedError
from gpullm.graph import Tensor, ordered
from gpullm.kv_cache import (
    FULL,
    PENDING,
    BatchMetadata,
    CacheMoves,
    CacheSpec,
    KVCache,
    KVCacheManager,
    ScheduledChunk,
    SequenceState,
    encoder_metadata,
)
from gpullm.kv_cache.images import is_embedding
from gpullm.models import AdapterStack, AdapterWeights, Model, ScaledAdapter
from gpullm.progress import Progress
from gpullm.runtime import Placement, Program
from gpullm.runtime.expert_cache import ExpertCache
from gpullm.sampling.params import MAX_TOP_LOGPROBS

_TOP_LOGPROBS = (0, 5, 20, MAX_TOP_LOGPROBS)  # that graphs are planned for
_MAX_PROGRAMS = 64
_PROGRAMS_PER_STACK = 24  # of adapters
_OFFLOADING_BUCKETS = (128, 256)  # since a step's bucket decides whether its experts are streamed


def plan_model(
    model: Model, devices: Devices, config: EngineConfig, tune: Tune = untuned
) -> tuple[Plan, Placement, Footprint]:
    """Check a model, `tune` each device for it, and decide where the model goes. No memory is kept."""
    footprint = Footprint(model, config, devices.chosen[0])
    plan = Planner(config, footprint, devices, tune).plan()
    layers, cpu_experts, mapped, caches, overrides = plan.arrangement
    expert_caches = [
        ExpertCache(cast(GpuBackend, gpu), {at: footprint.expert_matrices[at] for at in cache.layers}, cache.size)
        for gpu, cache in caches.items()
    ]
    placement = Placement(
        layers[0],
        cpu=devices.cpu,
        layers=layers,
        cpu_experts=cpu_experts,
        overrides=overrides,
        expert_caches=expert_caches,
        locks_weights=config.mlock,
        mapped=mapped_matrices(mapped, footprint),
    )
    placement.sites(ordered(footprint.outputs))
    return plan, placement, footprint


def can_overlap(plan: Plan, config: EngineConfig) -> bool:
    """Return whether a step can be launched before the last one is read.

    That takes one GPU with the whole model, since the host waits for anything that it computes or carries itself.
    A drafter other than the model's own head is always at work, and guesses from tokens that the host has read.
    """
    return len(plan.placement) == 1 and all(map(is_gpu, plan.shares)) and not (config.drafter or config.split_mode)


class PlannedStep(NamedTuple):
    """A step's graph, and the Program that runs it."""

    graph: StepGraph
    head: Head
    program: Program


class LaunchedStep(NamedTuple):
    """A step whose forward pass is queued."""

    sample: Callable[[], object]  # queues the sampler; with overlap, that must come before any other work
    collect: Callable[[], dict[SequenceState, ItemOutput]]  # waits for the outputs


class ModelRunner:
    """Runs forward passes of one model on its devices, and edits its KV cache. Not thread-safe."""

    pipeline_stages = 1

    def __init__(self, model: Model, devices: Devices, config: EngineConfig, progress: Progress) -> None:
        self.model = model
        # A callback may refer to the model's owner, whom the engine's thread must not keep alive.
        self._progress = weakref.ref(progress)
        self.programs: OrderedDict[StepKey, PlannedStep] = OrderedDict()  # the least recently used is first
        self.planning_seconds = 0.0
        self.is_abandoned: Callable[[], bool] = lambda: False  # asked while compiling, which may take many seconds
        self._movers: dict[MovesKey, tuple[CacheMoves, Program]] = {}
        self._draft_programs: dict[DraftKey, tuple[DraftGraph, Program]] = {}
        self._stacks: list[AdapterStack] = []
        self._sampled_rows: dict[SequenceState, int] = {}  # in the last step

        self._tuner = Tuner(model, config)
        self._budget_holders = devices.budget.holders if devices.budget else set()
        with devices.budget.planning if devices.budget else nullcontext():
            make_room(model, config, devices)
            self._plan, self._placement, footprint = self._make_plan(devices, config)
            plan, self.tasks, self.vector_size = self._plan, tuple(footprint.tasks), footprint.vector_size
            self.placement, self.shares, self.batch_tokens = plan.placement, plan.shares, plan.batch_tokens
            if devices.budget:
                self._budget_holders.add(self._holdings)
        has_gpu = any("cuda" in share.device for share in self.placement)
        self.is_on_gpu = all("cuda" in share.device for share in self.placement if share.layers or share.expert_layers)
        self.step_reads, self.draft_reads = footprint.step_reads, footprint.draft_reads
        self.expert_caches = self._placement.expert_caches
        buckets = *(GPU_BUCKETS if has_gpu else CPU_BUCKETS), *(_OFFLOADING_BUCKETS if self.expert_caches else ())
        self._buckets = (*sorted(size for size in buckets if size < plan.batch_tokens), plan.batch_tokens)
        # On the CPU, a token's result never depends on the size of its step.
        self.is_batch_invariant = config.deterministic or not has_gpu
        # The simulator compiles for no card, and has no card to check.
        self._is_on_card = has_gpu and not simulated_gpus()
        self._is_loading = False
        self._is_cold = not self._placement.communicator and all(x.is_cold for x in plan.shares)
        self.overlaps = can_overlap(plan, config)
        self._tables = SamplerTables(model.vocabulary)
        self._feedback = TokenFeedback(plan.batch_tokens) if self.overlaps else None
        self.kv = KVCacheManager(
            plan.group_sizes,
            context_length=plan.context_length,
            max_sequences=plan.max_sequences,
            batch_tokens=plan.batch_tokens,
            draft_states=footprint.draft_states,
            # Old prefixes must not creep through a pool that nobody asked for.
            is_on_host=not config.cache_tokens and any(x.layers and "cuda" not in x.device for x in self.placement),
            learned_positions=model.longest_context,
        )
        self.cache = KVCache(config.cache_types, plan.group_sizes, plan.context_length, plan.max_sequences)
        try:
            for backend, share in plan.shares.items():
                arena_bytes = share.working_bytes - share.has_output * footprint.sampler_bytes
                self._placement.persistent_buffers.arena(backend.buffer_type, arena_bytes)
            self._warm_up()
            for cache in self.expert_caches:
                for layer in cache.layers.values():
                    cache.fill(layer)
        except BaseException as error:
            # The caller may try again while it holds the traceback, and with it this object and all that was uploaded.
            traceback.clear_frames(error.__traceback__)
            self.close()
            if isinstance(error, WrongKernelError) and not devices.failure:
                self._tuner.discard(error)
            raise

    @property
    def expert_lookups(self) -> tuple[int, int]:
        """The hits and the misses of the expert caches, since the model was loaded."""
        return sum(x.hits for x in self.expert_caches), sum(x.misses for x in self.expert_caches)

    def run(self, key: BatchKey, items: Sequence[BatchItem]) -> dict[SequenceState, ItemOutput]:
        """Launch a step, and wait for it."""
        return self.launch(key, items).collect()

    def launch(self, key: BatchKey, items: Sequence[BatchItem]) -> LaunchedStep:
        """Queue a step of up to `MAX_OUTPUTS` outputs, and of up to `batch_tokens` tokens or one non-causal text."""
        items = sorted(items, key=lambda item: not item.wants_logits)
        chunks = [item.chunk for item in items]
        # Planning is what is likely to fail, and a recurrent state would not survive that once the step has begun.
        graph, head, program = self.planned(self._step_key(key, items))
        is_encoder, writes = is_non_causal(self.model, key.task), len(graph.forward.writes)
        stepping = nullcontext(encoder_metadata(chunks)) if is_encoder else self.stepping(chunks)
        with self._guarding_tables(), stepping as metadata:
            inputs = graph.inputs(items, metadata, self._pending_rows(chunks) if graph.fed else {})
            late_inputs = partial(head.late_inputs, items, self._placement.persistent_buffers.write)
            run = program.start(inputs, [0] * writes + head.fetched(items), late_inputs)

        def sample() -> None:
            with self._guarding_tables():
                run.resume()

        def collect() -> dict[SequenceState, ItemOutput]:
            with self._guarding_tables():
                outputs = head.split(items, run.result()[writes:])
                return dict(zip((chunk.sequence for chunk in chunks), outputs, strict=True))

        return LaunchedStep(sample, collect)

    @contextmanager
    def stepping(self, chunks: Sequence[ScheduledChunk]) -> Iterator[BatchMetadata]:
        """Do `KVCacheManager.stepping`, and bring the devices' slot tables up to date."""
        with self.kv.stepping(chunks) as metadata:
            yield self._with_tables(metadata)

    def drafting(self, chunks: Sequence[ScheduledChunk], *, stores_keys: bool) -> BatchMetadata:
        """Do `KVCacheManager.drafting`, and bring the devices' slot tables up to date."""
        return self._with_tables(self.kv.drafting(chunks, stores_keys=stores_keys))

    def require_edit(self, *, moves: bool, removes: bool) -> None:
        """Raise unless tokens that others follow can get other positions, or be removed."""
        if (moves or removes) and self.cache.is_recurrent:
            reason = "its recurrent state has all earlier tokens in it"
        elif (moves or removes) and self.model.start_token is not None:
            reason = "it is an encoder-decoder"
        elif (moves or removes) and self.cache.has_blocks:
            reason = "its sparse attention has pooled the tokens in blocks"
        elif moves and not self.cache.can_shift:
            reason = "its positions are not rotary"
        else:
            return
        wanted = "move tokens to other positions" if moves else "remove tokens but the last ones"
        raise UnsupportedError(f"{self.model.architecture} cannot {wanted}, since {reason}")

    def rearrange(self, sequence: SequenceState, places: Sequence[int | None], *, owned: range = range(0)) -> None:
        """Do `KVCacheManager.rearrange`, and make its moves. `owned` entries are about to be recomputed."""
        is_moving = any(place not in (None, old) for place, old in zip(places, sequence.positions, strict=True))
        self.require_edit(moves=is_moving, removes=None in places)
        # What can fail comes first, while nothing has changed.
        movers = {
            spec: self._mover(MovesKey(spec, bool(sequence.is_long)))
            for spec, group in self.cache.groups.items()
            if group.tensors and (is_moving or (owned and spec == FULL))
        }
        moves = self.kv.rearrange(sequence, places, owned=owned)
        for spec, (graph, program) in movers.items():
            for start in range(0, len(moves[spec]), MOVES_AT_ONCE):
                program.run(graph.inputs(moves[spec][start : start + MOVES_AT_ONCE]), [0] * len(graph.outputs))

    def unshare(self, sequence: SequenceState, entries: range) -> None:
        """Give a sequence slots of its own for entries that are to be recomputed, so that nobody else notices."""
        if any(self.kv.is_shared(x) or self.kv.is_cached(x) for x in sequence.slots[entries.start : entries.stop]):
            self.rearrange(sequence, sequence.positions, owned=entries)

    def recompute(self, sequence: SequenceState, adapters: Sequence[ScaledAdapter], *, is_long: bool) -> None:
        """Run all of a caller's sequence again, for the other set of LongRoPE's factors. Other requests pause."""
        if any(map(is_embedding, sequence.tokens)):
            raise UnsupportedError(
                f"LongRoPE computes a sequence again when it passes {self.model.short_positions} positions, which "
                "embeddings do not allow; stay on one side of that from the first call on"
            )
        self.kv.rewind(sequence, 0)
        self.unshare(sequence, range(len(sequence)))
        sequence.is_long, sampled_rows = None, self._sampled_rows
        for start in range(0, len(sequence), self.batch_tokens):
            stop = min(len(sequence), start + self.batch_tokens)
            chunk = ScheduledChunk(sequence, stop - start, 0, followed_by=len(sequence) - stop)
            self.run(BatchKey(is_long=is_long), [BatchItem(chunk, adapters=adapters)])
        # These steps had no outputs, so the device still has the samples of the one before them.
        sequence.is_long, self._sampled_rows = is_long, sampled_rows

    def cache_rows(self, spec: CacheSpec) -> RowTables:
        """Return the memory of a cache group, whose layers are in the same order under any placement."""
        group = self.cache.groups[spec]
        tensors = sorted(group.tensors.values(), key=lambda tensor: (tensor.layer, tensor.name))
        return RowTables([self._placement.persistent_buffers.location(tensor) for tensor in tensors], group.slots)

    def add_adapter(self, adapter: AdapterWeights) -> None:
        """Check an adapter against the model, stack it with the others of its layout, and upload that stack."""
        for key in self._first_keys((AdapterStack([adapter]),)):
            StepGraph(self.model, self.cache, key)
        adapter.refuse_unused()
        old = next((stack for stack in self._stacks if stack.has_room_for(adapter)), None)
        new = AdapterStack([*(old.members if old else ()), adapter])
        require_adapter_room(self._plan, new.members, self.model.layers)
        try:
            self._plan_ahead((new,))
        except BaseException:
            self._drop_programs_with(new)
            raise
        self._replace_stack(old, new)

    def remove_adapter(self, adapter: AdapterWeights) -> None:
        """Free an adapter's stack. The next step that needs the rest of it uploads that again."""
        (old,) = (stack for stack in self._stacks if adapter in stack.members)
        rest = [member for member in old.members if member is not adapter]
        self._replace_stack(old, AdapterStack(rest) if rest else None)

    def add_vision_bytes(self, backend: Backend, size: int) -> None:
        """Count a vision encoder that was loaded after the memory plan in its device's share."""
        nothing: dict[str, Any] = {
            "weight_bytes": 0,
            "cache_bytes": 0,
            "working_bytes": 0,
            "free_bytes": backend.buffer_type.memory.free_bytes(),
        }
        empty = DevicePlan(
            device=backend.name, layers=(), expert_layers=(), has_embedding=False, has_output=False, **nothing
        )
        own = next((share for share in self.placement if (share.device, share.rank) == (backend.name, 0)), empty)
        shares = self.placement if own in self.placement else (*self.placement, own)
        self.placement = tuple(replace(share, vision_bytes=size) if share is own else share for share in shares)

    def bucket(self, tokens: int) -> int:
        """Return the smallest bucket for so many tokens, or the largest."""
        return _round_up(self._buckets, min(tokens, self.batch_tokens))

    def planned(self, key: StepKey) -> PlannedStep:
        """Return the step for a key, which is planned the first time that it is asked for."""
        if key not in self.programs:
            start = time.perf_counter()
            graph = StepGraph(self.model, self.cache, key, self._feedback)
            head = graph.head(self._tables)
            with self._checked():  # several adapters at once fuse into kernels that no load has seen
                program = self.program([*graph.forward.writes, *head.outputs], key)
            self.programs[key] = PlannedStep(graph, head, program)
            self.planning_seconds += time.perf_counter() - start
            while len(self.programs) > _MAX_PROGRAMS + _PROGRAMS_PER_STACK * len(self._stacks):
                self.programs.popitem(last=False)
        self.programs.move_to_end(key)
        return self.programs[key]

    def planned_draft(self, key: DraftKey) -> tuple[DraftGraph, Program]:
        """Return the draft head's step for a key, which is planned the first time that it is asked for."""
        if key not in self._draft_programs:
            start, graph = time.perf_counter(), DraftGraph(self.model, self.cache, key, self._feedback)
            with self._checked():
                program = self.program(graph.outputs)
            self._draft_programs[key] = graph, program
            self.planning_seconds += time.perf_counter() - start
        return self._draft_programs[key]

    def program(self, outputs: Sequence[Tensor], key: GraphKey | None = None) -> Program:
        """Plan a graph on this runner's devices. Other ranks, if there are any, need its key."""
        with self._planning():
            return Program(outputs, self._placement, self.report, defers_late_inputs=self.overlaps)

    def release_arenas(self) -> None:
        """Drop this runner's Programs and their working memory, so that a larger Program need not fit beside it."""
        self._drop_programs()
        self._placement.persistent_buffers.release_arenas()

    def interrupt(self) -> None:
        """End what would otherwise wait for ever. Any thread may call this, before `close`."""

    def close(self) -> None:
        self._drop_programs()
        self.is_abandoned = lambda: True
        self._placement.close()
        self._budget_holders.discard(self._holdings)

    def _holdings(self) -> list[tuple[str, int]]:
        return [(share.device, share.total_bytes) for share in self.placement]

    def _make_plan(self, devices: Devices, config: EngineConfig) -> tuple[Plan, Placement, Footprint]:
        return plan_model(self.model, devices, config, self._tune)

    def _tune(self, backend: Backend, footprint: Footprint) -> None:
        self._tuner.prepare(backend, footprint, self.report)

    def _warm_up(self) -> None:
        self._plan_ahead(())
        with self._checked() if self.draft_reads else nullcontext():
            for sequences in (1, FEW_TOKENS) if self._is_on_card else (1,):
                for vocabulary in self.draft_reads:
                    self.planned_draft(DraftKey(self.bucket(sequences), vocabulary))

    def _plan_ahead(self, adapters: tuple[AdapterStack, ...]) -> None:
        """Upload the weights, and plan the first steps.

        A card's kernels take seconds to compile, which would stall every stream. So there, this plans enough steps to
        have every kernel that a request can need.
        """
        if self._is_cold and not adapters:
            prompts = [StepKey(self.batch_tokens)] * ("logits" in self.tasks)
            with self._loading():  # so that a prompt's kernels compile beside the others
                for key in (*prompts, *self._first_keys(adapters)):
                    self.planned(key)
            return
        if not self._is_on_card:
            for key in self._first_keys(adapters):
                self.planned(key)
            return
        with self._checked():
            for key in self._covering_keys(adapters):
                self.planned(key)
            for spec, group in self.cache.groups.items():
                if group.tensors and not (adapters or self.cache.is_recurrent):
                    self._mover(MovesKey(spec))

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
        return self._placement.loading(self.report)

    def _with_tables(self, metadata: BatchMetadata) -> BatchMetadata:
        for spec, group in metadata.groups.items():
            for start, slots in group.table_patches:
                self._patch_table(spec, start, slots)
        return metadata

    def _patch_table(self, spec: CacheSpec, start: int, slots: np.ndarray) -> None:
        self._placement.persistent_buffers.write(self.cache.groups[spec].table, start, slots)

    def _pending_rows(self, chunks: Sequence[ScheduledChunk]) -> dict[int, int]:
        """Return the last step's output row for each token that it sampled, and remember this step's rows."""
        earlier, self._sampled_rows = self._sampled_rows, {}
        pending, token, row = {}, 0, 0
        for chunk in chunks:
            if chunk.sequence.tokens[-1] == PENDING:
                pending[token] = earlier[chunk.sequence]
            self._sampled_rows[chunk.sequence] = row
            token, row = token + chunk.length, row + chunk.outputs
        return pending

    @contextmanager
    def _guarding_tables(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._tables.invalidate()
            raise

    @contextmanager
    def _planning(self) -> Iterator[None]:
        """Plan the Program of this block with this model's tuned settings."""
        self._tuner.apply()
        arena_bytes = self._placement.persistent_buffers.arena_bytes
        yield
        if self._placement.persistent_buffers.arena_bytes > arena_bytes:
            self._drop_programs()  # which would keep the smaller arena alive

    def _drop_programs(self) -> None:
        self.programs.clear()
        self._movers.clear()
        self._draft_programs.clear()

    def _drop_programs_with(self, stack: AdapterStack | None) -> None:
        for key in [key for key in self.programs if stack in key.adapters]:
            del self.programs[key]

    def _replace_stack(self, old: AdapterStack | None, new: AdapterStack | None) -> None:
        """Put the new stack in the old one's place, since the order of stacks is that in which changes are summed."""
        at = self._stacks.index(old) if old else len(self._stacks)
        self._stacks[at : at + 1] = [new] if new else []
        self._drop_programs_with(old)
        adapters = [member for stack in self._stacks for member in stack.members]
        self.placement = tuple(
            replace(share, adapter_bytes=adapter_bytes(share, adapters, self.model.layers)) for share in self.placement
        )

    def _first_keys(self, adapters: tuple[AdapterStack, ...]) -> list[StepKey]:
        """Return steps that between them read every weight. One token is the usual step only for logits."""
        sizes = {task: 1 if task == "logits" else self.bucket(BUCKETS[-2]) for task in self.tasks}
        return [StepKey(tokens, batch=BatchKey(task), adapters=adapters) for task, tokens in sizes.items()]

    def _covering_keys(self, adapters: tuple[AdapterStack, ...]) -> list[StepKey]:
        """Return the usual steps, which between them have the kernels of all. The largest come first."""
        keys = []
        for task in self.tasks:
            key, context = partial(StepKey, batch=BatchKey(task), adapters=adapters), self.kv.context_length
            longest = [context] if is_non_causal(self.model, task) and context > self.batch_tokens else []
            for tokens in reversed([*self._buckets, *longest]):
                outputs = min(tokens, MAX_OUTPUTS) if task in ("logits", "scores") else 1
                if task == "logits" and FEW_TOKENS < tokens <= self.bucket(FEW_TOKENS * MAX_OUTPUTS):
                    keys.append(key(tokens, outputs, is_decode=True))
                keys += [key(tokens, outputs), key(tokens, 1)]
        if "logits" in self.tasks:
            keys += [StepKey(top_logprobs=count, adapters=adapters) for count in (_TOP_LOGPROBS[1], _TOP_LOGPROBS[-1])]
        return list(dict.fromkeys(keys))

    def _step_key(self, key: BatchKey, items: Sequence[BatchItem]) -> StepKey:
        count = sum(item.chunk.length for item in items)
        tokens = _round_up((*self._buckets, self.kv.context_length), count)
        outputs = min(tokens, MAX_OUTPUTS) if sum(item.chunk.outputs for item in items) > 1 else 1
        asked = [item.top_logprobs for item in items if item.top_logprobs is not None]
        top_logprobs = _round_up(_TOP_LOGPROBS, max(asked)) if asked else None
        is_decode = key.task == "logits" and FEW_TOKENS < count <= FEW_TOKENS * min(len(items), MAX_OUTPUTS)
        used: Counter[AdapterStack] = Counter()
        for adapters in {tuple(item.adapters) for item in items if item.adapters}:
            used |= Counter(stack for stack in self._stacks for one in adapters if one.weights in stack.members)
        stacks = tuple(stack for stack in self._stacks for _ in range(used[stack]))
        has_vectors = any(item.vectors is not None for item in items)
        best = StepKey(tokens, outputs, key, top_logprobs, is_decode, stacks, has_vectors)
        # Planning takes as long as many decode steps of a small model, which streams should not pay for a prefill.
        is_mixed = len({item.chunk.length > item.chunk.outputs for item in items}) == 2
        if is_mixed and self.is_batch_invariant and best not in self.programs:
            larger = (planned for planned in self.programs if planned.covers(best))
            return min(larger, key=lambda planned: (planned.tokens, planned.outputs), default=best)
        return best

    def _mover(self, key: MovesKey) -> tuple[CacheMoves, Program]:
        if key not in self._movers:
            graph = moves_graph(self.cache, key)
            self._movers[key] = graph, self.program(graph.outputs, key)
        return self._movers[key]

    def report(self, stage: str, done: int, total: int) -> None:
        if self.is_abandoned():
            raise CancelledError(f"{stage} was abandoned")
        if progress := self._progress():
            progress(stage, done, total)


def _round_up(buckets: Sequence[int], count: int) -> int:
    return next(bucket for bucket in buckets if bucket >= count)
