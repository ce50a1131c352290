"""Every fault at once, under load. YATTA_SOAK=1 gives the full size, and YATTA_SEED another run."""

import asyncio
import gc
import logging
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from random import Random

import psutil
import pytest

import yatta
from chaos import ledger, work
from chaos.callers import FAULTS, HANG_S, Callers, Told
from chaos.monkey import Monkey
from support.door import ready_pids, until
from support.server import SOAK

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and RLIMIT_AS"),
]

SEED = int(os.environ.get("YATTA_SEED", "0"))
# Each round has every fault.
ROUNDS, KILLS_A_ROUND, ANSWERS = (50, 20, 1_000_000) if SOAK else (1, 3, 5_000)
MAX_CALLS = 2 * ANSWERS + 200_000
POOLS = {
    "cpu": {"workload": "cpu", "on_crash": "requeue"},
    "io": {"workload": "io", "on_crash": "requeue"},
    "model": {"workload": "dedicated"},
    "fragile": {"workload": "dedicated", "on_timeout": "kill"},
}
WORKERS = 6
# A stream is also stopped when one of its items is lost to a shortage.
MAY_BE_INTERRUPTED = (Told.TIMEOUT, Told.CANCELLED, Told.NO_RESOURCES)


async def test_soak_chaos_loses_no_call_repeats_none_and_leaks_nothing(
    tmp_path, caplog, monkeypatch
):
    # Log only errors. pytest keeps every record, so one for each worker's death would look like a
    # leak.
    caplog.set_level(logging.ERROR, "yatta")
    print(f"\nYATTA_SEED={SEED}")
    random = Random(SEED)
    monkeypatch.setenv("LEDGER", ledger.create(tmp_path, MAX_CALLS))
    runtime = make_runtime()
    callers, monkey = Callers(runtime, random, MAX_CALLS), Monkey(runtime, random)
    before = holdings()
    async with runtime:
        await inject_faults(callers, monkey, random, rounds=1 if SOAK else 0)  # to warm the host up
        await recover(runtime)
        warm = memory()
        await inject_faults(callers, monkey, random, ROUNDS)
        await recover(runtime)
        grown = [now - then for now, then in zip(memory(), warm, strict=True)]

    assert not monkey.survivors()
    assert holdings() == before
    assert not caplog.records
    runs = compare(callers, tmp_path)
    told = Counter(Told(each).name.lower() for each in callers.told[: callers.calls])
    print(f"{callers.calls} calls, {runs} runs. Callers were told: {dict(told)}")
    print(f"Faults: {dict(monkey.faults + callers.faults)}")
    print(f"The host grew by {grown[0]} objects and {grown[1] / 2**20:.1f} MiB.")
    assert grown[0] < 5_000
    assert grown[1] < 64 * 2**20


def make_runtime():
    define = partial(yatta.define_subsystem, entrypoint="chaos.work", setup="setup")
    return yatta.create_runtime(
        subsystems=[define(name, **options) for name, options in POOLS.items()],
        cpu_workers=2,
        io_workers=2,
        io_concurrency=16,
        kill_grace_ms=50,
        drain_timeout_ms=500,
        max_worker_memory_mb=work.MEMORY_MB,
    )


async def inject_faults(callers, monkey, random, rounds):
    """Faults are paced by answers, so that a slow machine gets the same mixture."""
    outside = [monkey.kill_worker] * KILLS_A_ROUND + [monkey.kill_fork_server] * (
        KILLS_A_ROUND // 6
    )
    outside += [monkey.kill_fork_server, monkey.stop_worker, monkey.stop_fork_server]
    deck = [*outside, monkey.use_up_descriptors, *FAULTS]
    pace = ANSWERS / ROUNDS / len(deck)
    callers.over, due = False, callers.answers
    async with asyncio.TaskGroup() as group:
        for graph_id in POOLS:
            group.create_task(callers.keep_calling(graph_id))
        for _ in range(rounds):
            for fault in random.sample(deck, len(deck)):
                if fault in FAULTS:
                    group.create_task(callers.misbehave(random.choice(list(POOLS)), fault))
                else:
                    await fault()
                due += pace
                while callers.answers < due:
                    callers.progress.clear()
                    await callers.progress.wait()
        callers.over = True


async def recover(runtime):
    def recovered():
        return len(ready_pids(runtime)) == len(runtime.get_health().workers) == WORKERS

    async with asyncio.timeout(HANG_S):
        await until(recovered)
    assert runtime.get_health().ready
    assert runtime.get_active_task_count() == 0


def compare(callers, folder):
    """Read after the last worker has gone, so that a run that came late is seen too."""
    begun, finished, interrupted = ledger.read(folder)
    for number in range(callers.calls):
        told, retries, runs = Told(callers.told[number]), callers.retries[number], begun[number]
        most = {Told.NOT_STARTED: 0, Told.NO_WORKER: retries}.get(told, retries + 1)
        story = number, told, retries, runs, finished[number], interrupted[number]
        assert told is not Told.NOTHING, story
        assert (told is Told.ANSWER) <= runs <= most, story
        assert not interrupted[number] or told in MAY_BE_INTERRUPTED, story
    assert not any(begun[callers.calls :])
    return sum(begun)


def holdings():
    """Descriptors, and mappings of shared memory."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    return len(os.listdir("/dev/fd")), sum(
        "memfd:" in each or "shared_buffer" in each for each in maps
    )


def memory():
    gc.collect()
    return len(gc.get_objects()), psutil.Process().memory_info().rss
