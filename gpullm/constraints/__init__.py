"""Structured output: token masks for decoding under a JSON Schema, a GBNF grammar or a regex."""

from gpullm.constraints.compiling import Constraints
from gpullm.constraints.matching import Constraint

__all__ = ["Constraint", "Constraints"]
