"""One table of op cases, for every back end.

A case builds a graph from a `Maker`, and returns it with what torch or the `gguf` package computes for it.
"""

from tests.backends.op_cases import attention, elementwise, matmul, moving, recurrence, rows, sparse, windows  # noqa: F401
from tests.backends.op_cases.table import CASES, Maker

__all__ = ["CASES", "Maker"]
