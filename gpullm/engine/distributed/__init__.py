"""One model on several ranks. Rank 0's runner does all that a lone one does, and the others run what it tells them."""

from typing import TYPE_CHECKING

from gpullm.backends import Devices
from gpullm.engine.distributed.follower import Follower
from gpullm.engine.distributed.leader import Leader
from gpullm.engine.runner import Runner
from gpullm.engine.wishes import Wishes
from gpullm.models import Model
from gpullm.progress import Progress

if TYPE_CHECKING:
    from gpullm.ranks.group import Group


def rank_runner(
    group: "Group", model: Model, devices: Devices, wishes: Wishes, progress: Progress, *, mlock: bool
) -> Runner:
    return (Follower if group.rank else Leader)(group, model, devices, wishes, progress, mlock=mlock)
