"""Analyses of SASS, the machine code of NVIDIA GPUs, as `nvdisasm` prints it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_LINE = re.compile(r"^([.$\w]+):|/\*[0-9a-f]+\*/ +(.*?) *;", re.MULTILINE)
_PREDICATE_BEFORE_RESULT = ("ATOM", "ATOMG", "LOP3", "SHFL")
_REGISTER_IS_NO_RESULT = ("BAR", "BRX", "CALL", "NANOSLEEP", "RET", "WARPSYNC")
_GLOBAL_ACCESSES = ("ATOM", "ATOMG", "LD", "LDG", "LDGSTS", "RED", "REDG", "ST", "STG")  # a prefetch is a CCTL
_MAX_GROUPS = 8  # a wait cannot leave more than seven running, so older ones need not be told apart


class Instruction(NamedTuple):
    """One SASS instruction."""

    opcode: str  # with its modifiers
    operands: list[str]
    is_predicated: bool
    target: int | None  # the index of the instruction that it branches to or calls

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)}"

    @property
    def mnemonic(self) -> str:
        """The opcode without its modifiers."""
        return self.opcode.partition(".")[0]

    @property
    def written(self) -> set[int]:
        """The general registers that receive its result."""
        operands = self.operands
        if self.mnemonic in _PREDICATE_BEFORE_RESULT and operands[0].startswith("P"):
            operands = operands[1:]
        if self.mnemonic in _REGISTER_IS_NO_RESULT or not operands:
            return set()
        if re.search(r"\.128|^LDSM.*\.4$|^[HI]MMA", self.opcode):
            return _registers(operands[0], 4)
        is_pair = re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$|^D(ADD|MUL|FMA)|^[FI]2F\.F64|^F2I\.[SU]64", self.opcode)
        return _registers(operands[0], 2 if is_pair else 1)


class _Group(NamedTuple):
    """The registers of some `wgmma` instructions that are waited for together."""

    operands: frozenset[int] = frozenset()
    accumulators: frozenset[int] = frozenset()

    def __or__(self, other: "_Group") -> "_Group":
        return _Group(self.operands | other.operands, self.accumulators | other.accumulators)


@lru_cache(maxsize=1)  # each analysis of a kernel starts with it
def parse(sass: str) -> list[Instruction]:
    """Return the instructions of a listing, with branch targets resolved to indexes."""
    labels: dict[str, int] = {}
    lines: list[str] = []
    for label, line in _LINE.findall(sass):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)
    instructions = []
    for line in lines:
        is_predicated = line.startswith("@")
        opcode, *operands = re.split(r",? +", line)[is_predicated:]
        target = re.search(r"`\((.+)\)", line) if opcode.startswith(("BRA", "CALL")) else None
        instructions.append(Instruction(opcode, operands, is_predicated, labels.get(target[1]) if target else None))
    return instructions


def hot_loop(sass: str) -> list[str]:
    """Return the instructions of the shortest loop that uses the tensor cores, if there is one."""
    code = parse(sass)
    loops = (code[one.target : at] for at, one in enumerate(code) if one.mnemonic == "BRA" and one.target is not None)
    shortest = min((loop for loop in loops if any("MMA" in one.mnemonic for one in loop)), key=len, default=[])
    return list(map(str, shortest))


def wgmma_hazards(sass: str) -> list[str]:
    """Return the instructions that use a register of a `wgmma` that may still be running, on any path.

    Until a wait retires it, a `wgmma` may read its register operand and write its accumulators at any time. PTX leaves
    the result undefined if other code writes the first or touches the second, and the assembler does not object.
    """
    code = parse(sass)
    found: set[int] = set()
    # A state is an instruction and the groups in flight before it, of which the last is still open.
    pending: list[tuple[int, tuple[_Group, ...]]] = [(0, (_Group(),))] if "GMMA" in sass else []
    seen = set(pending)
    while pending:
        at, groups = pending.pop()
        if any(_conflicts(code[at], group) for group in groups):
            found.add(at)
        after = _in_flight_after(code[at], groups)
        states = {(successor, after) for successor in _successors(code, at)} - seen
        seen |= states
        pending += states
    return [str(code[at]) for at in sorted(found)]


def before_the_wait(sass: str) -> list[str]:
    """Return the global accesses and exits that some path reaches before `griddepcontrol.wait`, which is `ACQBULK`.

    In a dependent launch, such an access races with the kernel before. If all threads left so, the wait of the kernel
    after would no longer cover that one. Compilers may move a load above the wait if they take its data to be constant.
    """
    code = parse(sass)
    pending = [0] if code else []
    seen = set(pending)
    while pending:
        if code[at := pending.pop()].mnemonic != "ACQBULK" or code[at].is_predicated:
            successors = set(_successors(code, at)) - seen
            seen |= successors
            pending += successors
    return [str(code[at]) for at in sorted(seen) if code[at].mnemonic in (*_GLOBAL_ACCESSES, "EXIT")]


def _conflicts(instruction: Instruction, group: _Group) -> bool:
    if not group.accumulators:
        return False
    if own := _group_of(instruction):  # it may chain through the accumulators, and share an operand
        return bool(own.operands & group.accumulators or own.accumulators & group.operands)
    named = {int(number) for number in re.findall(r"\bR(\d+)", str(instruction))}
    return bool(instruction.written & group.operands or (instruction.written | named) & group.accumulators)


def _group_of(instruction: Instruction) -> _Group | None:
    """Return the registers of an instruction, if it is a `wgmma`."""
    if not (shape := re.match(r"[HIQ]GMMA\.64x(\d+)x\d+(\.F16)?", instruction.opcode)):
        return None
    accumulators = _registers(instruction.operands[0], int(shape[1]) // (4 if shape[2] else 2))
    return _Group(frozenset(_registers(instruction.operands[1], 4)), frozenset(accumulators))


def _in_flight_after(instruction: Instruction, groups: tuple[_Group, ...]) -> tuple[_Group, ...]:
    if instruction.opcode == "WARPGROUP.DEPBAR.LE" and not instruction.is_predicated:
        return groups[-1 - int(instruction.operands[1], 16) :]
    if not (added := _group_of(instruction)):
        return groups
    groups = (*groups[:-1], groups[-1] | added)
    if "gsb0" in instruction.operands:  # which commits the group
        groups = (*groups, _Group())
    return groups if len(groups) <= _MAX_GROUPS + 1 else (groups[0] | groups[1], *groups[2:])


def _successors(code: list[Instruction], at: int) -> Iterator[int]:
    instruction = code[at]
    if instruction.target is not None:
        yield instruction.target
    is_conditional = instruction.is_predicated or (instruction.mnemonic == "BRA" and len(instruction.operands) > 1)
    if (is_conditional or instruction.mnemonic not in ("BRA", "EXIT", "RET")) and at + 1 < len(code):
        yield at + 1


def _registers(operand: str, count: int) -> set[int]:
    """Return so many general registers from the one that an operand names, or none if it is another kind of operand."""
    first = re.match(r"R(\d+)", operand)
    return {int(first[1]) + offset for offset in range(count)} if first else set()
