"""Measurements as JSON records. Each is self-contained, so that those of many runs can share one file."""

import platform
import statistics
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from typing import Any, cast

import gpullm
from gpullm.backends import inventory, is_gpu
from gpullm.backends.discovery import simulated_gpus
from gpullm.benchmark.ceilings import Ceilings
from gpullm.benchmark.measuring import Measurement
from gpullm.llm import LLM

Record = dict[str, Any]

_CUDA_MODULES = ("torch", "triton", "cupy")  # whose packages go by several names
_OPERATIONS = ("float_operations", "integer_operations")


def describe(name: str, llm: LLM, ceilings: Mapping[str, Ceilings], threads: int, prefill_threads: int) -> Record:
    """Return the fields that all records of one loaded model share."""
    engine = llm.instruments()
    gpus = {one.name: cast(Any, one).device.description for one in engine.backends if is_gpu(one)}
    versions = {"gpullm": gpullm.__version__, "python": platform.python_version()}
    versions |= {package: metadata.version(package) for package in ("numpy", "numba")}
    versions |= {
        module: str(sys.modules[module].__version__) for module in _CUDA_MODULES if gpus and module in sys.modules
    }
    return {
        "model": name,
        "weight_bytes": sum(share.weight_bytes for share in llm.placement),
        "cache_type": str(engine.runner.cache.types).lower(),
        "threads": threads,
        "prefill_threads": prefill_threads,
        "split_mode": engine.split_mode,
        "simulated": bool(gpus and simulated_gpus()),
        "devices": [
            {
                "name": share.device,
                "rank": share.rank,
                "description": None if share.rank else gpus.get(share.device) or inventory.cpu_info().description,
                "layers": len(share.layers),
                "expert_layers": len(share.expert_layers),
                **{f"{name}_per_second": getattr(ceilings.get(share.device), name, None) for name in Ceilings._fields},
            }
            for share in llm.placement
        ],
        "versions": versions,
    }


def record(setting: Record, measured: Measurement, ceilings: Mapping[str, Ceilings]) -> Record:
    """Return one measurement as a record, with the fields of its setting."""
    kind, tokens, depth, sequences = measured.workload
    beside_limits = {
        "bytes": measured.amount("bytes"),
        "operations": measured.amount(*_OPERATIONS),
        "bandwidth_share": measured.share(ceilings, "bytes"),
        "matrix_share": measured.share(ceilings, *_OPERATIONS),
    }
    return {
        "work": kind,
        "tokens": tokens,
        "depth": depth,
        "sequences": sequences,
        "tokens_per_second": statistics.median(measured.rates),
        "slowest": min(measured.rates),
        "fastest": max(measured.rates),
        "seconds": measured.seconds,
        **(beside_limits if ceilings else dict.fromkeys(beside_limits)),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        **setting,
        **({"profile": [one._asdict() for one in measured.profile]} if measured.profile else {}),
    }
