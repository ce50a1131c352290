"""An exception keeps its meaning on the way to its caller."""

import asyncio
import errno
import gc
import io
import json
import math
import pickle
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
import weakref

import pytest

import yatta
from support import failing
from yatta._wire import exceptions, pickling

pytestmark = pytest.mark.anyio


async def raised(runtime, function, *args):
    try:
        await runtime.run(function, *args)
    except Exception as error:
        return error
    pytest.fail("It raised nothing.")


def functions(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


async def test_a_stand_in_has_the_bases_and_attributes_and_survives_pickling(start):
    runtime = await start(max_payload_bytes=1 << 16)
    errors = [await raised(runtime, failing.holding, what) for what in ("lock", "pipe", "much")]
    errors.append(await raised(runtime, failing.local_error))
    assert isinstance(errors[-1], KeyError)
    for error in errors + pickle.loads(pickle.dumps(errors)):
        assert isinstance(error, failing.ShopError)
        assert isinstance(error, yatta.RemoteError)
        assert (error.order, error.args) == (7, ("order 7 failed",))
        assert not hasattr(error, "held")
        assert str(error) == f"{error.type_name}: {error.message}"
        assert "order 7 failed" in error.message

    error = pickle.loads(pickle.dumps(await raised(runtime, failing.local_os_error)))
    assert isinstance(error, FileNotFoundError)
    assert (error.errno, error.strerror, error.filename) == (errno.ENOENT, "gone", "a.txt")
    assert isinstance(await raised(runtime, failing.sealed), LookupError)


async def test_classes_with_unusual_rules(start):
    runtime = await start()
    assert await raised(runtime, failing.frozen) == failing.Frozen(4)
    error = await raised(runtime, failing.delegating)
    assert isinstance(error, LookupError)
    assert "in delegating" in "".join(traceback.format_exception(error))
    group = pickle.loads(pickle.dumps(await raised(runtime, failing.local_group)))
    assert isinstance(group, yatta.RemoteError)
    assert [len(part.exceptions) for part in group.split(KeyError)] == [1, 1]


async def test_a_module_that_the_host_lacks_is_not_read(start, tmp_path):
    (tmp_path / "driver.py").write_text(
        "class Refused(ConnectionError): pass\n"
        "def connect():\n" + "\n" * 500 + "    raise Refused(111, 'no')\n"
    )
    error = await raised(await start(), failing.from_folder, str(tmp_path), "driver", "connect")
    assert isinstance(error, ConnectionError)
    assert (error.type_name, error.errno) == ("driver.Refused", 111)
    last = traceback.extract_tb(error.__traceback__)[-1]
    assert (last.filename, last.name, last.lineno) == (str(tmp_path / "driver.py"), "connect", 503)
    assert "driver" not in sys.modules


async def test_the_errors_of_real_libraries(start):
    import httpx
    import pydantic
    from botocore.exceptions import ClientError
    from django.core.exceptions import ObjectDoesNotExist

    runtime = await start()
    for call, kind, holds in [
        (
            [failing.with_botocore],
            ClientError,
            lambda e: e.response["Error"]["Code"] == "NoSuchKey",
        ),
        ([failing.with_httpx], httpx.HTTPStatusError, lambda e: e.response.status_code == 404),
        ([failing.with_pydantic, True], pydantic.ValidationError, lambda e: e.error_count() == 1),
        ([failing.with_pydantic, False], ValueError, lambda e: "valid integer" in str(e)),
        ([failing.with_django], ObjectDoesNotExist, lambda e: "no such order" in str(e)),
        ([failing.with_sqlite], sqlite3.OperationalError, lambda e: e.sqlite_errorcode == 1),
        ([failing.with_json], json.JSONDecodeError, lambda e: e.pos == 3),
        ([failing.with_subprocess], subprocess.CalledProcessError, lambda e: e.stdout == b"no\n"),
    ]:
        error = await raised(runtime, *call)
        assert isinstance(error, kind), call
        assert holds(error), call


async def test_each_member_of_a_group_crosses_separately(start):
    group = await raised(await start(), failing.group)
    assert type(group) is ExceptionGroup
    parsing, batch = group.exceptions
    declined, stop = batch.exceptions
    assert (type(parsing), type(batch), batch.code) == (ValueError, failing.Batch, 3)
    assert type(stop) is yatta.RemoteError
    assert group.subgroup(failing.ShopError).exceptions[0].exceptions == (declined,)
    for member, function in ((parsing, "parse"), (declined, "local_error")):
        assert functions(member)[-1] == function
        assert f"in {function}" in str(member.__cause__)


async def test_a_group_past_the_limit_loses_detail_and_not_its_worker(start):
    runtime = await start(max_payload_bytes=1 << 12)
    group = await raised(runtime, failing.large_group, 100, 40_000)
    assert [isinstance(each, ValueError) for each in group.exceptions] == [True] * 100
    error = await raised(runtime, failing.large_group, 5000, 300)
    assert (type(error), error.type_name) == (yatta.RemoteError, "ExceptionGroup")


async def test_frames_and_causes_are_real(start):
    from rich.console import Console
    from rich.traceback import Traceback

    runtime = await start()
    error = await raised(runtime, failing.chained)
    assert functions(error)[-1] == "chained"
    assert "in chained" in str(error.__cause__)
    cause = error.__cause__.__cause__
    assert (type(cause), functions(cause)) == (ValueError, ["chained", "parse"])
    line = "raise ShopError(order=7) from error"
    assert f">           {line}" in str(
        pytest.ExceptionInfo.from_exception(error).getrepr(chain=False)
    )
    console = Console(file=io.StringIO(), width=200)
    console.print(Traceback.from_exception(type(cause), cause, cause.__traceback__))
    assert 'int("x")' in console.file.getvalue()
    assert "second" in "".join(traceback.format_exception(await raised(runtime, failing.circular)))


async def test_sentry_gets_the_workers_frames(start):
    import sentry_sdk
    from sentry_sdk.integrations.logging import EventHandler

    events = []

    class InMemory(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            events.append(envelope.get_event())

    runtime, handler = await start(), EventHandler()
    client = sentry_sdk.Client(
        "http://key@shop.invalid/1", transport=InMemory, default_integrations=False
    )
    sentry_sdk.get_global_scope().set_client(client)
    failing.log.addHandler(handler)
    try:
        sentry_sdk.capture_exception(await raised(runtime, failing.chained))
        await runtime.run(failing.log_exception)
    finally:
        failing.log.removeHandler(handler)
        sentry_sdk.get_global_scope().set_client(None)
        client.close()
    assert len(events) == 2
    for event in events:
        cause, *_, error = event["exception"]["values"]
        assert (cause["type"], error["type"]) == ("ValueError", "ShopError")
        assert error["stacktrace"]["frames"][-1]["function"] == "chained"
        frame = cause["stacktrace"]["frames"][-1]
        assert (frame["abs_path"], frame["function"]) == (failing.__file__, "parse")
        assert frame["lineno"] == failing.parse.__code__.co_firstlineno + 1


@pytest.mark.parametrize("function", [failing.local_error, failing.chained])
def test_packing_keeps_nothing_and_unpacking_can_refuse_to_import(function, monkeypatch):
    gc.disable()
    try:
        try:
            function()
        except Exception as error:
            body, alive = exceptions.pack(error, 1 << 16), weakref.ref(error)
        assert alive() is None
    finally:
        gc.enable()
    monkeypatch.delitem(sys.modules, failing.__name__)
    with pytest.raises(pickling.ImportNeeded):
        exceptions.unpack(body, pickling.loads_without_importing)


async def read_all(reading):
    async with reading as items:
        return [item async for item in items]


def read_all_blocking(reading):
    with reading as items:
        return list(items)


def fails_after_one():
    yield 1
    raise ValueError


each_failure = pytest.mark.parametrize(
    "fail",
    [
        lambda caller, read: caller.run(math.sqrt, -1),
        lambda caller, read: caller.options(timeout_ms=20).run(time.sleep, 60),
        lambda caller, read: caller.run(id, threading.Lock()),
        lambda caller, read: caller.broadcast(math.sqrt, -1),
        lambda caller, read: read(caller.stream(fails_after_one)),
        lambda caller, read: read(caller.map(math.sqrt, [1, -1, 2])),
        lambda caller, read: read(caller.map(math.sqrt, [1, -1, 2], chunksize=2)),
        lambda caller, read: read(caller.map(math.sqrt, fails_after_one())),
        lambda caller, read: read(caller.map(id, [threading.Lock()] * 100)),
    ],
    ids=[
        "raises",
        "timeout",
        "refused",
        "broadcast",
        "stream",
        "map",
        "chunks",
        "iterable",
        "item",
    ],
)
FAILURES = ValueError, yatta.TaskTimeoutError, yatta.PayloadError


@each_failure
async def test_a_failure_leaves_its_caller_in_no_cycle(fail):
    """Under overload, collecting thousands of failed requests would take half of the loop."""

    async def request():
        body = set()
        with pytest.raises(FAILURES) as caught:
            await fail(runtime, read_all)
        del caught
        return weakref.ref(body)

    gc.disable()
    try:
        async with yatta.create_runtime(cpu_workers=1, io_workers=0) as runtime:
            body = await request()
            await runtime.run(abs, 1)  # the loop lets go of what woke the request
            assert body() is None
    finally:
        gc.enable()


@each_failure
async def test_a_failure_leaves_a_blocking_caller_in_no_cycle(fail):
    def request():
        body = set()
        with pytest.raises(FAILURES) as caught:
            fail(runtime.blocking, read_all_blocking)
        del caught
        return weakref.ref(body)

    gc.disable()
    try:
        async with yatta.create_runtime(cpu_workers=1, io_workers=0) as runtime:
            body = await asyncio.to_thread(request)
            await runtime.run(abs, 1)  # the loop lets go of what woke the request
            assert body() is None
    finally:
        gc.enable()
