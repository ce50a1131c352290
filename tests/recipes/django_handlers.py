"""Handlers that report on their database connections. Importing this needs the project."""

import logging
import os

from django.db import connection, transaction
from django.db.backends.signals import connection_created
from shop.models import Order

from support.jobs import _knock

_opened = []
_transactions = []


def _remember(connection, **_):
    _opened.append(connection.connection)


connection_created.connect(_remember)


def _is_open(raw):
    try:
        return raw.total_changes >= 0
    except connection.Database.ProgrammingError:
        return False


def connections():
    """Whether each connection that this worker has made is still open."""
    return [_is_open(raw) for raw in _opened]


def count(_=None):
    return Order.objects.count()


async def count_async(_=None):
    return await Order.objects.acount()


def rows():
    yield from Order.objects.values_list("cents", flat=True).iterator(chunk_size=1)


async def rows_async():
    async for order in Order.objects.aiterator(chunk_size=1):
        yield order.cents


def double(order):
    order.cents *= 2
    order.save()
    return order


def fail():
    Order.objects.get(customer="nobody")


def queries_logged():
    return len(connection.queries)


def leave_a_transaction_open():
    _transactions.append(transaction.atomic())
    _transactions[-1].__enter__()
    Order.objects.all().delete()


def query_and_spin(door):
    count()
    with _knock(door):
        while True:
            pass


def inherited():
    return os.environ["CONNECTED_IN"] != str(os.getpid()), connection.connection is not None


def log(name):
    logging.getLogger(name).warning("from %s", name)
