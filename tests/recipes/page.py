"""Takes the code and the commands from the frameworks' pages in docs/guides, and runs them."""

import re
import shlex
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from support.door import is_running, until
from support.server import environment, launched

GUIDES = Path(__file__).parents[2] / "docs/guides"
# What each server needs to take a free port on loopback, and to write nowhere else.
OPTIONS = {
    "gunicorn": ["--bind", "127.0.0.1:0", "--no-control-socket"],
    "manage": ["127.0.0.1:0"],
    "flask": ["--port", "0"],
    "uvicorn": ["--port", "0"],
    "yatta": ["--host", "127.0.0.1"],
}


def blocks(guide, language="python"):
    text = (GUIDES / f"{guide.lower()}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(guide):
    (block,) = blocks(guide, "sh")
    return block.splitlines()


def save(folder, *guides):
    """Save each block of these guides under the name in its first line."""
    for guide in guides:
        for code in blocks(guide):
            (folder / re.match(r"# (\S+\.py)\n", code)[1]).write_text(code)


def run(folder, *arguments):
    """Run Python, which must succeed."""
    command, env = [sys.executable, *arguments], environment()
    result = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result


def family(pid):
    """A process's descendants, which must have ended once it has been stopped."""
    return [each.pid for each in psutil.Process(pid).children(recursive=True)]


async def all_end(pids):
    await until(lambda: not any(map(is_running, pids)))


@asynccontextmanager
async def served(folder, line):
    module, *arguments = shlex.split(line.replace("python manage.py", "manage"))
    command = module, *arguments, *OPTIONS[module]
    async with launched(folder, command=command, PYTHONUNBUFFERED="1") as server:
        server.host, server.port = "127.0.0.1", await listening_port(server)
        yield server


async def listening_port(server, times=1):
    return int(await server.logged(r"http://127\.0\.0\.1:([1-9]\d*)\D", times))
