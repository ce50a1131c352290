"""`@job`, `Later`, `expires_ms`, and what a job knows of its enqueuer."""

import logging
from datetime import timedelta
from uuid import uuid4

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import yatta
from jobs import declared
from jobs.tools import DECLARED, WORK, errors, until, until_job
from yatta.jobs import JobFailedError, JobQueue, Later, Limit, job

MISBEHAVE = yatta.ref("declared", "misbehave")


@pytest.fixture
async def jobs(host, start):
    runtime = await start(DECLARED, WORK, context=[declared.tenant], drain_timeout_ms=0)
    return await host(runtime, max_attempts=2, backoff_ms=0)


async def failed(jobs, made):
    with pytest.raises(JobFailedError) as raised:
        await jobs.wait((await made).id)
    return raised.value.job


async def test_enqueue_wins_then_the_handler_then_the_queue(jobs, client):
    assert len((await failed(jobs, client.enqueue(MISBEHAVE, "reset"))).attempts) == 3
    once = client.options(max_attempts=1).enqueue(MISBEHAVE, "reset")
    assert len((await failed(jobs, once)).attempts) == 1
    four = client.options(max_attempts=4).enqueue(MISBEHAVE, "reset")
    assert len((await failed(jobs, four)).attempts) == 4
    plain = await failed(jobs, client.enqueue(yatta.ref("declared", "plain")))
    assert len(plain.attempts) == 2
    assert len((await failed(jobs, jobs.retry(plain.id))).attempts) == 4


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("key", ["KeyError"]),
        ("exit", ["SystemExit"]),
        ("crash", ["WorkerCrashError"] * 3),
        ("hang", ["TaskTimeoutError"] * 3),
    ],
)
async def test_only_the_handlers_own_errors_must_be_in_retry_on(jobs, how, expected):
    declared.tenant.set("acme")
    ended = await failed(jobs, jobs.options(group=7).enqueue(declared.misbehave, how))
    assert errors(ended) == expected
    [follower, _] = await jobs.list()  # it came in the same commit
    assert (follower.handler, follower.group) == ("report", "7")
    assert await jobs.wait(follower.id) == [ended.id, "acme"]


async def test_a_job_that_on_failure_made_triggers_none(jobs):
    await failed(jobs, jobs.enqueue(declared.fail_again, None))
    await failed(jobs, jobs.get((await jobs.list())[0].id))
    assert len(await jobs.list()) == 2


async def test_on_failure_may_be_in_another_subsystem(jobs):
    ended = await failed(jobs, jobs.enqueue(declared.fail_for_another_subsystem))
    assert await jobs.wait((await jobs.list())[0].id) == ended.id


async def test_a_policy_that_cannot_be_applied_keeps_the_queue_from_starting(host, start, tmp_path):
    with pytest.raises(ValueError, match=r"on_failure=jobs\.handlers\.same, which is not"):
        await host(await start(DECLARED))
    (tmp_path / "rival.py").write_text(
        "import yatta\n"
        "@yatta.jobs.job(limit=yatta.jobs.Limit('capped', running=9))\n"
        "def other(): pass"
    )
    rival = yatta.define_subsystem("rival", tmp_path / "rival.py")
    with pytest.raises(ValueError, match=r"rival\.other has .*running=9.*, but declared\.capped"):
        await host(await start(DECLARED, WORK, rival))


@pytest.mark.parametrize("workload", ["cpu", "io"])
async def test_later_spends_no_attempt_and_is_no_error(host, start, tmp_path, workload, caplog):
    subsystem = yatta.define_subsystem("declared", declared, workload=workload)
    jobs = await host(runtime := await start(subsystem, WORK, io_workers=1))
    for function in declared.later, declared.later_async:
        made = await jobs.enqueue(function, str(tmp_path / function.__name__), 50)
        assert await jobs.wait(made.id) == 1
        [attempt] = (await jobs.get(made.id)).attempts
        assert attempt.began_at >= made.run_at + timedelta(milliseconds=50)
    made = await jobs.enqueue_many(declared.later_together, [str(tmp_path / n) for n in "abc"])
    assert [await jobs.wait(each.id) for each in made] == [1, 1, 1]
    assert caplog.records == []
    with pytest.raises(Later):  # a call has nowhere to wait
        await runtime.run(declared.later, str(tmp_path / "call"), 5)


async def test_a_job_that_still_waits_expires_even_where_its_handler_is_not(
    database, host, start, client, tmp_path, caplog
):
    brief, later = client.options(expires_ms=1000), yatta.ref("declared", "later")
    async with JobQueue(database, runtime=await start(DECLARED, WORK)) as jobs:
        await jobs.wait((await jobs.enqueue(declared.whose)).id)
    await host()
    path = str(tmp_path / "once")
    ended = await failed(client, brief.options(expires_ms=1).enqueue(later, path, 0))
    assert errors(ended) == ["Expired"]
    assert (await client.list())[0].args == [ended.id]
    await until(lambda: "expired while it waited" in caplog.text)

    await client.retry(ended.id)
    await host(await start(DECLARED, WORK))
    assert await client.wait(ended.id) == 1
    postponed = brief.enqueue(later, str(tmp_path / "again"), 60_000)
    assert errors(await failed(client, postponed)) == ["Expired"]


async def test_a_job_that_has_failed_an_attempt_does_not_expire(jobs):
    made = jobs.options(expires_ms=500, backoff_ms=1200).enqueue(declared.plain)
    assert errors(await failed(jobs, made)) == ["KeyError", "KeyError"]


def test_replace_restarts_the_time_to_expire():
    runtime = yatta.create_runtime(subsystems=[DECLARED, WORK])
    jobs = JobQueue("never-opened.db", runtime=runtime)
    with yatta.testing.jobs(jobs) as queue:
        view = jobs.blocking.options(unique="k", on_duplicate="replace", expires_ms=1000, group="g")
        for _ in range(3):
            view.enqueue(declared.whose)
            queue.advance(600)
        assert [each.state for each in queue.run()] == ["done"]


async def test_a_job_has_the_context_that_can_be_stored(jobs):
    for value, expected in ((key := uuid4(), key), (object(), None), ("x" * 5000, None)):
        declared.tenant.set(value)
        assert await jobs.wait((await jobs.enqueue(declared.whose)).id) == expected


async def test_a_jobs_span_is_linked_to_its_enqueuers(host, start, client, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    await host(await start(WORK, tracing=True))
    with provider.get_tracer("web").start_as_current_span("request") as request:
        made = await client.enqueue(yatta.ref("work", "same"), 1)
    await until_job(client, made, lambda latest: latest.state == "done")
    [span] = [each for each in exporter.get_finished_spans() if each.name == "work.same"]
    assert span.parent is None
    assert [each.context.span_id for each in span.links] == [request.get_span_context().span_id]


async def test_a_subsystem_with_no_handlers_says_so(start, tmp_path, caplog):
    (tmp_path / "tasks.py").write_text(
        "class Task:\n    def __init__(self, run): self.run = run\n@Task\ndef send(): pass"
    )
    with caplog.at_level(logging.WARNING):
        await start(yatta.define_subsystem("mail", tmp_path / "tasks.py"))
    assert "The subsystem 'mail' has no handlers" in caplog.text


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda: job(max_attempts=0), "max_attempts must be from 1"),
        (lambda: job(timeout_ms="5"), "timeout_ms must be a number"),
        (lambda: job(max_retries=3), "no option 'max_retries'. It takes: max_attempts"),
        (lambda: job(3), "decorates a function"),
        (lambda: job(retry_on=[KeyError()]), "retry_on must be a class"),
        (lambda: job(limit=4), "limit must be a yatta.jobs.Limit"),
        (lambda: job(on_failure="mail.tell"), "on_failure must be a handler"),
        (lambda: job(on_failure=lambda _: None), "on_failure must be a handler"),
        (lambda: Limit("x"), "needs running, per_group, rate or ordered"),
        (lambda: Limit("", running=1), "A limit's name"),
        (lambda: Limit("x", running=0), "running must be from 1"),
        (lambda: Limit("x", rate=5), "rate and per_ms together"),
        (lambda: Limit("x", per_group=2, ordered=True), "one job at a time"),
        (lambda: Later(-1), "delay_ms must be"),
        (lambda: JobQueue("x.db", max_attempts=0), "max_attempts must be"),
        (lambda: JobQueue("x.db").options(group=1.5), "group must be a string"),
        (lambda: JobQueue("x.db").options(group="x" * 151), "at most 150"),
        (lambda: JobQueue("x.db").options(expires_ms=0), "expires_ms must be"),
    ],
)
def test_a_bad_option_is_an_error_where_it_is_written(write, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        write()
