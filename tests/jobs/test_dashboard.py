"""Who may use the dashboard, and from where. tests/page has it in browsers."""

import asyncio
import re
import signal
import sys
from subprocess import PIPE

import httpx
import pytest
from django.http import HttpResponseRedirect
from starlette.authentication import UnauthenticatedUser
from starlette.responses import RedirectResponse

import yatta
from jobs.tools import ECHO

OWN = {"x-yatta-dashboard": "1", "sec-fetch-site": "same-origin"}


def browser(jobs, authorize=lambda _: "ada", **options):
    app = yatta.jobs.dashboard(jobs, authorize=authorize, **options)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop/any/path")


async def test_a_visitor_who_is_not_allowed_sees_and_changes_nothing(client):
    async def refuse(_):
        return False

    made = await client.enqueue(ECHO, "secret")
    order = {"action": "cancel", "ids": [made.id]}
    django_s_way = HttpResponseRedirect.__new__(HttpResponseRedirect)
    for authorize, status in [
        (lambda _: None, 403),
        (refuse, 403),
        (lambda request: refuse(request), 403),  # noqa: PLW0108
        (lambda _: RedirectResponse("/login"), 307),
        (lambda _: django_s_way, 403),
        (lambda _: UnauthenticatedUser(), 403),
    ]:
        async with browser(client, authorize) as visitor:
            assert (await visitor.get("")).status_code == status
            assert (await visitor.get("?view=jobs&json=1", headers=OWN)).status_code == status
            assert (await visitor.post("", json=order, headers=OWN)).status_code == status
    assert await client.get(made.id) == made
    with pytest.raises(TypeError, match="authorize"):
        yatta.jobs.dashboard(client)
    with pytest.raises(TypeError, match="authorize must be a function"):
        yatta.jobs.dashboard(client, authorize=True)


async def test_another_site_can_neither_act_nor_read_nor_frame(client):
    made = await client.enqueue(ECHO)
    order = {"action": "cancel", "ids": [made.id]}
    async with browser(client) as visitor:
        page = await visitor.get("")
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        for headers in (
            {},
            OWN | {"sec-fetch-site": "same-site"},
            {"x-yatta-dashboard": "1", "origin": "http://other"},
            {"x-yatta-dashboard": "1", "origin": "null"},
        ):
            assert (await visitor.post("", json=order, headers=headers)).status_code == 403
            assert (await visitor.get("?view=jobs&json=1", headers=headers)).status_code == 403
        assert await client.get(made.id) == made
        own = {"x-yatta-dashboard": "1", "origin": "http://shop"}
        assert (await visitor.post("", json=order, headers=own)).status_code == 200


async def test_read_only_refuses_each_action(client):
    async with browser(client, read_only=True) as visitor:
        answer = await visitor.post("", json={"action": "pause", "handler": "work"}, headers=OWN)
        shown = (await visitor.get("?json=1", headers=OWN)).json()
    assert (answer.status_code, shown["is_read_only"], shown["pauses"]) == (405, True, [])


async def test_a_bulk_action_touches_no_more_than_it_counted_and_is_logged(client, caplog):
    await client.enqueue_many(ECHO, range(3))
    async with browser(client) as visitor:
        query = "?view=count&action=cancel&handler=work&json=1"
        counted = (await visitor.get(query, headers=OWN)).json()
        newer = await client.enqueue(ECHO)
        order = {"action": "cancel", "filters": {"handler": "work"}, "agreed": counted["agreed"]}
        answer = await visitor.post("", json=order, headers=OWN)
    assert (counted["count"], answer.json()["message"]) == (3, "Cancelled 3.")
    assert await client.list(state="waiting") == [newer]
    assert re.fullmatch(r".*'ada' asked for .*'cancel'.*'work'.*Cancelled 3.*", *caplog.messages)


async def test_a_bad_request_is_told_why(client):
    async with browser(client) as visitor:
        for body, why in [
            (b"[]", "JSON object"),
            (b'{"action": "drop"}', "no such action"),
            (b'{"action": "delete", "filters": {}, "agreed": [1,0,9,9]}', "needs a filter"),
            (b'{"action": "delete", "ids": [7]}', "id is a string"),
            (b'{"action": "run", "schedule": "\\ud800"}', "declares no schedule"),
            (b'{"action": "send", "id": "7", "name": "go", "value": "{"}', "must be JSON"),
            (b" " * (3 << 20), "2 MiB"),
        ]:
            answer = await visitor.post("", content=body, headers=OWN)
            assert (answer.status_code, why in answer.text) == (400, True)
        assert (await visitor.get("?view=job&id=x&json=1", headers=OWN)).status_code == 404
        assert (await visitor.get("?view=jobs&state=x&json=1", headers=OWN)).status_code == 400


async def test_the_command_serves_it_on_loopback_behind_a_token(tmp_path):
    (tmp_path / "main.py").write_text("import yatta\njobs = yatta.jobs.JobQueue('jobs.db')")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "yatta", "jobs", "dashboard", cwd=tmp_path, stdout=PIPE, stderr=PIPE
    )
    try:
        said = (await process.stdout.readline()).decode()
        origin, token = re.search(r"(http://127\.0\.0\.1:\d+)/(\S{32})/", said).groups()
        async with httpx.AsyncClient(base_url=origin, trust_env=False, headers=OWN) as visitor:
            assert (await visitor.get(f"/{token}/?json=1")).json()["handlers"] == []
            for path in "/", "/?json=1", f"/{token[:-1]}/", "/%C3%A9":
                assert (await visitor.get(path)).status_code == 403
    finally:
        process.send_signal(signal.SIGINT)
        _, log = await process.communicate()
    assert (process.returncode, log) == (0, b"")
