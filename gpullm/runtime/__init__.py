"""Turns graphs into Programs: placement, fusion, allocation and binding."""

from gpullm.runtime.placement import Placement
from gpullm.runtime.program import Program

__all__ = ["Placement", "Program"]
