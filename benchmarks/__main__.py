"""Measure Yatta beside other process pools, in interleaved rounds."""

import argparse
import math
import shutil
import subprocess
import sys

from rich.console import Console

from benchmarks.host import LOOPS, take_sample
from benchmarks.publish import publish
from benchmarks.report import Result, describe_machine, summarize, tabulate
from benchmarks.row import Sample
from benchmarks.rows import ROWS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)} (default: all)")
    add("--pools", nargs="+", default=[""], metavar="POOL", help="only names that start so")
    add("--rounds", type=int, default=5, help="samples of each pool (default: %(default)s)")
    add("--scale", type=float, default=1.0, help="multiplies each row's size (default: 1)")
    add("--loop", choices=LOOPS, default="uvloop", help="of every host (default: %(default)s)")
    add("--publish", action="store_true", help="update docs/reference/performance.md")
    options = parser.parse_args()

    for row in options.rows:
        if row not in ROWS:
            parser.error(f"there is no row {row!r}; choose from: {', '.join(ROWS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 0 < options.scale < math.inf:
        parser.error("--scale must be a number above 0")
    return options


def run_row(name: str, pools: list[str], options: argparse.Namespace) -> Result:
    size = ROWS[name].size_at(options.scale)
    samples: dict[str, list[Sample]] = {pool: [] for pool in pools}
    # Each round starts one pool later, so that a drift in the machine's speed favours none.
    turns = [pools[(r + i) % len(pools)] for r in range(options.rounds) for i in range(len(pools))]
    for pool in turns:
        try:
            samples[pool].append(take_sample(name, pool, size, options.loop))
        except subprocess.SubprocessError as error:
            sys.exit(f"{pool} failed on the row {name!r}: {error}")
    return summarize(ROWS[name], size, samples)


def main() -> None:
    options = parse_arguments()
    setting = f"{describe_machine()}; hosts on {options.loop}; {options.rounds} rounds"
    console = Console(highlight=False)
    console.print(setting)
    results = []
    for name in options.rows or ROWS:
        row = ROWS[name]
        if row.needs and not shutil.which(row.needs):
            console.print(f"Skipped the row {name!r}, which needs {row.needs} on PATH.")
        elif pools := [each for each in row.contenders if each.startswith(tuple(options.pools))]:
            results.append(run_row(name, pools, options))
            console.print(tabulate(results[-1]))
    if options.publish:
        publish(results, setting)


if __name__ == "__main__":
    main()
