"""Takes one sample in a process of its own.

Some pools poll while they are idle, and all leave threads and garbage behind. So only one pool
exists at a time, and each starts from a fresh interpreter. A worker that is spawned imports this
module again, so it loads little until it is run.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

LOOPS = ("uvloop", "asyncio")
SAMPLE_TIMEOUT_S = 120


def take_sample(row: str, pool: str, size: int, loop: str) -> dict[str, float]:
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
    return dict(json.loads(output))


def main(row: str, pool: str, size: str, loop: str) -> None:
    import asyncio
    import importlib

    from benchmarks.rows import ROWS

    async def measure() -> None:
        print(json.dumps(await ROWS[row].contenders[pool](int(size))))

    with asyncio.Runner(loop_factory=importlib.import_module(loop).new_event_loop) as runner:
        runner.run(measure())


if __name__ == "__main__":
    main(*sys.argv[1:])
