"""numba's compiler, cut down to what kernels need.

Kernels have no arrays, reference counts or exceptions, and all of their parts are inlined into one function. Nothing
here changes how the rest of the process uses numba.
"""

import gc
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from numba import types
from numba.core import cgutils, codegen, compiler, compiler_machinery, event, ir, lowering, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_signatures: dict[tuple[Any, tuple[Any, ...]], Any] = {}  # of each function, for each list of argument types


class _UnloadedLibrary(codegen.JITCodeLibrary):
    """A code library that is optimized, but never made into machine code.

    numba would generate and load code for each part of a kernel, and again for each caller that inlines it. None of
    that is ever called.
    """

    def _optimize_functions(self, module: Any) -> None:
        """Simplify the functions that have a body. numba would also build a pipeline for each declaration."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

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
        """Do nothing, since `optimized` does this once."""


class _Lower(lowering.Lower):
    """numba's lowering without reference counts."""

    def incref(self, *value: Any) -> None:
        """Do nothing, since no value of a kernel owns memory."""

    decref = incref


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "kernel_lowering"
    lowering_class = _Lower


def _extreme(is_beyond: Any) -> Any:
    """Return `min` or `max` as an instruction, given the comparison by which a later value wins."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        kind, values = (
            signature.return_type,
            zip(cgutils.unpack_tuple(builder, operands[0]), signature.args[0], strict=True),
        )
        compare = context.get_function(is_beyond, types.boolean(kind, kind))
        best, *others = (context.cast(builder, value, own_kind, kind) for value, own_kind in values)
        for other in others:
            best = builder.select(compare(builder, (other, best)), other, best)
        return best

    return intrinsic(lambda typing, *kinds: (typing.unify_types(*kinds)(types.StarArgTuple(kinds)), emit))


_EXTREMES = {"min": _extreme(operator.lt), "max": _extreme(operator.gt)}


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceExtremes(compiler_machinery.FunctionPass):
    """A pass that replaces numba's `min` and `max`, which it would compile and load for each list of types."""

    _name = "kernel_extremes"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                if isinstance(name := assignment.value, ir.Global) and (name.value is min or name.value is max):
                    name.value = _EXTREMES[name.value.__name__]
        return True


_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    _ReplaceExtremes,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    _Lowering,
    typed_passes.NoPythonBackend,
)


class _PartPipeline(compiler.CompilerBase):
    def define_pipelines(self) -> Any:
        self.state.library = _PartLibrary(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        passes = compiler_machinery.PassManager("kernel")
        for one in _PASSES:
            passes.add_pass(one)
        passes.finalize()
        return [passes]


class _PipelineChooser(event.Listener):
    """A listener that gives only our functions `_PartPipeline`, since the rest of the process shares numba's own."""

    def on_start(self, compiling: Any) -> None:
        dispatcher = compiling.data["dispatcher"]
        if dispatcher.py_func.__module__.startswith("kernels_cpu."):
            dispatcher._compiler.pipeline_class = _PartPipeline

    def on_end(self, compiling: Any) -> None:
        """Do nothing, since there is nothing to undo."""


@contextmanager
def compiling() -> Iterator[None]:
    """Return the context in which to compile a kernel. No other thread can use numba's compiler meanwhile."""
    typing = cpu_target.typing_context
    resolve = typing.resolve_function_type

    def resolve_once(function: Any, arguments: Any, keywords: Any) -> Any:
        """Type inference asks for every call's signature again in each of its rounds."""
        if keywords:
            return resolve(function, arguments, keywords)
        # With literal types, a part would be compiled anew for each constant that it is given.
        key = function, tuple(map(types.unliteral, arguments))
        if not _signatures.get(key):
            _signatures[key] = resolve(*key, keywords)
        return _signatures[key]

    with (
        global_compiler_lock,
        event.install_listener("numba:compile", _PipelineChooser()),
        mock.patch.object(typing, "resolve_function_type", resolve_once),
        _without_collections(),
    ):
        yield


def optimized(entry: Any, callee: Any) -> str:
    """Link an IR module with the compiled function that it calls, and return the text of the optimized whole."""
    library = _UnloadedLibrary(callee.target_context.codegen(), entry.name)
    library.add_ir_module(entry)
    library.add_linking_library(callee.library)
    library.finalize()
    return library.get_llvm_str()


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, which would walk numba's growing graphs again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
