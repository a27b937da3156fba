"""The engine: the scheduler, the model runner, the loop that drives them, and the memory plan that they run in."""

from gpullm.engine.memory_plan import DevicePlan
from gpullm.engine.model_runner import plan_model
from gpullm.engine.results import Activity, Chunk, Completion, Timings, TokenLogprob, Usage

__all__ = ["Activity", "Chunk", "Completion", "DevicePlan", "Timings", "TokenLogprob", "Usage", "plan_model"]
