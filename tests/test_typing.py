"""What mypy makes of a user's calls. An ignore that is not needed is itself an error."""

import subprocess
import sys

PROGRAM = """
import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Iterator
from typing import Any, assert_type

import yatta

def plain(data: bytes, size: int = 1) -> str: return ""
async def waits(data: bytes) -> int: return 0
def rows(query: str) -> Iterator[float]: yield 0
async def rows_async(query: str) -> AsyncIterator[bytes]: yield b""

@yatta.batched(max_size=8)
def embed(texts: list[str]) -> list[list[float]]: return []
@yatta.batched()
async def score(texts: list[str]) -> list[float | Exception]: return []

@yatta.jobs.job(max_attempts=2)
def declared(number: int) -> float: return 0
@yatta.jobs.workflow
def inner(flow: yatta.jobs.Flow, name: str) -> bytes: return b""

@yatta.jobs.workflow
def outer(flow: yatta.jobs.Flow, number: int) -> None:
    assert_type(flow.run(declared, number), float)
    assert_type(flow.options(name="x").run(waits, b""), int)
    assert_type(flow.start(inner, name="").result(), bytes)
    assert_type(flow.map(embed, [""]), list[list[float]])
    assert_type(flow.map(waits, [b""], return_exceptions=True), list[int | Exception])
    flow.run(declared, "1")  # type: ignore
    flow.start(inner)  # type: ignore
    flow.map(plain, [1])  # type: ignore
    flow.options(unique="k")  # type: ignore

async def enqueue(jobs: yatta.jobs.JobQueue) -> None:
    await jobs.enqueue(outer, 7)
    await jobs.enqueue(outer, "7")  # type: ignore

async def main(runtime: yatta.Runtime) -> None:
    assert_type(await runtime.run(plain, b"", size=2), str)
    assert_type(await runtime.options(timeout_ms=1).run(waits, b""), int)
    assert_type(await runtime.run(yatta.ref("a", "b"), 1), Any)
    assert_type(runtime.submit(plain, b""), asyncio.Future[str])
    assert_type(await runtime.broadcast(waits, b""), list[int])
    assert_type(yatta.Executor().submit(plain, b""), concurrent.futures.Future[str])
    async with runtime.stream(rows, "") as a, runtime.stream(rows_async, "") as b:
        assert_type((await anext(a), await anext(b)), tuple[float, bytes])
    async with runtime.map(plain, [b""]) as c, runtime.map(waits, rows_async("")) as d:
        assert_type((await anext(c), await anext(d)), tuple[str, int])
    async with runtime.map(plain, [b""], return_exceptions=True) as e:
        assert_type(await anext(e), str | Exception)

    assert_type(runtime.blocking.options(retries=1).run(waits, b""), int)
    assert_type(runtime.blocking.submit(plain, b""), concurrent.futures.Future[str])
    with runtime.blocking.stream(rows_async, "") as f, runtime.blocking.map(plain, [b""]) as g:
        assert_type((next(f), next(g)), tuple[bytes, str])

    assert_type(await runtime.run(embed, ""), list[float])
    assert_type(await runtime.run(score, ""), float)
    assert_type(embed(""), list[float])

    await runtime.run(embed, [""])  # type: ignore
    with yatta.share(b"") as shared:
        assert_type((shared, shared.value), tuple[yatta.Shared[bytes], bytes])

    runtime.blocking.run(plain, "text")  # type: ignore
    await runtime.run(plain, "text")  # type: ignore
    await runtime.run(plain, b"", sise=2)  # type: ignore
    runtime.submit(waits)  # type: ignore
    runtime.stream(rows, 1)  # type: ignore
    runtime.stream(waits, b"")  # type: ignore
    runtime.map(plain, [1])  # type: ignore
"""


def test_mypy_infers_results_and_rejects_wrong_arguments(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
