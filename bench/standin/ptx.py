"""Parses PTX into the form that the interpreter runs, in which every operand is a row of a register file."""

import math
import re
import struct
from collections import ChainMap
from functools import cache
from typing import NamedTuple

import numpy as np

from bench.standin.errors import CudaError, Status

SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid"),
)

_NOISE = re.compile(r"//.*|^\s*\.(?:loc|file|pragma)\b.*", re.MULTILINE)
_VARIABLE = re.compile(
    r"\.(?P<space>shared|global|const|local|param)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?\.[a-z]+(?P<bits>\d+)\s+"
    r"(?:\.ptr(?:\s+\.\w+)*(?:\s+\d+)?\s+)?(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*(?P<values>[^;]*))?"
)
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<text>[^;]*);)")
_INSTRUCTION = re.compile(
    r"(?:@(?P<negated>!?)(?P<guard>[%\w$]+)\s+)?(?P<opcode>[\w.:]+)\s*(?P<operands>.*)", re.DOTALL
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
# Hints for caches, and the scope and order of an access, mean nothing where memory is never cached or reordered.
_HINTS = re.compile(
    r"\.(nc|ca|cg|cs|cv|lu|wb|wt|weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|L[12]::\w+)\b"
)
_TAKE_HINTS = ("ld.", "st.", "atom.", "red.", "fence.")
_WITHOUT_RESULT = ("bar.", "barrier.", "cp.", "wgmma.wait")
_WIDEST_ACCESS = 16


class Register(NamedTuple):
    """A register's row in the register file, and its width."""

    row: int
    bits: int  # 1 for a predicate. A 64-bit register also has the next row.


class Instruction(NamedTuple):
    """One parsed PTX instruction."""

    text: str
    spelling: str  # its opcode with every modifier that means something here
    operands: list[list[Register]]  # each a register, a vector, a pair `d|p`, or an address's base and offset
    has_result: bool
    guard: Register | None
    is_negated: bool
    label: str | None  # that it branches to


class Variable(NamedTuple):
    """A declared variable or kernel parameter."""

    name: str
    space: str
    alignment: int
    item_bytes: int
    size: int  # in bytes; 0 for the shared memory that a launch sizes
    values: str | None


class Module:
    """The kernels and variables of one PTX text."""

    def __init__(self, text: str) -> None:
        self._text = _NOISE.sub("", text.partition(".section")[0])
        self.globals: dict[str, np.ndarray] = {}  # the memory of the variables that kernels have used so far
        self.variables = _variables(self._text)
        self._entries: dict[str, Entry] = {}
        self.target = int(re.findall(r"\.target\s+sm_(\d+)", text)[0])

    def entry(self, name: str) -> "Entry":
        """Return the kernel called `name`, or raise `CudaError`."""
        if name in self._entries:
            return self._entries[name]
        if not (head := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{]*)\{{", self._text)):
            raise CudaError(Status.NOT_FOUND, f"the module has no kernel {name}")
        body = re.split(r"\.entry\b|\.func\b", self._text[head.end() :], maxsplit=1)[0]
        return self._entries.setdefault(name, Entry(self, name, head[1], head[2], body))

    def address_of(self, variable: Variable) -> int:
        """Return a global variable's address, allocating and initializing it on first use."""
        if variable.name not in self.globals:
            padded = np.zeros(variable.size + 256, np.uint8)
            memory = padded[-padded.ctypes.data % 256 :][: variable.size]
            values = variable.values.strip("{} \n").split(",") if variable.values else []
            words = np.array([_immediate(value.strip(), "") for value in values], np.int64)
            memory.view(f"u{variable.item_bytes}")[: len(words)] = words
            self.globals[variable.name] = memory
        return self.globals[variable.name].ctypes.data


class Entry:
    """One kernel of a module. Its body is parsed only when it first runs."""

    def __init__(self, module: Module, name: str, parameters: str, directives: str, body: str) -> None:
        self.module, self.name, self.body = module, name, body
        self.parameters = list(_variables(parameters).values())
        self.offsets, self.parameter_bytes = _lay_out(self.parameters)
        limits = {kind: sizes.split(",") for kind, sizes in re.findall(r"\.(maxntid|reqntid)([\d, ]+)", directives)}
        self.required_threads = math.prod(map(int, limits["reqntid"])) if "reqntid" in limits else None
        self.max_threads = min([1024, *(math.prod(map(int, sizes)) for sizes in limits.values())])

        own = _variables(body)
        used = [one for name, one in (module.variables | own).items() if one.space == "shared" and name in body]
        shared_offsets, self.shared_bytes = _lay_out(sorted(used, key=lambda one: not one.size))
        local_offsets, local_bytes = _lay_out([one for one in own.values() if one.space == "local"])
        self.local_bytes = -(-local_bytes // _WIDEST_ACCESS) * _WIDEST_ACCESS
        self.offsets |= shared_offsets | local_offsets


class Code:
    """The instructions of a kernel, and the register file that they need.

    It has several objects for each instruction, so keeping one would slow every garbage collection.
    """

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.instructions: list[Instruction] = []
        self.targets: dict[int, int] = {}  # from each branch to the instruction that it goes to
        self.constants: dict[int, Register] = {}  # by value
        self.rows = len(SPECIAL_REGISTERS)
        self._names = {name: Register(row, 32) for row, name in enumerate(SPECIAL_REGISTERS)}
        self._shadowed: list[dict[str, Register | None]] = [{}]  # for each open scope, what its names meant outside it
        self._parse(entry.body)

    def _parse(self, body: str) -> None:
        # Inline assembly may declare the same registers and labels many times, each within its own braces.
        labels: ChainMap[str, int] = ChainMap()
        branches = []
        for brace, label, text in _STATEMENT.findall(body):
            if brace == "{":
                labels = labels.new_child()
                self._shadowed.append({})
            elif brace and len(labels.maps) == 1:
                break
            elif brace:
                labels = labels.parents
                self._end_scope()
            elif label:
                labels[label] = len(self.instructions)
            elif text.startswith(".reg"):
                self._declare(text)
            elif text and not text.startswith((".shared", ".local", ".param")):
                self.instructions.append(instruction := self._instruction(text))
                if instruction.label:
                    branches.append((len(self.instructions) - 1, instruction.label, labels))
        self.instructions.append(self._instruction("ret"))
        self.targets = {at: scope[label] for at, label, scope in branches}

    def _declare(self, text: str) -> None:
        kind, names = re.findall(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL)[0]
        bits = 1 if kind == "pred" else math.prod(map(int, re.findall(r"\d+", kind)))
        for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
            for one in [f"{name}{number}" for number in range(int(count))] if count else [name]:
                self._shadowed[-1].setdefault(one, self._names.get(one))
                self._names[one] = self._new_register(bits)

    def _end_scope(self) -> None:
        for name, outer in self._shadowed.pop().items():
            if outer:
                self._names[name] = outer
            else:
                del self._names[name]

    def _instruction(self, text: str) -> Instruction:
        try:
            parts = _INSTRUCTION.fullmatch(text)
            if not parts:
                raise ValueError("it is not an instruction")
            spelling = _spelling(parts["opcode"])
            texts = [operand.strip() for operand in _OPERAND.findall(parts["operands"])]
            label = texts.pop() if spelling in ("bra", "bra.uni") else None
            has_result = bool(texts) and not texts[0].startswith("[") and not spelling.startswith(_WITHOUT_RESULT)
            operands = [self._operand(operand, spelling) for operand in texts]
            guard = self._names[parts["guard"]] if parts["guard"] else None
        except ValueError as error:
            raise unknown_instruction(self._entry.name, text) from error
        return Instruction(text, spelling, operands, has_result, guard, bool(parts["negated"]), label)

    def _operand(self, text: str, spelling: str) -> list[Register]:
        if register := self._names.get(text):
            return [register]
        if text.startswith("["):
            base, _, offset = text.strip("[]").partition("+")
            parts = [base, offset or "0"]
        else:
            parts = re.split("[,|]", text.strip("{}"))
        return [self._register(part.strip(), spelling) for part in parts]

    def _register(self, name: str, spelling: str) -> Register:
        if register := self._names.get(name):
            return register
        if name == "_":
            return self._new_register(64)
        if name in self._entry.offsets:
            value = self._entry.offsets[name]
        elif name in self._entry.module.variables:
            value = self._entry.module.address_of(self._entry.module.variables[name])
        else:
            value = _immediate(name, spelling)
        if value not in self.constants:
            self.constants[value] = self._new_register(64)
        return self.constants[value]

    def _new_register(self, bits: int) -> Register:
        register = Register(self.rows, bits)
        self.rows += -(-bits // 32)
        return register


def unknown_instruction(kernel: str, text: str) -> CudaError:
    """Return the error for an instruction that the interpreter does not implement."""
    return CudaError(Status.ILLEGAL_INSTRUCTION, f"{kernel}: the interpreter does not know `{abridged(text)}`")


def abridged(text: str) -> str:
    """Return an instruction on one line, without the middle of its long vectors."""
    return re.sub(r"\{([^,}]+),(?:[^,}]+,){3,}([^,}]+)\}", r"{\1, ..., \2}", " ".join(text.split()))


@cache
def _spelling(opcode: str) -> str:
    spelling = opcode.replace(".shared::cta", ".shared")
    return _HINTS.sub("", spelling) if spelling.startswith(_TAKE_HINTS) else spelling


def _variables(text: str) -> dict[str, Variable]:
    variables = {}
    for found in _VARIABLE.finditer(text):
        item_bytes, count = int(found["bits"]) // 8, 1 if found["count"] is None else int(found["count"] or 0)
        alignment, name = int(found["alignment"] or item_bytes), found["name"]
        variables[name] = Variable(name, found["space"], alignment, item_bytes, count * item_bytes, found["values"])
    return variables


def _lay_out(variables: list[Variable]) -> tuple[dict[str, int], int]:
    """Return the offset of each variable, and the size of them all."""
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable.name] = -(-end // variable.alignment) * variable.alignment
        end = offsets[variable.name] + variable.size
    return offsets, end


def _immediate(text: str, spelling: str) -> int:
    """Return the bits of a literal as a signed 64-bit number. Raises `ValueError` for anything else."""
    if re.fullmatch(r"0[fd][0-9a-f]+", text, re.IGNORECASE):
        if spelling.endswith(".f32" if text[1] in "dD" else ".f64"):
            raise ValueError("a literal of another precision would have to be converted")
        value = int(text[2:], 16)
    elif "." in text and spelling.endswith((".f32", ".f64")):
        value = int.from_bytes(struct.pack("<f" if spelling.endswith("32") else "<d", float(text)), "little")
    else:
        value = 32 if text == "WARP_SZ" else int(text.removesuffix("U"), 0)
    return (value + 2**63) % 2**64 - 2**63
