"""docs/guides/tutorial.md, followed from top to bottom, on ports that are free."""

import os
import re
import shlex
import signal
from contextlib import AsyncExitStack

from support.server import TESTS, serving

PAGE = (TESTS.parent / "docs/guides/tutorial.md").read_text()
BLOCK = re.compile(r"^```(python|console|ini)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:[^$].*\n)*)", re.MULTILINE)
JOB_ID = "1798371923456789"


class Reader:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.server, self.job_id = None, JOB_ID

    async def type(self, command, expected=""):
        match shlex.split(command.replace(JOB_ID, self.job_id)):
            case ["yatta", "serve", *flags]:
                await self.stop()
                flags = ["0" if each == "4001" else each for each in flags]
                self.server = await self.stack.enter_async_context(serving(self.folder, *flags))
            case ["curl", "-X", "POST", url]:
                self.job_id = (await self.server.request(url[url.index("/") :], b"")).json()
                assert expected == f'"{JOB_ID}"'
            case ["curl", url]:
                assert (await self.server.request(url[url.index("/") :])).body.decode() == expected
            case ["kill", "-9", _]:
                os.kill(self.server.members[-1], signal.SIGKILL)
                await self.server.logged("is serving", 2)
            case _:
                raise AssertionError(f"The test cannot follow {command!r}")

    async def stop(self):
        assert self.server is None or await self.server.stop() == 0


async def test_the_tutorial_works(tmp_path):
    async with AsyncExitStack() as stack:
        reader = Reader(tmp_path, stack)
        for kind, text in BLOCK.findall(PAGE):
            if kind == "python":
                (tmp_path / text.split()[1]).write_text(text)
            elif kind == "console":
                for command, output in COMMAND.findall(text):
                    await reader.type(command, output.strip())
            else:  # do what systemd would
                await reader.type(re.search(r"ExecStart=\S*/(yatta .*)", text)[1])
                assert await reader.server.restart() == "complete"
        await reader.stop()
    assert "teapot" in (tmp_path / "latest.json").read_text()
