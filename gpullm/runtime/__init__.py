"""Turns graphs into Programs: fusion, placement, allocation and binding."""

from gpullm.runtime.frame import working_bytes
from gpullm.runtime.placement import Placement
from gpullm.runtime.program import Program

__all__ = ["Placement", "Program", "working_bytes"]
