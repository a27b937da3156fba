"""The limits of the kernels, and each chip's table of tile choices, which `python -m bench.tune` times and rewrites.

A table is `tables/sm_CHIP.toml`. It lists rows for each kernel, and a launch takes the first row whose bounds hold:

    mat_vec = [
        { up_to = { block_bytes = 31 }, use = { threads = 256, in_flight = 4 }, microseconds = 12.5 },
        { up_to = {}, use = { threads = 256, in_flight = 1 } },
    ]

A row without `microseconds` was never timed: it was chosen from the compiled code, to fit and not to spill.
"""

import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

OLDEST_CHIP = 80  # compute capability, times ten. Triton does not use the tensor cores of older ones.

MAX_TOKENS_IN_A_SMALL_BATCH = 64
MAX_HEAD_SIZE = 512  # beyond it, a head does not fit in a warp's registers
MAX_EXPERTS = 4096  # routing counts them in shared memory
MAX_ROWS = 16 * 65535  # of a matrix, whose tiles are a grid's second axis

TABLES = Path(__file__).with_name("tables")
UNTIMED = "no card: untimed"

Settings = Mapping[str, int]


class Row(NamedTuple):
    """One row of a tuning table: the settings for the launches that are within its bounds."""

    up_to: Mapping[str, int]  # inclusive bounds on facts about a launch; a fact that is true or false is 1 or 0
    use: Settings
    microseconds: float | None = None  # what the sweep's work for this row took with these settings


@dataclass
class Table:
    """One chip's tuned settings for each kernel."""

    timed_on: str
    rows: dict[str, list[Row]]  # for each kernel

    @classmethod
    def read(cls, path: Path) -> Self:
        kernels = tomllib.loads(path.read_text("utf-8"))
        return cls(kernels.pop("timed_on"), {kernel: [Row(**row) for row in rows] for kernel, rows in kernels.items()})

    def text(self) -> str:
        """Return the table as the TOML that `read` takes."""
        lines = ["# Read by kernels_cuda/tuning.py, and rewritten by `python -m bench.tune`."]
        lines.append(f"timed_on = {json.dumps(self.timed_on)}")
        for kernel, rows in self.rows.items():
            lines += ["", f"{kernel} = [", *(f"    {_inline(row._asdict())}," for row in rows), "]"]
        return "\n".join(lines) + "\n"

    def place(self, kernel: str, facts: Mapping[str, int]) -> int:
        """Return the index of the first row that holds. A kernel's last row has no bounds."""
        holds = [all(facts[name] <= bound for name, bound in row.up_to.items()) for row in self.rows[kernel]]
        return holds.index(True)


_tables: dict[int, Table] = {}


def choose(chip: int, kernel: str, **facts: int) -> Settings:
    """Return the settings for a launch. `facts` has every name that the kernel's rows may bound."""
    table = table_of(chip)
    return table.rows[kernel][table.place(kernel, facts)].use


def table_of(chip: int) -> Table:
    """Return a chip's table, which is read only once."""
    if chip not in _tables:
        _tables[chip] = Table.read(table_path(chip))
    return _tables[chip]


def table_path(chip: int) -> Path:
    """Return the file of a chip's table.

    A chip without a table takes sm_80's if it has as much shared memory, else sm_89's, or sm_120's if it is newer. None
    takes sm_90's, whose tiles count on `wgmma`.
    """
    own = TABLES / f"sm_{chip}.toml"
    stand_in = 80 if shared_memory_bytes(chip) >= shared_memory_bytes(80) else 120 if chip > 120 else 89
    return own if own.exists() else TABLES / f"sm_{stand_in}.toml"


@contextmanager
def trying(chip: int, table: Table) -> Iterator[None]:
    """Use this table for the graphs that are lowered and bound within the block."""
    usual, _tables[chip] = table_of(chip), table
    try:
        yield
    finally:
        _tables[chip] = usual


def max_tokens_in_mat_vec(has_codes: bool) -> int:
    """Return the most tokens that a matmul gives to mat-vec.

    It reads the matrix again for each token. For float weights that buys sums with nothing rounded to float16.
    """
    return 1 if has_codes else 4


def shared_memory_bytes(chip: int) -> int:
    """Return the most that one block may use. Consumer cards, and any chip that is not listed, have 99 KiB."""
    return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(chip, 99) * 1024


def _inline(value: object) -> str:
    if not isinstance(value, Mapping):
        return repr(value)
    pairs = ", ".join(f"{name} = {_inline(item)}" for name, item in value.items() if item is not None)
    return f"{{ {pairs} }}" if pairs else "{}"
