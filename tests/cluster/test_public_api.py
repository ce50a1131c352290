"""What Ray's private names would make easy, done through its public ones."""

import subprocess
import sys

import pytest

import yatta
from support import jobs


def needing(name, seats, **options):
    resources = {"seat": seats}
    return yatta.define_subsystem(name, jobs, workload="dedicated", resources=resources, **options)


async def test_free_resources_that_are_split_over_nodes_are_refused(start, cluster):
    with cluster.extra(seat=3), cluster.extra(seat=3):
        runtime = await start(needing("first", 2, workers=2), cpu_workers=0)
        with pytest.raises(yatta.MountError, match="no single node has"):
            await runtime.register_subsystem(needing("second", 2))
        await runtime.shutdown()


IMPORTS_RAY_FIRST = """
import asyncio, os, signal, sys
import ray, yatta

async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    launcher = yatta.ray.Launcher(sys.argv[1])
    async with yatta.create_runtime(launcher=launcher, cpu_workers=1, io_workers=0):
        os.kill(os.getpid(), signal.SIGTERM)
        await stop.wait()
        assert signal.alarm(0) == 0  # Ray's crash handler would have set one, to abort us

asyncio.run(main())
"""


def test_sigterm_stays_with_a_host_that_imported_ray_first(cluster):
    subprocess.run([sys.executable, "-c", IMPORTS_RAY_FIRST, cluster.address], check=True)
