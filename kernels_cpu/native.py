"""The primitives below the vectors: typed pointers, a task's share of the work, and a way to add instructions."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from kernels_cpu.target import current_target

Pointer: TypeAlias = Any
"""As in C: `pointer + count` and `pointer[index]` work in elements, and nothing is checked."""

inline = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Compiles a kernel, or a part of one."""


class PointerType(types.CPointer):
    """The numba type of a `Pointer`, which tells float16 from bfloat16."""

    def __init__(self, element: str) -> None:
        self.element = element  # a NumPy type's name, where uint16 stands for bfloat16
        super().__init__(types.uint16 if element == "float16" else getattr(types, element))
        self.name = f"{element}_pointer"

    @property
    def key(self) -> str:
        return self.element


register_model(PointerType)(models.PointerModel)


@type_callable(operator.add)
def _type_pointer_sum(context: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, PointerType) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _pointer_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [context.cast(builder, arguments[1], signature.args[1], types.int64)])


def instruction(result: Any, *, needs_context: bool = False, needs_types: bool = False) -> Callable[..., Any]:
    """Make a function that emits LLVM IR callable from kernels.

    It takes the IR builder and its operands, after numba's context and the operands' types if it asks for them.
    Integer operands arrive as int64, and floats as float32. `result` is a type, or a function of the operands' types.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
            extras = [context] * needs_context + [signature.args] * needs_types
            value = emit(*extras, builder, *operands)
            return context.get_dummy_value() if signature.return_type == types.void else value

        def typer(typing_context: Any, *operand_types: Any) -> Any:
            operand_types = tuple(map(_widened, operand_types))
            return_type = result if isinstance(result, types.Type) else result(*operand_types)
            return return_type(*operand_types), generate

        # numba counts an intrinsic's operands by its signature.
        parameters = list(inspect.signature(emit).parameters.values())[needs_context + needs_types :]
        typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return intrinsic(typer)

    return decorate


def _widened(operand_type: Any) -> Any:
    if isinstance(operand_type, types.Integer):
        return types.int64
    return types.float32 if isinstance(operand_type, types.Float) else operand_type


def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call an LLVM intrinsic, or a function of the C library."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _cast_to(element: str) -> Any:
    @instruction(PointerType(element), needs_context=True)
    def cast(context: Any, builder: Any, pointer: Any) -> Any:
        return builder.bitcast(pointer, context.get_value_type(PointerType(element)))

    return cast


as_floats, as_words, as_longs = map(_cast_to, ("float32", "int32", "int64"))


@instruction(types.void)
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, target, source, count, 1)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit a hint to bring a cache line close. The address need not be valid."""
    locality = 4 - current_target().reading.cache_level
    read, keep, data = (ir.Constant(ir.IntType(32), flag) for flag in (0, locality, 1))
    address = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)


prefetch = instruction(types.void)(emit_prefetch)


def local_array(count: int) -> Any:
    """Return `make(value)`, which gives a pointer to `count` copies.

    Once the loops over it are unrolled, it lives in registers.
    """

    @instruction(types.CPointer)
    def make(builder: Any, value: Any) -> Any:
        array = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, [value] * count))
        return builder.bitcast(array, value.type.as_pointer())

    return make


class Task(NamedTuple):
    """Every kernel's first argument. A call is cut into `parts` tasks, which any threads run in any order."""

    number: int
    parts: int
    scratch: Pointer  # this thread's own


@inline
def share(task: Task, total: int) -> range:
    """Return this task's run of `range(total)`."""
    return range(total * task.number // task.parts, total * (task.number + 1) // task.parts)
