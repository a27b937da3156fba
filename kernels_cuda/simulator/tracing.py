"""A cache of Triton's front end, which takes most of its interpreter's time.

For each operation, Triton checks and promotes types, broadcasts, and calls its builder a few times. Which calls it
makes depends only on the operands' types and on constants, so they are traced once and from then on replayed.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

_MAX_TRACES = 4096  # of one builtin. A loop's counter is a constant to Triton, so each of its values has a trace.


class _Call(NamedTuple):
    """One call of the builder."""

    method: str
    arguments: list[Any]
    operands: list[tuple[int, int]]  # for each argument that varies, its position and the index of its value


class _Trace:
    """Stands in for the builder while one builtin runs, and can then repeat its calls with other operands.

    Values are numbered: first the builtin's operands, and then the results of the calls.
    """

    def __init__(self, operands: list[TensorHandle]) -> None:
        self._values, self._calls = list(operands), list[_Call]()
        self._results: list[tuple[int | None, dict[str, Any]]] = []  # each with its tensor's attributes
        self._is_tuple, self._is_whole = False, True

    def __getattr__(self, name: str) -> Any:
        if not callable(member := getattr(interpreter_builder, name)) or name.startswith("get_"):
            return member  # an option, or the maker of a type or a constant

        def call(*arguments: Any) -> Any:
            result = member(*arguments)
            self._is_whole &= name != "create_print"  # whose operands are in a list
            operands = [(at, index) for at, one in enumerate(arguments) if (index := self._index(one)) is not None]
            if operands or name != "create_splat":  # a tile of one constant need not be made again
                kept = [None if at in dict(operands) else argument for at, argument in enumerate(arguments)]
                self._calls.append(_Call(name, kept, operands))
                self._values += result if type(result) is tuple else [result]
            return result

        return call

    def finish(self, result: Any) -> bool:
        """Note what the builtin returned, and return whether the trace can be replayed."""
        self._is_tuple = type(result) is tuple
        tensors = result if self._is_tuple else [result]
        if not self._is_whole or any(type(tensor) is not tl.tensor for tensor in tensors):
            return False
        for tensor in tensors:
            index = self._index(tensor.handle)  # which a constant lacks
            self._results.append((index, vars(tensor) | ({} if index is None else {"handle": None})))
        self._values.clear()
        return True

    def replay(self, values: list[Any]) -> Any:
        """Return the builtin's result for these operands."""
        for method, arguments, operands in self._calls:
            given = arguments.copy()
            for at, index in operands:
                given[at] = values[index]
            result = getattr(interpreter_builder, method)(*given)
            values += result if type(result) is tuple else [result]
        tensors = []
        for result_at, attributes in self._results:
            tensors.append(tensor := object.__new__(tl.tensor))
            tensor.__dict__ = attributes.copy() if result_at is None else attributes | {"handle": values[result_at]}
        return tuple(tensors) if self._is_tuple else tensors[0]

    def _index(self, argument: object) -> int | None:
        is_handle = type(argument) is TensorHandle
        return next((at for at, value in enumerate(self._values) if is_handle and value is argument), None)


@cache
def traced(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of `triton.language` as the interpreter is to call it."""
    traces: dict[Hashable, _Trace] = {}

    def call(*arguments: Any, _semantic: Any = None, **keywords: Any) -> Any:
        if _semantic:  # one builtin calls another
            return builtin(*arguments, **keywords, _semantic=_semantic)
        operands: list[TensorHandle] = []
        key = _signature((*arguments, *keywords.items()), operands)
        if trace := traces.get(key):
            return trace.replay(operands)
        # In `x * x`, a trace could not tell which operand is which.
        if len(traces) == _MAX_TRACES or len(set(map(id, operands))) < len(operands):
            return builtin(*arguments, **keywords, _semantic=interpreter_semantic)
        result = builtin(*arguments, **keywords, _semantic=TritonSemantic(trace := _Trace(operands)))
        if trace.finish(result):
            traces[key] = trace
        return result

    return call


def _signature(arguments: Any, operands: list[TensorHandle]) -> Hashable:
    """Return all that the front end can know of some arguments, and add their tensors' values to `operands`."""
    parts: list[object] = []
    for argument in arguments:
        kind = type(argument)
        if kind is tl.tensor:
            operands.append(argument.handle)
            parts.append(argument.type.name)
        elif kind is tuple or kind is list or kind is tl.tuple:
            parts.append(_signature(argument, operands))
        elif kind is tl.constexpr:
            parts.append((kind, _signature([argument.value], operands)))
        else:
            parts.append((kind, repr(argument)))
    return tuple(parts)
