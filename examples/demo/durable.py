"""Enqueue jobs, kill their host in the middle of them, and see another host finish them."""

import asyncio
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import primes
from rich.console import Console

import yatta
from yatta.jobs import Job, JobQueue

LIMIT, STEP = 1_000_000, 100_000
PRIMES_BELOW_LIMIT = 78_498
TIMEOUT_S = 60

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


async def run_jobs(database: Path) -> None:
    subsystem = yatta.define_subsystem("primes", primes)
    runtime = yatta.create_runtime(subsystems=[subsystem], cpu_workers=2, io_workers=0)
    async with runtime, JobQueue(database, runtime=runtime):
        await asyncio.sleep(TIMEOUT_S)


def host_main(database: Path) -> None:
    asyncio.run(run_jobs(database))


@contextmanager
def host(database: Path) -> Iterator[None]:
    """A process that runs jobs. It gets SIGKILL as the block ends."""
    process = multiprocessing.get_context("spawn").Process(target=host_main, args=[database])
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def show(title: str, jobs: list[Job]) -> None:
    console.print(title, style="bold")
    for job in reversed(jobs):
        call = f"count({job.args[0]:_}, {job.args[1]:_})"
        result = "" if job.result is None else f"{job.result:,}"
        errors = "".join(f", after {each.error.type_name}" for each in job.attempts if each.error)
        console.print(f"    {call:27}{job.state:9}{result}{errors}".rstrip())
    console.print()


def wait_until_under_way(jobs: JobQueue) -> None:
    give_up_at = time.monotonic() + TIMEOUT_S
    while len(jobs.blocking.list(state="done")) < 3:
        if time.monotonic() > give_up_at:
            sys.exit("The host did not run the jobs.")
        time.sleep(0.01)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        jobs = JobQueue(database := Path(folder, "jobs.db"))
        handler = yatta.ref("primes", "count")
        made = [jobs.blocking.enqueue(handler, n, n + STEP) for n in range(0, LIMIT, STEP)]

        with host(database):
            wait_until_under_way(jobs)
        show("A host got SIGKILL in the middle of these jobs. It left:", jobs.blocking.list())

        with host(database):
            total = sum(jobs.blocking.wait(job.id, timeout_ms=TIMEOUT_S * 1000) for job in made)
        show("Another host was started on the same file:", jobs.blocking.list())

    if total != PRIMES_BELOW_LIMIT:
        sys.exit(f"The jobs counted {total:,} primes, and there are {PRIMES_BELOW_LIMIT:,}.")
    console.print(f"No job was lost: {total:,} primes below {LIMIT:,}.", style="bold green")


if __name__ == "__main__":
    main()
