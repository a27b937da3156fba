"""Ask the back ends what they run, and write docs/support.md. It needs no GPU.

python -m bench.support_table
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from bench.op_examples import examples, zeros
from bench.recorder import Recorder
from gpullm import UnsupportedError, ops, quant
from gpullm.backends import Backend, open_backend
from gpullm.backends.cuda import CudaBackend
from gpullm.graph import Tensor, ordered
from gpullm.graph.ops.assembly import pieces

PAGE = Path(__file__).parents[1] / "docs" / "support.md"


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
