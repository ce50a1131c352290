"""Deadlines that pass just as their tasks finish, with bystanders alongside and next in line."""

import asyncio
from collections import Counter
from random import Random
from time import monotonic

import pytest

import yatta
from chaos import ledger
from support.door import ready_pids
from support.server import SOAK

pytestmark = pytest.mark.timeout(600)

DEADLINES = 5_000 if SOAK else 100
TIMEOUT_S = 0.002
STEP_S = 0.00002


@pytest.mark.parametrize("style", ["", "_async"], ids=["def", "async-def"])
@pytest.mark.parametrize("role", ["cpu", "io"])
async def test_soak_an_interrupt_never_hits_the_wrong_task(
    start, tmp_path, monkeypatch, role, style
):
    monkeypatch.setenv("LEDGER", ledger.create(tmp_path, 3 * DEADLINES))
    runtime = await start(
        yatta.define_subsystem("work", "chaos.work", workload=role, setup="setup"),
        **{"cpu_workers": 0, f"{role}_workers": 1},
        io_concurrency=2,  # one bystander runs alongside, and one gets the thread that was aimed at
        kill_grace_ms=60_000,
    )
    workers, random, late = ready_pids(runtime), Random(0), set()
    hurried = runtime.options(timeout_ms=TIMEOUT_S * 1000)

    offset_s = 0.001
    for number in range(0, 3 * DEADLINES, 3):
        moment = monotonic() + TIMEOUT_S + offset_s + random.uniform(-10, 10) * STEP_S
        target, *bystanders = await asyncio.gather(
            hurried.execute("work", f"finish_at{style}", number, moment),
            runtime.execute("work", f"finish_at{style}", number + 1, moment + 0.001),
            runtime.execute("work", f"linger{style}", number + 2, 0.0005),
            return_exceptions=True,
        )
        assert bystanders == [number + 1, number + 2]
        # Homes in on the moment at which half are late, however long this machine takes.
        if isinstance(target, yatta.TaskTimeoutError):
            late.add(number)
            offset_s -= STEP_S * target.started
        else:
            assert target == number
            offset_s += STEP_S

    assert ready_pids(runtime) == workers
    await runtime.shutdown()

    begun, finished, interrupted = ledger.read(tmp_path)
    assert max(begun) == 1
    assert {number for number, count in enumerate(interrupted) if count} <= late
    fates = Counter(
        "finished anyway" if finished[n] else "interrupted" if begun[n] else "never began"
        for n in late
    )
    print(
        f"\n{DEADLINES} deadlines on {role}, finish_at{style}: {DEADLINES - len(late)} in time; "
        f"late: {dict(fates)}; no bystander was hit."
    )
