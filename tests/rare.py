"""The marking of cases whose only news is a rarer format or size, and which take long to compile."""

import pytest

from gpullm.quant import FORMATS
from tests.backends.op_cases.table import TYPICAL_FORMATS

RARE_FORMATS = FORMATS.keys() - TYPICAL_FORMATS
_LARGE_HEADS = ("size-320", "size-512")


def marking_rare(names):
    """Return the names of formats or op cases as parameters, with the `rare` mark on those that deserve it."""
    return [pytest.param(name, marks=[pytest.mark.rare] * _is_rare(name)) for name in names]


def _is_rare(name):
    return not RARE_FORMATS.isdisjoint(name.split("-")) or any(size in name for size in _LARGE_HEADS)
