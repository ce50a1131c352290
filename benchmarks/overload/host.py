"""Takes one sample in a process of its own, whose group is killed afterwards."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import astuple

from benchmarks.overload.goodput import Scenario, measure


async def take_sample(pool: str, scenario: Scenario, seconds: float) -> dict[str, float]:
    arguments = json.dumps([pool, astuple(scenario), seconds])
    host = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        __spec__.name,
        arguments,
        stdout=asyncio.subprocess.PIPE,
        process_group=0,
    )
    assert host.stdout is not None
    try:
        async with asyncio.timeout(seconds + 60):
            return dict(json.loads(await host.stdout.readline()))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(host.pid, signal.SIGKILL)  # a peer would go on with its queue for minutes
        await host.wait()


async def main(pool: str, scenario: tuple[float, str, str], seconds: float) -> None:
    print(json.dumps(await measure(pool, Scenario(*scenario), seconds)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*json.loads(sys.argv[1])))
