"""Run a Python program with the real CUDA runtime over the stand-in driver, which executes each kernel's PTX.

    python -m bench.standin [--chip N] [--memory GIB] (SCRIPT | -m MODULE | -c CODE) ARGS...

It needs g++ and no GPU. The Python processes that the program starts each get a stand-in card too.
"""

import argparse
import os
import sys
from itertools import takewhile

from bench.standin.card import CHIPS
from bench.standin.process import DEFAULT_CHIP, DEFAULT_GIB, environment


def main() -> None:
    """Start the program with a stand-in card."""
    parser = argparse.ArgumentParser(
        "python -m bench.standin",
        usage="%(prog)s [--chip N] [--memory GIB] (SCRIPT | -m MODULE | -c CODE) ARGS...",
        description=__doc__.partition("\n")[0],
    )
    parser.add_argument(
        "--chip", type=int, choices=CHIPS, default=DEFAULT_CHIP, help="The compute capability, times ten."
    )
    parser.add_argument("--memory", type=float, default=DEFAULT_GIB, metavar="GIB", help="The card's memory in GiB.")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="What to run, as Python itself takes it.")
    # argparse would refuse Python's own flags, unless a script comes before them.
    ours = list(takewhile(lambda word: word not in ("-m", "-c"), sys.argv[1:]))
    arguments = parser.parse_args(ours)
    if not (program := arguments.program + sys.argv[1 + len(ours) :]):
        parser.error("name a script, or a module with -m")
    if not 0 < arguments.memory < 2**20:
        parser.error(f"--memory must be a positive number of GiB, not {arguments.memory}")
    os.execve(sys.executable, [sys.executable, *program], environment(arguments.chip, arguments.memory))


if __name__ == "__main__":
    main()
