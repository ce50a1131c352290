"""Takes one sample in a process of its own.

Some pools poll while they are idle, and all leave threads and garbage behind. So only one pool
exists at a time, and each starts from a fresh interpreter.
"""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import uvloop

from benchmarks.pools import POOLS
from benchmarks.rows import ROWS

LOOPS: dict[str, Callable[[], asyncio.AbstractEventLoop]] = {
    "uvloop": uvloop.new_event_loop,
    "asyncio": asyncio.new_event_loop,
}
SAMPLE_TIMEOUT_S = 300


def take_sample(row: str, pool: str, size: int, loop: str) -> float:
    """Raises `subprocess.SubprocessError` if the host fails or hangs."""
    command = [sys.executable, "-m", "benchmarks.host", row, pool, str(size), loop]
    root = Path(__file__).parent.parent
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, process_group=0) as host:
        try:
            output, _ = host.communicate(timeout=SAMPLE_TIMEOUT_S)
        except BaseException:
            os.killpg(host.pid, signal.SIGKILL)  # most peers' workers would outlive their host
            raise
    if host.returncode:
        raise subprocess.CalledProcessError(host.returncode, command)
    return float(output)


async def measure(row: str, pool: str, size: int) -> float:
    return await ROWS[row].measure(POOLS[pool], size)


if __name__ == "__main__":
    row, pool, size, loop = sys.argv[1:]
    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        print(runner.run(measure(row, pool, int(size))))
