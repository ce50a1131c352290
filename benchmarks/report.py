"""Turns samples into figures, and figures into a table."""

import os
import platform
from dataclasses import dataclass
from importlib.metadata import version
from statistics import median

from rich import box
from rich.markup import escape
from rich.table import Column, Table

from benchmarks.pools import SUBJECT
from benchmarks.row import Row, Sample

DISTRIBUTIONS = ("uvloop", "pebble", "loky", "joblib", "anyio", "aiomultiprocess", "numpy")


@dataclass(frozen=True)
class Figure:
    name: str
    median: float
    least: float
    most: float
    ratio: float | None  # to the baseline; above 1 is better, whatever the unit
    also: dict[str, float]


@dataclass(frozen=True)
class Result:
    title: str
    unit: str
    baseline: str | None
    figures: list[Figure]  # best first


def summarize(row: Row, size: int, samples: dict[str, list[Sample]]) -> Result:
    unit, *others = next(iter(samples.values()))[0]
    values = {name: [each[unit] for each in some] for name, some in samples.items()}
    medians = {name: median(some) for name, some in values.items()}
    ranking = sorted(medians, key=medians.__getitem__, reverse=row.higher_is_better)
    peers = (name for name in ranking if not name.startswith((SUBJECT, "(")))
    baseline = row.baseline if row.baseline in medians else next(peers, None)

    def figure(name: str) -> Figure:
        exponent = 1 if row.higher_is_better else -1
        ratio = (medians[name] / medians[baseline]) ** exponent if baseline else None
        also = {other: median(each[other] for each in samples[name]) for other in others}
        return Figure(name, medians[name], min(values[name]), max(values[name]), ratio, also)

    return Result(row.title.format(size=size), unit, baseline, list(map(figure, ranking)))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def tabulate(result: Result) -> Table:
    headings = (result.unit, "min", "max", "ratio", *result.figures[0].also)
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table("", *columns, title=result.title, box=box.SIMPLE_HEAD)
    for figure in result.figures:
        table.add_row(
            escape(figure.name),
            *map(number, (figure.median, figure.least, figure.most)),
            "" if figure.ratio is None else f"{figure.ratio:.2f}x",
            *map(number, figure.also.values()),
            style="bold" if figure.name.startswith(SUBJECT) else None,
        )
    return table


def describe_machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in DISTRIBUTIONS)
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return f"{system}, Python {platform.python_version()}, {libraries}"
