"""The runtime inside the real uWSGI, and inside a program that PyInstaller has frozen."""

import http.client
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.scripts import write

WSGI_APP = """
    import yatta

    def application(environ, start_response):
        with yatta.Executor(1) as executor:
            body = b"%d" % executor.submit(pow, 2, 5).result()
        start_response("200 OK", [("Content-Length", str(len(body)))])
        return [body]
"""

FROZEN_APP = """
    import asyncio, multiprocessing, sys, yatta

    async def main():
        async with yatta.create_runtime(cpu_workers=1, io_workers=1) as runtime:
            print(await runtime.run(pow, 2, 5))

    print("started", flush=True)
    if sys.argv[1:]:
        multiprocessing.set_executable(sys.argv[1])
    asyncio.run(main())
"""


@pytest.mark.parametrize("is_python", [True, False])
def test_uwsgi(tmp_path, is_python):
    uwsgi = Path(sys.executable).with_name("uwsgi")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [uwsgi, "--http-socket", f"fd://{listener.fileno()}", "--master", "--need-app"]
        command += ["--die-on-term", "--home", sys.prefix, "--wsgi-file", write(tmp_path, WSGI_APP)]
        command += ["--py-sys-executable", sys.executable if is_python else uwsgi]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.DEVNULL)
        client = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
        try:
            client.request("GET", "/")
            assert client.getresponse().read() == b"32"
        finally:
            client.close()
            server.terminate()
            server.wait()


@pytest.fixture(scope="module")
def frozen_app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    command = [sys.executable, "-m", "PyInstaller", write(folder, FROZEN_APP, "app.py")]
    # These are optional, and would take minutes to bundle.
    command += [f"--exclude-module={name}" for name in ("numpy", "ray", "opentelemetry")]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "dist/app/app"


def test_a_frozen_program_refuses_to_start_itself(frozen_app):
    result = subprocess.run([frozen_app], capture_output=True, text=True, check=False)
    assert result.stdout == "started\n"
    assert "multiprocessing.set_executable" in result.stderr


def test_a_frozen_program_uses_the_python_that_it_is_given(frozen_app):
    assert subprocess.check_output([frozen_app, sys.executable], text=True) == "started\n32\n"
