"""Matrices that were not repacked give the same bits as those that were."""

import ctypes

import numpy as np
import pytest
from llvmlite import binding as llvm
from llvmlite import ir

from bench.synthetic import random_matrix
from gpullm.backends import open_backend
from gpullm.files.input_file import InputFile
from gpullm.graph import constant, ops
from gpullm.quant import FORMATS
from gpullm.quant.tiling import tile
from gpullm.runtime import Placement, Program
from gpullm.runtime.persistent_buffers import MappedMatrix
from kernels_cpu import sizes
from kernels_cpu.row_major import emit_repacking
from kernels_cpu.target import current_target


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_block_is_repacked_as_numpy_does_it(dtype):
    recipe, module, pointer = FORMATS[dtype].recipe, ir.Module(), ir.IntType(8).as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, pointer, ir.IntType(64)]), "repack")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_repacking(builder, recipe, *function.args)
    builder.ret_void()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), current_target().machine())
    engine.finalize_object()
    repack = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(engine.get_function_address("repack"))

    size = sizes.block_bytes(recipe) if recipe.codes else sizes.WINDOW
    rows = np.random.default_rng(0).integers(0, 256, (16, size + 7), np.uint8)
    actual, expected = np.zeros((2, 16 * size), np.uint8)
    repack(actual.ctypes.data, rows.ctypes.data, rows.shape[1])
    tile(rows[:, :size].copy(), sizes.pieces(recipe), expected)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "columns"),
    [("Q8_0", 96), ("F32", 37), *(pytest.param(*x, marks=pytest.mark.slow) for x in (("Q6_K", 512), ("F16", 77)))],
)
def test_every_op_gives_the_same_bits_from_the_file(tmp_path, dtype, columns):
    """The matrices have a tile that is not full, other rows lie between them, and the last ends with the file."""
    random, experts, rows = np.random.default_rng(0), 3, 37
    whole = random_matrix(random, dtype, experts * (rows + 2), columns, spread=1.0).reshape(experts, rows + 2, -1)
    (path := tmp_path / "matrices").write_bytes(whole.tobytes())
    file, stack, matrix = InputFile(path), constant(whole[:, 2:], dtype), constant(whole[-1, 2:], dtype)
    starts = {stack: whole[0, :2].size, matrix: whole.size - matrix.nbytes}
    mapped = {leaf: MappedMatrix(file.extent(at, whole.size - at).view(), file) for leaf, at in starts.items()}
    outputs = [ops.get_rows(matrix, constant(np.array([36, 0, 17], np.int32)))]
    for tokens in (1, 3, 21):
        x = random.standard_normal((tokens, 1, columns), np.float32)
        ids = constant(random.integers(0, experts, (tokens, 2), np.int32))
        outputs += [ops.mul_mat(matrix, constant(x[:, 0])), ops.mul_mat_id(stack, constant(x), ids)]

    backend = open_backend("cpu", threads=2)
    programs = [Program(outputs, Placement(backend, mapped=choice)) for choice in (mapped, {})]
    assert not any(operand.is_tiled for call in programs[0].calls[0] for operand in call.inputs)
    for actual, expected in zip(*(program.run({}) for program in programs), strict=True):
        assert actual.tobytes() == expected.tobytes()
