"""The step loop, the jobs that share it, and the plan of memory that it runs in."""

from gpullm.engine.planning import DevicePlan
from gpullm.engine.results import Activity, Chunk, Completion, Timings, TokenLogprob, Usage
from gpullm.engine.runner import plan_model
from gpullm.engine.wishes import checked_wishes

__all__ = [
    "Activity",
    "Chunk",
    "Completion",
    "DevicePlan",
    "Timings",
    "TokenLogprob",
    "Usage",
    "checked_wishes",
    "plan_model",
]
