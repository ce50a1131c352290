"""The supervisor's reading of a member's reports."""

import asyncio
import json
import socket
from functools import partial

from support.door import until
from yatta._admin import jobs
from yatta._admin.ledger import Ledger
from yatta._admin.report import describe
from yatta._server.report_client import ReportClient


async def test_lines_that_are_no_reports_are_ignored():
    report = describe([]) | {
        "active": 3,
        "unready": None,
        "blocked_s": None,
        "stack": None,
        "jobs": [],
    }
    strays = [None, 7, "text", [], {}, {"blocked_s": "x"}, report | {"handlers": [1]}]
    lines = [json.dumps(each).encode() for each in (*strays, report, *strays)]
    ours, theirs = socket.socketpair()
    with theirs:
        client = ReportClient(ours, partial(Ledger().record, 1))
        theirs.sendall(b"\n".join([*lines, b"\xff", b"[" * 10_000, b""]))
        await client.refresh()
        client.close()
    assert (client.latest, client.silent_s) == (report, None)


async def test_callers_share_a_request_for_stacks_and_an_exit_answers_it():
    ours, theirs = socket.socketpair()
    with theirs:
        client = ReportClient(ours, partial(Ledger().record, 1))
        theirs.sendall(b'{"stacks": {"1": "here"}}\n')
        assert (
            await asyncio.gather(client.live_stacks(), client.live_stacks()) == [{"1": "here"}] * 2
        )
        assert theirs.recv(10) == b"s"
        asyncio.get_running_loop().call_soon(client.close)
        assert await client.live_stacks() == {}


async def test_a_silent_database_delays_no_report_and_is_asked_only_once(monkeypatch):
    monkeypatch.setattr(jobs, "UNANSWERED_S", 0)
    asked = asyncio.Queue()

    async def summary():
        asked.put_nowait(answer := asyncio.get_running_loop().create_future())
        return await answer

    reader = jobs.QueueReader("jobs", summary, 10)
    reader.refresh()
    answer = await asked.get()
    reader.refresh()
    assert reader.report()["error"] == "no answer"
    answer.set_exception(OSError("password=hunter2"))
    await until(lambda: reader.report()["error"] == "OSError")
    assert (asked.empty(), "hunter2" in str(reader.report())) == (True, False)
