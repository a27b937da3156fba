"""Ask the back ends what they run, and write docs/support.md. It needs no GPU.

python -m bench.support_table
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from bench.recorder import Recorder
from gpullm import UnsupportedError, ops, quant
from gpullm.backends import Backend, open_backend
from gpullm.backends.cuda import CudaBackend
from gpullm.graph import Tensor, ordered
from gpullm.graph.ops.assembly import pieces

PAGE = Path(__file__).parents[1] / "docs" / "support.md"


def zeros(*shape: int, dtype: str = "F32") -> Tensor:
    return ops.constant(np.zeros((*shape[:-1], quant.storage_bytes(dtype, shape[-1:])), np.uint8), dtype)


def examples() -> dict[str, Tensor]:
    """One use of each public op, by name."""
    x, cube, ids, pairs = zeros(8, 32), zeros(8, 2, 32), zeros(8, dtype="I32"), zeros(8, 2, dtype="I32")
    special: dict[str, tuple[object, ...]] = {
        "acc": (x, x, ...),
        "arange": (4,),
        "concat": ([x, x],),
        "cont": (x[:, ::2],),
        "conv_transpose_1d": (cube, x),
        "count_equal": (ids, ids),
        "cpy": (x, "F16"),
        "flash_attn_ext": (cube, cube, cube),
        "get_rows": (x, ids),
        "group_norm": (cube, 2),
        "im2col": (cube, 3),
        "mul_mat_id": (cube, x, pairs),
        "pad": (x, 1),
        "permute": (x, 1, 0),
        "pool_2d": (x, "max", 2),
        "repeat": (x, (8, 64)),
        "reshape": (x, -1),
        "rope": (cube, ids),
        "scale": (x, 2),
        "set_rows": (x, x, ops.constant(np.arange(8))),
        "solve_tri": (zeros(8, 8), x),
        "top_k": (x, 2),
        "view": (x, 1),
    }
    heads, halves, gates = zeros(1, 2, 128), zeros(1, 2, 64), zeros(1, 2)
    found = {
        "gated_delta_net": ops.gated_delta_net(heads, heads, heads, gates, gates)[0],
        "opt_step_adamw": ops.opt_step_adamw(x, x, x, x, step=1)[0],
        "rwkv_wkv6": ops.rwkv_wkv6(halves, halves, halves, halves[0], halves)[0],
        "ssm_conv": ops.ssm_conv(x, zeros(4, 32))[0],
        "ssm_scan": ops.ssm_scan(x, x, zeros(16, 32), zeros(8, 16), zeros(8, 16))[0],
    }
    for name in set(ops.__all__) - {"Tensor", "compute", "compute_all", "constant", *found}:
        parameters = inspect.signature(op := getattr(ops, name)).parameters.values()
        found[name] = op(*special.get(name, [x for parameter in parameters if parameter.default is parameter.empty]))
    return dict(sorted(found.items()))


def kernels(output: Tensor) -> list[Tensor]:
    computed = (node for node in ordered([output]) if node.is_computed)
    return [piece for node in computed for piece in (pieces(node) if node.op == "paste" else [node])]


def verdicts(build: Callable[[], Tensor], backends: Sequence[Backend]) -> list[str]:
    with suppress(UnsupportedError):
        nodes = kernels(build())
        runs = [all(map(backend.supports, nodes)) for backend in backends]
        return ["yes" if is_native else "on the CPU" if runs[1] else "no" for is_native in runs]
    return ["no"] * len(backends)


def format_row(dtype: str, backends: Sequence[Backend]) -> Iterator[str]:
    matrix, x, cache = zeros(4, 256, dtype=dtype), zeros(4, 256), zeros(4, 1, 256, dtype=dtype)
    attention = ops.flash_attn_ext(zeros(4, 1, 256), cache, cache)
    yield from (dtype, f"{8 * quant.storage_bytes(dtype, [256]) / 256:.3g}")
    for build in (
        partial(ops.get_rows, matrix, zeros(4, dtype="I32")),
        partial(ops.mul_mat, matrix, x),
        partial(ops.mul_mat_id, cache, x, zeros(4, 1, dtype="I32")),
        partial(ops.cpy, matrix, "F32"),
        partial(ops.cpy, x, dtype),
    ):
        native = [
            backend.name for backend, cell in zip(backends, verdicts(build, backends), strict=True) if cell == "yes"
        ]
        yield "all" if len(native) == len(backends) else ", ".join(native) or "none"
    yield "in place" if len(kernels(attention)) == 1 else "decoded first"


def page() -> str:
    backends = open_backend("reference"), open_backend("cpu"), CudaBackend("cuda", Recorder(90))
    wide, many = zeros(1, 1, 576), zeros(5000, 1, 32)
    beyond = {
        "`flash_attn_ext`, heads of 576": ops.flash_attn_ext(wide, wide, wide),
        "`gated_delta_net`, heads of 576": ops.gated_delta_net(wide, wide, wide, zeros(1, 1), zeros(1, 1))[0],
        "`mul_mat_id`, 5,000 experts": ops.mul_mat_id(many, zeros(1, 32), zeros(1, 1, dtype="I32")),
    }
    op_rows = [
        (
            label,
            *verdicts(partial(ops.cont, output), backends),
            ", ".join(dict.fromkeys(x.op for x in kernels(output))) or "none",
        )
        for label, output in ({f"`{name}`": output for name, output in examples().items()} | beyond).items()
    ]
    format_heads = (
        "Format",
        "Bits",
        "`get_rows`",
        "`mul_mat`",
        "`mul_mat_id`",
        "`cpy` from",
        "`cpy` into",
        "As keys and values",
    )
    return "\n".join(
        [
            "# What runs where\n",
            "`python -m bench.support_table` writes this page from what the back ends report. What CUDA lacks runs on",
            "the CPU, with a warning. [CUDA](cuda.md#what-has-been-checked) says how its kernels have been checked.\n",
            "## Formats\n",
            *table(format_heads, [list(format_row(dtype, backends)) for dtype in quant.FORMATS]),
            "## Ops\n",
            *table(("Op", "reference", "cpu", "cuda", "Made of"), op_rows),
        ]
    )


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield from (f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))
    yield ""


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
