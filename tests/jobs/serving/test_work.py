"""`yatta work`, once through. The rest is in slow/test_serving.py."""

import signal

import psutil

import yatta
from jobs.serving.service import STARTED, launch, write_main


async def test_it_runs_jobs_on_no_port_and_drains_them(tmp_path, database, client, ledger):
    write_main(tmp_path)
    async with launch("work", tmp_path, database) as server:
        job = await client.enqueue(yatta.ref("work", "hold"), ledger.path)
        await server.logged(STARTED)
        await ledger.until("began")
        for pid in server.pid, *server.members:
            assert "LISTEN" not in [each.status for each in psutil.Process(pid).net_connections()]
        server.signal(signal.SIGINT)
        await server.logged("is draining")
        ledger.release()
        assert await server.exit_code() == 0
    assert (await client.get(job.id)).result == 1
    assert "Traceback" not in server.log


async def test_it_mounts_and_runs_only_the_subsystems_that_it_is_given(tmp_path, database, client):
    (tmp_path / "vision.py").write_text("import a_library_that_is_missing")
    (tmp_path / "main.py").write_text(
        f"""
import yatta
modules = {{"work": "jobs.handlers", "vision": "vision"}}
subsystems = [yatta.define_subsystem(*each) for each in modules.items()]
jobs = yatta.jobs.JobQueue({database!r}, runtime=yatta.create_runtime(subsystems=subsystems))
"""
    )
    async with launch("work", tmp_path, database, "--subsystems", "work") as server:
        job = await client.enqueue(yatta.ref("work", "same"), 7)
        assert await client.wait(job.id) == 7
    assert "WARNING" not in server.log
    async with launch("work", tmp_path, database, "--subsystems", "work,wrok") as server:
        assert await server.exit_code() != 0
    assert "no subsystem 'wrok'. It has: work, vision." in server.log
