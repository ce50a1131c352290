"""The example service, end to end."""

import asyncio
import io
import json
from pathlib import Path

from PIL import Image

from support.server import serving

STUDIO = Path(__file__).parent.parent / "examples" / "studio"


async def post(server, path, value):
    connection = await server.connect()
    body = json.dumps(value).encode()
    return await connection.request(path, body, "content-type: application/json\r\n")


async def test_the_studio():
    photo = io.BytesIO()
    Image.new("RGB", (640, 480)).save(photo, "JPEG")
    async with serving(STUDIO) as server:
        response = await server.request("/thumbnail?size=64", photo.getvalue())
        assert Image.open(io.BytesIO(response.body)).size == (64, 48)
        await server.logged(rf"\[{response.headers['x-request-id']}\] func.images: Shrinking 640")
        assert (await server.request("/thumbnail", b"not an image")).status == 422

        for _ in range(3):
            (score,) = (await post(server, "/score", [[1, 1, 1]])).json()
            assert round(score, 6) == 6
        assert server.log.count("The model is loaded.") == 1

        assert (await server.request("/primes.csv?count=2")).body == b"rank,prime\r\n1,2\r\n2,3\r\n"
        download = await server.connect()
        download.send(f"/primes.csv?count={10**12}")
        await download.reader.readuntil(b"100,541")
        await server.hang_up(download)
        await server.logged("The export ended", times=2)

        runaway = asyncio.create_task(
            post(server, "/search", {"pattern": "(a+)+$", "text": "a" * 60 + "!"})
        )
        assert (await server.request("/thumbnail", photo.getvalue())).status == 200
        assert (await runaway).status == 504
        assert (await post(server, "/search", {"pattern": "a.", "text": "abac"})).json() == [
            "ab",
            "ac",
        ]

        assert (await server.request(f"/time?year={10**11}")).status == 503
        await server.logged("SIGSEGV while running native.new_year")
        assert "200" in (await server.request("/time?year=2001")).json()
        assert await server.stop() == 0
