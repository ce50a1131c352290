"""Run with unittest, in a copy of the project, while `yatta work` runs its jobs."""

import asyncio
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import TestCase

import django
from django.db import transaction
from django.tasks import default_task_backend, task
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.tasks.signals import task_enqueued
from django.test import override_settings

import yatta

django.setup()

from shop import more, tasks  # noqa: E402
from shop.jobs import jobs  # noqa: E402
from shop.models import Order, OutOfStock, Size  # noqa: E402

raises = TestCase().assertRaisesRegex


@task
def unknown_to_workers():
    pass


def ended(result):
    with suppress(yatta.jobs.JobFailedError, yatta.jobs.JobCancelledError, yatta.PayloadError):
        jobs.blocking.wait(result.id, timeout_ms=30_000)
    result.refresh()
    return result


def begun(result):
    while not Path(f"signals-{result.id}").exists():
        time.sleep(0.01)
    return result


def signals(result):
    return Path(f"signals-{result.id}").read_text().splitlines()


def classes(result):
    return [each.exception_class for each in result.errors]


class Checks(TestCase):
    def test_plain_and_async_tasks_use_the_orm_in_each_pool(self):
        Order.objects.create(customer="ada", cents=5)
        for queue in "default", "io":
            result = tasks.total.using(queue_name=queue).enqueue("ada")
            assert (result.status, result.attempts, result.backend) == ("READY", 0, "default")
            assert ended(result).return_value == 5
            assert result.enqueued_at <= result.started_at <= result.finished_at
            assert tasks.total.get_result(result.id).task.queue_name == queue
            assert signals(result) == ["Backend RUNNING 0", "Backend SUCCESSFUL 0"]
            assert ended(tasks.count.using(queue_name=queue).enqueue("ada")).return_value == [1, 1]

    def test_the_async_methods_and_the_signal_for_enqueuing(self):
        async def use(backend):
            result = await tasks.echo.using(backend=backend).aenqueue(1)
            await jobs.wait(result.id)
            await result.arefresh()
            return result

        def note(task_result, **_):
            seen.append(task_result.id)

        seen = []
        task_enqueued.connect(note)
        results = [asyncio.run(use("default")), asyncio.run(use("atomic"))]
        results.append(ended(tasks.echo.enqueue(1)))
        assert [each.return_value for each in results] == [[[1], {}]] * 3
        assert seen == [each.id for each in results]

    def test_arguments_are_stored_as_django_would(self):
        result = tasks.echo.enqueue(Size.LARGE, {1: b"a"}, function=(2,), task=3)
        assert ended(result).return_value == [["large", {"1": "a"}], {"function": [2], "task": 3}]
        with raises(TypeError, "Unsupported type"):
            tasks.echo.enqueue(Order())

    def test_a_retry_sees_its_context(self):
        result = ended(tasks.second_time.enqueue())
        assert result.return_value == [result.id, result.worker_ids, 1, True]
        assert (result.attempts, classes(result)) == (2, [OutOfStock])
        assert "in second_time" in result.errors[0].traceback
        assert [line.split()[1] for line in signals(result)] == [
            "RUNNING", "FAILED", "RUNNING", "SUCCESSFUL"
        ]  # fmt: skip

    def test_each_failure_has_its_class(self):
        for how, expected in (
            ("raise", [KeyError] * 2),
            ("group", [ExceptionGroup] * 2),
            ("crash", [yatta.WorkerCrashError] * 2),
            ("unstorable", [yatta.jobs.GiveUp]),
        ):
            result = ended(tasks.fail.enqueue(how))
            assert (result.status, classes(result)) == ("FAILED", expected)

    def test_a_deadline_and_a_cancellation_interrupt_the_task(self):
        for hold in tasks.hold, tasks.hold_async:
            held = [hold.using(backend="hurried", queue_name=q) for q in ("default", "io")]
            for result in [each.enqueue("never") for each in held]:
                assert classes(ended(result)) == [yatta.TaskTimeoutError]
        jobs.blocking.cancel((result := begun(tasks.hold.enqueue("never"))).id)
        ended(tasks.echo.enqueue())  # so the only worker is free again
        assert (ended(result).status, classes(result)) == ("FAILED", [yatta.jobs.JobCancelledError])

    def test_priority_orders_tasks_that_are_due(self):
        due = datetime.now(UTC) + timedelta(seconds=0.2)
        with transaction.atomic():
            low, high = (
                tasks.echo.using(backend="atomic", priority=each, run_after=due).enqueue()
                for each in (-1, 1.0)
            )
        assert due <= ended(high).started_at <= ended(low).started_at

    def test_a_naive_time_is_in_the_project_s_zone(self):
        noon = datetime(2999, 1, 1, 12)  # noqa: DTZ001
        with override_settings(USE_TZ=False):
            result = tasks.echo.using(run_after=noon).enqueue()
        assert result.enqueued_at.tzinfo is None
        assert jobs.blocking.get(result.id).run_at == datetime(2999, 1, 1, 3, tzinfo=UTC)

    def test_a_task_commits_and_rolls_back_with_the_project_s_transaction(self):
        total = tasks.total.using(backend="atomic")
        with transaction.atomic():
            kept = total.enqueue("bob")
            Order.objects.create(customer="bob", cents=7)
            with suppress(OutOfStock), transaction.atomic():
                dropped = total.enqueue("bob")
                raise OutOfStock
        assert ended(kept).return_value == 7
        with raises(TaskResultDoesNotExist, dropped.id):
            dropped.refresh()

    def test_a_task_can_enqueue_and_a_job_can_name_a_task(self):
        inner = tasks.echo.get_result(ended(tasks.enqueue_another.enqueue()).return_value)
        assert ended(inner).args == ["from a worker"]
        job = jobs.blocking.enqueue(yatta.ref("default", "shop.tasks.total"), "nobody")
        assert jobs.blocking.wait(job.id) == 0
        assert ended(more.elsewhere.using(backend="default").enqueue()).return_value == "found"

    def test_a_task_s_own_transactions_decide_what_it_enqueues(self):
        dropped, kept = ended(tasks.enqueue_in_transactions.enqueue()).return_value
        assert ended(tasks.echo.get_result(kept)).return_value == [["kept"], {}]
        with raises(TaskResultDoesNotExist, dropped):
            tasks.echo.get_result(dropped)

    def test_a_result_that_was_not_stored_raises(self):
        refreshed = ended(tasks.repeat.enqueue("x", 2 << 20))
        for result in refreshed, tasks.repeat.get_result(refreshed.id):
            assert result.status == "SUCCESSFUL"
            with raises(yatta.PayloadError, "could not be stored"):
                _ = result.return_value
        assert ended(tasks.repeat.enqueue(None, 1)).return_value is None

    def test_signals_name_the_backend_s_own_class(self):
        for each in tasks.audited, tasks.audited_async:
            assert signals(ended(each.enqueue())) == ["Audited RUNNING 0", "Audited SUCCESSFUL 0"]

    def test_only_declared_tasks_run_and_no_row_imports_anything(self):
        with raises(InvalidTask, "Workers would not find shop.checks.unknown_to_workers"):
            unknown_to_workers.enqueue()
        names = "shop.tasks.undeclared", "this.s", "_handlers_of_project"
        rows = [jobs.blocking.enqueue(yatta.ref("default", name)) for name in names]
        result = ended(tasks.echo.enqueue())
        for job_id in "", "nonsense", *(each.id for each in rows):
            with raises(TaskResultDoesNotExist, "(?i)job"):
                default_task_backend.get_result(job_id)
        with raises(TaskResultMismatch, "echo"):
            tasks.total.get_result(result.id)
        assert [jobs.blocking.get(each.id).attempts for each in rows] == [()] * 3

        failed = ended(tasks.fail.enqueue("raise"))
        with django.db.connection.cursor() as cursor:
            forged = '{"type_name": "s", "traceback": "this.s: forged"}'
            cursor.execute("UPDATE yatta_jobs SET error = %s WHERE id = %s", [forged, failed.id])
        with raises(ValueError, "'this.s' is not an exception"):
            classes(ended(failed))
        assert "this" not in sys.modules
