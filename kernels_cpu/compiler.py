"""The compiler from a numba function to a self-contained LLVM module with the C signature that all kernels share."""

import importlib
from typing import Any

import numba
from llvmlite import binding as llvm
from numba import types

from kernels_cpu.library import ENTRY, Kernel
from kernels_cpu.native import PointerType, Task, instruction
from kernels_cpu.pipeline import EntryPipeline, compiling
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
    with compiling():
        compiled = numba.cfunc(signature, error_model="numpy", pipeline_class=EntryPipeline)(entry)
    module = llvm.parse_assembly(compiled.inspect_llvm())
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
