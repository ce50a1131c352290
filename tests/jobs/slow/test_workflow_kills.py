"""Workflows on real hosts, which are killed at any instant, as are their workers."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random

import psutil
import pytest

import yatta
from jobs.tools import sql

ROUNDS = 300 if "YATTA_SOAK" in os.environ else 12
STORMY = yatta.ref("work", "stormy")


@pytest.mark.timeout(120 + 5 * ROUNDS)
async def test_soak_every_workflow_ends_with_the_plain_result(spawn, database, client, ledger):
    start_host = partial(spawn, database, module="jobs.flows", workers=2, expects_failures=True)
    random, made, undone, checkpoints = Random(0), [], [], []
    (steps := Path(f"{ledger.path}.steps")).touch()
    hosts = [await start_host() for _ in range(3)]
    for _ in range(ROUNDS):
        for group in None, "acme":
            patient = client.options(max_attempts=1000, backoff_ms=1, group=group)
            made.append(await patient.enqueue(STORMY, ledger.path, 2))
        undone.append(await patient.enqueue(STORMY, ledger.path, 2))
        await asyncio.sleep(random.uniform(0, 0.1))  # which chooses the instant
        await client.cancel(undone[-1].id)
        victim = random.choice(hosts)
        with suppress(psutil.NoSuchProcess, ValueError):
            max(victim.descendants().values(), key=lambda each: len(each.parents())).kill()
        await asyncio.sleep(random.uniform(0, 0.05))
        await (victim := hosts.pop(random.randrange(3))).kill()
        done = sql(database, "SELECT id FROM yatta_jobs WHERE state = 'done'")
        checkpoints.append(({str(n) for (n,) in done}, len(steps.read_text().split())))
        await client.retry(undone[-1].id)
        hosts.append(await start_host())

    assert {await client.wait(each.id) for each in made + undone} == {21}
    rows = sql(database, "SELECT id, handler, state, host FROM yatta_jobs")
    assert len(rows) == 3 * 21 * 3 * ROUNDS, "no step was started twice"
    assert {row[1:4] for row in rows} == {
        ("stormy", "done", None), ("visit", "done", None), ("refuse", "failed", None),
    }  # fmt: skip
    for done, visits in checkpoints:
        assert done.isdisjoint(steps.read_text().split()[visits:]), (
            "no step that is done runs again"
        )
    for host in hosts:
        await host.stop()
        assert "will keep trying" not in host.log()
