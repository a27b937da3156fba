"""The processor that kernels are compiled for."""

import functools
import os
from typing import NamedTuple

from llvmlite import binding as llvm


class Target(NamedTuple):
    """In LLVM's words."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, opt=3, jit=True)


@functools.cache
def current_target() -> Target:
    """This machine's, unless numba's own variables name another: `NUMBA_CPU_NAME=generic` gives the portable code."""
    triple = llvm.get_process_triple()
    if cpu := os.environ.get("NUMBA_CPU_NAME"):
        return Target(triple, cpu, os.environ.get("NUMBA_CPU_FEATURES", ""))
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them
        features = ""
    return Target(triple, llvm.get_host_cpu_name(), features)
