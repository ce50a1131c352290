"""Run one class with unittest, in a copy of the project. Nothing runs the jobs."""

from contextlib import closing
from unittest import TestCase, mock

import django
from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import IntegrityError, connection, transaction
from django.tasks.exceptions import TaskResultDoesNotExist

import yatta
from jobs.tools import sql

django.setup()

from shop.jobs import jobs  # noqa: E402
from shop.models import Order  # noqa: E402
from shop.tasks import echo  # noqa: E402

raises = TestCase().assertRaisesRegex


def stored(*results):
    ids = {job.id for job in jobs.blocking.list(limit=1000)}
    return [each.id in ids for each in results]


class Anywhere:
    def test_a_first_task_may_follow_a_write_and_makes_the_tables(self):
        with transaction.atomic():
            Order.objects.create(customer="first")
            result = echo.enqueue()
        assert stored(result) == [True]

    def test_outside_a_transaction_a_task_is_stored_at_once(self):
        assert stored(echo.enqueue(), async_to_sync(echo.aenqueue)()) == [True, True]

    def test_a_task_is_found_only_after_the_commit(self):
        with transaction.atomic():
            result = echo.using(priority=3).enqueue(1, a=2)
            assert (result.status, result.args, result.kwargs) == ("READY", [1], {"a": 2})
            with raises(TaskResultDoesNotExist, result.id):
                result.refresh()
        found = echo.get_result(result.id)
        assert (found.status, found.args, found.kwargs) == ("READY", [1], {"a": 2})
        query = f"SELECT priority, max_attempts FROM yatta_jobs WHERE id = {result.id}"
        assert sql(settings.QUEUE, query) == [(3, 2)]

    def test_a_rollback_takes_only_the_tasks_of_its_own_block(self):
        for enqueue in echo.enqueue, async_to_sync(echo.aenqueue):
            with transaction.atomic():
                before = enqueue()
                with transaction.atomic():
                    with transaction.atomic():
                        inner = enqueue()
                    transaction.set_rollback(True)
                with transaction.atomic():
                    after = enqueue()
            with transaction.atomic():
                outer = enqueue()
                transaction.set_rollback(True)
            assert stored(before, inner, after, outer) == [True, False, True, False]

    def test_a_broken_transaction_refuses_a_task(self):
        with transaction.atomic():
            with raises(IntegrityError, "customer"):
                Order.objects.create(customer=None)
            with raises(transaction.TransactionManagementError, "An error occurred"):
                echo.enqueue()

    def test_bad_arguments_raise_before_the_commit(self):
        with transaction.atomic():
            with raises(TypeError, "Unsupported type"):
                echo.enqueue(object())
            assert connection.run_on_commit == []


class Shared(Anywhere, TestCase):
    def test_the_row_is_in_the_transaction(self):
        for each in echo, echo.using(backend="atomic"):
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("SELECT count(*) FROM yatta_jobs WHERE id = %s", [each.enqueue().id])
                assert cursor.fetchone() == (1,)

    def test_with_autocommit_off_a_task_is_in_the_manual_transaction(self):
        with closing(connection):
            transaction.set_autocommit(False)
            dropped = echo.enqueue()
            transaction.rollback()
        assert stored(dropped) == [False]

    def test_a_loop_over_a_query_can_enqueue_and_write(self):
        Order.objects.bulk_create(Order(customer="many") for _ in range(5))
        for order in Order.objects.filter(customer="many").iterator(chunk_size=1):
            echo.enqueue(order.id)
            order.save()


class Apart(Anywhere, TestCase):
    def test_a_reserved_id_goes_to_no_other_job(self):
        with transaction.atomic():
            reserved = echo.enqueue("reserved")
            other = jobs.blocking.enqueue(yatta.ref("default", "other"))
        assert other.id != reserved.id
        assert jobs.blocking.get(reserved.id).args == ["reserved"]

    def test_a_failure_to_write_after_the_commit_is_raised(self):
        away = mock.patch(
            "yatta.jobs._stores.store.Store.insert", side_effect=yatta.db.DatabaseError("away")
        )
        with raises(yatta.db.DatabaseError, "away") as caught, away, transaction.atomic():
            order = Order.objects.create(customer="ada")
            result = echo.enqueue()
        assert f"shop.tasks.echo (id {result.id})" in caught.exception.__notes__[0]
        order.refresh_from_db()

    def test_with_autocommit_off_a_task_is_not_left_to_a_hook_that_may_never_run(self):
        with closing(connection):
            transaction.set_autocommit(False)
            with transaction.atomic():
                result = echo.enqueue()
            transaction.commit()
        assert stored(result) == [True]


class InAnotherAlias(TestCase):
    def test_a_task_follows_whichever_transaction_is_open(self):
        for alias in "other", "default":
            with transaction.atomic(alias):
                kept = echo.enqueue()
            with transaction.atomic(alias):
                dropped = echo.enqueue()
                transaction.set_rollback(True, alias)
            assert stored(kept, dropped) == [True, False]
