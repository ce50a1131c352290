"""What a handler can learn and tell while it runs: its task, progress, logs and context."""

import logging
from contextvars import ContextVar

import pytest

import yatta
from support import everyday, jobs
from support.everyday import request_id


@pytest.fixture(params=["cpu", "io"])
async def runtime(request, start):
    subsystem = yatta.define_subsystem("jobs", everyday, workload=request.param)
    return await start(subsystem, io_workers=1, context=[request_id])


def orders_log(caplog):
    return [record for record in caplog.records if record.name == "shop.orders"]


async def test_a_handler_knows_its_task(runtime):
    *names, remaining_ms = await runtime.options(timeout_ms=50_000).run(everyday.introspect)
    assert names in (["jobs", "introspect", 1, "cpu-1"], ["jobs", "introspect", 1, "io-1"])
    assert 1 <= remaining_ms <= 50_000
    assert (await runtime.options(timeout_ms=0).run(everyday.introspect))[-1] is None
    assert await runtime.options(retries=1).run(everyday.attempt_that_survives) == 2
    with pytest.raises(RuntimeError, match="only in a handler"):
        yatta.current_task()


async def test_progress_comes_before_the_result(runtime, caplog):
    seen = []
    await runtime.options(on_progress=lambda *progress: seen.append(progress)).run(
        everyday.count_to, 3
    )
    assert seen == [(1, 3), (2, 3), (3, 3)]
    assert await runtime.run(everyday.count_to, 3) == everyday.count_to(3) == 3
    assert await runtime.options(on_progress=lambda *_: 1 / 0).run(everyday.count_to, 1) == 1
    assert "ZeroDivisionError" in caplog.text


async def test_records_come_before_the_result_at_the_hosts_levels(runtime, caplog):
    assert not await runtime.run(everyday.chatter)
    (failure,) = orders_log(caplog)
    assert (failure.handler, failure.graph_id, failure.funcName) == ("chatter", "jobs", "chatter")
    assert failure.worker_id in ("cpu-1", "io-1")
    assert "ZeroDivisionError: division by zero" in caplog.text

    caplog.clear()
    with caplog.at_level(logging.DEBUG, "shop"):
        assert await runtime.run(everyday.chatter)
    debug, info, _ = orders_log(caplog)
    assert (debug.getMessage(), info.getMessage()) == ("debug detail", "info 5%")
    assert (info.order, "lock" in info.lock) == ({"id": 7}, True)
    assert not await runtime.run(everyday.chatter)


async def test_context_reaches_the_handler_and_the_hosts_filters(runtime, caplog):
    def stamp(record):
        record.request = request_id.get()
        return True

    caplog.handler.addFilter(stamp)
    calls = []
    for name, handler in (("a", everyday.whose_request), ("b", everyday.whose_request_async)):
        token = request_id.set(name)
        calls.append(runtime.submit(handler))
        request_id.reset(token)
    assert [await call for call in calls] == ["a", "b"]
    assert await runtime.run(everyday.whose_request) == "none"
    assert sorted(record.request for record in orders_log(caplog)) == ["a", "b", "none"]


async def test_a_flood_of_logs_holds_up_no_other_call_and_can_be_stopped(
    runtime, door, monkeypatch
):
    monkeypatch.setattr(everyday.log, "propagate", False)
    monkeypatch.setattr(everyday.log, "handlers", [logging.NullHandler()])
    flood, visitor = runtime.submit(everyday.babble, door.path), await door.arrival()
    other = jobs.echo if runtime.get_topology().subsystems[0].role == "io-pool" else jobs.echo_async
    for number in range(20):
        assert await runtime.run(other, number) == number
    flood.cancel()
    await visitor.leaves()


async def test_a_context_variable_that_no_module_holds_is_refused(start):
    with pytest.raises(ValueError, match="ContextVar 'local'"):
        await start(context=[ContextVar("local")])
