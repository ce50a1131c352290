"""The supervisor's reading of a member's reports."""

import json
import socket
from functools import partial

from yatta._admin.ledger import Ledger
from yatta._admin.report import describe
from yatta._server.report_client import ReportClient


async def test_lines_that_are_no_reports_are_ignored():
    report = describe([]) | {"active": 3}
    strays = [None, 7, "text", [], {}, {"blocked_s": "x"}, report | {"handlers": [1]}]
    lines = [json.dumps(each).encode() for each in (*strays, report, *strays)]
    ours, theirs = socket.socketpair()
    with theirs:
        client = ReportClient(ours, partial(Ledger().record, 1))
        theirs.sendall(b"\n".join([*lines, b"\xff", b"[" * 10_000, b""]))
        await client.refresh()
        client.close()
    assert (client.latest, client.silent_s) == (report, None)
