"""Put fourteen faults to each process pool, and print what happened as a Markdown table."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.faults.matrix import FAULTS
from benchmarks.faults.pools import POOLS, SUBJECT
from benchmarks.faults.rig import NO_VERDICT, PASS

ROOT = Path(__file__).resolve().parents[2]
CASES_AT_ONCE = 2  # many cases burn a core, and more of them would upset each other's deadlines


def run_case(pool: str, row: int) -> str:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with TemporaryDirectory(prefix="yatta-faults-") as directory:
        watchdog = subprocess.run(
            [sys.executable, "-m", "benchmarks.faults.watchdog", pool, str(row)],
            cwd=directory,
            env={**os.environ, "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
    verdict = watchdog.stdout.strip() or NO_VERDICT
    print(f"{pool}, fault {row + 1}: {verdict}", file=sys.stderr)
    return verdict


def run_pool(pool: str) -> list[str]:
    with ThreadPoolExecutor(CASES_AT_ONCE) as threads:
        return list(threads.map(lambda row: run_case(pool, row), range(len(FAULTS))))


def table(verdicts: dict[str, list[str]]) -> str:
    header = ["#", "fault", "right behaviour", *verdicts]
    rows = [
        [str(row + 1), fault.what, fault.right, *(column[row] for column in verdicts.values())]
        for row, fault in enumerate(FAULTS)
    ]
    scores = [f"**{column.count(PASS)} of {len(FAULTS)}**" for column in verdicts.values()]
    lines = [header, ["---"] * len(header), *rows, ["", "**score**", "", *scores]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument(
        "--pools",
        nargs="+",
        choices=POOLS,
        default=[],
        metavar="POOL",
        help=f"any of {', '.join(POOLS)} (default: all); {SUBJECT} always runs",
    )
    pools = dict.fromkeys([SUBJECT, *(parser.parse_args().pools or POOLS)])
    verdicts = {pool: run_pool(pool) for pool in pools}
    print(table(verdicts))
    return 0 if set(verdicts[SUBJECT]) == {PASS} else 1


if __name__ == "__main__":
    sys.exit(main())
