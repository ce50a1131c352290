"""The clients: wrk for speed, and one in Python where each request's fate matters."""

import asyncio
import json
import re
from tempfile import NamedTemporaryFile

from benchmarks.models.model import TEXT

WRK_SCRIPT = f"""
wrk.method = "POST"
wrk.headers["content-type"] = "application/json"
wrk.body = '{json.dumps({"text": TEXT})}'
function done(summary, latency)
    local e = summary.errors
    local failed = e.connect + e.read + e.write + e.status + e.timeout
    print("totals", summary.requests, failed, summary.duration, latency:percentile(50))
end
"""
HEAD = (
    b"POST /embed HTTP/1.1\r\nhost: localhost\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
)


async def wrk(port: int, connections: int, seconds: int) -> tuple[float, float]:
    """Requests a second, and the median latency in milliseconds."""
    with NamedTemporaryFile("w", suffix=".lua") as script:
        print(WRK_SCRIPT, file=script, flush=True)
        process = await asyncio.create_subprocess_exec(
            *("wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "20s"),
            *("-s", script.name, f"http://127.0.0.1:{port}/embed"),
            stdout=asyncio.subprocess.PIPE,
        )
        report = (await process.communicate())[0].decode()
    requests, failed, duration_us, median_us = map(float, report.split("totals")[1].split())
    if failed or not requests:
        raise RuntimeError(f"Every request should have succeeded:\n{report}")
    return requests / duration_us * 1e6, median_us / 1000


class Client:
    """Keeps connections alive, opens another whenever none is idle, and never retries."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, text: str, timeout_s: float) -> bytes | None:
        """The body of a 200. None for any other status, or if no answer came in time."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self._exchange(json.dumps({"text": text}).encode())
        except (OSError, EOFError):
            return None

    async def _exchange(self, request: bytes) -> bytes | None:
        reader, writer = connection = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self._port)
        )
        try:
            writer.write(HEAD % len(request) + request)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        except BaseException:
            writer.close()
            raise
        status = int(head.split(maxsplit=2)[1])
        if status == 500:
            writer.close()  # uvicorn hangs up after an unhandled error, and does not say so
        else:
            self._idle.append(connection)
        return body if status == 200 else None

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()
