"""The measurement code behind `gpullm bench` and `gpullm perplexity`. It prints nothing, and is not public."""

from gpullm.benchmark.ceilings import Ceilings, measure_ceilings
from gpullm.benchmark.measuring import Bench, Measurement
from gpullm.benchmark.profiling import OpTime
from gpullm.benchmark.workloads import MAX_SEQUENCES, Workload, room_for

__all__ = ["MAX_SEQUENCES", "Bench", "Ceilings", "Measurement", "OpTime", "Workload", "measure_ceilings", "room_for"]
