"""Asks for the dashboard's views, as its page does."""

import asyncio
import sys
from statistics import median
from time import monotonic

import httpx

import yatta
from benchmarks.jobs.handlers import log

HEADERS = {"x-yatta-dashboard": "1"}
VIEWS = (
    "handlers",
    "failures",
    "system",
    "jobs",
    "jobs&state=failed",
    "jobs&handler=work.h3",
    "jobs&error=Error1&handler=work",
    "jobs&error=NoSuchError",
    "jobs&group=tenant-7&state=failed",
    "jobs&group=large&state=cancelled",
    "jobs&parent={id}",
    "job&id={id}",
)


def _visitor(jobs: yatta.jobs.JobQueue) -> httpx.AsyncClient:
    app = yatta.jobs.dashboard(jobs, authorize=lambda _: True)
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://bench", headers=HEADERS
    )


async def _seconds_for(visitor: httpx.AsyncClient, view: str) -> float:
    began = monotonic()
    (await visitor.get(f"/?json=1&view={view}")).raise_for_status()
    return monotonic() - began


async def time_views(jobs: yatta.jobs.JobQueue) -> None:
    """Each request goes to a new app, which has no counts at hand."""
    [workflow] = await jobs.list(handler="flows.fan")
    for view in VIEWS:
        times = []
        for _ in range(3):
            async with _visitor(jobs) as visitor:
                times.append(await _seconds_for(visitor, view.format(id=workflow.id)))
        print(f"    {view}: {median(times) * 1000:.0f} ms", file=sys.stderr)
        log("view", median(times))


async def keep_open(jobs: yatta.jobs.JobQueue) -> None:
    async with _visitor(jobs) as visitor:
        while True:
            await asyncio.sleep(max(2, 20 * await _seconds_for(visitor, "handlers")))
