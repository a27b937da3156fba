"""The memory plan: which device gets each layer, and how large the KV cache and a step are, given the free memory.

What was asked for is given or refused. Otherwise as much as fits goes to the GPUs, beside a cache for a short context,
and the cache then grows into half of the memory that is left. Two things grow before it, each into a quarter: the step,
if the whole model is on GPUs, and the number of sequences, where each needs a window or a recurrent state of its own.
Where experts are in host memory, each GPU's expert cache takes most of what is then left.
"""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpullm.backends import Backend, Devices, is_gpu
from gpullm.config import EngineConfig
from gpullm.engine.batch import USUAL_BATCH_TOKENS
from gpullm.engine.expert_plan import ExpertCachePlan, layers_to_offload, page_table_bytes, smallest_cache, would_stream
from gpullm.engine.footprint import Footprint, Matrix
from gpullm.engine.mapping_plan import choose_mapped
from gpullm.engine.tensor_overrides import TensorOverrides
from gpullm.errors import DeviceError
from gpullm.graph import Tensor
from gpullm.kv_cache import FULL, CacheSpec, group_size
from gpullm.models import EMBEDDING, AdapterWeights, Model
from gpullm.records import Record, changed_fields, short_repr

logger = logging.getLogger(__name__)

_SHORT_CONTEXT = 4096  # the default context shrinks to this before any weight leaves a GPU
_SHORTEST_CONTEXT = 512  # and to this when no more weights can leave
_DEFAULT_SEQUENCES = 64
_FEW_SEQUENCES = 4  # the default shrinks to this, where each has a window or a state
_DEFAULT_CONTEXTS_IN_CACHE = 8
_GPU_BATCH_TOKENS = (4096, 2048, 1024)
_STREAMED_BATCH_TOKENS = 2048  # for which more experts leave a GPU, since each step uploads them all
_TABLE_LIMIT = 2**31 - 1  # slots and table indexes are int32
_GPU_HEADROOM = 512 << 20  # for kernels and captured graphs, or an eighth of what is free if that is less


@dataclass(frozen=True, kw_only=True, repr=False)
class DevicePlan(Record):
    """What one device holds."""

    device: str
    rank: int = 0  # of the process that has it
    layers: tuple[int, ...]
    expert_layers: tuple[int, ...]  # whose experts are here
    has_embedding: bool
    has_output: bool
    overridden: tuple[str, ...] = ()  # the matrices that `override_tensor` has moved here, away from their layer
    weight_bytes: int
    mapped_bytes: int = 0  # of further weights, which run from the mapped file and are not set aside
    cache_bytes: int
    working_bytes: int  # for activations, and the sampler's tables
    expert_cache_layers: tuple[int, ...] = ()  # whose experts are in host memory, and cached here
    cached_experts: int = 0  # of each of those layers
    expert_cache_bytes: int = 0  # for them, and for the buffers that uploads pass through
    adapter_bytes: int = 0  # of the adapters that are loaded now
    vision_bytes: int = 0  # of the vision encoder, if it is loaded
    free_bytes: int  # before the model was loaded

    @property
    def total_bytes(self) -> int:
        """All that the model has set aside on this device."""
        extras = self.expert_cache_bytes + self.adapter_bytes + self.vision_bytes
        return self.weight_bytes + self.cache_bytes + self.working_bytes + extras

    def __repr__(self) -> str:
        shown = {name: value for name, value in changed_fields(self).items() if value}
        for name, layers in shown.items():
            if name.endswith("layers") and layers == tuple(span := range(layers[0], layers[-1] + 1)):
                shown[name] = span
        return short_repr(self, **shown)


class Arrangement(NamedTuple):
    """The device of each layer, and the layers whose experts stay on the CPU."""

    layers: dict[int, Backend]  # the blocks, the embedding and the output
    cpu_experts: Collection[int]
    mapped: frozenset[Tensor] = frozenset()  # the matrices that the CPU reads from the mapped file
    expert_caches: Mapping[Backend, ExpertCachePlan] = {}  # by GPU
    overrides: Mapping[Tensor, Backend] = {}  # the matrices that are placed by name


class Plan(NamedTuple):
    """All that the planner has decided."""

    arrangement: Arrangement
    context_length: int
    max_sequences: int
    batch_tokens: int
    group_sizes: dict[CacheSpec, int]  # the slots of each cache group
    shares: dict[Backend, DevicePlan]  # of this process's devices that hold anything
    placement: tuple[DevicePlan, ...]  # and of all ranks'

    @property
    def cache_tokens(self) -> int:
        """The number of slots in the full cache group."""
        return self.group_sizes[FULL]


Tune = Callable[[Backend, Footprint], None]
"""A function that gives a device its kernels' settings for a model."""


def untuned(backend: Backend, footprint: Footprint) -> None:
    """Leave a device with the settings that it has."""


class Planner:
    """Makes the memory plan of one process."""

    def __init__(
        self,
        config: EngineConfig,
        footprint: Footprint,
        devices: Devices,
        tune: Tune = untuned,
        free_bytes: Callable[[Backend], int] | None = None,
    ) -> None:
        """Make a planner. It calls `tune` before it plans for a device, since settings change scratch sizes.

        `free_bytes` gives a device's room, which by default is what its budget has left, or else all that is free.
        """
        self._room_on = free_bytes or (devices.budget.free_bytes if devices.budget else _all_free_bytes)
        self._config, self._footprint, self._devices, self._tune = config, footprint, devices, tune
        self._context, self._blocks, self._chosen = footprint.context, footprint.blocks, devices.chosen
        self._sequences = config.max_sequences or _DEFAULT_SEQUENCES
        self._batch_tokens = config.batch_tokens or max(USUAL_BATCH_TOKENS, footprint.longest_uncut)
        self._draft_states = footprint.draft_states
        self._free: dict[Backend, int] = {}
        self._overrides = TensorOverrides(config, footprint, devices)

    def plan(self) -> Plan:
        """Return the placement and the sizes that fit, with warnings of what is unexpected, or raise if none do."""
        plan = self.trial()
        self.explain(plan.arrangement, plan.cache_tokens)
        self._explain_mapping(plan)
        self._overrides.explain()
        return plan

    def trial(self) -> Plan:
        """Return what `plan` does, without the warnings."""
        config, context = self._config, self._context
        if context * self._sequences > _TABLE_LIMIT:
            raise ValueError(
                f"context_length times max_sequences must be under 2**31, not {context} times {self._sequences}"
            )
        for backend in self._chosen:
            self._tune(backend, self._footprint)
        if is_sequence_dear := len(self._footprint.specs) > 1 and not config.max_sequences:
            self._sequences = _FEW_SEQUENCES
        least = config.cache_tokens or config.context_length or min(context, _SHORT_CONTEXT)
        arrangement = self._with_mapped(self.arrange(least), least)
        if not config.batch_tokens:
            self._batch_tokens = self.agreed(self.default_batch_tokens(arrangement, least))
        if is_sequence_dear:
            self.add_sequences(arrangement, least)
        tokens = config.cache_tokens or self.agreed(self.default_cache(arrangement, least))
        if is_sequence_dear:
            self.add_free_sequences(arrangement, tokens)
        if arrangement.cpu_experts and config.expert_cache != 0 and not config.deterministic:
            arrangement = self._with_expert_caches(arrangement, tokens)
        shares = self.shares(arrangement, tokens)
        for backend, share in shares.items():
            if self.spare_bytes(backend, share) < 0:
                needed = share.free_bytes - self.spare_bytes(backend, share)
                raise DeviceError(_shortage(share, tokens, needed, config.mlock * self._resident_mapped_bytes(share)))
        sizes = min(context, tokens), self._sequences, self._batch_tokens, self._group_sizes(self._sequences, tokens)
        return Plan(arrangement, *sizes, shares, tuple(shares.values()))

    def agreed(self, count: int) -> int:
        """Return the minimum of `count` over all ranks."""
        return count

    def arrange(self, tokens: int) -> Arrangement:
        """Return the first candidate that fits on the GPUs, or else the one that asks least of them."""
        if self._devices.is_automatic and not self._config.tensor_split:
            for chosen in self._ever_more_gpus():
                self._chosen = chosen
                if self._fits(next(self._candidates(tokens)), tokens):
                    break
        for arrangement in self._candidates(tokens):
            if self._fits(arrangement, tokens):
                break
        return arrangement

    def default_batch_tokens(self, arrangement: Arrangement, least: int) -> int:
        """Return the largest step that the GPUs have room for, and that the cache could fill more than half of."""
        usual, usual_tokens = self.shares(arrangement, least), self._batch_tokens
        streamed = {at for cache in arrangement.expert_caches.values() if cache.size.streams for at in cache.layers}
        if any(not is_gpu(at) and (share.layers or set(share.expert_layers) - streamed) for at, share in usual.items()):
            return usual_tokens
        if any(
            not is_gpu(at) and self._footprint.matrices[x].kind != "table" for x, at in arrangement.overrides.items()
        ):
            return usual_tokens
        cache_tokens = self._config.cache_tokens or self._context * min(self._sequences, _DEFAULT_CONTEXTS_IN_CACHE)
        for self._batch_tokens in (size for size in _GPU_BATCH_TOKENS if usual_tokens < size < 2 * cache_tokens):
            larger = self.shares(arrangement, least)
            part = 2 if streamed and self._batch_tokens <= _STREAMED_BATCH_TOKENS else 4
            if all(
                larger[x].total_bytes - usual[x].total_bytes <= self.spare_bytes(x, usual[x]) // part for x in usual
            ):
                return self._batch_tokens
        return usual_tokens

    def add_sequences(self, arrangement: Arrangement, least: int) -> None:
        """Raise the number of sequences as far as their windows and states are affordable."""
        shares, tokens = self.shares(arrangement, least).items(), self._config.cache_tokens or _TABLE_LIMIT

        def is_affordable(sequences: int) -> bool:
            many, few = (self._group_sizes(count, tokens) for count in (sequences, _FEW_SEQUENCES))
            added = {spec: many[spec] - few[spec] for spec in many}
            return all(
                self._slots_bytes(share.layers, added) <= self.spare_bytes(backend, share) // 4
                for backend, share in shares
            )

        self._sequences = self.agreed(max(_FEW_SEQUENCES, _largest(_DEFAULT_SEQUENCES, is_affordable)))

    def add_free_sequences(self, arrangement: Arrangement, tokens: int) -> None:
        """Raise it to the default if every group is as large as the cache, so a sequence costs only its slot tables."""
        paid, self._sequences = self._sequences, _DEFAULT_SEQUENCES
        is_free = set(self._group_sizes(paid, tokens).values()) == {tokens}
        fits = is_free and all(self.spare_bytes(*share) >= 0 for share in self.shares(arrangement, tokens).items())
        self._sequences = self.agreed(self._sequences if fits else paid)

    def default_cache(self, arrangement: Arrangement, least: int) -> int:
        """Return the number of tokens for which the KV cache takes half of the memory that is left.

        With a draft head it takes more, if the context would otherwise be shorter than without one.
        """
        shares = self.shares(arrangement, 0).items()
        rooms = [(own, self.spare_bytes(at, x)) for at, x in shares if (own := self._with_head(x.layers, x.has_output))]

        def largest(part: int, limit: int) -> int:
            return _largest(
                limit, lambda tokens: all(self._cache_bytes(x, tokens) <= room // part for x, room in rooms)
            )

        floor = least if self._config.context_length else min(least, max(largest(1, least), _SHORTEST_CONTEXT))
        contexts = _DEFAULT_CONTEXTS_IN_CACHE if self._footprint.slot_bytes[FULL] else self._sequences
        tokens = max(floor, largest(2, self._context * min(self._sequences, contexts)))
        if tokens < self._context and self._footprint.draft_reads:
            return max(tokens, largest(1, self.context_without_head))
        return tokens

    @cached_property
    def context_without_head(self) -> int:
        """The context that the model would get with no draft head, or 0 if it would not fit."""
        with suppress(DeviceError):
            plain = Planner(self._config, self._footprint.without_head, self._devices, free_bytes=self._free_bytes)
            return plain.trial().context_length
        return 0

    def shares(self, arrangement: Arrangement, tokens: int) -> dict[Backend, DevicePlan]:
        """Return what each device would hold, with a cache of so many tokens."""
        footprint, cpu = self._footprint, self._devices.cpu
        layers, cpu_experts = arrangement.layers, arrangement.cpu_experts
        moved = {
            leaf: home for leaf, home in arrangement.overrides.items() if home is not self._usual(arrangement, leaf)
        }
        moved_bytes: Counter[Backend | None] = Counter()
        for leaf, home in moved.items():
            moved_bytes[home] += footprint.matrices[leaf].size
            moved_bytes[self._usual(arrangement, leaf)] -= footprint.matrices[leaf].size
        shares, caches = {}, arrangement.expert_caches
        split_bytes = {gpu: cache.working_bytes(footprint, self._batch_tokens) for gpu, cache in caches.items()}
        split_bytes[cpu] = max(split_bytes.values(), default=0)
        for backend in dict.fromkeys([*self._chosen, *moved.values(), cpu]):
            here = [layer for layer, home in layers.items() if home is backend]
            blocks = tuple(layer for layer in here if 0 <= layer < self._blocks)
            with_experts = (layer for layer in range(self._blocks) if footprint.experts[layer])
            experts = tuple(at for at in with_experts if (cpu if at in cpu_experts else layers[at]) is backend)
            guests = [leaf for leaf, home in moved.items() if home is backend]
            if here or experts or guests:
                weight_bytes = sum(footprint.weights[layer] for layer in (*here, None)) + moved_bytes[backend]
                mapped_bytes = sum(footprint.matrices[leaf].size for leaf in arrangement.mapped if backend is cpu)
                cache = caches.get(backend)
                working_bytes = footprint.working(
                    backend,
                    self._batch_tokens,
                    has_output=self._blocks in (*here, *(leaf.layer for leaf in guests)),
                    has_experts=bool(experts or cache) or any(footprint.matrices[x].kind == "experts" for x in guests),
                )
                shares[backend] = DevicePlan(
                    device=backend.name,
                    layers=blocks,
                    expert_layers=experts,
                    has_embedding=EMBEDDING in here,
                    has_output=self._blocks in here,
                    overridden=tuple(dict.fromkeys(leaf.name for leaf in guests)),
                    weight_bytes=weight_bytes + sum(footprint.experts[layer] for layer in experts) - mapped_bytes,
                    mapped_bytes=mapped_bytes,
                    cache_bytes=self._cache_bytes(self._with_head(blocks, self._blocks in here), tokens),
                    working_bytes=working_bytes + split_bytes.get(backend, 0),
                    expert_cache_layers=cache.layers if cache else (),
                    cached_experts=cache.size.slots if cache else 0,
                    expert_cache_bytes=cache.nbytes(footprint) if cache else 0,
                    vision_bytes=footprint.vision_bytes * (self._blocks in here),
                    free_bytes=self._free_bytes(backend),
                )
        return shares

    def spare_bytes(self, backend: Backend, share: DevicePlan) -> int:
        """Return the memory that a device would have left with this share."""
        locked_bytes = self._config.mlock * self._resident_mapped_bytes(share)
        page_tables = page_table_bytes(self._footprint, share.expert_cache_layers)
        return self._room(backend) - share.total_bytes - locked_bytes - page_tables

    def _resident_mapped_bytes(self, share: DevicePlan) -> int:
        """Return those of a device's mapped bytes that should be in memory, unlike a table that is read on demand."""
        return max(0, share.mapped_bytes - sum(self._footprint.on_demand.values()))

    def explain_config(self, tokens: int) -> None:
        """Warn of options that have no effect, and of a context that is not the expected one."""
        config, context, trained = self._config, self._context, self._footprint.trained_context
        if context > trained:
            logger.warning("the context of %d is longer than the trained %d", context, trained)
        if tokens < context and not config.cache_tokens:
            logger.warning("the context is %d tokens and not %d, to fit in the free memory", tokens, context)
        if config.cpu_experts and not self._footprint.experts:
            logger.warning("cpu_experts has no effect: this model has no experts")
        if config.gpu_layers and not any(map(is_gpu, self._chosen)):
            logger.warning("gpu_layers has no effect: there is no GPU to use")

    def explain(self, arrangement: Arrangement, tokens: int) -> None:
        """Warn of all that the caller would not expect."""
        self.explain_config(tokens)
        if self._config.expert_cache and not arrangement.expert_caches:
            logger.warning("expert_cache has no effect: no layer on a GPU has its experts in host memory")
        if not (gpus := ", ".join(backend.name for backend in self._chosen if is_gpu(backend))):
            return
        wanted = next(self._candidates(0))
        blocks = range(self._blocks)
        on_cpu = [sum(not is_gpu(option.layers[layer]) for layer in blocks) for option in (arrangement, wanted)]
        if on_cpu[0] > on_cpu[1]:
            logger.warning("%d of %d layers run on the CPU, since %s lacks the memory", on_cpu[0], self._blocks, gpus)
        elif arrangement.cpu_experts != wanted.cpu_experts:
            count = len(arrangement.cpu_experts)
            fate = "are cached from host memory" if arrangement.expert_caches else "run on the CPU"
            logger.warning("the experts of %d layers %s, since %s lacks the memory", count, fate, gpus)

    def _with_expert_caches(self, arrangement: Arrangement, tokens: int) -> Arrangement:
        """Add an expert cache to each GPU that has room for one. More layers leave if that lets large steps stream."""
        footprint, config, usual_tokens = self._footprint, self._config, self._batch_tokens
        options: dict[int, tuple[Arrangement, int]] = {}  # the first for each size of streamed step, with its step
        for wider in self._offloading_more(arrangement, tokens):
            self._batch_tokens, wider = usual_tokens, self._with_smallest_caches(wider)
            if wider.expert_caches and self._affords(wider, tokens):
                wider = self._with_streaming(wider, tokens)
                streamed = self._batch_tokens * all(cache.size.streams for cache in wider.expert_caches.values())
                options.setdefault(streamed, (wider, self._batch_tokens))
                if config.expert_cache or streamed >= (config.batch_tokens or _STREAMED_BATCH_TOKENS):
                    break
        if not options:  # a size that was asked for stays, to be refused
            return wider if config.expert_cache and wider.expert_caches else arrangement
        wider, self._batch_tokens = options[max(options)]
        wider = wider._replace(expert_caches=(caches := dict(wider.expert_caches)))
        for gpu, cache in () if config.expert_cache else caches.items():
            # The rest is for what is loaded later: adapters, a vision encoder, and above all a draft model.
            spare = self.spare_bytes(gpu, self.shares(wider, tokens)[gpu])
            room = cache.nbytes(footprint) + (spare // 2 if config.drafter not in (None, "lookup") else spare * 9 // 10)
            sizes = (cache.resized(slots=slots) for slots in range(footprint.expert_count, 0, -1))
            caches[gpu] = next(larger for larger in sizes if larger.nbytes(footprint) <= room)
        return wider

    def _with_smallest_caches(self, arrangement: Arrangement) -> Arrangement:
        footprint, caches = self._footprint, {}
        cacheable = [at for at in sorted(arrangement.cpu_experts) if at not in self._overrides.fixed_experts]
        for gpu in filter(is_gpu, dict.fromkeys(arrangement.layers.values())):
            layers = [at for at in cacheable if arrangement.layers[at] is gpu and footprint.experts[at]]
            if layers and all(map(gpu.supports, footprint.expert_matmuls)):
                caches[gpu] = smallest_cache(footprint, layers, self._config.expert_cache)
        return arrangement._replace(expert_caches=caches)

    def _with_streaming(self, arrangement: Arrangement, tokens: int) -> Arrangement:
        """Let each cache stream that has room for it, and let the step grow, unless it would still be too small."""
        streaming, usual_tokens = arrangement, self._batch_tokens
        for gpu, cache in arrangement.expert_caches.items():
            caches = {**streaming.expert_caches, gpu: cache.resized(streams=True)}
            if self._affords(candidate := streaming._replace(expert_caches=caches), tokens):
                streaming = candidate
        self._batch_tokens = self._config.batch_tokens or self.default_batch_tokens(streaming, tokens)
        if would_stream(self._footprint, self._batch_tokens):
            return streaming
        self._batch_tokens = usual_tokens
        return arrangement

    def _offloading_more(self, arrangement: Arrangement, tokens: int) -> Iterator[Arrangement]:
        """Yield arrangements whose further offloaded layers leave room for an expert cache, fewest first."""
        if self._config.cpu_experts is not None or self._overrides.cpu_experts:
            yield arrangement
            return
        cpu, needed = self._devices.cpu, len(arrangement.cpu_experts)
        share = self.shares(arrangement, tokens)[cpu]
        room = (self.spare_bytes(cpu, share) - self._resident_mapped_bytes(share)) // 2
        sizes = accumulate(self._footprint.experts[at] for at in range(needed, self._blocks))
        most = needed + sum(size <= room for size in sizes)
        least = needed if self._config.expert_cache else min(most, layers_to_offload(self._footprint, needed))
        for count in range(least, most + 1):
            yield self._with_mapped(arrangement._replace(cpu_experts=range(count), mapped=frozenset()), tokens)

    def _affords(self, arrangement: Arrangement, tokens: int) -> bool:
        return all(self.spare_bytes(*share) >= 0 for share in self.shares(arrangement, tokens).items())

    def _with_mapped(self, arrangement: Arrangement, tokens: int) -> Arrangement:
        """Leave matrices in the file as the room on the CPU demands, but never just to get under `max_memory`."""
        cpu, budget = self._devices.cpu, self._devices.budget
        if not (matrices := self._matrices_on_cpu(arrangement)):
            return arrangement
        spare = None if budget and budget.limit(cpu) else self.spare_bytes(cpu, self.shares(arrangement, tokens)[cpu])
        return arrangement._replace(mapped=choose_mapped(matrices, spare, self._config))

    def _matrices_on_cpu(self, arrangement: Arrangement) -> dict[Tensor, Matrix]:
        return {
            leaf: matrix
            for leaf, matrix in self._footprint.matrices.items()
            if (arrangement.overrides.get(leaf) or self._usual(arrangement, leaf)) is self._devices.cpu
        }

    def _usual(self, arrangement: Arrangement, leaf: Tensor) -> Backend | None:
        """Return the device that a matrix has by its layer, or None if that is another rank's."""
        assert leaf.layer is not None
        is_offloaded = self._footprint.matrices[leaf].kind == "experts" and leaf.layer in arrangement.cpu_experts
        return self._devices.cpu if is_offloaded else arrangement.layers.get(leaf.layer)

    def _explain_mapping(self, plan: Plan) -> None:
        copied = self._matrices_on_cpu(plan.arrangement).keys() - plan.arrangement.mapped
        if self._config.repack is False and copied:
            logger.warning(
                "%d matrices are repacked after all, since no mapped file has them in one piece", len(copied)
            )
        if share := plan.shares.get(self._devices.cpu):
            sizes = (self._footprint.matrices[leaf] for leaf in plan.arrangement.mapped)
            if (needed := sum(x.size for x in sizes if x.kind != "table")) > share.free_bytes - share.weight_bytes:
                logger.warning(
                    "%s MiB of weights run from the mapped file, since they do not fit in the free memory; the disk "
                    "may limit the speed",
                    f"{needed / 2**20:,.0f}",
                )

    def _with_head(self, blocks: Sequence[int], has_output: bool) -> Sequence[int]:
        """Return the layers that have their cache on a device. A draft head's is with the output."""
        return (*blocks, self._blocks) if has_output and self._footprint.draft_reads else blocks

    def _cache_bytes(self, blocks: Sequence[int], tokens: int) -> int:
        tables = 4 * self._footprint.tables * self._sequences * min(self._context, tokens)
        return self._slots_bytes(blocks, self._group_sizes(self._sequences, tokens)) + tables * bool(blocks)

    def _layer_cache_bytes(self, layer: int, tokens: int) -> int:
        return self._slots_bytes([layer], self._group_sizes(self._sequences, tokens))

    def _slots_bytes(self, blocks: Sequence[int], slots: dict[CacheSpec, int]) -> int:
        return sum(self._footprint.slot_bytes[spec][layer] * count for spec, count in slots.items() for layer in blocks)

    def _group_sizes(self, sequences: int, tokens: int) -> dict[CacheSpec, int]:
        sizes = {"context_length": self._context, "cache_tokens": tokens, "batch_tokens": self._batch_tokens}
        sizes["draft_states"] = self._draft_states
        return {spec: group_size(spec, sequences=sequences, **sizes) for spec in self._footprint.specs}

    def _ever_more_gpus(self) -> Iterator[list[Backend]]:
        """Yield ever longer lists of GPUs, with the roomiest of those opened so far first."""
        while True:
            ranked = sorted(self._devices.chosen, key=self._free_bytes, reverse=True)
            yield from (ranked[:count] for count in range(1, len(ranked) + 1))
            if not self._devices.add_gpu():
                return
            self._tune(self._devices.chosen[-1], self._footprint)

    def _candidates(self, tokens: int) -> Iterator[Arrangement]:
        """Yield arrangements, best first. The embedding leaves the GPU first, then experts, then blocks."""
        config, blocks = self._config, self._blocks
        has_gpu = any(map(is_gpu, self._chosen))
        most = min(blocks, config.max_gpu_layers) if has_gpu else 0
        may_move_experts = config.cpu_experts is None and self._footprint.experts and most
        expert_counts = range(blocks + 1) if may_move_experts else [min(blocks, config.cpu_experts or 0)]
        yield self._arranged(most, expert_counts[0], tokens, keeps_embedding=True)
        for count in expert_counts:
            yield self._arranged(most, count, tokens)
        for count in reversed(range(most if config.gpu_layers is None else 0)):
            yield self._arranged(count, expert_counts[-1], tokens)

    def _arranged(self, count: int, cpu_experts: int, tokens: int, *, keeps_embedding: bool = False) -> Arrangement:
        """Put the last `count` blocks on the chosen devices in their order, and the output on the main one."""
        footprint, devices, first = self._footprint, self._devices, self._blocks - count
        layers = dict.fromkeys(range(EMBEDDING, self._blocks + 1), devices.cpu)
        offloaded, overrides = self._overrides.cpu_experts.union(range(cpu_experts)), self._overrides.homes
        if not count:
            return Arrangement(layers, offloaded, overrides=overrides)
        output = layers[self._blocks] = self._chosen[0]
        if split := self._config.tensor_split:
            sharers, ends = self._chosen, [round(count * end / sum(split)) for end in accumulate(split)]
        else:
            sharers = [backend for backend in self._chosen if is_gpu(backend)]
            weights = footprint.weights + Counter({at: x for at, x in footprint.experts.items() if at not in offloaded})
            taken: Counter[Backend] = Counter()
            for leaf, home in overrides.items():
                kind, size, _ = footprint.matrices[leaf]
                taken[home] += size
                weights[leaf.layer] -= size * (kind != "experts" or leaf.layer not in offloaded)
            costs = [weights[at] + self._layer_cache_bytes(at, tokens) for at in range(first, self._blocks)]
            rooms = {
                gpu: self._room(gpu)
                - footprint.working(
                    gpu, self._batch_tokens, has_output=gpu is output, has_experts=len(offloaded) < self._blocks
                )
                for gpu in sharers
            }
            taken[output] += weights[self._blocks] + footprint.vision_bytes
            taken[sharers[0]] += weights[EMBEDDING] * (keeps_embedding and not first)
            ends = balanced(costs, [rooms[gpu] - taken[gpu] for gpu in sharers])
        for backend, start, end in zip(sharers, [0, *ends], ends, strict=False):
            layers |= dict.fromkeys(range(first + start, first + end), backend)
        is_tied = not footprint.weights[EMBEDDING]  # it is then kept once, as the output
        layers[EMBEDDING] = output if is_tied else layers[0] if keeps_embedding else devices.cpu
        return Arrangement(layers, offloaded, overrides=overrides)

    def _fits(self, arrangement: Arrangement, tokens: int) -> bool:
        shares = self.shares(arrangement, tokens).items()
        return all(self.spare_bytes(backend, share) >= 0 for backend, share in shares if is_gpu(backend))

    def _room(self, backend: Backend) -> int:
        free = self._free_bytes(backend)
        return free - min(_GPU_HEADROOM, free // 8) - self._config.reserved_bytes if is_gpu(backend) else free

    def _free_bytes(self, backend: Backend) -> int:
        if backend not in self._free:
            self._free[backend] = self._room_on(backend)
        return self._free[backend]


def make_room(model: Model, config: EngineConfig, devices: Devices) -> None:
    """Have other models closed, until this one gets as much memory and as long a context as it would alone.

    One that could not even be loaded alone raises at once, and so costs the others nothing.
    """
    if not (budget := devices.budget) or not budget.reclaim or not budget.holders:
        return
    footprint = Footprint(model, config, devices.chosen[0])

    def quality(free_bytes: Callable[[Backend], int]) -> tuple[int, ...]:
        plan = Planner(config, footprint, devices, free_bytes=free_bytes).trial()
        on_gpus = [share for backend, share in plan.shares.items() if is_gpu(backend)]
        layers = sum(len(x.layers) for x in on_gpus), sum(len(x.expert_layers) for x in on_gpus)
        return *layers, -sum(x.mapped_bytes for x in plan.shares.values()), plan.context_length

    while True:
        alone = quality(budget.capacity)
        with suppress(DeviceError):
            if quality(budget.free_bytes) >= alone:
                return
        if not budget.reclaim():
            return


def _all_free_bytes(backend: Backend) -> int:
    return backend.buffer_type.memory.free_bytes()


def _largest(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest number from 1 to the limit that fits, or else 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


def balanced(costs: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """Return where each device's run of blocks ends, such that the fullest device is as empty as it can be."""
    totals = np.cumsum([0, *costs])

    def ends(fullness: float) -> list[int]:
        def fill(start: int, room: int) -> int:
            return int(np.searchsorted(totals, totals[start] + fullness * max(room, 1), "right")) - 1

        return list(accumulate(rooms, fill, initial=0))[1:]

    low, high = 0.0, float(totals[-1])
    for _ in range(64 if len(rooms) > 1 else 0):
        middle = (low + high) / 2
        low, high = (low, middle) if ends(middle)[-1] == len(costs) else (middle, high)
    return ends(high)


def adapter_bytes(share: DevicePlan, adapters: Sequence[AdapterWeights], blocks: int) -> int:
    """Return the bytes that adapters take on a device. Under tensor parallelism, a rank has only a part of them."""
    layers = {*share.layers, *[EMBEDDING] * share.has_embedding, *[blocks] * share.has_output}
    return sum(
        leaf.nbytes
        for adapter in adapters
        for leaf in adapter.leaves.values()
        if leaf.layer in (share.expert_layers + share.expert_cache_layers if len(leaf.shape) == 3 else layers)
    )


def require_adapter_room(plan: Plan, adapters: Sequence[AdapterWeights], blocks: int) -> None:
    """Raise unless this process's devices have room for a new stack of these adapters."""
    for backend, share in plan.shares.items():
        needed, free = adapter_bytes(share, adapters, blocks), backend.buffer_type.memory.free_bytes()
        if needed > free:
            raise DeviceError(
                f"{share.device} has {free / 2**20:,.1f} MiB free, and the adapter needs {needed / 2**20:,.1f} MiB; "
                "drop another adapter, or load the model with a smaller "
                + ("expert_cache" if share.expert_cache_layers else "cache_tokens")
            )


def _shortage(share: DevicePlan, tokens: int, needed: int, locked_bytes: int) -> str:
    parts = {"weights": share.weight_bytes, f"a cache of {tokens:,} tokens": share.cache_bytes}
    parts |= {"locked weights": locked_bytes} if locked_bytes else {}
    parts |= {"the vision encoder": share.vision_bytes} if share.vision_bytes else {}
    parts |= {"the expert cache": share.expert_cache_bytes} if share.expert_cache_bytes else {}
    parts["working memory"] = needed - sum(parts.values())
    uses = ", ".join(f"{size / 2**20:,.1f} for {part}" for part, size in parts.items())
    return f"{share.device} has {share.free_bytes / 2**20:,.1f} MiB free, and needs {needed / 2**20:,.1f} MiB: {uses}"
