"""Programs that run as hosts of their own."""

import asyncio
import os
import subprocess
import sys
import textwrap
from contextlib import asynccontextmanager
from pathlib import Path

TESTS = Path(__file__).parent.parent


def environment(**more):
    return os.environ | {"PYTHONPATH": str(TESTS)} | more


def write(folder, source, name="program.py"):
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(source))
    return file


def run_script(folder, source, *arguments):
    command = [sys.executable, write(folder, source), *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, text=True, check=False
    )


@asynccontextmanager
async def running_script(folder, source, *arguments):
    command = [sys.executable, write(folder, source), *arguments]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, text=True, process_group=0
    ) as host:
        try:
            yield host
        finally:
            host.kill()


async def output_of(host):
    return await asyncio.to_thread(host.stdout.read)
