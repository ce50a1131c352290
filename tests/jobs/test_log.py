"""No job fails, or waits for a handler that is not there, in silence."""

import logging

import pytest

import yatta
from jobs import handlers
from jobs.tools import ECHO, WORK, sql, until
from yatta.jobs import JobFailedError, JobQueue


def records(caplog, name="yatta"):
    return [each for each in caplog.records if each.name == name]


async def test_a_failed_attempt_is_a_warning_and_the_last_an_error(host, caplog):
    jobs = await host()
    job = await jobs.options(max_attempts=2, backoff_ms=0).enqueue(handlers.decline, 7)
    with pytest.raises(JobFailedError):
        await jobs.wait(job.id)
    first, last = records(caplog)
    assert (first.levelname, first.exc_info, last.levelname) == ("WARNING", None, "ERROR")
    assert isinstance(last.exc_info[1], ValueError)
    assert "in decline" in caplog.text
    for record in first, last:
        [line] = record.getMessage().splitlines()
        assert "order 7 was declined" in line
    assert [each.job_id for each in (first, last, *records(caplog, "shop"))] == [job.id] * 4


async def test_sentry_sees_a_job_that_fails_for_good(host):
    import sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration

    events = []
    client = sentry_sdk.Client(
        "http://key@127.0.0.1/1",
        before_send=lambda event, _: events.append(event),  # and so nothing is sent
        default_integrations=False,
        integrations=[LoggingIntegration(event_level=logging.ERROR)],
        send_client_reports=False,
    )
    sentry_sdk.get_global_scope().set_client(client)
    try:
        jobs = await host()
        job = await jobs.enqueue(handlers.give_up)
        with pytest.raises(JobFailedError):
            await jobs.wait(job.id)
    finally:
        sentry_sdk.get_global_scope().set_client(None)
        client.close()
    [event] = events
    assert (event["exception"]["values"][-1]["type"], event["extra"]["job_id"]) == (
        "GiveUp",
        job.id,
    )


async def test_a_job_that_is_lost_with_its_host_is_logged(host, client, database, caplog):
    again, last = await client.enqueue_many(ECHO, [1, 2])
    lost = "state = 'running', host = '0123456789abcdef', claims = 1, attempt = 1, began_at = 1"
    sql(database, f"UPDATE yatta_jobs SET {lost}")
    sql(database, f"UPDATE yatta_jobs SET attempts_left = 0 WHERE id = {last.id}")
    await host()
    await client.wait(again.id)
    logged = {each.job_id: (each.levelno, bool(each.exc_info)) for each in records(caplog)}
    assert logged == {again.id: (logging.WARNING, False), last.id: (logging.ERROR, True)}
    assert "HostLost" in caplog.text


async def test_a_handler_that_its_subsystem_lacks_is_named_once(host, client, caplog):
    first, _ = await client.enqueue_many(yatta.ref("work", "renamed"), [1, 2])
    await client.options(delay_ms=10**9).enqueue(yatta.ref("work", "not_due"))
    await client.enqueue(yatta.ref("elsewhere", "handler"))
    await host()
    await until(lambda: records(caplog))
    later = await client.enqueue(yatta.ref("work", "also_renamed"))
    await until(lambda: "also_renamed" in caplog.text)
    assert [(each.job_id, each.handler) for each in records(caplog)] == [
        (first.id, "renamed"),
        (later.id, "also_renamed"),
    ]


async def test_a_schedule_for_a_handler_that_its_subsystem_lacks_is_an_error(
    database, start, caplog
):
    jobs = JobQueue(database, runtime=await start(WORK))
    jobs.schedule("nightly", yatta.ref("work", "reprot"), cron="0 3 1 1 *")
    jobs.schedule("elsewhere", yatta.ref("other", "report"), cron="0 3 1 1 *")
    async with jobs:
        [record] = records(caplog)
    assert (record.levelname, "'reprot'" in record.getMessage()) == ("ERROR", True)
