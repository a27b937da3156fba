"""The fixtures that save and convert checkpoints. There, one with a vision tower is called `NAME+vision`."""

from tests.conversion.conftest import ours, saved, theirs

__all__ = ["ours", "saved", "theirs"]
