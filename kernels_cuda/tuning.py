"""The limits of the kernels, and the choice of their settings for one card.

`tables/KERNEL.toml` has a kernel's untimed settings, chosen from the compiled code to fit and not to spill. It lists
rows for each chip that needs its own, and a launch takes the first row whose bounds hold for its facts:

    default = [
        { up_to = { block_bytes = 31 }, use = { threads = 256, in_flight = 4 } },
        { use = { threads = 256, in_flight = 1 } },
    ]

    [choices]  # what the tuner may try, in order
    threads = [64, 128, 256, 512]

What was timed on the card itself takes the place of the table. `gpullm.engine.tuner` finds a new table by
its queries alone. It tries every value of a setting that is named `method`, and steps through those of the others.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

OLDEST_CHIP = 80  # compute capability, times ten. Older tensor cores lack the instructions that the kernels use.

MAX_TOKENS_IN_A_SMALL_BATCH = 64
MAX_HEAD_SIZE = 512  # beyond it, a head does not fit in a warp's registers
MAX_ROTATED_SIZE = 64  # of the part of a key that follows its latent, with which a tile just fits in shared memory
MAX_EXPERTS = 4096  # routing counts them in shared memory
MAX_ROWS = 16 * 65535  # of a matrix, whose tiles are a grid's second axis

TABLES = Path(__file__).with_name("tables")

Settings = Mapping[str, Any]


class Query(NamedTuple):
    """A launcher's request for settings: the kernel, and the facts about the launch in alphabetical order."""

    kernel: str
    facts: tuple[tuple[str, int | str], ...]


Tuned = Mapping[Query, Settings]
"""The settings that timing has chosen in place of the tables'."""


@dataclass(frozen=True)
class Target:
    """The card that launches are made for, and all that decides their settings."""

    chip: int  # the compute capability, times ten
    multiprocessors: int
    deterministic: bool = False  # whether a token's result must not depend on the rest of its step
    tuned: Tuned = field(default_factory=dict)

    def choose(self, kernel: str, **facts: int | str) -> Settings:
        """Return the settings for a launch. `facts` has every name that the kernel's rows may bound."""
        return self.settings(Query(kernel, tuple(sorted(facts.items()))))

    def settings(self, query: Query) -> Settings:
        """Return what was tuned for a query, or else the table's settings."""
        return self.tuned.get(query) or untimed(self.chip, query)


@cache
def untimed(chip: int, query: Query) -> Settings:
    """Return the settings of the first row of the kernel's table that holds.

    A chip without rows takes sm_80's if it has as much shared memory. None takes sm_90's, which count on `wgmma`.
    """
    table, facts = table_of(query.kernel), dict(query.facts)
    is_roomy = shared_memory_bytes(chip) >= shared_memory_bytes(80)
    rows = table.get(f"sm_{chip}") or (is_roomy and table.get("sm_80")) or table["default"]
    return next(row["use"] for row in rows if all(facts[name] <= most for name, most in row.get("up_to", {}).items()))


def choices_of(kernel: str) -> Mapping[str, Sequence[Any]]:
    """Return the values that the tuner may try for each of a kernel's settings."""
    return table_of(kernel)["choices"]


@cache
def table_of(kernel: str) -> Mapping[str, Any]:
    """Return the contents of a kernel's table."""
    return tomllib.loads((TABLES / f"{kernel}.toml").read_text("utf-8"))


def has_wgmma(chip: int) -> bool:
    """Return whether a chip has Hopper's warpgroup matmul instructions."""
    return chip == 90


def shared_memory_bytes(chip: int) -> int:
    """Return the most that one block may use. Consumer cards, and any chip that is not listed, have 99 KiB."""
    return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(chip, 99) * 1024
