"""What the model runners of all ranks have in common."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gpullm.backends import Devices
from gpullm.config import EngineConfig
from gpullm.engine.batch import BatchKey
from gpullm.engine.distributed.memory_plan import RankPlanner
from gpullm.engine.footprint import Footprint
from gpullm.engine.graphs import GraphKey, MovesKey, RowsKey, StepKey
from gpullm.engine.mapping_plan import mapped_matrices
from gpullm.engine.memory_plan import Plan
from gpullm.engine.model_runner import ModelRunner
from gpullm.errors import ModelError
from gpullm.graph import Tensor, ordered
from gpullm.kv_cache import CacheSpec
from gpullm.models import AdapterStack, Model
from gpullm.progress import Progress
from gpullm.runtime import Placement

if TYPE_CHECKING:
    from gpullm.ranks.group import Group

# The fields of the config that every rank must agree on.
_SHARED = (
    "tensor_split",
    "context_length",
    "max_sequences",
    "cache_tokens",
    "batch_tokens",
    "kv_cache_type",
    "key_cache_type",
    "value_cache_type",
)


class Member(ModelRunner):
    """The model runner of one rank. It builds the whole graph of a Program, and runs its share of that."""

    def __init__(
        self, group: "Group", model: Model, devices: Devices, config: EngineConfig, progress: Progress
    ) -> None:
        """Call it within `group.together`. Rank 0's sizes hold for all."""
        self.group, self.messages = group, group.messages
        sizes = {name: getattr(config, name) for name in _SHARED}
        own = [model.fingerprint + model.digest, sizes, config.deterministic]
        (fingerprint, sizes, deterministic), *others = self.messages.share(own)
        if any(other[2] != deterministic for other in others):
            raise ValueError("deterministic must be the same on every rank")
        if strangers := [str(rank) for rank, other in enumerate(others, 1) if other[0] != fingerprint]:
            raise ModelError(f"the model of rank {', '.join(strangers)} has other weights or settings than rank 0's")
        super().__init__(model, devices, replace(config, **sizes), progress)

    def report(self, stage: str, done: int, total: int) -> None:
        self.group.require_alive()  # loading and compiling take long, and would be for nothing
        super().report(stage, done, total)

    def _make_plan(self, devices: Devices, config: EngineConfig) -> tuple[Plan, Placement, Footprint]:
        backend = devices.chosen[0]
        footprint, sharers = Footprint(self.model, config, backend), self.group.sharers(backend)
        self._tune(backend, footprint)
        self.messages.share(None)  # a rank that is still tuning holds memory that another on its card would miss
        planner = RankPlanner(self.group, self.model, config, footprint, devices, sharers)
        chosen = planner.plan()
        self._split, wire = planner.split, self.group.open_communicator(backend, is_shared=sharers > 1)
        mapped, overrides = mapped_matrices(chosen.arrangement.mapped, footprint), chosen.arrangement.overrides
        placement = Placement(
            backend, cpu=devices.cpu, overrides=overrides, locks_weights=config.mlock, mapped=mapped, communicator=wire
        )
        share = self._split.share(footprint.outputs)
        placement.sites(ordered([*share.exchanges, *share.results]))
        return chosen, placement, footprint


def inputs_of(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the inputs that rank 0 sends to the others, in an order that all agree on."""
    return [node for node in ordered(outputs) if node.op == "input" and not node.is_late_input]


def describe_key(key: GraphKey) -> list[Any]:
    """Return a graph's key as JSON can hold it. An adapter is the number that it has on rank 0."""
    fields = key._asdict()
    if isinstance(key, StepKey):
        fields["adapters"] = [[member.number for member in stack.members] for stack in key.adapters]
    return [type(key).__name__, fields]


def rebuild_key(description: Sequence[Any], stack_of: Callable[[tuple[int, ...]], AdapterStack]) -> GraphKey:
    """Return the key that `describe_key` has described."""
    match description:
        case ["StepKey", fields]:
            batch = BatchKey(*fields["batch"])
            fields["batch"] = batch._replace(hidden_layers=tuple(batch.hidden_layers))
            return StepKey(**fields | {"adapters": tuple(stack_of(tuple(one)) for one in fields["adapters"])})
        case ["MovesKey", fields]:
            return MovesKey(**fields | {"spec": CacheSpec(*fields["spec"])})
    return RowsKey(**description[1])
