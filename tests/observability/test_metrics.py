"""`get_metrics`, and the Prometheus collector."""

import asyncio
import math
from collections import Counter
from contextlib import suppress
from time import monotonic

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import yatta
from observability.watched import samples_in
from support import jobs
from support.door import until
from yatta._core.stats import BOUNDS_S, MAX_HANDLERS, Distribution
from yatta.runtime._observe.metrics import from_report
from yatta.runtime._observe.report import MAX_INCIDENTS, History, Incident, describe

JOBS = yatta.define_subsystem("jobs", jobs)


class MadeUp:
    def __init__(self, name):
        self.__qualname__ = name

    def __call__(self):
        pass


def by_name(runtime):
    return {f"{each.subsystem}.{each.handler}": each for each in runtime.get_metrics().handlers}


def outcomes(runtime):
    return {
        name: {outcome: count for outcome, count in each.outcomes.items() if count}
        for name, each in by_name(runtime).items()
    }


async def test_each_outcome_is_counted_once(start, door):
    runtime = await start(JOBS)
    await runtime.run(jobs.echo, 1)
    with pytest.raises(ValueError, match="no"):
        await runtime.run(jobs.throw, ValueError, "no")
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.run(jobs.segfault)
    held, _ = runtime.submit(jobs.hold, door.path), await door.arrival()
    with pytest.raises(yatta.TaskTimeoutError):
        await runtime.options(timeout_ms=1).run(jobs.pid)
    held.cancel()
    runtime.pause_work()
    with pytest.raises(yatta.WorkPausedError):
        await runtime.run(jobs.echo, 1)
    await runtime.shutdown()  # the counts outlive it
    assert outcomes(runtime) == {
        "jobs.echo": {"ok": 1, "refused": 1},
        "jobs.hold": {"cancelled": 1},
        "jobs.pid": {"timeout": 1},
        "jobs.segfault": {"crash": 1},
        "jobs.throw": {"error": 1},
    }


async def test_queue_time_is_apart_from_run_time(start, door):
    """Each bound follows from the order of events, however slow the machine is."""
    runtime = await start(JOBS)
    called_at = monotonic()
    held, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    queued, began_by = runtime.submit(jobs.pid), monotonic()
    await until(lambda: runtime.get_metrics().workers[0].tasks[0].age_ms > 50)
    released_at = monotonic()
    visitor.release()
    await asyncio.gather(held, queued)
    ended_by, hold, pid = monotonic(), by_name(runtime)["jobs.hold"], by_name(runtime)["jobs.pid"]
    assert hold.queue_time.sum_ms <= (began_by - called_at) * 1000
    assert min(hold.run_time.sum_ms, pid.queue_time.sum_ms) >= (released_at - began_by) * 1000
    assert pid.run_time.sum_ms <= (ended_by - released_at) * 1000
    assert pid.run_time.buckets[-1] == (float("inf"), 1)


async def test_it_answers_while_every_worker_is_stuck(start, door):
    runtime = await start(JOBS, io_workers=1, on_timeout="kill")
    io = yatta.define_subsystem("io", jobs, workload="io")
    await runtime.register_subsystem(io)
    calls = [
        asyncio.ensure_future(runtime.execute(*names, door.path))
        for names in (("jobs", "stick_in_c"), ("io", "block_the_loop"))
    ]
    visitors = [await door.arrival() for _ in calls]
    metrics = runtime.get_metrics()
    assert metrics.active == 2
    assert {each.pid for each in metrics.workers} == {each.pid for each in visitors}
    assert [each.tasks[0].handler for each in metrics.workers] == ["stick_in_c", "block_the_loop"]
    assert all(each.memory_bytes and each.cpu_ms is not None for each in metrics.workers)

    calls[0].cancel()
    await until(lambda: runtime.get_metrics().incidents)
    next(each for each in visitors if each.pid == metrics.workers[1].pid).kill()
    await asyncio.gather(*calls, return_exceptions=True)
    metrics = runtime.get_metrics()
    assert [each.kind for each in metrics.incidents] == ["kill", "crash"]
    assert [each.restarts for each in metrics.workers] == [1, 1]


async def test_incidents_have_a_cause_and_a_stack_and_are_bounded(start):
    runtime = await start(JOBS)
    with pytest.raises(yatta.MountError):
        await runtime.register_subsystem(yatta.define_subsystem("bad", jobs, setup="throw"))
    with pytest.raises(yatta.WorkerCrashError):
        await runtime.run(jobs.segfault)
    mount, crash = runtime.get_metrics().incidents
    assert (mount.kind, "TypeError" in mount.stack) == ("failed_mount", True)
    assert ("SIGSEGV" in crash.cause, "in segfault" in crash.stack) == (True, True)

    history = History()
    for number in range(MAX_INCIDENTS + 5):
        history.incidents.append(Incident(number, "crash", "cpu-0", "It died.", None))
    assert [each.time for each in from_report(describe(history, [], 0)).incidents][:1] == [5]
    assert history.incidents.counts == {"crash": MAX_INCIDENTS + 5}


async def test_made_up_names_cannot_grow_the_labels(start):
    runtime = await start(JOBS)
    for number in range(20):
        for names in (("jobs", f"no_{number}"), (f"no_{number}", "echo")):
            with pytest.raises(yatta.HandlerNotFoundError):
                await runtime.execute(*names)
    refused = {"refused": 20}
    assert outcomes(runtime) == {"(other).(other)": refused, "jobs.(other)": refused}
    await asyncio.gather(*(runtime.run(MadeUp(f"n{n}")) for n in range(MAX_HANDLERS + 30)))
    assert outcomes(runtime)["cpu-pool.(other)"] == {"ok": 30}


async def test_the_collector_follows_the_conventions(start):
    runtime, registry = await start(JOBS), CollectorRegistry()
    registry.register(yatta.prometheus.Collector(runtime))
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(yatta.prometheus.Collector(runtime))
    await runtime.run(jobs.echo, 1)
    with suppress(yatta.WorkerCrashError):
        await runtime.run(jobs.segfault)
    samples = samples_in((await asyncio.to_thread(generate_latest, registry)).decode())
    assert samples["yatta_tasks_total", "echo", "ok", "jobs"] == 1
    assert samples["yatta_task_queue_seconds_bucket", "echo", "+Inf", "jobs"] == 1
    ran_ms = by_name(runtime)["jobs.echo"].run_time.sum_ms
    assert samples["yatta_task_run_seconds_sum", "echo", "jobs"] == pytest.approx(
        ran_ms / 1000, abs=1e-6
    )
    assert [samples["yatta_incidents_total", kind] for kind in ("crash", "kill")] == [1, 0]
    assert samples["yatta_worker_restarts", runtime.get_metrics().workers[0].id] == 1
    assert samples["yatta_pool_restarts_total", "cpu-pool"] == 1
    assert samples["yatta_workers_killed_total", "segfault", "jobs"] == 1
    assert (
        samples["yatta_tasks_shed_total", "echo", "jobs"],
        samples["yatta_memory_kills_total",],
    ) == (0, 0)


def test_a_time_is_counted_in_the_first_bucket_that_holds_it():
    for bucket, bound_s in enumerate(BOUNDS_S[:-1]):
        times = Distribution()
        for seconds in (bound_s, math.nextafter(bound_s, math.inf), 0.0):
            times.add(seconds)
        assert times.read() == (Counter([bucket, bucket + 1, 0]), pytest.approx(2 * bound_s))
