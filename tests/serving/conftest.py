import shutil
import ssl
import subprocess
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


@pytest.fixture
def trust(tmp_path):
    """Writes a certificate whose key has a password. Returns a client's context for it."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -passout pass:secret -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    return ssl.create_default_context(cafile=tmp_path / "cert.pem")
