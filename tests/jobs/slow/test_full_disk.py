"""A disk that fills. The test runs itself again in a mount namespace, with a small tmpfs."""

import errno
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import yatta
from jobs.tools import ECHO, sql
from yatta.db import DatabaseError
from yatta.jobs import JobQueue

DISK = "YATTA_TEST_SMALL_DISK"
MOUNT = f'mount -t tmpfs -o size=24m tmpfs "${DISK}" && exec "$@"'


def run_with_a_small_disk(request, store):
    is_root = os.geteuid() == 0
    if store == "postgres" and not is_root:
        pytest.skip("only root can mount a disk for PostgreSQL, which refuses a mapped root")
    unshare = ["unshare", "--mount", *([] if is_root else ["--map-root-user"])]
    with tempfile.TemporaryDirectory() as folder:

        def run(*command):
            return subprocess.run(
                [*unshare, "sh", "-c", MOUNT, "sh", *command],
                env=os.environ | {DISK: folder},
                cwd=request.config.rootpath,
                capture_output=True,
                text=True,
                check=False,
            )

        if not shutil.which("unshare") or run("true").returncode:
            pytest.skip("a tmpfs cannot be mounted in a mount namespace here")
        result = run(sys.executable, "-m", "pytest", "-q", "--timeout=90", request.node.nodeid)
    assert result.returncode == 0, result.stdout
    if "1 passed" not in result.stdout:
        pytest.skip(result.stdout)


def fill(path):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError, match="space") as caught:
        file.writelines(iter(lambda: bytes(4096), None))
    assert caught.value.errno == errno.ENOSPC


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    if DISK not in os.environ:
        return request.param
    disk = Path(os.environ[DISK])
    if request.param == "sqlite":
        return str(disk / "jobs.db")
    server = request.getfixturevalue("server")
    (disk / "tables").mkdir()
    shutil.chown(disk / "tables", server.user)
    sql(server.url, f"CREATE TABLESPACE small LOCATION '{disk}/tables'", autocommit=True)
    sql(server.url, "CREATE DATABASE small TABLESPACE small", autocommit=True)
    return server.url.removesuffix("postgres") + "small"


async def test_a_full_disk_refuses_new_jobs_and_loses_none(request, database, ledger, spawn):
    if DISK not in os.environ:
        run_with_a_small_disk(request, database)
        return
    client, large = JobQueue(database), secrets.token_hex(400_000)
    hosts = [await spawn(database) for _ in range(2)]
    job = await client.options(max_attempts=1).enqueue(
        yatta.ref("work", "hold_then_return"), ledger.path, large
    )
    began = await ledger.until("began")
    [busy] = (host for host in hosts if began.pid in host.descendants())
    fill(filler := Path(os.environ[DISK], "filler"))
    with pytest.raises(DatabaseError, match=r"disk is full|No space left"):
        await client.enqueue_many(ECHO, [large] * 8)
    ledger.release()
    await busy.logs("will keep trying")
    assert await busy.order("call") == "answered"
    assert [(each.id, each.state) for each in await client.list()] == [(job.id, "running")]
    filler.unlink()
    assert await client.wait(job.id) == large
    assert await client.wait((await client.enqueue(ECHO, 1)).id) == [[1], {}]
    assert ledger.events() == [("began", 1), ("ended", 1)]
