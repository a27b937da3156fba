"""The compiler from a numba function to a self-contained LLVM module with the C signature that all kernels share."""

import importlib
import itertools
import re
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import types

from kernels_cpu.library import ENTRY, Kernel
from kernels_cpu.native import PointerType, Task, call
from kernels_cpu.pipeline import compiling, optimized
from kernels_cpu.target import current_target

_FLOAT_MATMULS = "matrix_float.mat_", "probes.float_products"
_TASK = types.NamedTuple((types.int64, types.int64, PointerType("uint8")), Task)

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
    scalars = {"int": types.int64, "float": types.float32}
    argument_types = _TASK, *(scalars.get(name) or PointerType(name) for name in kernel.argument_types)
    with compiling():
        _, _, folded_types, _ = function.get_call_template(argument_types, {})  # any `*arguments` are one tuple
        compiled = function.overloads[tuple(folded_types)]
        text = optimized(_entry(compiled), compiled)
    module = llvm.parse_assembly(_with_sve_width(text, kernel))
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


def _entry(compiled: Any) -> ir.Module:
    """Return the function that unpacks a kernel's arguments and calls it.

    Arguments travel as 64-bit cells: an integer, a float64 or an address.
    """
    context, cell, nothing = compiled.target_context, ir.IntType(64), ir.VoidType()
    module = context.create_module(ENTRY)
    parameters = cell.as_pointer(), *map(context.get_value_type, _TASK)
    entry = ir.Function(module, ir.FunctionType(nothing, parameters), ENTRY)
    builder, (cells, *task) = ir.IRBuilder(entry.append_basic_block()), entry.args
    addresses = (builder.gep(cells, [cell(index)]) for index in itertools.count())

    def unpack(wanted: Any) -> Any:
        if isinstance(wanted, types.BaseTuple):
            return context.make_tuple(builder, wanted, list(map(unpack, wanted)))
        stored = types.float64 if wanted == types.float32 else wanted
        address = builder.bitcast(next(addresses), context.get_value_type(stored).as_pointer())
        return context.cast(builder, builder.load(address), stored, wanted)

    values = [context.make_tuple(builder, _TASK, task), *map(unpack, compiled.signature.args[1:])]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    with builder.if_then(status.is_error, likely=False):
        call(builder, "raise_exception", nothing)  # which nothing defines
    builder.ret_void()
    return module


def _keep_only_entry(module: llvm.ModuleRef) -> None:
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name != ENTRY and not item.name.startswith("llvm."):
            item.linkage = "internal"
    builder = llvm.create_pass_builder(current_target().machine(), llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(module, builder)
