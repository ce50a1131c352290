"""The project's own tests, for Django's test runner. None may reach the real queue."""

from tempfile import TemporaryDirectory

from django.db import connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase, override_settings

import yatta
from shop import tasks
from shop.jobs import jobs, runtime
from shop.models import Order
from yatta.jobs._control import queue_control_of

ECHO = yatta.ref("default", "shop.tasks.echo")


def is_stored(result):
    return result.id in {job.id for job in jobs.blocking.list()}


class WithNoDatabase(SimpleTestCase):
    def test_tasks_and_jobs_share_the_scratch_queue(self):
        assert is_stored(tasks.echo.enqueue())
        assert is_stored(tasks.echo.using(backend="atomic").enqueue())
        assert tasks.echo.get_result(jobs.blocking.enqueue(ECHO, 1).id).args == [1]

    @override_settings(TASKS={})
    def test_overriding_the_setting_does_not_expose_the_real_queue(self):
        assert is_stored(jobs.blocking.enqueue(ECHO))

    def test_a_queue_of_the_test_s_own_is_left_alone(self):
        with TemporaryDirectory() as folder:
            assert not queue_control_of(yatta.jobs.JobQueue(f"{folder}/own.db")).is_scratch()


class InATestCase(TestCase):
    def test_the_test_s_own_transaction_holds_nothing_back(self):
        assert is_stored(tasks.echo.enqueue())

    async def test_nor_does_it_in_an_async_test(self):
        result = await tasks.echo.aenqueue()
        assert (await jobs.get(result.id)).state == "waiting"

    def test_the_project_s_transaction_needs_its_callbacks_run(self):
        for each in tasks.echo, tasks.echo.using(backend="atomic"):
            with self.captureOnCommitCallbacks(execute=True):
                with transaction.atomic():
                    kept = each.enqueue()
                with transaction.atomic():
                    dropped = each.enqueue()
                    transaction.set_rollback(True)
                assert not is_stored(kept)
            assert (is_stored(kept), is_stored(dropped)) == (True, False)

    def test_a_job_may_be_given_the_test_database_s_connection(self):
        assert is_stored(jobs.blocking.options(connection=connection.connection).enqueue(ECHO))


class InATransactionTestCase(TransactionTestCase):
    def test_a_task_is_stored_by_the_commit(self):
        with transaction.atomic():
            result = tasks.echo.enqueue()
            assert not is_stored(result)
        assert is_stored(result)

    async def test_inline_workers_run_the_tasks(self):
        await Order.objects.acreate(customer="ada", cents=5)
        with yatta.testing.inline(runtime):
            async with runtime, jobs:
                assert await jobs.wait((await tasks.total.aenqueue("ada")).id) == 5
                assert await jobs.wait((await tasks.count.aenqueue("ada")).id) == [1, 1]
                inner_id = await jobs.wait((await tasks.enqueue_another.aenqueue()).id)
                assert await jobs.wait(inner_id) == [["from a worker"], {}]
