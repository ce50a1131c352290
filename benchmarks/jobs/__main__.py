"""Run jobs on Yatta and its peers, for the tables in docs/reference/performance.md."""

import argparse
import os
import platform
import sys
from collections import defaultdict
from importlib.metadata import version
from statistics import median

from benchmarks.jobs.rows import EVERY_QUEUE, JOB_ROWS, ROWS, WITH_WORKFLOWS, WORKFLOW_ROWS
from benchmarks.jobs.trial import SERVER_VARIABLE, Trial
from benchmarks.publish import PAGE, replace_figures
from benchmarks.report import number

LIBRARIES = ("huey", "procrastinate", "pgqueuer", "dbos", "psycopg")

Samples = dict[tuple[str, str, str], list[float]]  # by row, queue and store


def take_samples(options: argparse.Namespace) -> Samples:
    samples: Samples = defaultdict(list)
    for turn in range(options.rounds):
        for name in options.rows:
            row = ROWS[name]
            for queue, store in row.queues if row.repeated or turn == options.rounds - 1 else ():
                if queue in options.queues and store in options.stores:
                    with Trial(queue, store) as trial:
                        value = row.measure(trial, options.scale)
                    samples[name, queue, store].append(value)
                    print(f"{name}, {queue} on {store}: {number(value)}", file=sys.stderr)
    return samples


def spread(values: list[float]) -> str:
    extremes = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + extremes if values else ""


def tabulate(samples: Samples, options: argparse.Namespace) -> str:
    lines = []
    for rows, columns in (JOB_ROWS, EVERY_QUEUE), (WORKFLOW_ROWS, WITH_WORKFLOWS):
        if names := [name for name in options.rows if name in rows]:
            headings = [f"{queue}, {store}" for queue, store in columns]
            lines += [f"| | {' | '.join(headings)} |", "|---" * (len(headings) + 1) + "|"]
            for name in names:
                cells = (spread(samples[name, *each]) for each in columns)
                lines.append(f"| {ROWS[name].title} | {' | '.join(cells)} |")
            lines.append("")
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    setting = f"{system}, Python {platform.python_version()}, {libraries}."
    rounds = f"A ranged figure is the median of {options.rounds}."
    return "\n".join([*lines, setting, rounds, ""])


def main() -> None:
    queues, stores = (
        list(dict.fromkeys(each)) for each in zip(*EVERY_QUEUE, *WITH_WORKFLOWS, strict=True)
    )
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--queues", nargs="+", choices=queues, default=queues)
    parser.add_argument("--stores", nargs="+", choices=stores, default=stores)
    parser.add_argument("--rounds", type=int, default=3, help="of speed rows (default: 3)")
    parser.add_argument("--scale", type=float, default=1, help="of every size (default: 1)")
    parser.add_argument("--publish", action="store_true", help="rewrite the page's figures")
    options = parser.parse_args()
    if "PostgreSQL" in options.stores and SERVER_VARIABLE not in os.environ:
        parser.error("use `make bench-jobs`, which starts PostgreSQL, or pass --stores SQLite")
    print(text := tabulate(take_samples(options), options))
    if options.publish:
        replace_figures(PAGE, text, "job figures")


if __name__ == "__main__":
    main()
