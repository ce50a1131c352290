from contextlib import AsyncExitStack

import pytest

from support.server import launched


@pytest.fixture
async def launch(tmp_path):
    """Launches `yatta serve` on `serving.app`, from a folder whose `release.py` can be edited."""
    (tmp_path / "main.py").write_text("from serving.app import app\n")
    (tmp_path / "release.py").write_text("NAME = 'one'\n")
    async with AsyncExitStack() as stack:

        async def launch(*arguments, **options):
            return await stack.enter_async_context(launched(tmp_path, *arguments, **options))

        yield launch


@pytest.fixture
def serve(launch):
    async def serve(*arguments, **options):
        return await (await launch(*arguments, **options)).ready()

    return serve
