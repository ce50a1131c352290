"""Runs a command beside a scratch PostgreSQL server, whose URL is in YATTA_TEST_POSTGRES.

    python tests/jobs/postgres.py -m pytest tests/jobs/slow

A command that begins with an option is given to this Python.
The server listens on loopback only, and is stopped and deleted when the command ends.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VARIABLE = "YATTA_TEST_POSTGRES"


def find_program(name):
    """Debian keeps the server's programs off the PATH."""
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders), "/usr/sbin"])
    return shutil.which(name, path=path)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, password=None):
        self.port, self.password = free_port(), password or secrets.token_hex(12)
        self.url = self.url_at(self.port)
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        self.process = None

    def url_at(self, port):
        return f"postgresql://yatta:{self.password}@127.0.0.1:{port}/postgres"

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="yatta-postgres-"))
        try:
            (self.folder / "password").write_text(self.password)
            if self.user:
                shutil.chown(self.folder, self.user)
            options = "-U yatta -A scram-sha-256 -E UTF8 --no-locale --no-sync --pwfile password"
            if self.spawn("initdb", "-D", "data", *options.split()).wait():
                raise RuntimeError(self.log())
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def spawn(self, name, *arguments):
        if (program := find_program(name)) is None:
            raise RuntimeError(f"{name} is not installed")
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(
                [program, *arguments],
                cwd=self.folder,
                user=self.user,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def start(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -c max_prepared_transactions=4"
        self.process = self.spawn("postgres", *options.split(), "-k", "")
        self.await_ready(self.process, self.port)

    def await_ready(self, process, port):
        give_up_at = time.monotonic() + 60
        while self.spawn(
            "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port), "-U", "yatta"
        ).wait():
            if process.poll() is not None or time.monotonic() > give_up_at:
                raise RuntimeError(self.log())
            time.sleep(0.05)

    def stop(self, how=signal.SIGINT):
        """SIGINT is PostgreSQL's fast shutdown, and SIGQUIT is as good as a crash."""
        if self.process is not None:
            self.process.send_signal(how)
            self.process.wait()
            self.process = None

    def log(self):
        return (self.folder / "log").read_text()


def main(command):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if command[0].startswith("-"):
        command = [sys.executable, *command]
    with Server() as server:
        return subprocess.call(command, env=os.environ | {VARIABLE: server.url})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
