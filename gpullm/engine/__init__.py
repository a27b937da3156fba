"""The step loop: size the cache, batch, run, sample, emit."""

from gpullm.engine.engine import Engine
from gpullm.engine.generation import Generation
from gpullm.engine.results import Chunk, Completion, Timings, Usage
from gpullm.engine.sizing import Limits

__all__ = ["Chunk", "Completion", "Engine", "Generation", "Limits", "Timings", "Usage"]
