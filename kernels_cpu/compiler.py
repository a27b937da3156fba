"""The compiler from a numba function to a self-contained LLVM module with the C signature that all kernels share."""

import importlib
import re
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding as llvm
from numba import types
from numba.core import codegen, compiler, event

from kernels_cpu.library import ENTRY, Kernel
from kernels_cpu.native import PointerType, Task, instruction
from kernels_cpu.target import current_target

_FLOAT_MATMULS = "matrix_float.mat_", "probes.float_products"

# All that a kernel may call. Anything else, such as numba's runtime, is absent when the kernel is loaded from disk.
_C_LIBRARY = {
    "memcpy",
    "memset",
    "sched_yield",
    "cos",
    "sin",
    "sincos",
    "sqrt",
    "cosf",
    "floorf",
    "sinf",
    "expf",
    "logf",
}


class _UnloadedLibrary(codegen.JITCodeLibrary):
    """A code library that is optimized, but never made into machine code.

    numba would generate and load code for each part of a kernel, and again for each caller that inlines it. None of
    that is ever called.
    """

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """numba asks for it only to store a function's environment in the loaded code."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class _PartLibrary(_UnloadedLibrary):
    """A code library that simplifies its own function, and leaves the rest for the whole kernel.

    numba would optimize a part in full again in each caller that inlines it, for code that is no faster.
    """

    def _optimize_final_module(self) -> None:
        """Do nothing, since the entry's library does this once."""


class _EntryPipeline(compiler.Compiler):
    library_class = _UnloadedLibrary

    def define_pipelines(self) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        return super().define_pipelines()


class _PartPipeline(_EntryPipeline):
    library_class = _PartLibrary


class _PipelineChooser(event.Listener):
    """A listener that gives only our functions `_PartPipeline`, since the rest of the process shares numba's own."""

    def on_start(self, compiling: Any) -> None:
        dispatcher = compiling.data["dispatcher"]
        if dispatcher.py_func.__module__.startswith("kernels_cpu."):
            dispatcher._compiler.pipeline_class = _PartPipeline

    def on_end(self, compiling: Any) -> None:
        """Do nothing, since there is nothing to undo."""


def compile_kernel(kernel: Kernel) -> llvm.ModuleRef:
    """Return a kernel's optimized LLVM module. Raises `RuntimeError` if it calls more than the C library."""
    module_name, name = kernel.function.split(".")
    function = getattr(importlib.import_module(f"kernels_cpu.{module_name}"), name)
    if kernel.constants:
        function = function(*kernel.constants)
    unpack = _unpacker(kernel.argument_types)

    def entry(arguments: Any, index: int, count: int, scratch: Any) -> None:
        function(Task(index, count, scratch), *unpack(arguments))

    signature = types.void(PointerType("int64"), types.int64, types.int64, PointerType("uint8"))
    with event.install_listener("numba:compile", _PipelineChooser()):
        compiled = numba.cfunc(signature, error_model="numpy", pipeline_class=_EntryPipeline)(entry)
    module = llvm.parse_assembly(_with_sve_width(compiled.inspect_llvm(), kernel))
    module.get_function(compiled.native_name).name = ENTRY
    _keep_only_entry(module)
    calls = {item.name for item in module.functions if item.is_declaration and not item.name.startswith("llvm.")}
    if strangers := calls - _C_LIBRARY:
        raise RuntimeError(f"{kernel.function} may raise or allocate, since it calls {', '.join(sorted(strangers))}")
    return module


def _with_sve_width(text: str, kernel: Kernel) -> str:
    """Tell a matmul how wide SVE is, so that LLVM uses that for all of its vectors.

    Other kernels keep to NEON, since they shuffle more than SVE can do quickly.
    """
    target = current_target()
    gains_in_floats = target.sve_bits == 512 and kernel.function.startswith(_FLOAT_MATMULS)  # at 256, NEON is quicker
    if not target.uses_sve or not ("<vscale" in text or gains_in_floats):
        return text
    width = f" vscale_range({target.sve_bits // 128}, {target.sve_bits // 128}) {{"
    return re.sub(r"(?m)^(define .*) \{$", rf"\1{width}", text)


def _unpacker(argument_types: tuple[str, ...]) -> Any:
    """Return the instruction that unpacks a kernel's arguments.

    Arguments travel as 64-bit cells: an integer, a float64 or an address.
    """
    scalars = {"int": types.int64, "float": types.float32}
    unpacked = types.Tuple([scalars.get(name) or PointerType(name) for name in argument_types])

    @instruction(unpacked, needs_context=True)
    def unpack(context: Any, builder: Any, arguments: Any) -> Any:
        values = []
        for index, member in enumerate(unpacked):
            cell = builder.gep(arguments, [context.get_constant(types.int64, index)])
            stored = types.float64 if member == types.float32 else member
            value = builder.load(builder.bitcast(cell, context.get_value_type(stored).as_pointer()))
            values.append(context.cast(builder, value, stored, member))
        return context.make_tuple(builder, unpacked, values)

    return unpack


def _keep_only_entry(module: llvm.ModuleRef) -> None:
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name != ENTRY and not item.name.startswith("llvm."):
            item.linkage = "internal"
    builder = llvm.create_pass_builder(current_target().machine(), llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(module, builder)
