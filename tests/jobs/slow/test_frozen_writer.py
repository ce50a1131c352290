"""A process that is suspended while it holds the write lock of a SQLite queue."""

import os
import re
import signal
import subprocess
import sys

import pytest

from jobs.tools import ECHO, HOLD
from yatta._platform import has_linux_extras
from yatta.db import DatabaseError
from yatta.jobs import JobQueue

WRITER = """
import os, signal, sys, yatta.db

with yatta.db.transaction(yatta.db.connect(sys.argv[1], busy_timeout_ms=60_000)):
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.mark.skipif(not has_linux_extras(), reason="only Linux says who holds a lock")
async def test_a_host_names_a_frozen_writer_once_and_goes_on(tmp_path, ledger, spawn, monkeypatch):
    database = str(tmp_path / "jobs.db")
    client, host = JobQueue(database), await spawn(database)
    job = await client.enqueue(HOLD, ledger.path)
    await ledger.until("began")
    with subprocess.Popen([sys.executable, "-c", WRITER, database]) as writer:
        named = rf"Process {writer.pid} \(.+, stopped\) is writing"
        try:
            os.waitid(os.P_PID, writer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            ledger.release()  # the host now has an outcome to record
            await host.logs("is writing")
            # While this enqueue waits, the host is locked out several times more.
            with monkeypatch.context() as patch:
                patch.setattr("yatta.jobs._loop._LOCK_TIMEOUT_S", 0.5)
                with pytest.raises(DatabaseError, match=named):
                    await client.enqueue(ECHO)
        finally:
            writer.send_signal(signal.SIGCONT)
    assert writer.returncode == 0
    assert await client.wait(job.id) == 1
    assert await client.wait((await client.enqueue(ECHO)).id) == [[], {}]
    await host.stop()
    assert len(re.findall(named, host.log())) == 1
