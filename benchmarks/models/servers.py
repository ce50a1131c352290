"""Starts a server in a process group of its own, which is killed afterwards."""

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.models.load import Client
from benchmarks.models.model import TEXT, Settings

COMMANDS = {
    "yatta": ("yatta", "serve", "benchmarks.models.on_yatta:app", "--host", "127.0.0.1"),
    "mosec": ("benchmarks.models.on_mosec",),
    "LitServe": ("benchmarks.models.on_litserve",),
}


@asynccontextmanager
async def serving(name: str, settings: Settings) -> AsyncIterator[int]:
    """Yields the port, once the model has answered on it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        environment = os.environ | {
            "BENCHMARK_SETTINGS": json.dumps(asdict(settings)),
            "OMP_NUM_THREADS": "1",
            "PORT": str(port),
            "TMPDIR": scratch,  # for the sockets that a killed peer leaves
        }
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", *COMMANDS[name]),
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            async with asyncio.timeout(60):
                while not await _answers(port):
                    if server.returncode is not None:
                        raise RuntimeError(f"{name} exited with {server.returncode}")
                    await asyncio.sleep(0.1)
            yield port
        except Exception as error:
            error.add_note(f"The log of {name} ends:\n{Path(log.name).read_text()[-3000:]}")
            raise
        finally:
            _kill(server.pid)
            await server.wait()


def _kill(pid: int) -> None:
    """The group, and those that lead groups of their own, as Yatta's members and workers do."""
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(pid).children(recursive=True)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    for each in descendants:
        with suppress(psutil.NoSuchProcess):
            each.kill()


async def _answers(port: int) -> bool:
    with closing(Client(port)) as client:
        return await client.post(TEXT, timeout_s=5) is not None
