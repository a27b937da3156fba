"""An emulator of AMX, after the pseudocode in Intel's manual. Where a processor would fault, it ends the process."""

import ctypes
import os
import traceback

import numpy as np
from llvmlite import binding as llvm

REGISTER, ADDRESS, STRIDE = ctypes.c_uint8, ctypes.c_void_p, ctypes.c_int64

tiles = []  # none while they are not configured
counts = {"tdpbsud": 0}


def instruction(*operands):
    def define(function):
        def checked(*values):
            try:
                function(*values)
            except Exception:  # which ctypes would only print
                traceback.print_exc()
                os._exit(4)

        callback = ctypes.CFUNCTYPE(None, *operands)(checked)
        llvm.add_symbol(f"amx.{function.__name__}", ctypes.cast(callback, ADDRESS).value)
        return callback

    return define


def memory(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


@instruction(ADDRESS)
def ldtilecfg(address):
    content = memory(address, 64)
    assert content[0] == 1
    assert not np.concatenate([content[1:16], content[32:48], content[56:]]).any(), "reserved"
    shapes = list(zip(content[48:56].tolist(), content[16:32].view("<u2").tolist(), strict=True))
    assert all(rows <= 16 and row_bytes <= 64 and bool(rows) == bool(row_bytes) for rows, row_bytes in shapes)
    tiles[:] = [np.zeros(shape, np.uint8) for shape in shapes]


@instruction()
def tilerelease():
    tiles.clear()


@instruction(REGISTER)
def tilezero(register):
    tiles[register][:] = 0


@instruction(REGISTER, ADDRESS, STRIDE)
def tileloadd64(register, address, stride):
    for number, row in enumerate(tiles[register]):
        row[:] = memory(address + number * stride, len(row))


@instruction(REGISTER, ADDRESS, STRIDE)
def tilestored64(register, address, stride):
    for number, row in enumerate(tiles[register]):
        memory(address + number * stride, len(row))[:] = row


@instruction(REGISTER, REGISTER, REGISTER)
def tdpbsud(target, signed, unsigned):
    assert len({target, signed, unsigned}) == 3
    sums, first, second = tiles[target].view(np.int32), tiles[signed].view(np.int8), tiles[unsigned]
    rows, columns = sums.shape  # any other shapes than those that fit fail to reshape
    sums += np.einsum("mkb,knb->mn", first.reshape(rows, len(second), 4), second.reshape(-1, columns, 4), dtype="i4")
    counts["tdpbsud"] += 1
