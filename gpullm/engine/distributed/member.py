"""What the runners of all ranks have in common."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpullm.backends import Devices
from gpullm.engine.blueprints import Blueprint, Moves, StateRows
from gpullm.engine.distributed.planning import RankPlanner
from gpullm.engine.footprint import Footprint
from gpullm.engine.graphs import Bucket
from gpullm.engine.planning import Plan
from gpullm.engine.runner import Runner
from gpullm.engine.wishes import Wishes
from gpullm.engine.work import Variant
from gpullm.errors import ModelError
from gpullm.graph import Tensor, ordered
from gpullm.models import Adaptation, Model
from gpullm.progress import Progress
from gpullm.runtime import Placement

if TYPE_CHECKING:
    from gpullm.ranks.group import Group

_BLUEPRINTS: dict[str, Any] = {kind.__name__: kind for kind in (Bucket, Moves, StateRows)}


class Member(Runner):
    """Each builds the whole graph of a Program for itself, and runs its share of that."""

    def __init__(
        self, group: "Group", model: Model, devices: Devices, wishes: Wishes, progress: Progress, *, mlock: bool
    ) -> None:
        """Within `group.together`. Rank 0's wishes hold for all."""
        self.group, self.messages = group, group.messages
        (fingerprint, wished), *others = self.messages.share([model.fingerprint + model.digest, wishes])
        if strangers := [str(rank) for rank, other in enumerate(others, 1) if other[0] != fingerprint]:
            raise ModelError(f"the model of rank {', '.join(strangers)} has other weights or settings than rank 0's")
        super().__init__(model, devices, Wishes(*wished), progress, mlock=mlock)

    def _report(self, stage: str, done: int, total: int) -> None:
        self.group.require_whole()  # loading and compiling take long, and would be for nothing
        super()._report(stage, done, total)

    def _plan(self, devices: Devices, wishes: Wishes, mlock: bool) -> tuple[Plan, Placement, Footprint]:
        backend = devices.chosen[0]
        footprint, sharers = Footprint(self.model, wishes, backend), self.group.sharers(backend)
        planner = RankPlanner(self.group, self.model, wishes, footprint, devices, sharers)
        chosen = planner.plan()
        self._split, wire = planner.split, self.group.open_wire(backend, is_shared=sharers > 1)
        placement = Placement(backend, cpu=devices.cpu, locks_weights=mlock, wire=wire)
        share = self._split.share(footprint.outputs)
        placement.sites(ordered([*share.exchanges, *share.results]))
        return chosen, placement, footprint


def inputs_of(outputs: Sequence[Tensor]) -> list[Tensor]:
    """In an order that all ranks agree on."""
    return [node for node in ordered(outputs) if node.op == "input" and not node.is_late_input]


def describe_blueprint(blueprint: Blueprint) -> list[Any]:
    """As JSON can hold it. An adapter is the number that it has on rank 0."""
    fields = blueprint._asdict()
    if isinstance(blueprint, Bucket):
        fields["variant"] = [[one.number for one in blueprint.variant.adaptations], *blueprint.variant[1:]]
    return [type(blueprint).__name__, fields]


def rebuild_blueprint(description: Sequence[Any], adaptations: Mapping[int, Adaptation]) -> Blueprint:
    kind, fields = description
    if "variant" in fields:
        numbers, takes_vectors, layers, *rest = fields["variant"]
        fields["variant"] = Variant(tuple(adaptations[one] for one in numbers), takes_vectors, tuple(layers), *rest)
    blueprint: Blueprint = _BLUEPRINTS[kind](**fields)
    return blueprint
