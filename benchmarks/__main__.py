"""Measure Yatta beside other process pools, in interleaved rounds."""

import argparse
import json
import math
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.progress import track

from benchmarks.host import LOOPS, take_sample
from benchmarks.pools import POOLS
from benchmarks.report import Result, describe_machine, summarize, tabulate
from benchmarks.rows import ROWS, WORKERS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)} (default: all)")
    add(
        "--pools",
        nargs="+",
        choices=POOLS,
        default=POOLS,
        metavar="POOL",
        help=f"any of: {', '.join(POOLS)} (default: all)",
    )
    add("--rounds", type=int, default=5, help="samples of each pool (default: %(default)s)")
    add("--scale", type=float, default=1.0, help="multiplies each row's size (default: 1)")
    add("--loop", choices=LOOPS, default="uvloop", help="of every host (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write every sample and figure here")
    options = parser.parse_args()

    for row in options.rows:
        if row not in ROWS:
            parser.error(f"there is no row {row!r}; choose from: {', '.join(ROWS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 0 < options.scale < math.inf:
        parser.error("--scale must be a number above 0")
    if options.json:
        try:
            options.json.open("a").close()  # fail now, and not after minutes of measuring
        except OSError as error:
            parser.error(f"cannot write {str(options.json)!r}: {error.strerror}")
    return options


def run_row(name: str, options: argparse.Namespace) -> Result:
    size = ROWS[name].size_at(options.scale)
    samples: dict[str, list[float]] = {pool: [] for pool in options.pools}
    pools = list(samples)
    # Each round starts one pool later, so that a drift in the machine's speed favours none.
    turns = [pools[(r + i) % len(pools)] for r in range(options.rounds) for i in range(len(pools))]
    # A bar that redrew itself would compete with the pool for a core.
    for pool in track(turns, name, auto_refresh=False, transient=True):
        try:
            samples[pool].append(take_sample(name, pool, size, options.loop))
        except subprocess.SubprocessError as error:
            sys.exit(f"{pool} failed on the row {name!r}: {error}")
    return summarize(ROWS[name], size, samples)


def main() -> None:
    options = parse_arguments()
    machine = describe_machine()
    console = Console(highlight=False)
    console.print(
        f"Python {machine['python']} on {options.loop}; "
        f"cores: {machine['cores']}, workers: {WORKERS}, rounds: {options.rounds}"
    )
    rows: dict[str, object] = {}
    method = {"loop": options.loop, "workers": WORKERS, "rounds": options.rounds}
    for name in options.rows or ROWS:
        result = run_row(name, options)
        console.print(tabulate(result))
        rows[name] = asdict(result)
        if options.json:  # after each row, so that a later failure loses nothing
            report = {"machine": machine, "method": method, "rows": rows}
            options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
