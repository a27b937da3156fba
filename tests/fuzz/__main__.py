"""Damage inputs at random. Each must give a result or one of gpullm's errors, within the limits.

python -m tests.fuzz gguf --minutes 10
python -m tests.fuzz gguf --seed 1234 --cases 1    repeats the case of that seed
"""

import argparse
import itertools
import time
from collections import Counter

from tests.fuzz import gguf_files, state_files, tool_calls
from tests.fuzz.supervisor import Limits, supervise

TARGETS = {"gguf": gguf_files.case, "state": state_files.case, "tools": tool_calls.case}


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.fuzz", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0, help="of the first case; the others count up from it")
    parser.add_argument("--cases", type=int, help="stop after so many")
    arguments = parser.parse_args()
    seeds, end = itertools.count(arguments.seed), time.monotonic() + 60 * arguments.minutes
    outcomes, slowest, failures = Counter(), (0.0, arguments.seed), 0
    for report in itertools.islice(supervise(TARGETS[arguments.target], seeds, Limits()), arguments.cases):
        outcomes[report.outcome] += 1
        slowest = max(slowest, (report.seconds, report.seed))
        if report.fault:
            failures += 1
            print(f"seed {report.seed}: {report.description}\n{report.fault}\n", flush=True)
        if time.monotonic() > end:
            break
    print(*(f"{count:>10,}  {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    print(f"{outcomes.total():,} cases, {failures:,} failed. Seed {slowest[1]} took longest: {slowest[0]:.2f} CPU s.")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
