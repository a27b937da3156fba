"""The merging of a block's routines into one, so that neighbouring threads can decode different slices.

The slices of a format take nearly the same steps, on other cells and with other shifts. So one routine serves them all
if its immediates depend on the slice. Where the steps themselves differ, it takes both ways and selects.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

_DIRECTIONS = {"shift_left": -1, "shift_right": 1}
_VARYING = ("cell", "word", "negate", "signed_byte", "unsigned_byte")


class RolledStep(NamedTuple):
    """A step that serves all slices. Its operation is one of the algebra's, or one of these.

    shift   to the right by its immediate, or to the left if that is negative
    select  the first operand in the slices whose immediate is 1, and the second in the others
    """

    operation: str
    operands: tuple[int, ...]
    immediates: tuple[Any, ...]  # for each slice


def roll(routines: Sequence[Any], cell_kind: Callable[[int], Hashable]) -> tuple[list[RolledStep], list[int]]:
    """Return the steps and the results of one routine for all slices.

    Cells share a step only if they are of one kind.
    """
    indexes: dict[RolledStep, int] = {}

    def add(operation: str, operands: Sequence[int], immediates: Mapping[int, Any]) -> int:
        any_one = next(iter(immediates.values()))  # for the slices that never use this step
        step = RolledStep(operation, tuple(operands), tuple(immediates.get(at, any_one) for at in range(len(routines))))
        return indexes.setdefault(step, len(indexes))

    def kind(step: Any) -> Hashable:
        operation, _, immediate = step
        return operation, cell_kind(immediate) if operation == "cell" else None if operation in _VARYING else immediate

    def merge(places: Mapping[int, int]) -> int:
        """The step that gives, in each of some slices, what the step in this place of its own routine does."""
        steps = {at: routines[at][0][place] for at, place in places.items()}
        if shifts := {at: step for at, step in steps.items() if step[0] in _DIRECTIONS}:
            shifted = merge({**places, **{at: step[1][0] for at, step in shifts.items()}})
            distances = {at: _DIRECTIONS[step[0]] * step[2] for at, step in shifts.items()}
            return add("shift", [shifted], dict.fromkeys(places, 0) | distances)
        first = next(iter(steps.values()))
        is_alike = {at: int(kind(step) == kind(first)) for at, step in steps.items()}
        if not all(is_alike.values()):
            ways = [merge({at: places[at] for at in places if is_alike[at] == side}) for side in (1, 0)]
            return add("select", ways, is_alike)
        operands = [merge({at: step[1][side] for at, step in steps.items()}) for side in range(len(first[1]))]
        return add(first[0], operands, {at: step[2] for at, step in steps.items()})

    results = [merge(dict(enumerate(places))) for places in zip(*(results for _, results in routines), strict=True)]
    return list(indexes), results
