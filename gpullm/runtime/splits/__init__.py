"""Pipeline and tensor parallelism, which give each rank its share of a model's graph. Rank 0 gets the outputs."""

from gpullm.runtime.splits.cuts import choose_cuts, spread
from gpullm.runtime.splits.pipeline_parallel import PipelineParallel
from gpullm.runtime.splits.share import Share, Split
from gpullm.runtime.splits.tensor_parallel import TensorParallel

__all__ = ["PipelineParallel", "Share", "Split", "TensorParallel", "choose_cuts", "spread"]
