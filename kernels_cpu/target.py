"""The processor that kernels are compiled for."""

import functools
import os
from typing import NamedTuple

from llvmlite import binding as llvm


class Reading(NamedTuple):
    """The way in which a core reads memory fastest."""

    streams: int  # that a mat-vec reads side by side
    ahead: int  # the bytes by which it prefetches in each, if at all
    cache_level: int  # that any kernel prefetches into


# A Zen 2 reads four streams a third faster than one, and prefetching further ahead slows them. Any processor but a
# later Zen gets the same.
_ZEN_2 = Reading(streams=4, ahead=512, cache_level=1)
# That way a Zen 4 reads K-quants, and a cache of keys and values, at little more than half of the speed of this.
_ZEN_4 = Reading(streams=1, ahead=0, cache_level=2)


class Target(NamedTuple):
    """A processor, as LLVM names it."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        """Return whether the processor has a feature, by LLVM's name for it."""
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def instructions(self) -> str:
        """The best of the instruction sets that kernels know."""
        if self.has("avx512bw") and self.has("avx512dq"):
            return "AVX-512 VNNI" if self.has("avx512vnni") else "AVX-512"
        if self.has("avx2"):
            return "AVX-VNNI" if self.has("avxvnni") else "AVX2"
        return "NEON dot product" if self.is_arm and self.has("dotprod") else "portable"

    @property
    def sums_in_pairs(self) -> bool:
        """Whether products of bytes come as two 16-bit sums in each lane, and not as one of 32 bits."""
        return self.instructions in ("AVX2", "AVX-512")

    @property
    def register_bits(self) -> int:
        return 512 if self.instructions.startswith("AVX-512") else 256 if self.has("avx2") else 128

    @property
    def spare_vectors(self) -> int:
        """How many vectors of running sums fit in registers beside their operands."""
        return 8 if self.register_bits == 512 else 6 if self.register_bits == 256 or self.is_arm else 4

    @property
    def reading(self) -> Reading:
        return _ZEN_4 if self.cpu.startswith("znver") and self.has("avx512f") else _ZEN_2

    def machine(self) -> llvm.TargetMachine:
        """Return a new LLVM target machine that generates code for this processor."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        # Without its byte instructions, AVX-512 would only make LLVM split and join registers.
        is_partial = self.has("avx512f") and self.register_bits < 512
        features = self.features + ",-avx512f" * is_partial
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, features, opt=3, jit=True)


@functools.cache
def current_target() -> Target:
    """Return the host's processor, unless numba's variables name another.

    `NUMBA_CPU_NAME=generic` gives the portable code.
    """
    triple = llvm.get_process_triple()
    if cpu := os.environ.get("NUMBA_CPU_NAME"):
        return Target(triple, cpu, os.environ.get("NUMBA_CPU_FEATURES", ""))
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them
        features = ""
    return Target(triple, llvm.get_host_cpu_name(), features)
