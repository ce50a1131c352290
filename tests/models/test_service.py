"""examples/models under `yatta serve`, with its real models. The first run downloads them."""

import asyncio
import json
import os
import signal
from collections import Counter
from contextlib import contextmanager

import httpx
import numpy
import psutil
import pytest

from support.server import TESTS, serving

pytest.importorskip("transformers")
pytestmark = pytest.mark.timeout(900)

JSON = "content-type: application/json\r\n"
# Of different lengths, so that a batch pads most of them.
TEXTS = [f"Text {n} is about {'very ' * n}small cats, naïve 猫 and 🐈." for n in range(40)]


class Service:
    def __init__(self, server, admin):
        self.server, self.admin = server, admin

    async def send(self, path, **body):
        connection = await self.server.connect()
        connection.send(path, json.dumps(body).encode(), JSON)
        return connection

    async def post(self, path, **body):
        connection = await self.send(path, **body)
        try:
            return await connection.response()
        finally:
            await self.server.hang_up(connection)

    async def status(self):
        return (await self.admin.get("/status")).json()

    async def until_active(self, count):
        """Polls, because no event announces it. The test's own time limit bounds this."""
        while (await self.status())["active"] != count:
            await asyncio.sleep(0.01)

    async def pid(self, subsystem):
        [member] = (await self.status())["members"]
        return next(each["pid"] for each in member["workers"] if each["id"] == f"{subsystem}-1")

    async def counts(self, handler, kind):
        handlers = (await self.status())["handlers"]
        return Counter(next((each[kind] for each in handlers if each["handler"] == handler), {}))

    async def embed_together(self, texts):
        """The responses, and the sizes of their batches. They all wait behind one other call."""
        before = await self.counts("embed", "batch_sizes") + Counter({"1": 1})
        with frozen(await self.pid("embeddings")):
            first = asyncio.create_task(self.post("/embed", text="first"))
            await self.until_active(1)
            calls = asyncio.gather(*(self.post("/embed", text=text) for text in texts))
            await self.until_active(1 + len(texts))
        _, responses = await first, await calls
        sizes = await self.counts("embed", "batch_sizes") - before
        return responses, sorted(map(int, sizes.elements()))


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def service():
    async with serving(
        TESTS.parent / "examples" / "models", "app:app", "--admin-port", 0
    ) as server:
        url = await server.logged(r"status page is at (\S+)")
        async with httpx.AsyncClient(
            base_url=url, headers={"connection": "close"}, trust_env=False, timeout=None
        ) as admin:
            yield (service := Service(server, admin))
            assert not (await service.status())["incidents"]
        assert await server.stop() == 0


async def test_batched_embeddings_equal_unbatched_ones(service):
    alone = [(await service.post("/embed", text=text)).json() for text in TEXTS]
    together, sizes = await service.embed_together(TEXTS)
    assert sizes == [8, 32]
    numpy.testing.assert_allclose([each.json() for each in together], alone, atol=1e-5)
    assert len({tuple(each) for each in alone}) == len(TEXTS)


async def test_embeddings_are_unit_vectors_that_follow_meaning(service):
    texts = "A cat sleeps on the sofa.", "The kitten naps on a couch.", "Interest rates rose."
    cat, kitten, rates = numpy.array([(await service.post("/embed", text=t)).json() for t in texts])
    assert cat @ cat == pytest.approx(1)
    assert cat @ kitten > 0.5 > cat @ rates


async def test_a_poisonous_input_fails_alone(service):
    texts = [*TEXTS[:10], "!" * 600, *TEXTS[10:20]]  # only the worker can count its tokens
    responses, sizes = await service.embed_together(texts)
    assert sizes == [21]
    refusal = responses.pop(10)
    assert refusal.status == 422
    assert refusal.json() == {"detail": "The text has 602 tokens, and the limit is 256."}
    alone = [(await service.post("/embed", text=text)).json() for text in TEXTS[:20]]
    numpy.testing.assert_allclose([each.json() for each in responses], alone, atol=1e-5)


@pytest.mark.parametrize(("path", "field"), [("/embed", "text"), ("/generate", "prompt")])
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        (" \n", "empty"),
        pytest.param("a" * 2001, "at most", id="long"),
        ("a\ud800", "surrogate"),
        ("a\0", "NUL"),
        (float("nan"), "string"),
        (None, "string"),
    ],
)
async def test_bad_input_is_refused_with_the_reason(service, path, field, text, reason):
    response = await service.post(path, **{field: text})
    assert response.status == 422
    assert response.json()["detail"].startswith(field)
    assert reason in response.json()["detail"]


async def test_the_longest_prompt_and_answer_fit_the_model(service):
    response = await service.post("/generate", prompt="\U00010348" * 200, max_tokens=200)
    assert response.status == 200
    assert response.body.decode()


@pytest.mark.parametrize("stall_s", [0, 1.5], ids=["between tokens", "in a slow token"])
async def test_a_client_who_leaves_a_stream_costs_no_reload(service, stall_s):
    request = {"prompt": "Once upon a time", "max_tokens": 10}
    story = (await service.post("/generate", **request)).body
    pid, before = await service.pid("language"), await service.counts("generate", "outcomes")

    connection = await service.send("/generate", **request | {"max_tokens": 200})
    await connection.reader.readuntil(b"\r\n\r\n")
    await connection.reader.readline()  # the size of the first chunk
    assert await connection.reader.readexactly(1) == story[:1]
    with frozen(pid):
        await service.server.hang_up(connection)
        while await service.counts("generate", "outcomes") - before != {"cancelled": 1}:
            await asyncio.sleep(0.01)
        await asyncio.sleep(stall_s)  # past `kill_grace_ms`, after which an interrupt would kill

    assert (await service.post("/generate", **request)).body == story
    assert await service.pid("language") == pid


async def test_the_host_loads_no_model_library(service):
    def libraries(pid):
        paths = " ".join(each.path for each in psutil.Process(pid).memory_maps())
        return {name for name in ("numpy", "onnxruntime", "torch") if f"/{name}/" in paths}

    assert (await service.post("/embed", text="hello")).status == 200
    assert (await service.post("/generate", prompt="hello", max_tokens=1)).status == 200
    assert libraries(await service.pid("embeddings")) == {"numpy", "onnxruntime"}
    assert libraries(service.server.members[0]) == set()
