"""The Jupyter recipe, in a real kernel."""

import subprocess
import sys
import tempfile

import psutil
import pytest
from jupyter_client import AsyncKernelManager

from recipes import page
from support.door import is_running, until
from support.server import environment

pytestmark = pytest.mark.anyio
FIRST_CELL, SECOND_CELL = page.blocks("Jupyter")
SPIN = """
import os, socket

def spin(door):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(door)
        connection.sendall(b"%d\\n" % os.getpid())
        while True:
            pass
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def begin(self, cell):
        return self.client.execute(cell, stop_on_error=False)

    async def outcome(self, cell_id):
        """What the cell shows: its value, or the name of its exception."""
        shown = None
        while True:
            message = await self.client.get_iopub_msg(timeout=30)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != cell_id:
                continue
            if kind == "execute_result":
                shown = content["data"]["text/plain"]
            elif kind == "error":
                shown = content["ename"]
                print(*content["traceback"], sep="\n")
            elif content.get("execution_state") == "idle":
                return shown

    async def interrupt(self):
        # Python overlooks a signal that lands just before it blocks, so let the cell block first.
        kernel = psutil.Process(self.manager.provisioner.pid)
        await until(lambda: kernel.status() == psutil.STATUS_SLEEPING)
        await self.manager.interrupt_kernel()

    async def run(self, cell):
        return await self.outcome(self.begin(cell))


@pytest.fixture
async def notebook():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        manager = AsyncKernelManager(
            transport="ipc", ip=f"{folder}/kernel", connection_file=f"{folder}/kernel.json"
        )
        await manager.start_kernel(cwd=folder, env=environment(IPYTHONDIR=folder))
        client = manager.client()
        client.start_channels()
        try:
            await client.wait_for_ready()
            notebook = Notebook(manager, client)
            assert await notebook.run(FIRST_CELL) is None
            yield notebook
        finally:
            client.stop_channels()
            await manager.shutdown_kernel()
            manager.context.destroy(linger=0)


async def test_functions_and_classes_of_cells_cross_and_can_be_redefined(notebook):
    assert await notebook.run(SECOND_CELL) == "Square(side=12, area=144)"
    assert await notebook.run("type(_) is Square") == "True"
    edited = SECOND_CELL.replace("area", "perimeter").replace("side * side", "4 * side")
    assert await notebook.run(edited) == "Square(side=12, perimeter=48)"
    assert await notebook.run("runtime.blocking.run(lambda it: it, _) == square(12)") == "True"

    assert await notebook.run("seen = [1]\ndef add(): seen.append(2); return seen") is None
    for _ in range(2):
        assert await notebook.run("runtime.blocking.run(add), seen") == "([1, 2], [1])"


async def test_interrupting_a_cell_stops_the_work(notebook, door):
    await notebook.run(SPIN)
    for cell in (
        "runtime.blocking.run(spin, {!r})",
        "with runtime.blocking.map(spin, [{!r}]) as results: list(results)",
        "with runtime.blocking.stream(spin, {!r}) as items: list(items)",
    ):
        cell_id = notebook.begin(cell.format(door.path))
        visitor = await door.arrival()
        await notebook.interrupt()
        assert await notebook.outcome(cell_id) == "KeyboardInterrupt"
        await visitor.leaves()
        assert is_running(visitor.pid)
    assert await notebook.run(SECOND_CELL) == "Square(side=12, area=144)"


@pytest.mark.parametrize("now", [False, True], ids=["asked", "killed"])
async def test_a_restart_leaves_nothing(notebook, door, now):
    await notebook.run(SPIN)
    assert await notebook.run(f"future = runtime.blocking.submit(spin, {door.path!r})") is None
    visitor = await door.arrival()
    pids = page.family(notebook.manager.provisioner.pid)
    assert visitor.pid in pids
    await notebook.manager.restart_kernel(now=now)
    await page.all_end(pids)
    await notebook.client.wait_for_ready()
    await notebook.run(FIRST_CELL)
    assert await notebook.run(SECOND_CELL) == "Square(side=12, area=144)"


RUN_SCRIPT = """
import threading, yatta

lock = threading.Lock()

def is_locked():
    return lock.locked()

if __name__ == "__main__":
    with yatta.Executor(1) as pool:
        print("locked:", pool.submit(is_locked).result())
"""


def test_a_script_under_percent_run_is_imported_and_not_copied(tmp_path):
    (tmp_path / "script.py").write_text(RUN_SCRIPT)
    command = [sys.executable, "-m", "IPython", "-c", "%run script.py"]
    env = environment(IPYTHONDIR=str(tmp_path))
    assert "locked: False" in subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
