"""Ask the back ends what they run, and write docs/support.md. It needs no GPU.

python -m bench.support_table
"""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """Return the nodes of a graph that each need a kernel."""
    computed = (node for node in ordered([output]) if node.is_computed)
    return [piece for node in computed for piece in (pieces(node) if node.op == "paste" else [node])]


def where(build: Callable[[], Tensor], backends: Sequence[Backend]) -> str:
    """Return which back ends have kernels for a graph, as a phrase."""
    names = []
    with suppress(UnsupportedError):
        nodes = kernels(build())
        names = [backend.name for backend in backends if all(map(backend.supports, nodes))]
    return "on every back end" if len(names) == len(backends) else f"on {' and '.join(names) or 'no back end'}"


def grouped(values: Mapping[str, str]) -> dict[str, str]:
    """Return each distinct value with the comma-separated keys that have it."""
    return {value: ", ".join(key for key in values if values[key] == value) for value in values.values()}


def format_support(dtype: str, backends: Sequence[Backend]) -> str:
    """Return the sentences that say where a format can be read and written."""
    matrix, x, cache = zeros(4, 256, dtype=dtype), zeros(4, 256), zeros(4, 1, 256, dtype=dtype)
    uses = {
        "`get_rows`": partial(ops.get_rows, matrix, zeros(4, dtype="I32")),
        "`mul_mat`": partial(ops.mul_mat, matrix, x),
        "`mul_mat_id`": partial(ops.mul_mat_id, cache, x, zeros(4, 1, dtype="I32")),
        "decoding": partial(ops.cpy, matrix, "F32"),
        "encoding": partial(ops.cpy, x, dtype),
    }
    places = grouped({use: where(build, backends) for use, build in uses.items()})
    is_in_place = len(kernels(ops.flash_attn_ext(zeros(4, 1, 256), cache, cache))) == 1
    attention = "reads such K and V in place" if is_in_place else "decodes such K and V first"
    support = ", and ".join(f"{names} {place}" for place, names in places.items())
    return f"These support {support}. Attention {attention}."


def formats(backends: Sequence[Backend]) -> Iterator[str]:
    """Yield a list item for each group of formats that are supported alike."""
    support = {
        f"{dtype} ({8 * quant.storage_bytes(dtype, [256]) / 256:.3g})": format_support(dtype, backends)
        for dtype in quant.FORMATS
    }
    return (f"- **{names}.** {sentences}" for sentences, names in grouped(support).items())


def op_lists(backends: Sequence[Backend]) -> Iterator[str]:
    """Yield the ops by where they run, and then the primitives of those that are built from others."""
    wide, many = zeros(1, 1, 576), zeros(5000, 1, 32)
    outputs = {f"`{name}`": output for name, output in examples().items()}
    oversized = {
        "`flash_attn_ext` with head size 576": ops.flash_attn_ext(wide, wide, wide),
        "`gated_delta_net` with head size 576": ops.gated_delta_net(wide, wide, wide, zeros(1, 1), zeros(1, 1))[0],
        "`mul_mat_id` with 5,000 experts": ops.mul_mat_id(many, zeros(1, 32), zeros(1, 1, dtype="I32")),
    }
    places = {label: where(partial(ops.cont, output), backends) for label, output in (outputs | oversized).items()}
    yield from (f"These run {place}: {labels}.\n" for place, labels in grouped(places).items())
    yield "Each op is a primitive, except these, which are built from the primitives shown:\n"
    used = {label: ", ".join(dict.fromkeys(x.op for x in kernels(output))) for label, output in outputs.items()}
    composed = {label: names or "none" for label, names in used.items() if f"`{names}`" != label}
    yield from (f"- {labels}: {names}" for names, labels in grouped(composed).items())


def page() -> str:
    """Return the text of docs/support.md."""
    backends = open_backend("reference"), open_backend("cpu"), CudaBackend("cuda", Recorder(90))
    blocks = [
        "# What runs where\n",
        "`python -m bench.support_table` generates this page by querying the reference, cpu and [cuda](cuda.md) back "
        "ends. What cuda lacks, or what exceeds its [limits](limits.md#cuda), runs on the CPU with a warning.\n",
        "## Formats\n",
        "Bits per weight are in parentheses. Decoding and encoding are `cpy` from and into a format.\n",
        *formats(backends),
        "\n## Ops\n",
        *op_lists(backends),
    ]
    lines = (line for block in blocks for line in block.split("\n"))
    return "".join(textwrap.fill(x, 120, subsequent_indent="  " * x.startswith("- ")) + "\n" for x in lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
