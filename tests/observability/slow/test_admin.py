"""The admin port, `yatta status` and the log, on real servers."""

import json
import os
import re
import signal
import socket

from observability.watched import MARKUP, PAYLOAD, watched, yatta_status
from support.server import launched

ECHOES = ("yatta_tasks_total", "echo", "ok", "jobs")


def states(status):
    return [each["state"] for each in status["members"]]


def assert_nothing_fell(before, after):
    for key, value in before.items():
        if key[0].endswith(("_total", "_bucket", "_count", "_sum")):
            assert after[key] >= value, key


async def test_counts_cover_every_member_and_outlive_a_kill(tmp_path):
    async with watched(tmp_path, "--processes", 2) as admin:
        server = admin.server
        answers = [(await server.request("/echo")).json() for _ in range(32)]
        assert {each["pid"] for each in (await admin.status())["members"]} == set(server.members)
        before = await admin.samples()
        assert before[ECHOES] == 32
        assert before["yatta_workers", "cpu-pool", "ready"] == 2

        os.kill(answers[0], signal.SIGKILL)
        await server.logged("Replacing it")
        assert_nothing_fell(before, await admin.samples())
        await server.logged("is serving", 3)
        await server.request("/echo")
        (incident,) = (await admin.status())["incidents"]
        assert (incident["kind"], incident["member"]) == ("member_exit", answers[0])
        after = await admin.samples()
        assert_nothing_fell(before, after)
        assert (after[ECHOES], after["yatta_incidents_total", "member_exit"]) == (33, 1)


async def test_a_retiring_member_is_shown_and_its_last_counts_are_kept(tmp_path, door):
    async with watched(tmp_path, "--log-format", "json") as admin:
        server = admin.server
        (old,), client = server.members, await server.connect()
        client.send(f"/hold?door={door.path}")
        visitor = await door.arrival()
        assert await server.restart() == "complete"
        status = await admin.status()
        assert states(status) == ["draining", "serving"]
        assert status["members"][0]["workers"][0]["tasks"][0]["handler"] == "hold"

        # No status is fetched until the member has exited, so these counts come from its last
        # report.
        visitor.release()
        await client.response()
        await server.logged(f"Member {old} exited with code 0")
        assert states(await admin.status()) == ["serving"]
        assert (await admin.samples())["yatta_tasks_total", "hold", "ok", "jobs"] == 1
        await server.request("/crash")

    lines = [json.loads(line) for line in server.log.splitlines()]
    life = ["member_serving", "drain_begun", "drain_ended", "member_exit"]
    assert [each["event"] for each in lines if each.get("member") == old] == life
    service = [e["event"] for e in lines if e["logger"] == "yatta.serve" and "member" not in e]
    assert " ".join(service) == "admin serving restart_begun restart_complete stopping stopped"
    (crash,) = [each for each in lines if MARKUP in each.get("detail", "")]
    assert "SIGSEGV" in crash["message"]


async def test_a_member_that_cannot_answer_is_stale_and_holds_nothing_up(tmp_path, door):
    def is_stale(status):
        return status["members"][0]["stale"]

    async with watched(tmp_path) as admin:
        await admin.server.request("/echo")
        client = await admin.server.connect()
        client.send(f"/block?door={door.path}")
        visitor = await door.arrival()
        status = await admin.status(lambda status: status["members"][0]["stack"])
        assert is_stale(status)
        assert " in block\n" in status["members"][0]["stack"]
        visitor.release()
        await admin.status()

        os.kill(visitor.pid, signal.SIGSTOP)  # now not even its threads run
        try:
            await admin.status(is_stale)
            samples = await admin.samples()
            assert (samples["yatta_members_stale",], samples[ECHOES]) == (1, 1)
            assert "serving, STALE" in (await admin.command())[1]
        finally:
            os.kill(visitor.pid, signal.SIGCONT)
        await admin.status()


async def test_users_text_forges_nothing_and_payloads_stay_out(tmp_path):
    async with watched(tmp_path) as admin:
        for path in ("/echo", "/fail", "/crash"):
            await admin.server.request(path)
        await admin.status()
        (code, table), (_, dump) = await admin.command(), await admin.command("--json")
        metrics = (await admin.request("/metrics")).body.decode()

    assert code == 0
    assert re.search(r"^jobs\.throw +warning +0 +1 +0 .* ValueError \(1\)$", table, re.MULTILINE)
    assert MARKUP in json.loads(dump)["incidents"][0]["stack"]
    assert PAYLOAD not in table + dump + metrics + admin.server.log
    for text in (table, dump, admin.server.log):
        assert "[2J" in text
        assert text.replace("\n", "").isprintable()
        assert "\n2030" not in text


async def test_the_port_only_reads_and_only_for_loopback_names(tmp_path):
    async with watched(tmp_path) as admin:
        for path in ("/", "/status", "/metrics"):
            assert (await admin.server.request(path)).status == 404
            assert (await admin.request(path, "POST")).status == 405
            for host in ("localhost:1", "LOCALHOST", "127.0.0.1:80", "[::1]:80"):
                assert (await admin.request(path, host=host)).status == 200
            for host in ("shop.example", "localhost.example", "127.0.0.1.example:80", "[::1", ""):
                assert (await admin.request(path, host=host)).status == 403
        assert (await admin.request("/status?stacks=yes")).status == 400
        assert (await admin.request("/stop")).status == 404
        code, output = await yatta_status("--admin-port", admin.server.port)
        assert (code, output.count("\n"), "Is that the admin port" in output) == (1, 1, True)


async def test_a_port_that_is_taken_or_shut_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        async with launched(tmp_path, "--admin-port", port) as server:
            assert await server.exit_code() == 1
    assert server.log == (
        f"Error: Cannot listen on '127.0.0.1', admin port {port}: the port is in use.\n"
    )
    code, output = await yatta_status("--admin-port", port)
    assert (code, output.count("\n"), output.startswith("Error: No answer")) == (1, 1, True)
