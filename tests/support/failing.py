"""Handlers that raise and log things that are hard to carry to the host."""

import dataclasses
import errno
import importlib
import json
import logging
import multiprocessing
import sqlite3
import subprocess
import sys
import threading

log = logging.getLogger("shop")


class ShopError(Exception):
    def __new__(cls, *, order):
        return super().__new__(cls)

    def __init__(self, *, order):
        super().__init__(f"order {order} failed")
        self.order = order

    @property
    def message(self):
        return "read-only"


class Sealed(LookupError):
    def __init_subclass__(cls):
        raise TypeError("final")


class Batch(ExceptionGroup):
    def __new__(cls, errors, code):
        group = super().__new__(cls, "batch", errors)
        group.code = code
        return group


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Delegating(LookupError):
    def __getattr__(self, name):
        return getattr(self.held, name)


def frozen():
    raise Frozen(code=4)


def delegating():
    error = Delegating()
    error.held = threading.Lock()
    raise error


def local_group():
    class Rows(ExceptionGroup):
        pass

    raise Rows("rows", [ValueError(1), KeyError(2)])


def local_error():
    class Declined(ShopError, KeyError):
        pass

    raise Declined(order=7)


def holding(what):
    error = ShopError(order=7)
    error.held = {
        "lock": threading.Lock,
        "pipe": lambda: multiprocessing.Pipe()[0],
        "much": lambda: bytes(3 << 20),
    }[what]()
    raise error


def local_os_error():
    class Missing(FileNotFoundError):
        pass

    raise Missing(errno.ENOENT, "gone", "a.txt")


def sealed():
    raise Sealed(threading.Lock())


def from_folder(folder, module, function):
    sys.path.append(folder)
    getattr(importlib.import_module(module), function)()


def _caught(function, *args):
    try:
        function(*args)
    except BaseException as error:
        return error


def group():
    inner = Batch([_caught(local_error), _caught(next, iter(()))], 3)
    raise ExceptionGroup("rows", [_caught(parse), inner])


def large_group(count, size):
    raise ExceptionGroup("rows", [ValueError(f"{n:{size}}") for n in range(count)])


def parse():
    int("x")


def chained():
    try:
        parse()
    except ValueError as error:
        raise ShopError(order=7) from error


def circular():
    first, second = ValueError("first"), KeyError("second")
    first.__cause__, second.__cause__ = second, first
    raise first


def with_botocore():
    from botocore.errorfactory import ClientExceptionsFactory
    from botocore.session import Session

    errors = ClientExceptionsFactory().create_client_exceptions(Session().get_service_model("s3"))
    raise errors.NoSuchKey({"Error": {"Code": "NoSuchKey"}}, "GetObject")


def with_httpx():
    import httpx

    with httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(404))) as client:
        client.get("http://shop.invalid/").raise_for_status()


def with_pydantic(picklable):
    import pydantic

    pydantic.TypeAdapter(int).validate_python("x" if picklable else threading.Lock())


def with_django():
    import django
    from django.conf import settings
    from django.db import models

    settings.configure(LOGGING_CONFIG=None)
    django.setup()

    class Order(models.Model):
        class Meta:
            app_label = "shop"

    raise Order.DoesNotExist("no such order")


def with_sqlite():
    sqlite3.connect(":memory:").execute("nonsense")


def with_json():
    json.loads("[1,")


def with_subprocess():
    subprocess.run(["sh", "-c", "echo no; exit 3"], check=True, capture_output=True)


def log_exception():
    try:
        chained()
    except ShopError:
        log.exception("order %d failed", 7)


def log_dict():
    log.warning({"order": {"id": 7, "lock": threading.Lock()}})


def log_large_dict():
    log.warning({n: f"{n:999}" for n in range(2000)})


def log_with_structlog(how):
    import structlog

    processors = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
    ]
    logger = structlog.wrap_logger(log, processors, wrapper_class=structlog.stdlib.BoundLogger)
    with structlog.contextvars.bound_contextvars(request="r1"):
        try:
            chained()
        except ShopError as error:
            given = {"flag": True, "instance": error, "triple": sys.exc_info(), "none": None}
            if how == "method":
                logger.exception("failed", order=7)
            else:
                logger.error("failed", order=7, exc_info=given[how])
