"""The processes that torchrun starts for one model, and what passes between them: arrays and JSON, never pickles.

All of it goes through torch.distributed. That is imported by `joining`, and not before.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from gpullm.errors import UnsupportedError
from gpullm.ranks.launch import RankInfo, is_launched, read_launch

if TYPE_CHECKING:
    from gpullm.ranks.group import Group

__all__ = ["RankInfo", "is_launched", "joining", "read_launch"]


@contextmanager
def joining(launch: RankInfo | None, split_mode: str | None) -> Iterator["Group | None"]:
    """Join the other ranks, if there are any, and yield their group while a model loads.

    What fails on one fails on all.
    """
    if not (launch and split_mode):
        yield None
        return
    try:
        from gpullm.ranks.group import Group
    except ImportError as error:
        raise UnsupportedError(f"split_mode needs torch ({error}): pip install 'gpullm[distributed]'") from error
    with launch.pinning(), ExitStack() as on_failure:
        group = Group(launch, split_mode)
        on_failure.callback(group.close)
        with group.together():
            yield group
        on_failure.pop_all()
