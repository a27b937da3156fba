"""Disassembles cubins with `nvdisasm`, many in one run, since it takes longer to start than to list a kernel."""

import re
import subprocess
import tempfile
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import triton

from bench.standin.cubin import Cubin

_INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/ +(.*?) *;")
_TARGET = re.compile(r"((?:@\w+ |@!\w+ )?(?:BRA|BSSY|CALL\.REL)\b.*)\b0x([0-9a-f]+)")


def disassemble(cubins: Sequence[bytes], chip: int) -> list[str]:
    """Return the listing of each cubin's kernel, with labels for its branch targets."""
    if not cubins:
        return []
    codes = [Cubin(cubin).code for cubin in cubins]
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"".join(codes))
        # The "a" adds the instructions that only this chip has, such as `wgmma`.
        command = [triton.knobs.nvidia.nvdisasm.path, "--binary", f"SM{chip}{'a' * (chip >= 90)}", "--no-dataflow"]
        whole = subprocess.check_output([*command, file.name], text=True, stderr=subprocess.DEVNULL)
    starts = list(accumulate(map(len, codes), initial=0))
    kernels: list[dict[int, str]] = [{} for _ in codes]
    for digits, text in _INSTRUCTION.findall(whole):
        kernels[bisect_right(starts, address := int(digits, 16)) - 1][address] = text
    return list(map(_listing, kernels, starts))


def _listing(instructions: dict[int, str], start: int) -> str:
    targets = set()
    for address, text in instructions.items():
        if branch := _TARGET.fullmatch(text):
            targets.add(target := int(branch[2], 16))
            instructions[address] = f"{branch[1]}`(.L_x_{target - start})"
    if strays := targets - instructions.keys():
        raise ValueError(f"a branch leaves its kernel, for {min(strays) - start:#x}")
    return "".join(
        f".L_x_{address - start}:\n" * (address in targets) + f"        /*{address - start:04x}*/  {text} ;\n"
        for address, text in instructions.items()
    )
