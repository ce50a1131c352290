"""The middleware around bare ASGI apps, with a server in the test's own loop."""

import asyncio
import os
import signal
import socket
from contextlib import asynccontextmanager, closing

import pytest
import uvicorn

import yatta
from support import jobs
from support.door import ready_pids, until
from support.server import Connection
from yatta.asgi import RuntimeMiddleware


def one_worker(*subsystems):
    return yatta.create_runtime(subsystems=subsystems, cpu_workers=1, io_workers=0)


def plain(work=None):
    """An app with no lifespan, which answers 200 once `work` is done."""

    async def app(scope, receive, send):
        assert scope["type"] == "http"
        if work:
            await work()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"the app"})

    return app


@asynccontextmanager
async def client_of(app, **options):
    """Yields a function that sends a request on a new connection, and returns the connection."""
    config = uvicorn.Config(app, log_config=None, ws="none", **options)
    server, connections = uvicorn.Server(config), []

    async def send(path):
        connections.append(Connection(*await asyncio.open_connection(*listener.getsockname())))
        connections[-1].send(path)
        return connections[-1]

    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        running = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield send
        finally:
            for connection in connections:
                await connection.close()
            server.should_exit = True
            await running


async def get(send, path):
    return await (await send(path)).response()


async def live(app):
    """Play a server's side of the lifespan. Returns what the app said."""
    script, said = ["lifespan.startup", "lifespan.shutdown"], []

    async def receive():
        return {"type": script.pop(0)}

    async def send(message):
        said.append(message)

    await asyncio.gather(app({"type": "lifespan"}, receive, send), return_exceptions=True)
    return said


async def test_the_runtime_outlives_the_app_at_both_ends():
    runtime, calls = one_worker(), []

    async def app(scope, receive, send):
        for _ in range(2):
            phase = (await receive())["type"]
            calls.append(runtime.submit(jobs.echo, phase))  # not awaited: the drain must do that
            await send({"type": f"{phase}.complete"})

    said = await live(RuntimeMiddleware(app, runtime=runtime))
    assert [call.result() for call in calls] == ["lifespan.startup", "lifespan.shutdown"]
    assert said[-1] == {"type": "lifespan.shutdown.complete"}
    assert runtime.get_health().workers == ()


async def test_a_failed_start_up_ends_the_workers():
    runtime = one_worker()

    async def app(scope, receive, send):
        await receive()
        raise KeyError("no settings")

    (said,) = await live(RuntimeMiddleware(app, runtime=runtime))
    assert said["type"] == "lifespan.startup.failed"
    assert "no settings" in said["message"]
    assert runtime.get_health().workers == ()


async def test_a_server_without_lifespans_starts_the_runtime_on_first_use():
    runtime = one_worker()
    app = RuntimeMiddleware(plain(lambda: runtime.run(jobs.pid)), runtime=runtime)
    async with client_of(app, lifespan="off") as send:
        assert (await get(send, "/")).status == 200
    await runtime.shutdown()


async def test_probes_pass_while_the_only_worker_is_busy_and_frozen(door):
    runtime = one_worker()
    async with client_of(RuntimeMiddleware(plain(), runtime=runtime)) as send:
        runtime.submit(jobs.hold, door.path)
        runtime.submit(jobs.pid)
        visitor = await door.arrival()
        os.kill(visitor.pid, signal.SIGSTOP)
        assert (await get(send, "/healthz")).json() == {"status": "alive"}
        assert (await get(send, "/readyz")).json() == {"status": "ready"}
        os.kill(visitor.pid, signal.SIGCONT)
        visitor.release()


async def test_readiness_names_a_subsystem_that_cannot_be_served(tmp_path, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal"))
    runtime = one_worker(yatta.define_subsystem("models", "support.hooked", setup="setup"))
    app = plain(lambda: runtime.execute("models", "pid"))
    async with client_of(RuntimeMiddleware(app, runtime=runtime)) as send:
        (tmp_path / "journal.broken").touch()
        os.kill(*ready_pids(runtime), signal.SIGKILL)
        await until(lambda: not runtime.get_health().ready)
        response = await get(send, "/readyz")
        assert response.status == 503
        assert "models" in response.json()["reason"]
        assert "store is down" not in response.json()["reason"]
        assert (await get(send, "/")).status == 503
        assert (await get(send, "/healthz")).status == 200

        (tmp_path / "journal.broken").unlink()
        await until(lambda: runtime.get_health().ready)
        assert (await get(send, "/readyz")).status == 200


async def test_the_probes_can_be_moved_or_left_to_the_app():
    app = RuntimeMiddleware(plain(), runtime=one_worker(), health_path=None, ready_path="/-/up")
    async with client_of(app, root_path="/shop") as send:
        assert (await get(send, "/-/up")).json() == {"status": "ready"}
        assert (await get(send, "/healthz")).body == b"the app"
        assert (await get(send, "/readyz")).body == b"the app"


def test_wrong_options_are_refused():
    with pytest.raises(ValueError, match="ready_path must start with '/'"):
        RuntimeMiddleware(plain(), runtime=one_worker(), ready_path="ready")
    with pytest.raises(TypeError, match="create_runtime"):
        RuntimeMiddleware(plain(), runtime=yatta.create_runtime)


async def test_a_disconnect_can_cancel_the_work(door):
    runtime = one_worker()
    calls = runtime.options(timeout_ms=0)
    app = plain(lambda: calls.run(jobs.hold if door.visits else jobs.spin, door.path))
    async with client_of(
        RuntimeMiddleware(app, runtime=runtime, cancel_on_disconnect=True)
    ) as send:
        leaver, visitor = await send("/"), await door.arrival()
        await leaver.close()
        assert await visitor.leaves() == b"cleaned up"

        stayer = await send("/")
        (await door.arrival()).release()
        assert (await stayer.response()).status == 200


async def test_by_default_work_outlasts_its_client(door):
    runtime, gone, results = one_worker(), asyncio.Event(), asyncio.Queue()

    async def app(scope, receive, send):
        assert scope["type"] == "http"
        call = runtime.submit(jobs.hold, door.path)
        while (await receive())["type"] != "http.disconnect":
            pass
        gone.set()
        results.put_nowait(await call)

    async with client_of(RuntimeMiddleware(app, runtime=runtime)) as send:
        leaver, visitor = await send("/"), await door.arrival()
        await leaver.close()
        await gone.wait()
        visitor.release()
        assert await results.get() == visitor.pid


async def exchange(app, receive=None, **scope):
    """Play a server's side of one request. Returns the status or the type of each message."""
    sent = []

    async def send(message):
        sent.append(message.get("status", message["type"]))

    scope = {"type": "http", "method": "GET", "path": "/", "headers": []} | scope
    await app(scope, receive or asyncio.Event().wait, send)
    return sent


@pytest.mark.parametrize(
    ("root", "path"),
    [
        ("/", "/healthz"),
        ("/", "//healthz"),
        ("/shop/", "/shop/healthz"),
        ("/shop/", "/shop//healthz"),
        ("/shop", "/healthz"),
        ("/health", "/healthz"),
    ],
)
async def test_a_probe_is_found_however_the_root_path_is_joined(root, path):
    app = RuntimeMiddleware(None, runtime=one_worker())
    assert (await exchange(app, root_path=root, path=path))[0] == 200


async def test_an_informational_message_neither_begins_nor_ends_the_response():
    hints = ["http.response.early_hint", "http.response.push", "http.response.debug"]

    async def app(scope, receive, send):
        for hint in hints:
            await send({"type": hint})
        if scope["path"] == "/crash":
            await runtime.run(os._exit, 1)
        await asyncio.Event().wait()

    async def leave():
        return {"type": "http.disconnect"}

    async with one_worker() as runtime:
        guarded = RuntimeMiddleware(app, runtime=runtime, cancel_on_disconnect=True)
        assert (await exchange(guarded, path="/crash"))[:4] == [*hints, 503]
        assert await exchange(guarded, leave) == hints
