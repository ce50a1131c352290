"""`yatta.testing.jobs`."""

import os
from datetime import UTC, datetime, timedelta
from unittest import mock

import psutil
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import yatta
from jobs import handlers
from jobs.tools import WORK, errors
from yatta.jobs import JobQueue

HOUR = 3_600_000


@pytest.fixture
def jobs(tmp_path):
    runtime = yatta.create_runtime(subsystems=[WORK], cpu_workers=1, io_workers=0)
    yield JobQueue(tmp_path / "jobs.db", runtime=runtime)
    assert os.listdir(tmp_path) == []


def test_handlers_run_here_and_only_when_asked(jobs):
    with yatta.testing.jobs(jobs) as queue, mock.patch("time.sleep") as sleep:
        made = jobs.blocking.enqueue(handlers.sleep, 500)
        assert jobs.blocking.get(made.id).state == "waiting"
        assert [(each.id, each.state) for each in queue.run()] == [(made.id, "done")]
        sleep.assert_called_once_with(500)
        assert (queue.run(), psutil.Process().children()) == ([], [])
    with yatta.testing.jobs(jobs):
        assert jobs.blocking.list() == []


async def test_retries_delays_and_schedules_fall_due_as_time_is_advanced(jobs):
    jobs.schedule("nightly", handlers.same, cron="@daily", args=["tick"])
    with yatta.testing.jobs(jobs, datetime(2030, 1, 2, 12, tzinfo=UTC)) as queue:
        await jobs.options(backoff_ms=HOUR).enqueue(handlers.fail_until, 2)
        await jobs.options(delay_ms=2 * HOUR).enqueue(handlers.same, "delayed")
        assert queue.run() == []
        queue.advance(HOUR + 1)
        assert [errors(each) for each in queue.run()] == [["KeyError", None]]
        queue.advance(11 * HOUR)
        assert [each.result for each in queue.run()] == ["delayed", "tick"]
        assert queue.now - datetime(2030, 1, 3, tzinfo=UTC) < timedelta(seconds=1)


def test_an_app_enqueues_and_its_own_start_up_runs_no_job(jobs):
    app, runtime = FastAPI(), jobs._shared.runtime
    app.add_middleware(yatta.asgi.RuntimeMiddleware, runtime=runtime, jobs=jobs)

    @app.post("/orders")
    async def order():
        return (await jobs.enqueue(handlers.same, await runtime.run(handlers.same, 7))).id

    with yatta.testing.jobs(jobs) as queue, TestClient(app) as client:
        job_id = client.post("/orders").json()
        assert [(each.id, each.result) for each in queue.run()] == [(job_id, 7)]


def test_misuse(jobs):
    with yatta.testing.jobs(JobQueue("never-opened.db")) as queue:
        with pytest.raises(RuntimeError, match="needs a runtime"):
            queue.run()
        with pytest.raises(ValueError, match="milliseconds"):
            queue.advance(-1)
    with pytest.raises(TypeError, match="takes a JobQueue"), yatta.testing.jobs("jobs.db"):
        pass
