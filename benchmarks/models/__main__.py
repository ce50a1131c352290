"""Serve a model from Yatta and two model servers, for docs/reference/performance-models.md."""

import argparse
import os
import platform
import resource
import shutil
import sys
from collections import defaultdict
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy
import uvloop

from benchmarks.models import model
from benchmarks.models.load import Client
from benchmarks.models.rows import ROWS, Row, Sample, Trial, bare_loop, spread
from benchmarks.models.servers import COMMANDS, serving
from benchmarks.publish import replace_figures

PAGE = Path(__file__).parents[2] / "docs/reference/performance-models.md"
LIBRARIES = ("onnxruntime", "mosec", "litserve", "starlette", "uvicorn")
WARM_UP_REQUESTS = 10
BARE = "bare loop"

Samples = dict[tuple[str, str], list[Sample]]  # by row and server


async def warm_up(port: int, expected: bytes) -> None:
    """It also checks that the server gives the model's own answer."""
    with closing(Client(port)) as client:
        for _ in range(WARM_UP_REQUESTS):
            body = await client.post(model.TEXT, 30) or b""
            numpy.testing.assert_allclose(
                numpy.frombuffer(body, "float32"), numpy.frombuffer(expected, "float32"), atol=1e-5
            )


async def take_samples(options: argparse.Namespace) -> Samples:
    samples: Samples = defaultdict(list)
    folder = model.download()
    real, trivial = model.load(folder), model.load(None)
    bare_loop(real, 0.2)

    async def take(row: Row, server: str, capacity: float) -> Sample:
        settings = model.Settings(
            folder if row.real else None,
            row.workers,
            row.deadline_ms,
            row.wait_ms if options.wait_ms is None else options.wait_ms,
            round(capacity) if row.bounded else None,
        )
        async with serving(server, settings) as port:
            await warm_up(port, (real if row.real else trivial)([model.TEXT])[0])
            return await row.measure(Trial(port, settings, options.seconds, capacity))

    for turn in range(options.rounds):
        samples["real", BARE].append({"value": bare_loop(real, options.seconds)})
        capacity = median(each["value"] for each in samples["real", BARE])
        for name in options.rows:
            row = ROWS[name]
            if row.repeated or turn == options.rounds - 1:
                for server in options.servers:
                    samples[name, server].append(sample := await take(row, server, capacity))
                    print(f"{name}, {server}: {row.describe([sample])}", file=sys.stderr)
    return samples


def tabulate(samples: Samples, options: argparse.Namespace) -> str:
    lines = [f"| | {' | '.join(options.servers)} |", "|---" * (len(options.servers) + 1) + "|"]
    for name in options.rows:
        cells = (ROWS[name].describe(samples[name, server]) for server in options.servers)
        lines.append(f"| {ROWS[name].title} | {' | '.join(cells)} |")
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return "\n".join(
        [
            *lines,
            "",
            f"Capacity, in a bare loop over full batches: {spread(samples['real', BARE])} texts/s.",
            f"{system}, Python {platform.python_version()}, {libraries}.",
            f"Samples take {options.seconds} s. A ranged figure is the median of {options.rounds}.",
            "",
        ]
    )


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--servers", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--seconds", type=positive, default=4, help="of each sample (default: 4)")
    parser.add_argument("--rounds", type=positive, default=3, help="of speed rows (default: 3)")
    parser.add_argument("--wait-ms", type=int, help="how long peers wait to fill a batch")
    parser.add_argument("--publish", action="store_true", help="rewrite the page's figures")
    options = parser.parse_args()
    if any(ROWS[name].repeated for name in options.rows) and not shutil.which("wrk"):
        parser.error("the rows real, latency and trivial need wrk on PATH")
    # An overload holds thousands of connections.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65_536), hard_limit))
    print(text := tabulate(uvloop.run(take_samples(options)), options))
    if options.publish:
        replace_figures(PAGE, text)


if __name__ == "__main__":
    main()
