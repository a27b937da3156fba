"""The model runners of tensor and pipeline parallelism. Rank 0 schedules, and the others run what it tells them."""

from typing import TYPE_CHECKING

from gpullm.backends import Devices
from gpullm.config import EngineConfig
from gpullm.engine.distributed.follower import Follower
from gpullm.engine.distributed.leader import Leader
from gpullm.engine.model_runner import ModelRunner
from gpullm.models import Model
from gpullm.progress import Progress

if TYPE_CHECKING:
    from gpullm.ranks.group import Group


def rank_runner(
    group: "Group", model: Model, devices: Devices, config: EngineConfig, progress: Progress
) -> ModelRunner:
    """Return this rank's model runner."""
    return (Follower if group.rank else Leader)(group, model, devices, config, progress)
