"""Matmuls as another processor gets them: `python -m tests.kernels_cpu.foreign TRIPLE CPU FEATURES SVE_BITS [QEMU]`.

It prints that processor's assembly, and checks the results. With the name of one of QEMU's processors, the machine code
runs there. Otherwise the very same IR runs here, with each instruction that this processor lacks replaced by plain
arithmetic with the same meaning.
"""

import re
import sys

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core.registry import cpu_target

from kernels_cpu import target
from tests.kernels_cpu import tiles

BYTE, SHORT, WORD = map(ir.IntType, (8, 16, 32))


def as_bytes(builder, vector):
    return builder.bitcast(vector, ir.VectorType(BYTE, vector.type.count * vector.type.element.width // 8))


def sums_of_products(builder, first, second, extend_first, run):
    """Multiply lane by lane, and sum each `run` adjacent products in 32 bits."""
    wide = ir.VectorType(WORD, first.type.count)
    products = builder.mul(extend_first(first, wide), builder.sext(second, wide))
    total = ir.VectorType(WORD, wide.count // run)(None)
    for start in range(run):
        chosen = total.type(list(range(start, wide.count, run)))
        total = builder.add(total, builder.shuffle_vector(products, products, chosen))
    return total


def vpdpbusd(builder, total, first, second):
    first, second = as_bytes(builder, first), as_bytes(builder, second)
    return builder.add(total, sums_of_products(builder, first, second, builder.zext, 4))


def sdot(builder, total, first, second):
    return builder.add(total, sums_of_products(builder, first, second, builder.sext, 4))


def smmla(builder, total, first, second):
    """In each 16 bytes, multiply each of two rows of 8 by each of two others."""
    wide = ir.VectorType(WORD, 2 * first.type.count)
    rows = builder.shuffle_vector(first, first, wide([at // 16 * 8 + at % 8 for at in range(wide.count)]))
    columns = builder.shuffle_vector(second, second, wide([at // 32 * 16 + at % 16 for at in range(wide.count)]))
    return builder.add(total, sums_of_products(builder, rows, columns, builder.sext, 8))


def trn1(builder, first, second):
    lanes = [lane // 2 * 2 + lane % 2 * first.type.count for lane in range(first.type.count)]
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(lanes))(lanes))


def pmaddubs(builder, first, second):
    sums = sums_of_products(builder, first, second, builder.zext, 2)
    for beyond, bound in ((">", 32767), ("<", -32768)):
        sums = builder.select(builder.icmp_signed(beyond, sums, sums.type(bound)), sums.type(bound), sums)
    return builder.trunc(sums, ir.VectorType(SHORT, sums.type.count))


def pmaddw(builder, first, second):
    return sums_of_products(builder, first, second, builder.sext, 2)


def look_up(builder, table, indexes):
    """Shuffle bytes within each 16-byte lane, for indexes below 16."""
    found = table
    for lane in range(table.type.count):
        index = builder.add(builder.extract_element(indexes, WORD(lane)), BYTE(lane // 16 * 16))
        found = builder.insert_element(found, builder.extract_element(table, index), WORD(lane))
    return found


MEANINGS = {
    "vpdpbusd": vpdpbusd,
    "sdot": sdot,
    "smmla": smmla,
    "pmaddubs": pmaddubs,
    "pmaddw": pmaddw,
    "pshuf": look_up,
    "tbl1": look_up,
    "tbl": look_up,
    "trn1": trn1,
    "insert": lambda builder, register, vector, start: vector,
    "extract": lambda builder, register, start: register,
}


def emulated(module, sve_bits):
    text = re.sub(r"@llvm\.(x86\.avx512\.|aarch64\.(neon|sve)\.|vector\.(?=insert|extract))", "@emulated.", str(module))
    text = re.sub(r"<vscale x (\d+)", lambda found: f"<{int(found[1]) * sve_bits // 128}", text)
    text = re.sub(r'(?:tail )?call <[^>]+> asm sideeffect "", "=.,0"\((<[^>]+> .*)\).*', r"freeze \1", text)
    text = re.sub(r"@llvm\.x86\.(?=ldtilecfg|tile|tdp)", "@amx.", text).replace(" immarg", "")
    definitions = ir.Module()
    for result, name, operands in re.findall(r"declare (<[^>]+>) @(emulated\.[\w.]+)\((.*)\)", text):
        sizes = re.findall(r"<(\d+) x i(\d+)>", result + operands)
        result, *operands = (ir.VectorType(ir.IntType(int(bits)), int(count)) for count, bits in sizes)
        operands += [ir.IntType(64)] * bool(re.search("insert|extract", name))
        function = ir.Function(definitions, ir.FunctionType(result, operands), name)
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(MEANINGS[name.split(".")[1]](builder, *function.args))
    module, addition = llvm.parse_assembly(text), llvm.parse_assembly(str(definitions))
    addition.triple, addition.data_layout = module.triple, module.data_layout
    module.link_in(addition)
    return module


def check_matmuls(dtypes):
    """Hold each format's mat-vec to the reference, and its mat-mat to the mat-vec's bits.

    The counts of tokens fill a pass of any width, and leave a ragged one. 8,192 columns make AMX copy its rows.
    """
    from bench.synthetic import random_matrix
    from gpullm import ops, quant
    from gpullm.backends import open_backend
    from tests.comparing import compute, relative_error

    random, backend = np.random.default_rng(0), open_backend("cpu", threads=1)
    for dtype, has_mat_mat in dtypes.items():
        for rows, columns, tokens in ((45, 3 * quant.block_values(dtype), 43), (21, 8192, 19))[: 1 + has_mat_mat]:
            stack = random_matrix(random, dtype, 2 * rows, columns).reshape(2, rows, -1)
            matrix, x = ops.constant(stack[0], dtype), random.standard_normal((tokens, columns), np.float32)
            singles = {at: ops.mul_mat(matrix, ops.constant(x[at : at + 1])) for at in (0, 1, 17, tokens - 1)}
            expected = np.concatenate([compute(single, backend) for single in singles.values()])
            assert relative_error(expected, np.concatenate(list(map(compute, singles.values())))) < 0.02, dtype
            if has_mat_mat:
                batch = compute(product := ops.mul_mat(matrix, ops.constant(x)), backend)
                assert relative_error(batch, compute(product)) < 0.02, dtype
                assert np.array_equal(batch[list(singles)], expected), dtype
                ids = (np.arange(tokens, dtype=np.int32) % 5 == 2).astype(np.int32)[:, None]
                routed = ops.mul_mat_id(ops.constant(stack, dtype), ops.constant(x[:, None]), ops.constant(ids))
                assert np.array_equal(compute(routed, backend)[ids == 0], batch[ids[:, 0] == 0]), dtype


def pretend(foreign, qemu_cpu=None):
    """From now on, compile kernels for another processor, and print their assembly."""
    host = target.current_target()
    target.current_target = lambda: foreign
    from kernels_cpu import compiler, library
    from tests.kernels_cpu.qemu import run_kernels_under_qemu

    compile_kernel = compiler.compile_kernel

    def compile_for_both(kernel):
        module = compile_kernel(kernel)
        print(foreign.machine().emit_assembly(retargeted(module)))
        return (
            module
            if set(foreign.features.split(",")) <= set(host.features.split(","))
            else emulated(module, foreign.sve_bits)
        )

    def object_code(kernel):
        module = compile_kernel(kernel)
        print(foreign.machine().emit_assembly(retargeted(module)))
        return foreign.machine().emit_object(retargeted(module))

    def retargeted(module):
        theirs = module.clone()
        theirs.triple, theirs.data_layout = foreign.triple, str(foreign.machine().target_data)
        return theirs

    library.current_target, compiler.compile_kernel = lambda: host, compile_for_both
    if foreign.uses_sve or qemu_cpu:  # numba's optimizer must know it too, since that of x86 cannot handle SVE's types
        cpu_target.target_context.refresh()
        cpu_target.target_context.codegen()._tm = (foreign if qemu_cpu else foreign.without("sve")).machine()
    if qemu_cpu:
        library.Library.needs_compiling = lambda library, kernel: False
        run_kernels_under_qemu(qemu_cpu, object_code)


def main():
    triple, cpu, features, sve_bits, *qemu_cpu = sys.argv[1:]
    pretend(foreign := target.Target(triple, cpu, features, int(sve_bits)), *qemu_cpu)
    # Signed codes from a table, and unsigned ones. Two groups in a slice matter to the matrix instructions.
    is_thorough = foreign.uses_amx or (qemu_cpu and foreign.uses_i8mm)
    check_matmuls({"IQ4_NL": True} | ({"NVFP4": True} if is_thorough else {} if foreign.uses_i8mm else {"Q4_0": False}))
    assert bool(tiles.counts["tdpbsud"]) == foreign.uses_amx
    assert not tiles.tiles, "the tiles were not released"


if __name__ == "__main__":
    main()
