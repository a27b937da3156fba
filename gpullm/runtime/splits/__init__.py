"""Placement across ranks: from a model's graph to the share of it that one rank runs. Rank 0 gets the outputs."""

from gpullm.runtime.splits.cuts import choose_cuts, spread
from gpullm.runtime.splits.layers import LayerSplit
from gpullm.runtime.splits.rows import RowSplit
from gpullm.runtime.splits.share import Share, Split

__all__ = ["LayerSplit", "RowSplit", "Share", "Split", "choose_cuts", "spread"]
