"""Naming the holder of the write lock."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from yatta._platform import has_linux_extras
from yatta.db import connect, transaction
from yatta.db._locks import describe_writer

pytestmark = pytest.mark.skipif(not has_linux_extras(), reason="it reads /proc/locks")

WRITER = """
import sys, yatta.db

with yatta.db.transaction(yatta.db.connect(sys.argv[1], busy_timeout_ms=0)):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "app.db")


@pytest.fixture
def writer(file):
    with subprocess.Popen([sys.executable, "-c", WRITER, file], stdin=PIPE, stdout=PIPE) as writer:
        try:
            assert writer.stdout.readline()
            yield writer
        finally:
            writer.kill()


def test_another_process_is_named_with_its_state(file, writer, tmp_path):
    name = psutil.Process(writer.pid).name()
    (link := tmp_path / "link.db").symlink_to(file)
    assert describe_writer(str(link)) == f"Process {writer.pid} ({name})"
    writer.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, writer.pid, os.WSTOPPED | os.WNOWAIT)
    assert describe_writer(file) == f"Process {writer.pid} ({name}, stopped)"


def test_this_process_is_named_and_keeps_its_lock(file):
    with closing(connect(file)) as db, transaction(db):
        assert describe_writer(file) == "Another connection of this process"
        command = [sys.executable, "-c", WRITER, file]
        other = subprocess.run(command, input=b"", stderr=PIPE, check=False)
        assert b"database is locked" in other.stderr


def test_neither_a_reader_nor_the_writer_of_another_file_is_named(writer, tmp_path):
    file = str(tmp_path / "other.db")
    assert describe_writer(file) == "Another connection"
    with closing(connect(file, ["CREATE TABLE notes (text)"])) as db:
        db.execute("BEGIN")
        db.execute("SELECT * FROM notes").fetchall()
        assert describe_writer(file) == "Another connection"


def test_it_says_less_where_proc_is_hidden(file, writer, monkeypatch):
    def hidden(_):
        raise PermissionError

    monkeypatch.setattr(Path, "read_bytes", hidden)
    assert describe_writer(file) == f"Process {writer.pid}"
    monkeypatch.setattr(Path, "read_text", hidden)
    assert describe_writer(file) == "Another connection"
