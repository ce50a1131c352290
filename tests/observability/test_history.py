"""The hour of history and the timeline, from made-up reports."""

import io
import itertools
import pickle
import re
from pathlib import Path

import pytest

from observability.simulated import BEGAN, Member, Service, entries, findings, named, queue_reading
from yatta._admin import families, ledger, table, timeline
from yatta._admin.text import duration


@pytest.fixture
def service():
    return Service()


def size_of_monitor(service):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            # The service is only its clock, and newer Pythons do not pickle a counter.
            return "left out" if value is service or isinstance(value, itertools.count) else None

    Pickler(file := io.BytesIO()).dump(service.monitor)
    return file.tell()


def failure_rates(status):
    return {each["time"]: each["failed"] for each in status["history"] if each["failed"]}


def test_a_burst_is_dated_for_an_hour(service):
    service.after(20)
    service.member.end("export", "timeout", 60)
    status = service.after(120)
    (entry,) = entries(status, "timeout")
    assert (entry["first"], entry["count"], findings(status)) == (BEGAN + 21, 60, [])
    assert failure_rates(status) == {BEGAN + 25: 60 / 5}
    assert failure_rates(service.after(3475, step_s=5)) == {BEGAN + 25: 60 / 5}
    assert failure_rates(service.after(10)) == {}


def test_a_short_peak_of_the_queue_is_kept(service):
    service.member.queued = 82
    service.after(1)
    service.member.queued = 0
    assert [each["queued"] for each in service.after(9)["history"]] == [82, 0, 0]


@pytest.mark.parametrize("seconds", [0.0003, 0.0101, 0.26, 1.0, 1.05, 2.49, 31, 400])
def test_latency_is_within_15_percent(service, seconds):
    service.member.end("pay", times=20, run_s=seconds)
    status = service.after(1)
    handler = named(status, "handlers", "shop.pay")
    for figures in (handler["recent"], handler["overall"], status["history"][-1]):
        assert figures["run_p95_ms"] == pytest.approx(seconds * 1000, rel=0.15)


def test_durations_have_two_figures():
    shown = [duration(ms) for ms in (0.224, 44.7, 1120, 64_800, 9e7)]
    assert shown == ["0.22 ms", "45 ms", "1.1 s", "1.1 min", "1 d"]


def test_repeats_are_one_entry_that_counts_them_all_and_keeps_its_stack(service):
    service.member.lose_a_worker(service.now, "rare", "kill")
    for _ in range(62):
        service.member.lose_a_worker(service.now + 0.5, "crash")
        status = service.after(1)
    (entry,), (_,) = entries(status, "crash"), entries(status, "kill")
    assert (entry["count"], entry["stack"]) == (62, f"at {BEGAN + 0.5}")
    assert "63 incidents since the start" in table.render(status)

    for number in range(70):  # more than a report lists
        service.member.lose_a_worker(service.now + number / 100, "crash")
    assert sum(each["count"] for each in entries(service.after(1), "crash")) == 132


def test_a_flood_of_different_events_spares_a_rare_one(service):
    service.member.lose_a_worker(service.now, "rare")
    for number in range(timeline.MAX_ENTRIES + 50):
        service.member.end(f"h{number}", "error", raised="KeyError")
    status = service.after(1)
    assert (len(status["timeline"]), len(entries(status, "crash"))) == (timeline.MAX_ENTRIES, 1)


def test_memory_is_flat_after_an_hour_of_failures_and_replaced_members(service, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_ENTRIES", 10)
    sizes = []
    for _ in range(3):
        for _ in range(36):
            service.member.end("pay", "error", 5, raised="KeyError")
            for offset_s in (0, 1):
                service.member.lose_a_worker(service.now + offset_s, "pay")
            service.after(100, step_s=20)
            service.replace_member()
        sizes.append(size_of_monitor(service))
    assert sizes[2] == pytest.approx(sizes[1], rel=0.01)


def test_being_asked_often_takes_no_memory(service):
    sizes = []
    for _ in range(300):
        service.member.end("pay")
        service.after(0)
        sizes.append(size_of_monitor(service))
    assert sizes[-1] < sizes[0] + 100


def test_generations_of_members_cannot_grow_the_totals_for_ever(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_NAMES", 3)
    books, member = ledger.Ledger(), Member(1)
    member.end("pay")
    (counts,) = member.report()["handlers"]
    for pid in range(60):
        handler = counts | {"handler": f"made_up_{pid}"}
        books.record(pid, member.report() | {"handlers": [handler]})
        books.close(pid)
        books.note("member_exit", pid, "It died.")
    totals = books.totals()
    assert [each["outcomes"]["ok"] for each in totals["handlers"]] == [57, 1, 1, 1]
    assert (len(totals["incidents"]), totals["incident_counts"]) == (50, {"member_exit": 60})


def test_the_manual_names_every_metric_and_no_other(service):
    service.member.jobs = [queue_reading(service.now)]
    metrics = {
        each.name + "_total" * (each.type == "counter")
        for each in families.of_service(service.after(1))
    }
    manual = (Path(__file__).parents[2] / "docs/reference/observability.md").read_text()
    assert {name.removesuffix("_bucket") for name in re.findall(r"yatta_\w+", manual)} == metrics
