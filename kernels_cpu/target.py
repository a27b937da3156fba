"""The processor that kernels are compiled for."""

import ctypes
import functools
import logging
import os
from typing import NamedTuple

from llvmlite import binding as llvm

logger = logging.getLogger(__name__)

# What `GPULLM_CPU_DISABLE` may name, and LLVM's feature for each. Whatever needs that feature goes with it.
_SWITCHES = {"amx": "amx-int8", "i8mm": "i8mm", "sve": "sve"}

# Linux's numbers.
_ARM_CAPABILITIES = {"dotprod": (16, 20), "sve": (16, 22), "i8mm": (26, 13)}  # AT_HWCAP or AT_HWCAP2, and the bit
_PR_SVE_GET_VL, _SVE_LENGTH_MASK = 51, 0xFFFF
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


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
    sve_bits: int = 0

    def has(self, feature: str) -> bool:
        """Return whether the processor has a feature, by LLVM's name for it."""
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def without(self, feature: str) -> "Target":
        """Return the same processor, but for one feature."""
        if not self.has(feature):
            return self
        others = (other for other in self.features.split(",") if other != f"+{feature}")
        return self._replace(features=",".join([*others, f"-{feature}"]))

    @property
    def uses_amx(self) -> bool:
        return all(map(self.has, ("amx-int8", "avx512vnni", "avx512bw", "avx512dq")))

    @property
    def uses_i8mm(self) -> bool:
        return self.has("i8mm") and (self.has("dotprod") or self.uses_sve)

    @property
    def uses_sve(self) -> bool:
        """Whether matmuls use SVE. At 128 bits it has nothing that NEON lacks."""
        return self.has("sve") and self.sve_bits in (256, 512)

    @property
    def instructions(self) -> str:
        """The best of the instruction sets that kernels know."""
        if self.has("avx512bw") and self.has("avx512dq"):
            return "AVX-512 and AMX" if self.uses_amx else "AVX-512 VNNI" if self.has("avx512vnni") else "AVX-512"
        if self.has("avx2"):
            return "AVX-VNNI" if self.has("avxvnni") else "AVX2"
        if self.uses_sve:
            return f"SVE-{self.sve_bits}" + " i8mm" * self.uses_i8mm
        return (
            "NEON i8mm" if self.uses_i8mm else "NEON dot product" if self.is_arm and self.has("dotprod") else "portable"
        )

    @property
    def sums_in_pairs(self) -> bool:
        """Whether products of bytes come as two 16-bit sums in each lane, and not as one of 32 bits."""
        return self.instructions in ("AVX2", "AVX-512")

    @property
    def register_bits(self) -> int:
        """The width of the registers that all kernels use, which on Arm are NEON's."""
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

    `NUMBA_CPU_NAME=generic` gives the portable code, and `GPULLM_CPU_DISABLE` lists instruction sets to leave unused.
    """
    triple = llvm.get_process_triple()
    if cpu := os.environ.get("NUMBA_CPU_NAME"):
        target = Target(triple, cpu, os.environ.get("NUMBA_CPU_FEATURES", ""))
    else:
        target = _host(triple)
    for name in os.environ.get("GPULLM_CPU_DISABLE", "").lower().replace(",", " ").split():
        if name not in _SWITCHES:
            raise ValueError(f"GPULLM_CPU_DISABLE may list {', '.join(_SWITCHES)}, not {name!r}")
        target = target.without(_SWITCHES[name])
    if target.has("sve"):
        target = target._replace(sve_bits=8 * (max(0, _libc().prctl(_PR_SVE_GET_VL, 0, 0, 0, 0)) & _SVE_LENGTH_MASK))
    # The permission is for the whole process. Without it, the first tile instruction would end that.
    if target.uses_amx and _libc().syscall(
        *map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    ):
        logger.warning("the system refuses AMX (%s), so matmuls use AVX-512", os.strerror(ctypes.get_errno()))
        target = target.without("amx-int8")
    return target


def _host(triple: str) -> Target:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them
        features = {}
    if triple.startswith("aarch64") and "linux" in triple:  # where LLVM lists only some
        features |= {name: _libc().getauxval(kind) >> bit & 1 for name, (kind, bit) in _ARM_CAPABILITIES.items()}
    listed = ",".join("-+"[bool(is_there)] + name for name, is_there in sorted(features.items()))
    return Target(triple, llvm.get_host_cpu_name(), listed)


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
