"""Runs a kernel's PTX in the interpreter that `machine/` implements."""

import ctypes
import itertools
import weakref
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.standin.errors import CudaError, Status
from bench.standin.ptx import Code, Entry, abridged, unknown_instruction


class KernelLaunch(NamedTuple):
    """A kernel with its launch dimensions and packed parameters."""

    entry: Entry
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int
    parameters: bytes
    is_dependent: bool  # whether it may start while the kernel before it runs


class _Launch(ctypes.Structure):
    """A launch as the native interpreter reads it."""

    _fields_ = (
        *((name, ctypes.c_uint32 * 3) for name in ("grid", "block")),
        *((name, ctypes.c_uint32) for name in ("shared_bytes", "local_bytes", "seed")),
        ("is_dependent", ctypes.c_bool),
        ("parameters", ctypes.c_char_p),
        *((name, ctypes.c_uint64) for name in ("parameter_bytes", "allocations", "allocation_count")),
    )


class _Report(ctypes.Structure):
    """The outcome of a launch as the native interpreter writes it."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("status", "instruction", "block", "warp")),
        ("message", ctypes.c_char * 240),
    )


class Interpreter:
    """Runs launches one at a time. Each gets the next seed for its order of blocks and warps, so a run repeats."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.find_definition.restype = self._library.load_kernel.restype = ctypes.c_void_p
        self._find_definition = cache(self._library.find_definition)
        self._loaded: weakref.WeakKeyDictionary[Entry, ctypes.c_void_p] = weakref.WeakKeyDictionary()
        self._seeds = itertools.count(1)

    def run(self, launch: KernelLaunch, allocations: np.ndarray) -> None:
        """Run a launch that may touch these allocations, and raise `CudaError` on a fault.

        Each row has an allocation's start and stop, and they are in order.
        """
        entry, grid, block, dynamic_bytes, parameters, is_dependent = launch
        kernel = self._load(entry)
        extents = allocations
        if own := [np.lib.array_utils.byte_bounds(variable) for variable in entry.module.globals.values()]:
            extents = np.concatenate([allocations, np.array(own, np.uint64)])
            extents = extents[extents[:, 0].argsort()]
        sizes = entry.shared_bytes + dynamic_bytes, entry.local_bytes
        memory = parameters, len(parameters), extents.ctypes.data, len(extents)
        request, report = _Launch(grid, block, *sizes, next(self._seeds), is_dependent, *memory), _Report()
        self._library.run_kernel(kernel, ctypes.byref(request), ctypes.byref(report))
        if report.status:
            index = tuple(map(int, np.unravel_index(report.block, grid, order="F")))
            text = abridged(Code(entry).instructions[report.instruction].text)
            place = f"in warp {report.warp} of block {index}, at `{text}`"
            raise CudaError(Status(report.status), f"{entry.name}: {report.message.decode()}, {place}")

    def _load(self, entry: Entry) -> ctypes.c_void_p:
        if entry not in self._loaded:
            words = np.array(self._encode(entry), np.int64)
            kernel = ctypes.c_void_p(self._library.load_kernel(words.ctypes))
            weakref.finalize(entry, self._library.free_kernel, kernel).atexit = False
            self._loaded[entry] = kernel
        return self._loaded[entry]

    def _encode(self, entry: Entry) -> list[int]:
        """Return the words that `load_kernel` reads. An unknown instruction is an error even if it would never run."""
        code = Code(entry)
        words = [code.rows, len(code.constants)]
        for value, register in code.constants.items():
            words += register.row, value
        words.append(len(code.instructions))
        for at, (text, spelling, operands, has_result, guard, is_negated, _) in enumerate(code.instructions):
            if not (definition := self._find_definition(spelling.encode(), len(operands))):
                raise unknown_instruction(entry.name, text)
            words += definition, guard.row if guard else -1, is_negated, code.targets.get(at, -1)
            words += has_result, spelling.startswith("mov."), spelling.startswith("wgmma."), len(operands)
            for operand in operands:
                words.append(len(operand))
                for register in operand:
                    words += register
        return words
