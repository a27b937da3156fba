"""The runtime, which turns graphs into Programs by fusion, placement, allocation and binding."""

from gpullm.runtime.bindings import working_bytes
from gpullm.runtime.placement import Placement
from gpullm.runtime.program import Program

__all__ = ["Placement", "Program", "working_bytes"]
