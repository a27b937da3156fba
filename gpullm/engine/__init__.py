"""The step loop, and the plan of memory that it runs in."""

from gpullm.engine.engine import Engine, plan_model
from gpullm.engine.generation import Generation
from gpullm.engine.planning import DevicePlan
from gpullm.engine.results import Chunk, Completion, Timings, Usage
from gpullm.engine.wishes import checked_wishes

__all__ = [
    "Chunk",
    "Completion",
    "DevicePlan",
    "Engine",
    "Generation",
    "Timings",
    "Usage",
    "checked_wishes",
    "plan_model",
]
