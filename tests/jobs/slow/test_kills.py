"""Hosts and workers that are killed."""

import os
import signal
import time
from contextlib import suppress
from random import Random

import psutil
import pytest

import yatta
from jobs.slow.load import Load
from jobs.tools import ECHO, HOLD, errors, until_job
from yatta.jobs import JobFailedError

soak = pytest.mark.skipif("YATTA_SOAK" not in os.environ, reason="set YATTA_SOAK=1")
NEVER_MS = 3_600_000  # a lease that no test outlasts


async def run_under_kills(database, client, ledger, spawn, jobs, kills):
    random, load = Random(0), Load(client, ledger)
    hosts = [await spawn(database, workers=2) for _ in range(3)]
    killed = 0
    for _ in range(kills):
        pid = await load.add(jobs // kills)
        host = next((each for each in hosts if pid in each.descendants()), random.choice(hosts))
        if random.random() < 0.5 and (worker := host.descendants().get(pid)):
            with suppress(psutil.NoSuchProcess):
                worker.kill()
                killed += 1
        else:
            await host.kill()
            killed += 1
            hosts[hosts.index(host)] = await spawn(database, workers=2)
    lost = await load.check(database)
    assert (killed, load.uncounted) == (kills, 0)
    assert lost > 0
    print(f"{jobs} jobs, {killed} kills, {lost} attempts lost")


async def test_no_job_is_lost_to_kills(database, client, ledger, spawn):
    await run_under_kills(database, client, ledger, spawn, jobs=3_000, kills=15)


@soak
@pytest.mark.timeout(3600)
async def test_soak_no_job_is_lost_to_kills(database, client, ledger, spawn):
    await run_under_kills(database, client, ledger, spawn, jobs=100_000, kills=500)


async def test_a_job_that_kills_its_host_fails_and_the_rest_run(database, client, spawn):
    poison = await client.options(max_attempts=3).enqueue(yatta.ref("work", "kill_host"))
    others = await client.enqueue_many(ECHO, range(50))
    for _ in range(3):
        host = await spawn(database, may_die=True, lease_ms=NEVER_MS)
        await host.process.communicate()
        assert host.process.returncode == -signal.SIGKILL
    await spawn(database)
    with pytest.raises(JobFailedError, match="attempt 3: HostLost") as caught:
        await client.wait(poison.id)
    assert errors(caught.value.job) == ["HostLost"] * 3
    assert [await client.wait(job.id) for job in others] == [[[n], {}] for n in range(50)]


async def take_over(database, client, ledger, spawn):
    """Returns the seconds from a host's death until another had begun its job."""
    first = await spawn(database, workers=2, lease_ms=NEVER_MS)
    again = await client.options(backoff_ms=NEVER_MS).enqueue(HOLD, ledger.path)
    once = await client.options(max_attempts=1).enqueue(HOLD, ledger.path)
    await ledger.until("began", 2)
    await spawn(database, lease_ms=NEVER_MS)
    killed_at = time.monotonic()
    await first.kill()
    await ledger.until("began", 3)
    seconds = time.monotonic() - killed_at
    ledger.release()
    assert await client.wait(again.id) == 2
    once = await until_job(client, once, lambda job: job.ended_at)
    assert (once.state, errors(once), len(ledger.entries("began"))) == ("failed", ["HostLost"], 3)
    return seconds


async def test_on_one_machine_a_takeover_does_not_wait_for_the_lease(
    database, client, ledger, spawn
):
    await take_over(database, client, ledger, spawn)


@soak
async def test_soak_a_takeover_is_within_two_seconds(database, client, ledger, spawn):
    print(f"taken over in {(seconds := await take_over(database, client, ledger, spawn)):.2f} s")
    assert seconds < 2
