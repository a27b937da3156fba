"""Launches: kernels with their grids and arguments, as plain data, and the grids that many launchers share.

A GPU, the simulator and the offline compiler all take these. In every launcher, `length` is one int32 on the device:
how many leading entries are in use.
"""

import functools
import hashlib
import importlib
import importlib.util
import math
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kernels_cuda import printing
from kernels_cuda.layout import Recipe

Argument = torch.Tensor | int | float | tuple[int, ...]
"""A tuple is passed by value, as an `Axes`."""

Defines = tuple[tuple[str, str | int], ...]

C_TYPES = {
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.int32: "int",
    torch.uint8: "unsigned char",
}

_CELLS_IN_AXES = 9
_SOURCES = Path(__file__).with_name("source")
_THREADS = 256
_OLDEST_CHIP_WITH_DEPENDENT_LAUNCH = 90


class LaunchError(Exception):
    """A launch that would fail on a GPU, or that a GPU would run with garbage. It is a fault in gpullm."""


class Parameter(NamedTuple):
    """One parameter of a CUDA C kernel, as its signature declares it."""

    name: str
    type: str  # of the value, or of what is pointed at
    is_pointer: bool
    is_written: bool


class Scope(NamedTuple):
    """A namespace with macros and a format of its own. `#include_in_scopes "FILE"` puts a copy of a file into each."""

    name: str
    defines: Defines
    recipe: Recipe | None


class RawKernel(NamedTuple):
    """A CUDA C kernel: the function of this name in `source/NAME.cu`, with its macros and formats."""

    name: str
    defines: Defines = ()
    recipe: Recipe | None = None  # what "format.cuh" decodes
    other_recipes: tuple[Recipe, ...] = ()  # "formats.cuh" has a type for each of these, and for that one
    shared_bytes: int = 0  # of dynamic shared memory, which may exceed the 48 KiB that a kernel can declare
    scopes: tuple[Scope, ...] = ()

    @property
    def source(self) -> str:
        """The whole source, with nothing left to include."""
        return _source(self)

    @property
    def parameters(self) -> list[Parameter]:
        return _parameters(self)

    def is_dependent(self, chip: int) -> bool:
        """Return whether it may start on this chip while the kernel before it runs, since it waits for that itself."""
        return chip >= _OLDEST_CHIP_WITH_DEPENDENT_LAUNCH and "await_earlier_kernels();" in self.source


class RawLaunch(NamedTuple):
    """A CUDA C kernel with its grid and arguments."""

    kernel: RawKernel
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[Argument, ...]

    def check(self) -> None:
        """Compare each argument with the kernel's signature, since the driver checks none."""
        check_geometry(self.kernel.name, self.grid, self.threads)
        if len(self.arguments) != len(self.kernel.parameters):
            raise LaunchError(
                f"{self.kernel.name} takes {len(self.kernel.parameters)} arguments, not {len(self.arguments)}"
            )
        for parameter, argument in zip(self.kernel.parameters, self.arguments, strict=True):
            if isinstance(argument, torch.Tensor):
                fits = (
                    parameter.is_pointer and C_TYPES.get(argument.dtype) == parameter.type and argument.is_contiguous()
                )
            elif isinstance(argument, tuple):
                fits = not parameter.is_pointer and parameter.type == "Axes" and len(argument) == _CELLS_IN_AXES
            else:
                fits = not parameter.is_pointer and type(argument).__name__ == parameter.type
                fits &= isinstance(argument, float) or -(2**31) <= argument < 2**31
            if not fits:
                given = f"a tensor of {argument.dtype}" if isinstance(argument, torch.Tensor) else repr(argument)
                wanted = parameter.type + "*" * parameter.is_pointer
                raise LaunchError(f"{self.kernel.name} takes {wanted} {parameter.name}, not {given}")

    def values(self) -> tuple[np.generic | np.ndarray, ...]:
        """Return the arguments at the widths that the kernel takes."""
        return tuple(map(_value, self.arguments))


class TritonKernel(NamedTuple):
    """A Triton kernel: the function of this name in `tiled/NAME.py`. It takes its recipe's `decode`, or None."""

    name: str
    constants: tuple[tuple[str, int], ...]
    warps: int
    stages: int
    recipe: Recipe | None = None
    registers: int | None = None  # a thread may use; without it the assembler chooses, and may spill for occupancy
    reads_tiles: bool = True  # or blocks that lie as in a file
    other_recipes: tuple[tuple[str, Recipe | None], ...] = ()  # for further decoders, by their parameters' names

    def is_dependent(self, chip: int) -> bool:
        """Return what `RawKernel.is_dependent` does. The call must be in the kernel's own file."""
        source = (_SOURCES.with_name("tiled") / f"{self.name}.py").read_text("utf-8")
        return chip >= _OLDEST_CHIP_WITH_DEPENDENT_LAUNCH and "await_earlier_kernels()" in source

    def load(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        """Return the function and its keyword arguments.

        Triton reads source from files, so a decoder is written to one.
        """
        options: dict[str, Any] = {**dict(self.constants), "num_warps": self.warps, "num_stages": self.stages}
        if self.registers:
            options["maxnreg"] = self.registers
        for parameter, recipe in (("decode", self.recipe), *self.other_recipes):
            options[parameter] = recipe and _decoder(recipe, self.reads_tiles, folder)
        return getattr(importlib.import_module(f"kernels_cuda.tiled.{self.name}"), self.name), options


class TritonLaunch(NamedTuple):
    """A Triton kernel with its grid and arguments."""

    kernel: TritonKernel
    grid: tuple[int, ...]
    arguments: tuple[Argument, ...]

    def check(self) -> None:
        check_geometry(self.kernel.name, self.grid, 32 * self.kernel.warps)


class Gemm(NamedTuple):
    """The operands of cuBLAS's `output = x @ weights.T`, which takes float16, and adds and writes float32."""

    output: torch.Tensor
    weights: torch.Tensor
    x: torch.Tensor  # whose rows may be longer than the weights'
    workspace: torch.Tensor


class CublasLaunch(NamedTuple):
    """A matmul by cuBLAS, between the kernel that expands its weights and the one that scales its sums."""

    expansion: TritonLaunch
    gemm: Gemm
    scaling: RawLaunch

    @property
    def kernel(self) -> TritonKernel:
        """What sets the code of this launch apart from another's."""
        return self.expansion.kernel._replace(name="cublas")

    @property
    def grid(self) -> tuple[int, ...]:
        return self.expansion.grid + self.scaling.grid

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.expansion.arguments + self.gemm + self.scaling.arguments

    def check(self) -> None:
        self.expansion.check()
        self.scaling.check()


Launch = RawLaunch | TritonLaunch | CublasLaunch


def check_geometry(name: str, grid: tuple[int, ...], threads: int) -> None:
    """Raise a `LaunchError` if a grid or a block is beyond a GPU's limits."""
    limits = (2**31 - 1, 65535, 65535)
    if not 1 <= threads <= 1024 or not all(1 <= size <= limit for size, limit in zip(grid, limits, strict=False)):
        raise LaunchError(f"{name}: a grid of {grid} with {threads} threads is beyond a GPU's limits")


def cached_file(folder: Path, name: str, key: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """Return the file for `key`, made first if need be. It appears whole or not at all, even if processes race.

    A loader may end the process on a damaged file, so each has its checksum in its name.
    """

    def named(content: Path) -> Path:
        return folder / f"{stem}_{hashlib.sha256(content.read_bytes()).hexdigest()[:16]}{suffix}"

    stem = f"{name}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    for path in folder.glob(f"{stem}_*{suffix}"):
        if path == named(path):
            return path
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        make(partial)
        return partial.replace(named(partial))
    except OSError as error:
        raise LaunchError(f"cannot write the kernel {name} to {folder}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def _value(argument: Argument) -> np.generic | np.ndarray:
    if isinstance(argument, torch.Tensor):
        return np.uint64(argument.data_ptr())
    if isinstance(argument, tuple):
        return np.array(argument, np.int64)
    with np.errstate(over="ignore"):  # a bound beyond float32 is infinite
        return np.int32(argument) if isinstance(argument, int) else np.float32(argument)


@functools.cache
def _source(kernel: RawKernel) -> str:
    def expand(name: str, recipe: Recipe | None = kernel.recipe) -> str:
        if name == "format.cuh":
            return printing.cuda_header(recipe) if recipe else ""
        if name == "formats.cuh":
            recipes = dict.fromkeys(filter(None, (recipe, *kernel.other_recipes)))
            return "".join(f"#define NAME {each.name}\n{expand('format_type.cuh', each)}" for each in recipes)
        text = (_SOURCES / name).read_text("utf-8")
        text = re.sub(r'^#include "(.+)"$', lambda include: expand(include[1], recipe), text, flags=re.MULTILINE)
        return re.sub(r'^#include_in_scopes "(.+)"$', lambda include: in_scopes(include[1]), text, flags=re.MULTILINE)

    def in_scopes(file: str) -> str:
        return "".join(
            f"namespace {name} {{\n{_macros(defines)}{expand(file, recipe)}}}\n"
            + "".join(f"#undef {macro}\n" for macro, _ in defines)
            for name, defines, recipe in kernel.scopes
        )

    return _macros(kernel.defines) + expand(f"{kernel.name}.cu")


def _macros(defines: Defines) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in defines)


@functools.cache
def _parameters(kernel: RawKernel) -> list[Parameter]:
    signature = re.search(rf'extern "C" __global__ void .*\b{kernel.name}\(([^)]*)\)', kernel.source)
    assert signature, f"{kernel.name}.cu has no kernel of that name"
    parameters = []
    for declaration in signature[1].split(","):
        *words, name = (word for word in re.findall(r"\w+", declaration) if word not in ("const", "__restrict__"))
        kind = str(dict(kernel.defines).get(words[0], " ".join(words)))
        parameters.append(Parameter(name, kind, "*" in declaration, "const " not in declaration))
    return parameters


@functools.cache
def _decoder(recipe: Recipe, reads_tiles: bool, folder: Path) -> Any:
    source = (printing.triton_tile_decoder if reads_tiles else printing.triton_plain_decoder)(recipe)
    path = cached_file(
        folder, f"decode_{recipe.name}", source, ".py", lambda partial: partial.write_text(source, "utf-8")
    )
    specification = importlib.util.spec_from_file_location(path.stem, path)
    assert specification and specification.loader
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module.decode


def across(kernel: RawKernel, rows: int, width: int, *arguments: Argument) -> RawLaunch:
    """Return a launch with one thread for each of `width` things in each row."""
    threads = min(_THREADS, whole_warps(width))
    return RawLaunch(kernel, (rows, -(-width // threads)), threads, arguments)


def whole_warps(threads: int) -> int:
    """Round a number of threads up to whole warps, but to no more than a block may have."""
    return min(1024, -(-threads // 32) * 32)


def repeating(other: torch.Tensor | None, stand_in: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return a second operand and its number of rows.

    Zero rows mean that there is none, and that the pointer is not used.
    """
    return (stand_in, 0) if other is None else (other, math.prod(other.shape[:-1]))


def flat(kernel: RawKernel, count: int, *arguments: Argument) -> RawLaunch:
    """Return a launch with one thread for each of so many things."""
    return RawLaunch(kernel, (-(-count // _THREADS),), _THREADS, arguments)


def element_types(target: torch.Tensor, source: torch.Tensor) -> tuple[tuple[str, str], ...]:
    """Return the `TARGET` and `SOURCE` macros, which are the C types of two tensors."""
    return ("TARGET", C_TYPES[target.dtype]), ("SOURCE", C_TYPES[source.dtype])
