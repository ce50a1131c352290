"""What the supervisor finds wrong, from made-up reports. Nothing here waits."""

import pytest

from observability.simulated import (
    BEGAN,
    Member,
    Service,
    entries,
    finding,
    findings,
    named,
    queue_reading,
    task,
)
from yatta._admin import table


@pytest.fixture
def service():
    return Service()


def test_a_busy_service_is_well(service):
    service.member.end("pay", times=1000)
    service.member.end("pay", "error", 10, raised="KeyError")
    service.member.end("pay", "cancelled", 500)
    service.member.tasks = [[task("pay", 0.01)]] * 2
    service.member.queued, service.member.waited_s = 80, 0.4
    assert service.after(1)["verdict"] == {"level": "ok", "summary": "All is well", "findings": []}


def test_a_stall_names_the_pool_and_what_holds_it_and_is_remembered(service):
    member = service.member
    member.tasks = [[task("export", 7)], [task("export", 6)]]
    member.queued, member.waited_s = 82, 4
    status = service.after(1)
    assert findings(status) == [("critical", "stalled", "cpu-pool")]
    stall = finding(status, "stalled")
    assert all(each in stall["text"] for each in ("82 calls waiting", "shop.export (2)"))
    assert (stall["since"], stall["task"]["worker"]) == (service.now - 6, "cpu-0")
    assert named(status, "pools", "cpu-pool")["level"] == "critical"
    assert f"Critical: cpu-pool\n  critical: {stall['text']}" in table.render(status)

    service.after(9)
    member.tasks, member.queued, member.waited_s = [[], []], 0, 0
    status = service.after(120)
    (entry,) = entries(status, "stalled")
    assert (findings(status), entry["first"], entry["last"]) == ([], stall["since"], BEGAN + 10)


@pytest.mark.parametrize("why", ["it is usually slow", "a worker is free", "others are ending"])
def test_long_tasks_are_no_stall_if(service, why):
    member = service.member
    member.tasks = [[task("export", 8)], [] if why == "a worker is free" else [task("export", 8)]]
    member.queued, member.waited_s = 3, 6
    member.idle_s = 0.1 if why == "others are ending" else 8
    if why == "it is usually slow":
        member.end("export", run_s=20)
    assert findings(service.after(1)) == [("warning", "behind", "cpu-pool")]


def test_a_handler_that_mostly_hangs_does_not_make_that_normal(service):
    service.member.end("export", "timeout", 5, run_s=30)
    service.member.tasks, service.member.queued = [[task("export", 8)]] * 2, 1
    assert finding(service.after(1), "stalled")


@pytest.mark.parametrize(
    ("usual_s", "deadline_s", "fine_s", "slow_s"),
    [
        (0.01, 90, 9, 10),
        (30, None, 100, 130),
        (None, 30, 9, 10),
        (None, 1800, 440, 450),
        (None, None, 59, 60),
    ],
)
def test_a_task_is_slow_by_its_handlers_record_or_else_its_deadline(
    service, usual_s, deadline_s, fine_s, slow_s
):
    if usual_s:
        service.member.end("lock", run_s=usual_s)
    for age_s, expected in ((fine_s, []), (slow_s, [("warning", "slow_task", "shop.lock")])):
        service.member.tasks[0] = [task("lock", age_s, deadline_s and deadline_s - age_s)]
        assert findings(service.after(1)) == expected


def test_a_small_handler_that_fails_is_named_dated_and_then_cleared(service):
    service.after(30)
    for _ in range(10):
        service.member.end("pay", times=1000)
        service.member.end("refund")
        service.member.end("refund", "error", raised="KeyError")
        status = service.after(1)
    assert findings(status) == [("critical", "failing", "shop.refund")]
    failing = finding(status, "failing")
    assert failing["text"] == "shop.refund failed 10 of 20 calls in the last minute: KeyError (10)."
    assert failing["since"] == BEGAN + 31
    assert [each["level"] for each in status["handlers"]] == ["ok", "critical"]

    status = service.after(66)
    assert (findings(status), named(status, "handlers", "shop.refund")["level"]) == ([], "ok")
    (entry,) = entries(status, "error")
    assert (entry["first"], entry["last"], entry["count"]) == (BEGAN + 31, BEGAN + 40, 10)


def test_the_summary_calls_critical_only_what_is(service):
    service.member.end("mild", "error", raised="KeyError")
    assert service.after(1)["verdict"]["summary"] == "Warning: shop.mild"
    for name in "abcd":
        service.member.end(name, "timeout", 3)
    summary = service.after(1)["verdict"]["summary"]
    assert summary == "Critical: shop.a, shop.b, shop.c and 1 more (and 1 warning)"


def test_shedding_is_not_failing_and_old_shedding_explains_nothing_later(service):
    member = service.member
    member.end("pay", times=90)
    member.end("pay", "refused", 5, shed=True)
    member.end("pay", "timeout", 5, shed=True)
    status = service.after(1)
    assert findings(status) == [("warning", "shedding", "shop.pay")]
    assert not entries(status, "timeout")
    service.after(70)
    member.end("pay", "refused", 4)
    assert finding(service.after(1), "failing")["text"].endswith(": refused (4).")


def test_a_crash_counts_against_the_handler_at_fault_alone(service):
    service.member.end("innocent", "crash", 20)
    service.member.end("guilty", "crash")
    service.member.lose_a_worker(service.now, "guilty")
    status = service.after(1)
    assert findings(status) == [("warning", "crash", "shop.guilty")]
    figures = [(each["level"], each["overall"]["workers_killed"]) for each in status["handlers"]]
    assert figures == [("warning", 1), ("ok", 0)]


def test_a_death_with_nobody_at_fault_counts_against_the_pool(service):
    service.member.lose_a_worker(service.now, None)
    service.member.lose_a_worker(service.now + 0.5, "hoard", "kill", is_over_memory=True)
    status = service.after(1)
    assert findings(status) == [
        ("warning", "crash", "cpu-pool"),
        ("warning", "memory_kill", "shop.hoard"),
    ]
    assert (status["memory_kills"], status["incident_counts"]) == (1, {"crash": 1, "kill": 1})


def test_a_failed_mount_keeps_its_type_and_frames_but_not_its_message(service):
    stack = 'Traceback:\n  File "m.py", line 1, in load\n    raise KeyError(x)\nKeyError: secret\n'
    cause = "shop could not be mounted: KeyError: secret"
    service.member.lose_a_worker(service.now, None, "failed_mount", cause=cause, stack=stack)
    service.member.outage = True
    status = service.after(1)
    assert findings(status)[0] == ("critical", "outage", "cpu-pool")
    (entry,) = entries(status, "failed_mount")
    assert ("KeyError" in entry["text"], "in load" in entry["stack"]) == (True, True)
    assert "secret" not in str([status["timeline"], status["verdict"]])


def test_a_silent_member_is_named_and_its_tasks_are_not_blamed(service):
    service.member.tasks, service.member.queued = [[task("pay", 99)]] * 2, 5
    for silent_s, level in ((1, "warning"), (5, "critical")):
        service.member.silent_s = silent_s
        assert findings(service.after(1)) == [(level, "not_answering", "member 100")]


def test_a_service_that_takes_no_work_says_why(service):
    service.member.unready = "work is paused"
    assert "work is paused" in finding(service.after(1), "not_ready")["text"]
    service.member.state = "starting"
    assert findings(service.after(1)) == [("critical", "down", "the service")]
    service.state = "starting"
    assert findings(service.after(1)) == [("warning", "starting", "the service")]


def test_an_abandoned_restart_is_a_warning_until_the_next(service):
    service.member.lose_a_worker(service.now, None)
    for state in ("begun", "abandoned"):
        service.monitor.note_restart(state, service.now)
    assert findings(service.after(300)) == [("warning", "restart_abandoned", "the service")]
    service.monitor.note_restart("begun", service.now)
    service.replace_member()
    service.monitor.note_restart("complete", service.now)
    status = service.after(1)
    kinds = [each["kind"] for each in status["timeline"] if "restart" in each["kind"]]
    assert kinds == ["restart_begun", "restart_abandoned", "restart_begun", "restart_complete"]
    assert (findings(status), status["pools"][0]["restarts"]) == ([], 1)


def test_a_queue_is_judged_once_however_many_members_read_it(service):
    service.members.append(other := Member(200))
    before_the_start = BEGAN - 5
    for member in service.members:
        member.jobs = [queue_reading(service.now, [before_the_start], waiting=500)]
    assert findings(service.after(1)) == []
    for lag_s, member in enumerate(service.members):
        failures = [BEGAN + 0.5, before_the_start]
        member.jobs = [queue_reading(service.now + lag_s, failures, oldest_wait_s=90)]
    status = service.after(1)
    assert findings(status) == [
        ("warning", code, "jobs") for code in ("jobs_behind", "jobs_failing")
    ]
    assert "None is running" in finding(status, "jobs_behind")["text"]
    failing = finding(status, "jobs_failing")
    assert failing["text"] == "1 job failed for good, most recently shop.mail with OSError."

    other.jobs[0]["error"] = "DatabaseError"
    status = service.after(61)
    assert findings(status) == [("critical", "database_away", "jobs")]
    assert (status["jobs"][0]["level"], status["jobs"][0]["counts"]["failed"]) == ("critical", 2)
    other.silent_s = 1  # then the fault is its loop's
    assert not finding(service.after(1), "database_away")


@pytest.mark.parametrize(
    ("held", "wait_s", "cause"),
    [
        (None, 90, "shop.old is behind, with 3 running"),
        ("no host", 11, "No host has the handler shop.old"),
        ("limit", 90, "shop.old is at its limit"),
        ("paused", 1, "shop.old is paused"),
    ],
)
def test_late_jobs_are_explained_while_others_run(service, held, wait_s, cause):
    service.member.jobs = [queue_reading(service.now, oldest_wait_s=wait_s, held=held, running=3)]
    [found] = service.after(1)["verdict"]["findings"]
    assert found["text"].startswith(cause)


def test_due_jobs_have_a_trend_and_count_in_the_depth(service):
    for waiting in 198, 228, 258:
        service.member.jobs = [queue_reading(service.now, waiting=waiting)]
        status = service.after(10)
    assert (status["jobs"][0]["handlers"][0]["trend"], status["history"][-1]["jobs_due"]) == (
        180,
        258,
    )
    text = table.render(status)
    assert "258 jobs due" in text
    assert "+180/min" in text
    assert "yatta jobs dashboard" in text


def test_a_subsystem_at_its_limit_is_not_a_stalled_pool(service):
    service.member.tasks, service.member.limit = [[task("mail", 6)]], 1
    service.member.queued, service.member.waited_s = 3, 4
    status = service.after(1)
    assert findings(status) == [("critical", "at_limit", "shop")]
    assert "max_concurrency of 1, with 3 calls waiting" in finding(status, "at_limit")["text"]
    service.member.tasks, service.member.waited_s = [[task("mail", 0.1)]], 6
    assert findings(service.after(1)) == [("warning", "at_limit", "shop")]


@pytest.mark.parametrize("calls", [1, 50])
def test_a_stray_error_is_not_when_the_failing_began(service, calls):
    service.member.end("pay", "error", raised="KeyError")
    for _ in range(15):
        service.after(3)
        service.member.end("pay", times=calls)
    began = service.after(1)["time"] + 1
    for _ in range(20):
        service.member.end("pay", times=calls)
        service.member.end("pay", "error", calls, raised="KeyError")
        status = service.after(1)
    assert finding(status, "failing")["since"] == began


def test_a_slow_task_names_its_member(service):
    service.members.append(other := Member(200))
    other.tasks = [[task("pay", 70)], []]
    assert "on cpu-0 of member 200" in finding(service.after(1), "slow_task")["text"]


def test_failed_jobs_are_counted_beyond_those_that_are_listed(service):
    service.member.jobs = [queue_reading(service.now)]
    service.after(1)
    service.member.jobs = [queue_reading(service.now, [service.now] * 10, failed=400)]
    assert finding(service.after(1), "jobs_failing")["text"].startswith("400 jobs failed")
