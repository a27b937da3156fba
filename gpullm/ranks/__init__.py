"""The processes that torchrun starts for one model, and what passes between them: arrays and JSON, never pickles.

All of it goes through torch.distributed. That is imported by `join`, and not before.
"""

from typing import TYPE_CHECKING

from gpullm.errors import UnsupportedError
from gpullm.ranks.launch import Launch, read_launch

if TYPE_CHECKING:
    from gpullm.ranks.group import Group

__all__ = ["Launch", "join", "read_launch"]


def join(launch: Launch, split_mode: str) -> "Group":
    """Wait for the other ranks to load their next model too."""
    try:
        from gpullm.ranks.group import Group
    except ImportError as error:
        raise UnsupportedError(f"split_mode needs torch ({error}): pip install 'gpullm[distributed]'") from error
    return Group(launch, split_mode)
