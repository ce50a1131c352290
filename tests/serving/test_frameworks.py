"""The middleware with each framework, under plain uvicorn."""

import signal
from functools import partial

import pytest


@pytest.fixture(params=["fastapi", "starlette", "django"])
def serve_each(request, serve):
    app = f"serving.frameworks:{request.param}"
    return partial(serve, app, "--factory", "--port", 0, command=["uvicorn"])


async def test_a_disconnect_cancels_the_work(serve_each, door):
    server = await serve_each(CANCEL="1")
    client = await server.connect()
    client.send(f"/spin?door={door.path}")
    visitor = await door.arrival()
    await server.hang_up(client)
    assert await visitor.leaves() == b"cleaned up"
    assert (await server.request(f"/crash?door={door.path}")).status == 503


async def test_failures_become_statuses_that_reveal_nothing(serve_each, door):
    server = await serve_each()
    assert (await server.request("/healthz")).status == 200
    assert (await server.request("/readyz")).status == 200
    assert (await server.request(f"/echo?door={door.path}")).json() == "hello"
    assert (await server.request(f"/bug?door={door.path}")).status == 500

    for name, status, detail in (
        ("crash", 503, "A worker crashed."),
        ("grouped", 503, "A worker crashed."),
        ("timeout", 504, "The work took too long."),
        ("flood", 503, "Too much work is waiting."),
        ("closed", 503, "The service is stopping."),
    ):
        response = await server.request(f"/{name}?door={door.path}")
        assert (response.status, response.json()) == (status, {"detail": detail})
        assert ("retry-after" in response.headers) == (status == 503)

    assert (await server.request("/healthz")).status == 200
    unready = await server.request("/readyz")
    assert (unready.status, unready.json()["reason"]) == (503, "the runtime is not running")


async def test_plain_uvicorn_drains_tasks_and_then_ends_the_workers(serve, door):
    server = await serve("main:app", "--port", 0, command=["uvicorn"])
    await server.request(f"/hold_later?door={door.path}")
    visitor = await door.arrival()
    server.signal()
    await server.logged("App shut down")
    visitor.release()
    assert await server.exit_code() in (0, -signal.SIGTERM)  # uvicorn raises the signal again
    assert server.log.index("Task ended: None") < server.log.index("Worker torn down")
