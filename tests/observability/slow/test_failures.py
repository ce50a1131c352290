"""Real failures in a real service, as `/status`, `/metrics` and `yatta status` tell of them."""

import os
import re
import signal
import sqlite3
from contextlib import closing
from time import time

import pytest

from observability.simulated import entries, finding, findings, named
from observability.watched import FAILING, PAYLOAD, Admin, shop
from support.server import launched


def tasks(status):
    workers = (worker for member in status["members"] for worker in member["workers"])
    return [task for worker in workers for task in worker["tasks"]]


async def test_a_stall_is_named_and_asking_where_harms_nothing(tmp_path, door):
    async with shop(tmp_path) as admin:
        await admin.call("payments.hold", times=2, door=door.path, wait="no")
        visitors = [await door.arrival() for _ in range(2)]
        await admin.call("payments.reconcile_accounts_with_the_bank", times=110, wait="no")
        status = await admin.status(lambda status: finding(status, "stalled"))
        text = finding(status, "stalled")["text"]
        assert re.search(r"has stalled, with 100 calls waiting.* by payments.hold \(2\)", text)
        assert {p["name"]: p["level"] for p in status["pools"]} == {
            "cpu-pool": "critical",
            "io-pool": "ok",
        }
        assert not any("stack" in each for each in tasks(status))

        _, output = await admin.command("--stacks")
        assert "\nCritical: cpu-pool" in output
        assert (
            len(re.findall(r"hold has run for .* of member \d+:\n    \| .* in hold\n", output)) == 2
        )
        samples = await admin.samples()
        assert samples["yatta_verdict",] == 2
        assert samples["yatta_findings", "stalled", "critical", "cpu-pool"] == 1
        assert samples["yatta_pool_queued", "cpu-pool"] == 100
        assert samples["yatta_pool_oldest_wait_seconds", "cpu-pool"] > 0
        assert (
            samples["yatta_tasks_shed_total", "reconcile_accounts_with_the_bank", "payments"] == 10
        )

        for visitor in visitors:
            visitor.release()
        status = await admin.status(lambda status: not status["active"])
        assert named(status, "handlers", "payments.hold")["outcomes"]["ok"] == 2
        assert findings(status) == [
            ("warning", "shedding", "payments.reconcile_accounts_with_the_bank")
        ]


@pytest.mark.parametrize("subsystem", ["payments", "mail"])
async def test_a_deadlock_shows_where_it_is_and_a_timeout_where_it_was(tmp_path, door, subsystem):
    def is_in_the_handler(stack):
        return bool(stack) and stack.splitlines()[0].endswith(" in deadlock")

    async with shop(tmp_path, "--drain-timeout-ms", 1) as admin:
        await admin.call(f"{subsystem}.deadlock", door=door.path, wait="no")
        await door.arrival()
        await admin.status(lambda status: is_in_the_handler(tasks(status)[0]["stack"]), "?stacks=1")

        await admin.call(f"{subsystem}.deadlock", door=door.path, timeout_ms=1000)
        status = await admin.status(lambda status: status["handlers"][0]["last_timeout"])
        assert is_in_the_handler(finding(status, "failing")["stack"])
        assert is_in_the_handler(entries(status, "timeout")[0]["stack"])


async def test_history_is_kept_while_nobody_asks(tmp_path, door):
    async with shop(tmp_path) as admin:
        began = time()
        outcomes = await admin.call("mail.hold", times=12, door=door.path, timeout_ms=500)
        assert outcomes == ["TaskTimeoutError"] * 12
        await admin.call(FAILING, times=3)
        # Time must pass, with no request to the admin port, for the supervisor's own samples.
        await admin.call("payments.hold", door=door.path, timeout_ms=6000)
        asked_at, status = time(), await admin.status()

    burst = next(each for each in entries(status, "timeout") if each["subject"] == "mail.hold")
    (error,) = entries(status, "error")
    assert began < burst["first"] <= error["last"] < asked_at
    assert (burst["count"], error["count"], error["text"]) == (12, 3, f"{FAILING} raised KeyError.")
    assert any(each["failed"] for each in status["history"] if each["time"] < asked_at)
    ran = named(status, "handlers", "mail.hold")
    assert ran["overall"]["timed_out"] == 12
    assert PAYLOAD not in str(status)


async def test_blame_memory_kills_and_batches(tmp_path, door):
    async with shop(tmp_path) as admin:
        await admin.call("mail.hold", times=3, door=door.path, wait="no")
        for _ in range(3):
            await door.arrival()
        assert await admin.call("mail.segfault") == ["WorkerCrashError"]
        assert await admin.call("payments.hoard") == ["MemoryLimitError"]
        await admin.call("payments.score", times=8)
        status, samples = await admin.status(), await admin.samples()
        _, output = await admin.command()

    assert findings(status) == [
        ("warning", "crash", "mail.segfault"),
        ("warning", "memory_kill", "payments.hoard"),
    ]
    assert re.search(r"^mail\.hold +ok +0 +0 +0 +0 +3 ", output, re.MULTILINE)
    assert re.search(r"^mail\.segfault +warning +0 +0 +0 +1 +1 ", output, re.MULTILINE)
    assert re.search(r"^payments\.score .* batches of 4$", output, re.MULTILINE)
    killed = [samples["yatta_workers_killed_total", name, "mail"] for name in ("hold", "segfault")]
    assert (killed, samples["yatta_memory_kills_total",]) == ([0, 1], 1)
    assert samples["yatta_tasks_total", "hold", "crash", "mail"] == 3
    assert samples["yatta_batch_size_sum", "score", "payments"] == 8


async def test_restarts_are_told_and_a_drain_names_what_it_cut(tmp_path, door):
    async with shop(tmp_path, "--drain-timeout-ms", 50) as admin:
        await admin.call("payments.segfault")
        await admin.status(lambda status: named(status, "pools", "cpu-pool")["restarts"])
        (tmp_path / "broken").touch()
        assert await admin.server.restart() == "abandoned"
        assert "restart was abandoned" in (await admin.command())[1]

        (tmp_path / "broken").unlink()
        await admin.call("payments.hold", door=door.path, wait="no")
        await door.arrival()
        assert await admin.server.restart() == "complete"
        status = await admin.status(lambda status: entries(status, "drain_timeout"))

    story = [each["kind"].removeprefix("restart_") for each in status["timeline"]]
    assert " ".join(each for each in story if each != "not_answering") == (
        "start crash begun failed_boot abandoned begun complete drain_timeout"
    )
    assert entries(status, "drain_timeout")[0]["text"].endswith("cut short payments.hold (1).")
    assert "Cut short: 'payments.hold' (1)." in admin.server.log
    assert not finding(status, "restart_abandoned")
    assert named(status, "pools", "cpu-pool")["restarts"] == 1


async def test_a_drain_that_cuts_a_request_names_its_task_too(tmp_path, door):
    async with shop(tmp_path, "--drain-timeout-ms", 50) as admin:
        (await admin.server.connect()).send(f"/call/mail.hold?times=2&door={door.path}")
        await door.arrival(), await door.arrival()
        await admin.server.restart()
        status = await admin.status(lambda status: entries(status, "drain_timeout"))
    assert entries(status, "drain_timeout")[0]["text"].endswith("cut short mail.hold (2).")
    assert "Forcing. Cut short: 'mail.hold' (2)." in admin.server.log


async def test_a_drain_that_cuts_a_sleeping_thread_is_no_crash(tmp_path):
    def is_sleeping(status):
        serving = [each for each in status["members"] if each["state"] == "serving"]
        return any(worker["tasks"] for each in serving for worker in each["workers"])

    async with shop(tmp_path, "--drain-timeout-ms", 50) as admin:
        for times in 1, 2, 3:
            await admin.server.request("/enqueue/mail.sleep")
            os.kill((await admin.status(is_sleeping))["members"][-1]["pid"], signal.SIGTERM)
            status = await admin.status(lambda s, n=times: len(entries(s, "drain_timeout")) == n)
    assert {each["kind"] for each in status["timeline"]} <= {
        "start", "drain_timeout", "job_failed", "not_answering", "member_exit",
    }  # fmt: skip
    assert "crash" not in status["incident_counts"]


async def test_two_ways_to_crash_are_told_apart(tmp_path):
    async with shop(tmp_path) as admin:
        for how in "segfault", "abort", "segfault":
            await admin.call("payments.crash", door=how)
        status = await admin.status(lambda status: status["incident_counts"].get("crash") == 3)
    for one, other in entries(status, "crash"), status["verdict"]["findings"]:
        assert ("SIGSEGV" in one["text"], "in segfault" in one["stack"]) == (True, True)
        assert ("SIGABRT" in other["text"], "in segfault" in other["stack"]) == (True, False)


async def test_a_blocked_subsystem_is_at_its_limit_and_its_pool_is_well(tmp_path, door):
    async with shop(tmp_path, "--drain-timeout-ms", 1) as admin:
        await admin.call("fax.hold", times=3, door=door.path, wait="no")
        status = await admin.status(lambda status: status["verdict"]["level"] == "critical")
    assert status["verdict"]["summary"].startswith("Critical: fax")
    assert "max_concurrency of 1, with 2 calls waiting" in finding(status, "at_limit")["text"]
    assert named(status, "pools", "io-pool")["level"] == "ok"


async def test_jobs_are_shown_and_so_is_the_loss_of_their_database(tmp_path):
    def rename(old, new):
        with closing(sqlite3.connect(tmp_path / "jobs.db", timeout=60)) as database:
            database.execute(f"ALTER TABLE {old} RENAME TO {new}")

    async with shop(tmp_path, "--processes", 2) as admin:
        for name in (FAILING, "payments.reconcile_accounts_with_the_bank", "nobody.runs_this"):
            await admin.server.request(f"/enqueue/{name}")
        counts = {"waiting": 1, "running": 0, "done": 1, "failed": 1, "cancelled": 0}
        status = await admin.status(lambda s: [each["counts"] for each in s["jobs"]] == [counts])
        samples, (_, output) = await admin.samples(), await admin.command()
        (queue,), (failure,) = status["jobs"], entries(status, "job_failed")
        assert (queue["level"], failure["count"]) == ("warning", 1)
        assert re.search(rf"^\d+ +{FAILING} +KeyError ", output, re.MULTILINE)
        assert re.search(r"^leap-day +0 3 29 2 \* \(UTC\) +\d{4}-02-2[89] ", output, re.MULTILINE)
        assert samples["yatta_jobs", "jobs", "waiting"] == 1
        assert samples["yatta_jobs_oldest_wait_seconds", "jobs"] > 0
        assert samples["yatta_jobs_last_failure_timestamp_seconds", "jobs"] == failure["last"]
        assert samples["yatta_schedule_next_tick_timestamp_seconds", "jobs", "leap-day"] > time()
        assert samples["yatta_task_exceptions_total", FAILING[9:], "payments", "KeyError"] == 1
        assert PAYLOAD not in f"{status} {output} {samples}"

        rename("yatta_jobs", "elsewhere")
        status = await admin.status(lambda status: finding(status, "database_away"))
        assert status["jobs"][0]["counts"] == counts
        assert (await admin.samples())["yatta_jobs_database_up", "jobs"] == 0
        rename("elsewhere", "yatta_jobs")
        await admin.status(lambda status: not finding(status, "database_away"))


async def test_yatta_work_has_the_same_status(tmp_path):
    arguments = "observability.shop:jobs", "--admin-port", 0
    async with launched(tmp_path, *arguments, command=("yatta", "work")) as server:
        admin = await Admin.of(server)
        await admin.status(lambda s: s["jobs"] and s["jobs"][0]["counts"] and not findings(s))
        _, output = await admin.command()
        assert output.startswith("observability.shop:jobs is serving, up ")
        assert await server.stop() == 0
    assert "Traceback" not in server.log
