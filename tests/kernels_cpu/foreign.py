"""Matmuls as another processor would get them: `python -m tests.kernels_cpu.foreign TRIPLE CPU FEATURES`.

It prints that processor's assembly. It also runs the very same IR here, and compares the results with the
reference. Instructions that this processor lacks are replaced by plain arithmetic with the same meaning.
"""

import re
import sys

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from kernels_cpu import target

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
    "pmaddubs": pmaddubs,
    "pmaddw": pmaddw,
    "pshuf": look_up,
    "tbl1": look_up,
}


def emulated(module):
    text = re.sub(r"@llvm\.(x86\.avx512|aarch64\.neon)\.", "@emulated.", str(module))
    text = re.sub(r'(?:tail )?call <[^>]+> asm sideeffect "", "=.,0"\((<[^>]+> .*)\).*', r"freeze \1", text)
    definitions = ir.Module()
    for result, name, operands in re.findall(r"declare (<[^>]+>) @(emulated\.[\w.]+)\((.*)\)", text):
        sizes = re.findall(r"<(\d+) x i(\d+)>", result + operands)
        result, *operands = (ir.VectorType(ir.IntType(int(bits)), int(count)) for count, bits in sizes)
        function = ir.Function(definitions, ir.FunctionType(result, operands), name)
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(MEANINGS[name.split(".")[1]](builder, *function.args))
    module, addition = llvm.parse_assembly(text), llvm.parse_assembly(str(definitions))
    addition.triple, addition.data_layout = module.triple, module.data_layout
    module.link_in(addition)
    return module


def check_matmuls():
    """Check matmuls with unsigned codes, and with signed ones from a table.

    Eleven tokens fill a pass of any width, and leave a ragged one.
    """
    from bench.synthetic import random_matrix
    from gpullm import ops
    from gpullm.backends import open_backend
    from tests.comparing import compute, relative_error

    random = np.random.default_rng(0)
    for dtype, tokens in (("Q4_0", 1), ("IQ4_NL", 1), ("IQ4_NL", 11)):
        matrix = ops.constant(random_matrix(random, dtype, 77, 96), dtype)
        product = ops.mul_mat(matrix, ops.constant(random.standard_normal((tokens, 96), np.float32)))
        assert relative_error(compute(product, open_backend("cpu", threads=1)), compute(product)) < 0.01, dtype


def main():
    host, foreign = target.current_target(), target.Target(*sys.argv[1:])
    target.current_target = lambda: foreign
    from kernels_cpu import compiler, library

    compile_kernel = compiler.compile_kernel

    def compile_for_both(kernel):
        module = compile_kernel(kernel)
        theirs, machine = module.clone(), foreign.machine()
        theirs.triple, theirs.data_layout = foreign.triple, str(machine.target_data)
        print(machine.emit_assembly(theirs))
        return module if set(foreign.features.split(",")) <= set(host.features.split(",")) else emulated(module)

    library.current_target, compiler.compile_kernel = lambda: host, compile_for_both
    check_matmuls()


if __name__ == "__main__":
    main()
