"""The Flask and FastAPI recipes, under each server that the page names."""

import asyncio

import psutil
import pytest

from recipes import page
from support.door import until

pytestmark = pytest.mark.anyio
CASES = [(heading, line) for heading in ("Flask", "FastAPI") for line in page.commands(heading)]


def is_at_rest(pids):
    alive = filter(psutil.pid_exists, pids)
    return all(psutil.Process(pid).status() != psutil.STATUS_RUNNING for pid in alive)


@pytest.mark.parametrize(("heading", "line"), CASES)
async def test_it_answers_stops_slow_work_and_leaves_nothing(tmp_path, heading, line):
    page.save(tmp_path, "Flask", "FastAPI")
    async with page.served(tmp_path, line) as server:
        # At once, so that several threads race to make the first call.
        responses = await asyncio.gather(*(server.request("/primes/100") for _ in range(6)))
        assert [each.json() for each in responses] == [{"count": 25}] * 6
        pids = server.descendants()
        # A fork server, two cpu workers and the io workers: one pool, however many threads asked.
        parents = [psutil.Process(pid).ppid() for pid in pids]
        assert len({pid for pid in parents if parents.count(pid) >= 3}) == 1

        assert (await server.request(f"/primes/{10**12}")).status == 504
        await until(lambda: is_at_rest(pids))
        assert (await server.request("/primes/10")).json() == {"count": 4}
        await server.stop()
        await page.all_end(pids)
    assert "Traceback" not in server.log
