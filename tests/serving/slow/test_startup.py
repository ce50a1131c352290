"""What `yatta serve` meets as it starts: apps, addresses, limits and versions of uvicorn."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

from support.server import environment

APP = "from serving.app import app\n"


@pytest.mark.parametrize(
    "preamble",
    [
        "asyncio.run(asyncio.sleep(0))",
        "task = asyncio.get_running_loop().create_task(asyncio.sleep(0))",
    ],
)
async def test_an_app_may_use_asyncio_while_it_is_imported(serve, tmp_path, preamble):
    (tmp_path / "main.py").write_text(f"import asyncio\n{preamble}\n{APP}")
    server = await serve()
    assert (await server.request("/")).json()["loop"] == "uvloop"


async def test_a_low_soft_limit_on_descriptors_is_raised(serve):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    server = await serve(descriptors=(24, hard), WORKERS="4")
    assert (await server.request("/")).status == 200


@pytest.mark.parametrize(
    "change",
    [
        "sys.modules['uvicorn'] = None",
        "sys.modules['uvicorn.protocols.http.httptools_impl'] = None",
        "del HttpToolsProtocol.on_headers_complete",
        "del HttpToolsProtocol.shutdown",
    ],
)
async def test_a_uvicorn_that_cannot_be_driven_gets_one_line(launch, tmp_path, change):
    (tmp_path / "changed.py").write_text(
        "import sys\nfrom uvicorn.protocols.http.httptools_impl import HttpToolsProtocol\n"
        f"{change}\nfrom yatta._cli import main\nmain()\n"
    )
    server = await launch(command=("changed", "serve"))
    assert await server.exit_code() == 1
    (line,) = server.log.splitlines()
    assert "cannot drive uvicorn" in line
    assert "pip install" in line


BOTH_FAMILIES = """
import asyncio, subprocess
from support.server import launched

async def main():
    async with launched(".", "--host", "::") as server:
        server.port = int(await server.logged(r" on http://\\[::\\]:(\\d+)"))
        for server.host in ("::1", "127.0.0.1"):
            assert (await server.request("/request")).json()["client"] == server.host

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
asyncio.run(main())
"""


@pytest.mark.usefixtures("launch")
async def test_the_ipv6_wildcard_takes_ipv4_clients_too(tmp_path):
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*unshare, "true"]):
        pytest.skip("a wildcard is bound only in a network namespace, and none can be made here")
    if not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("the kernel has no IPv6")
    command = [*unshare, sys.executable, "-c", BOTH_FAMILIES]
    subprocess.run(command, cwd=tmp_path, env=environment(), check=True)
