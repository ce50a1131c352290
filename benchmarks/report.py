"""Turns samples into figures, and figures into a table."""

import os
import platform
import statistics
from dataclasses import dataclass
from importlib.metadata import version

from rich import box
from rich.table import Column, Table

from benchmarks.pools import SUBJECT
from benchmarks.rows import Row

DISTRIBUTIONS = ("yatta-runtime", "uvloop", "pebble", "loky", "anyio", "aiomultiprocess")


@dataclass(frozen=True)
class Figure:
    pool: str
    median: float
    times_best_peer: float | None  # above 1 is better, whatever the unit
    samples: list[float]


@dataclass(frozen=True)
class Result:
    title: str
    unit: str
    best_peer: str | None
    figures: list[Figure]  # best first


def summarize(row: Row, size: int, samples: dict[str, list[float]]) -> Result:
    medians = {pool: statistics.median(values) for pool, values in samples.items()}
    ranking = sorted(medians, key=medians.__getitem__, reverse=row.higher_is_better)
    best_peer = next((pool for pool in ranking if pool != SUBJECT), None)

    def times_best_peer(pool: str) -> float | None:
        if best_peer is None:
            return None
        ratio = medians[pool] / medians[best_peer]
        return ratio if row.higher_is_better else 1 / ratio

    figures = [Figure(p, medians[p], times_best_peer(p), samples[p]) for p in ranking]
    return Result(row.title.format(size=size), row.unit, best_peer, figures)


def tabulate(result: Result) -> Table:
    headings = (f"median {result.unit}", "min", "max", "vs best peer")
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table("pool", *columns, title=result.title, box=box.SIMPLE_HEAD)
    for figure in result.figures:
        values = (figure.median, min(figure.samples), max(figure.samples))
        table.add_row(
            figure.pool,
            *(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values),
            "-" if figure.times_best_peer is None else f"{figure.times_best_peer:.2f}x",
            style="bold" if figure.pool == SUBJECT else None,
        )
    return table


def describe_machine() -> dict[str, object]:
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "versions": {name: version(name) for name in DISTRIBUTIONS},
    }
