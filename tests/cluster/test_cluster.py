"""What is particular to a cluster. The tests in `behaviour` run on one too."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy
import psutil
import pytest
import ray

import yatta
from cluster.nodes import actors_and_workers, processes_of
from support import jobs
from support.door import ready_pids, until
from support.scripts import environment, run_script, running_script, write


def needing(resources, **options):
    return yatta.define_subsystem(
        "jobs", jobs, workload="dedicated", resources=resources, **options
    )


async def test_workers_spread_over_the_nodes_and_report_their_usage(start):
    runtime = await start(cpu_workers=2)
    assert len(set(await runtime.broadcast(jobs.getenv, "RAY_RAYLET_PID"))) == 2
    await until(lambda: all(each.memory_bytes for each in runtime.get_metrics().workers))


async def test_a_subsystem_gets_its_resources_and_its_successors_inherit_them(start, cluster):
    runtime = await start(needing({"licence": 1}, max_tasks_per_worker=1), cpu_workers=0)
    assert len({await runtime.run(jobs.pid) for _ in range(3)}) == 3
    await until(lambda: "licence" not in ray.available_resources())


@pytest.mark.parametrize(
    ("subsystem", "cpu_workers", "message"),
    [
        (needing({"GPU": 1}), 0, "needs 1 of 'GPU', and the cluster has 0"),
        (needing({"licence": 1}, workers=2), 0, "'licence', and the cluster has 1, with 0 free"),
        (needing({"CPU": 3}), 0, "no single node has {'CPU': 3}"),
    ],
)
async def test_what_cannot_be_placed_says_what_is_missing(start, subsystem, cpu_workers, message):
    with pytest.raises(yatta.MountError, match=message):
        await start(subsystem, cpu_workers=cpu_workers)


def touched_in_store():
    return sum(each.rss for each in psutil.Process().memory_maps() if "plasma" in each.path)


async def test_a_large_array_goes_through_the_object_store(start):
    runtime = await start()
    array, before = numpy.arange(4_000_000.0), touched_in_store()
    assert (await runtime.run(jobs.echo, array) == array).all()
    assert touched_in_store() - before > array.nbytes / 2


async def test_values_of_up_to_ten_megabytes_bypass_the_object_store(start):
    runtime, before = await start(), touched_in_store()
    for size in (99_800, 100_000, 102_400, 200_000, 1_000_000, 9_990_000):
        value = os.urandom(size)
        assert await runtime.run(jobs.echo, value) == value
    assert touched_in_store() <= before


async def test_large_and_small_values_in_flight_together_keep_their_calls(start):
    runtime = await start()
    sent = [os.urandom(size) for size in (10, 150_000, 60_000, 60_000, 3_000_000) * 8]
    assert await asyncio.gather(*(runtime.submit(jobs.echo, each) for each in sent)) == sent


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_lost_node_fails_its_tasks_and_its_workers_move(start, cluster, door, harm):
    seat = f"seat{harm.value}"
    with cluster.extra(**{seat: 2}) as doomed:
        subsystem = needing({seat: 1}, workers=2, on_crash="requeue", timeout_ms=0)
        runtime = await start(subsystem, cpu_workers=0, launcher=yatta.ray.Launcher())
        with cluster.extra(**{seat: 2}):
            held, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
            load = [runtime.submit(jobs.echo, n) for n in range(20_000)]
            await load[1000]
            victims = processes_of(doomed)
            for process in victims:
                process.send_signal(harm)
            began = asyncio.get_running_loop().time()

            with pytest.raises(yatta.WorkerCrashError, match="was lost on node") as caught:
                await held
            print(f"rejected after {asyncio.get_running_loop().time() - began:.1f} s")
            assert (caught.value.started, caught.value.signal) == (True, None)
            for n, outcome in enumerate(await asyncio.gather(*load, return_exceptions=True)):
                assert outcome == n or (type(outcome) is yatta.WorkerCrashError and outcome.started)
            await until(lambda: len(ready_pids(runtime) - {each.pid for each in victims}) == 2)

            if harm == signal.SIGSTOP:
                late = [each for each in victims if each in actors_and_workers()]
                visitor.release()
                for process in victims:
                    process.resume()
                assert not (await asyncio.to_thread(psutil.wait_procs, late, 60))[1]
            (hold,) = (each for each in runtime.get_metrics().handlers if each.handler == "hold")
            assert (hold.outcomes["crash"], hold.outcomes["ok"]) == (1, 0)
            await runtime.shutdown()


HOST = """
    import asyncio, os, signal, sys, yatta
    from support import jobs

    def where():
        return os.getcwd(), yatta.current_task().remaining_ms

    async def main(address, door=None):
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        here = os.path.dirname(__file__)
        launcher = yatta.ray.Launcher(address, runtime_env={"working_dir": here})
        shipped = yatta.define_subsystem("shipped", f"{here}/odd.folder/shipped.py")
        options = {"cpu_workers": 1, "io_workers": 0, "subsystems": [shipped]}
        async with yatta.create_runtime(launcher=launcher, **options) as runtime:
            if door:
                await runtime.run(jobs.stick_in_c, door)
            folder, remaining_ms = await runtime.run(where)
            assert folder != here and 1 < remaining_ms < 31_000, (folder, remaining_ms)
            assert not (await runtime.execute("shipped", "file")).startswith(here)
            os.kill(os.getpid(), signal.SIGTERM)
            await stop.wait()
            assert signal.alarm(0) == 0  # Ray's crash handler would have set one, to abort us
        again = yatta.ray.Launcher(address, runtime_env={"working_dir": here})
        async with yatta.create_runtime(launcher=again, **options) as runtime:
            assert (await runtime.run(where))[0] != here
        print("reached the end")

    if __name__ == "__main__":
        asyncio.run(main(*sys.argv[1:]))
"""


def test_the_program_of_the_guide(cluster, tmp_path):
    guide = (Path(__file__).parents[2] / "docs/guides/ray.md").read_text()
    program = guide.split("```py\n")[1].split("```")[0]
    done = run_script(tmp_path, program.replace('"auto"', repr(cluster.address)))
    assert str([socket.gethostname()] * 2) in done.stdout, done.stderr


@pytest.fixture
def project(tmp_path):
    source = "import os\ndef file(): return os.path.abspath(__file__)"
    write(tmp_path, source, "odd.folder/shipped.py")
    return tmp_path


def test_code_is_shipped_clocks_may_differ_and_signals_stay_the_hosts(cluster, project):
    other_clock = ["unshare", "--time", "--fork", "--monotonic=1000000"]
    if not shutil.which("unshare") or subprocess.call([*other_clock, "true"]):
        pytest.skip("no time namespace can be made here")
    command = [*other_clock, sys.executable, write(project, HOST), cluster.address]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    # Ray shares this output: it tells every host of any node that dies, even an earlier test's.
    assert "reached the end" in result.stdout


async def test_a_killed_host_leaves_no_actor_or_worker(cluster, project, door):
    async with running_script(project, HOST, cluster.address, door.path) as host:
        visitor = await door.arrival()
        host.kill()
    assert await visitor.leaves() == b""


async def test_a_shutdown_does_not_wait_for_a_frozen_node(start, cluster):
    with cluster.extra(icy=1) as node:
        launcher = yatta.ray.Launcher(node_timeout_ms=10**9)
        runtime = await start(needing({"icy": 1}), cpu_workers=0, launcher=launcher)
        for process in processes_of(node):
            process.suspend()
        await runtime.shutdown()
        assert "did not stop" in runtime.get_metrics().incidents[-1].cause


@pytest.mark.parametrize("address", ["local", "127.0.0.1:1"])
def test_it_never_starts_a_cluster(project, address):
    result = run_script(project, HOST, address)
    assert "MountError" in result.stderr
    assert "Yatta never starts one" in result.stderr
