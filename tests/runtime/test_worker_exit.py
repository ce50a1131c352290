"""A worker that is asked to stop ends as a Python program does."""

import gzip
import os
import subprocess
import sys
import zipfile

import coverage
import pytest

import yatta
from support import loose_ends
from support.door import is_running, until
from support.scripts import environment, write

pytestmark = pytest.mark.skipif("_YATTA_PORTABLE" in os.environ, reason="it is the same either way")


def check_everything_is_finished(folder):
    plain = {"thread", "pool", "text", "log"}
    assert set(os.listdir(folder)) == {*plain, "gzip", "zip"}
    assert {(folder / name).read_text() for name in plain} == {"saved"}
    assert gzip.decompress((folder / "gzip").read_bytes()) == b"saved"
    with zipfile.ZipFile(folder / "zip") as archive:
        assert archive.read("member") == b"saved"


@pytest.mark.parametrize("workers", [{}, {"cpu_workers": 0, "io_workers": 1}], ids=["cpu", "io"])
async def test_shutdown_finishes_threads_and_files(start, tmp_path, workers):
    subsystem = yatta.define_subsystem("ends", loose_ends, workload="io" if workers else "cpu")
    runtime = await start(subsystem, **workers)
    await runtime.execute("ends", "leave_everything", tmp_path)
    await runtime.shutdown()
    check_everything_is_finished(tmp_path)


async def test_retirement_finishes_threads_and_files(start, tmp_path):
    runtime = await start(max_tasks_per_worker=2)
    pid = await runtime.run(os.getpid)
    await runtime.run(loose_ends.leave_everything, tmp_path)
    await until(lambda: not is_running(pid))
    check_everything_is_finished(tmp_path)


async def test_an_endless_thread_is_named_and_costs_no_writes(start, tmp_path, caplog):
    runtime = await start()
    await runtime.run(loose_ends.leave_an_endless_thread, tmp_path / "report")
    await runtime.shutdown()
    assert (tmp_path / "report").read_text() == "saved"
    assert "exits without them: endless" in caplog.text
    assert not runtime.get_metrics().incidents


async def test_a_stuck_handler_thread_is_not_waited_for(start, tmp_path, door, caplog):
    source = """
        import os, socket, threading

        def block(path):
            door = socket.socket(socket.AF_UNIX)
            door.connect(path)
            try:
                door.send(b"%d\\n" % os.getpid())
                threading.Event().wait()
            finally:
                threading.Event().wait()
    """
    subsystem = yatta.define_subsystem(
        "stuck", str(write(tmp_path, source)), workload="io", kill_grace_ms=60_000
    )
    runtime = await start(subsystem, cpu_workers=0, io_workers=1)
    call = runtime.submit(yatta.ref("stuck", "block"), door.path)
    await door.arrival()
    call.cancel()
    await runtime.shutdown()
    assert "exits without them" not in caplog.text
    assert "killed" not in caplog.text


PRELOADED = """
    import atexit, os, pathlib, tempfile, weakref

    here = pathlib.Path(__file__).parent
    scratch = tempfile.TemporaryDirectory(dir=here)
    journal = (here / "journal").open("a")
    journal.write("imported ")
    atexit.register(journal.write, "exited")
    atexit.unregister(atexit.register(lambda: journal.write("unregistered")))

    def work():
        journal.write("worked ")
        work.own = tempfile.TemporaryDirectory(dir=scratch.name)
        return scratch.name
"""


async def test_a_preloaded_module_is_cleaned_up_once_and_last(start, tmp_path, monkeypatch):
    write(tmp_path, PRELOADED, "shared_scratch.py")
    monkeypatch.syspath_prepend(tmp_path)
    subsystem = yatta.define_subsystem("shared", "shared_scratch")
    runtime = await start(subsystem, preload=["shared_scratch"], max_tasks_per_worker=2)
    for _ in range(2):
        pid = await runtime.run(os.getpid)
        scratch = await runtime.execute("shared", "work")
        await until(lambda pid=pid: not is_running(pid))
        assert os.listdir(scratch) == []
    await runtime.shutdown()
    assert (tmp_path / "journal").read_text() == "imported worked worked exited"
    assert not os.path.exists(scratch)


def test_coverage_measures_workers_that_have_preloaded_modules(tmp_path):
    source = """
        import asyncio, yatta, measured

        async def main():
            options = {"cpu_workers": 1, "io_workers": 0, "preload": ["measured"]}
            async with yatta.create_runtime(**options) as runtime:
                await runtime.run(measured.work)

        asyncio.run(main())
    """
    measured = write(tmp_path, "def work():\n    return 1\n", "measured.py")
    write(tmp_path, "[run]\npatch = subprocess\ninclude = measured.py\n", ".coveragerc")
    command = [sys.executable, "-m", "coverage", "run", write(tmp_path, source)]
    subprocess.run(command, cwd=tmp_path, env=environment(), check=True)
    lines = set()
    for file in tmp_path.glob(".coverage.*"):
        data = coverage.CoverageData(file)
        data.read()
        lines.update(data.lines(str(measured)) or ())
    assert lines == {1, 2}
