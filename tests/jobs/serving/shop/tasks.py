import asyncio
import os
import signal
import time

from django.db import transaction
from django.dispatch import receiver
from django.tasks import task
from django.tasks.signals import task_finished, task_started

import yatta
from shop.models import Order, OutOfStock


@receiver([task_started, task_finished])
def note(sender, task_result, **kwargs):
    with open(f"signals-{task_result.id}", "a") as file:
        print(sender.__name__, task_result.status, len(task_result.errors), file=file)
    raise RuntimeError("a receiver's failure is not the task's")


@task
def total(customer):
    return sum(order.cents for order in Order.objects.filter(customer=customer))


@task(takes_context=True)
async def count(context, customer):
    return context.attempt, await Order.objects.filter(customer=customer).acount()


@task
def echo(*args, **kwargs):
    return args, kwargs


@task(takes_context=True)
def second_time(context):
    if context.attempt == 1:
        raise OutOfStock("tea\nKeyError: only part of the message")
    result = context.task_result
    return result.id, result.worker_ids, len(result.errors), bool(result.enqueued_at)


@task
def fail(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "unstorable":
        return {1}
    if how == "group":
        raise ExceptionGroup("several", [OutOfStock()])
    raise KeyError(how)


@task
def hold(file):
    while not os.path.exists(file):
        time.sleep(0.01)


@task
async def hold_async(file):
    await asyncio.Event().wait()


@task
def enqueue_another():
    return echo.enqueue("from a worker").id


@task
def enqueue_in_transactions():
    with transaction.atomic():
        dropped = echo.enqueue("dropped")
        transaction.set_rollback(True)
    with transaction.atomic():
        kept = echo.enqueue("kept")
    return dropped.id, kept.id


@task
def repeat(text, times):
    return text and text * times


@task(backend="audited")
def audited():
    pass


@task(backend="audited")
async def audited_async():
    pass


def undeclared():
    open("ran", "x").close()


@task
def apologise(job_id):
    return job_id


@task
@yatta.jobs.job(max_attempts=5, backoff_ms=0, retry_on=KeyError, on_failure=apologise)
def hesitate(path):
    if not os.path.exists(path):
        os.mkdir(path)
        raise yatta.jobs.Later(0)
    raise KeyError
