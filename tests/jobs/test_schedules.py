"""When ticks fall, over a year of clock changes, and which of them make a job."""

from collections import Counter
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

import yatta
from jobs.tools import ECHO
from yatta.jobs import JobQueue
from yatta.jobs import _rules as rules
from yatta.jobs._control import queue_control_of
from yatta.jobs._filter import Filter
from yatta.jobs._options import JobOptions
from yatta.jobs._rows import SECOND
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.location import store_maker
from yatta.jobs._upkeep import Upkeep

MINUTE, HOUR = 60 * SECOND, 3_600 * SECOND
# Lord Howe changes by half an hour, Troll by two hours, Havana and Santiago at midnight, and
# Casablanca around Ramadan. Chatham is 45 minutes off the hour.
ZONES = [
    "Europe/Paris", "America/New_York", "Australia/Lord_Howe", "Antarctica/Troll",
    "America/Havana", "America/Santiago", "Africa/Casablanca", "Pacific/Chatham",
]  # fmt: skip


def schedule(cron, zone="UTC", args=()):
    return Schedule(cron, zone, "s", JobOptions().new_job(ECHO, args, {}))


def at(*parts, zone="UTC"):
    return int(datetime(*parts, tzinfo=ZoneInfo(zone)).timestamp()) * SECOND


def local(time, zone):
    return datetime.fromtimestamp(time // SECOND, ZoneInfo(zone))


def ticks(each, start, end):
    found = [each.tick_after(start - 1)]
    while found[-1] < end:
        found.append(each.tick_after(found[-1]))
    return found[:-1]


def changes(zone):
    hours = range(at(2024, 1, 1), at(2025, 1, 1), 6 * HOUR)
    found = [
        a for a, b in pairwise(hours) if local(a, zone).utcoffset() != local(b, zone).utcoffset()
    ]
    assert len(found) == 2
    return found


@pytest.mark.parametrize("zone", ZONES)
def test_a_year_of_clock_changes(zone):
    check_times_of_day(zone)
    check_repeating_schedules(zone)
    check_one_job_however_often_hosts_look(zone)


def check_times_of_day(zone):
    year = at(2024, 1, 1, zone=zone), at(2025, 1, 1, zone=zone)
    for hour, minute in (0, 0), (0, 30), (1, 45), (2, 15), (3, 0), (23, 30):
        days = []
        for tick in ticks(schedule(f"{minute} {hour} * * *", zone), *year):
            reading, before = (local(t, zone).replace(tzinfo=None) for t in (tick, tick - MINUTE))
            # It fires in the first minute in which the clocks show that time, or have passed it.
            wanted = datetime(2024, 1, 1, hour, minute, tzinfo=UTC) + timedelta(len(days))
            assert before < wanted.replace(tzinfo=None) <= reading
            assert not local(tick, zone).fold
            days.append(tick)
        assert len(days) == 366


def check_repeating_schedules(zone):
    """They fire whenever the clocks match."""
    crons = {
        "0 * * * *": lambda t: t.minute == 0,
        "30 * * * *": lambda t: t.minute == 30,
        "0 0-23 * * *": lambda t: t.minute == 0,
        "0 */2 * * *": lambda t: t.minute == 0 and t.hour % 2 == 0,
        "*/15 0,2,5 * * *": lambda t: t.minute % 15 == 0 and t.hour in (0, 2, 5),
    }
    for change in changes(zone):
        times = range(change - 12 * HOUR, change + 18 * HOUR, 15 * MINUTE)
        for cron, matches in crons.items():
            expected = [time for time in times if matches(local(time, zone))]
            each = schedule(cron, zone)
            assert ticks(each, times.start, times.stop) == expected, cron
            for time in range(times.start, expected[-1], 35 * MINUTE):  # wherever the search starts
                assert each.tick_after(time) == min(t for t in expected if t > time), cron


def test_an_hourly_schedule_fires_every_hour_of_the_year():
    found = ticks(schedule("0 * * * *", "America/Havana"), at(2024, 1, 1), at(2025, 1, 1))
    assert Counter(b - a for a, b in pairwise(found)) == {HOUR: 366 * 24 - 1}


def check_one_job_however_often_hosts_look(zone):
    for change in changes(zone):
        start = change - 12 * HOUR
        for cron in "0 0 * * *", "45 1 * * *", "15 2 * * *", "30 23 * * *":
            each, made = schedule(cron, zone), []
            row = each.declare(None, start - 1)
            for now in range(start, start + 30 * HOUR + 1, 10 * MINUTE):
                row, job = each.fire(row, None, now)
                made += [job.run_at] if job else []
            assert made == ticks(each, start, now + 1)


def test_missed_ticks_make_one_job_and_a_live_job_makes_none():
    hourly, start = schedule("0 * * * *"), at(2024, 1, 1, 0, 30)
    row = hourly.declare(None, start)
    assert hourly.fire(row, None, start + 29 * MINUTE) == (row, None)
    row, job = hourly.fire(row, None, now := start + 100 * HOUR)
    assert job.run_at == at(2024, 1, 1, 1)
    assert hourly.fire(row, None, now) == hourly.fire(row, None, now - 2 * HOUR) == (row, None)
    waiting = rules.enqueue(job, 1, now)
    running = waiting._replace(state="running", host="host")
    for last in waiting, running, rules.cancel(running, now):
        row, job = hourly.fire(row, last, now := now + HOUR)
        assert job is None
    assert hourly.fire(row, None, now + MINUTE) == (row, None)  # those ticks are not made up
    assert hourly.fire(row, rules.cancel(waiting, now), now + HOUR)[1] is not None


def test_only_a_changed_schedule_forgets_the_ticks_that_it_missed():
    row = schedule("0 * * * *").declare(None, 0)
    assert schedule(" 0  * * * * ").declare(row, HOUR) == row
    for changed in (
        schedule("1 * * * *"),
        schedule("0 * * * *", ZONES[0]),
        schedule("0 * * * *", args=[1]),
    ):
        assert changed.declare(row, HOUR).settled_until == HOUR


def test_a_bad_schedule():
    for options, message in [
        ({"cron": "* * * *"}, "five fields"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "@reboot"}, "five fields"),
        ({"cron": 5}, "five fields"),
        ({"cron": None}, "either cron or every_ms"),
        ({"every_ms": 1000}, "either cron or every_ms"),
        ({"cron": None, "every_ms": 5}, "every_ms must be from 100"),
        ({"cron": "60 * * * *"}, "Bad minute"),
        ({"cron": "*/0 * * * *"}, "Bad minute"),
        ({"cron": "0 0 * * FUNDAY"}, "Bad day-of-week"),
        ({"cron": "0 0 30 2 *"}, "Bad day-of-month"),
        ({"cron": "0 0 */20 * 1#2"}, "never comes"),
        ({"timezone": "Mars/Olympus"}, "no time zone 'Mars/Olympus'"),
        ({"timezone": "Europe"}, "no time zone"),
        ({"timezone": "../zone.tab"}, "no time zone"),
        ({"timezone": 1}, "zone's name"),
        ({"args": "text"}, "args must be a list"),
        ({"name": "taken"}, "already has a schedule"),
    ]:
        jobs = JobQueue("never-opened.db")
        jobs.schedule("taken", ECHO, cron="* * * * *")
        with pytest.raises((TypeError, ValueError), match=message):
            jobs.schedule(**{"name": "new", "function": ECHO, "cron": "* * * * *"} | options)


@pytest.mark.parametrize(
    ("options", "ticks"),
    [
        ({"cron": "@daily"}, ["01-03T00:00", "01-04T00:00"]),
        ({"cron": "@Weekly"}, ["01-06T00:00", "01-13T00:00"]),
        ({"cron": "0 9 * * SAT-SUN"}, ["01-05T09:00", "01-06T09:00", "01-12T09:00"]),
        ({"cron": "0 9 * * sun-mon"}, ["01-06T09:00", "01-07T09:00", "01-13T09:00"]),
        ({"cron": "0 9 * * *", "timezone": ZoneInfo("Europe/Paris")}, ["01-03T08:00"]),
        ({"cron": "0 9 * * *", "timezone": UTC}, ["01-03T09:00"]),
        ({"cron": "0 9 * * *", "timezone": timezone(-timedelta(hours=3.5))}, ["01-02T12:30"]),
        ({"every_ms": 90 * 60_000}, ["01-02T10:30", "01-02T12:00"]),
    ],
)
async def test_other_ways_to_write_a_schedule(options, ticks):
    jobs, now = JobQueue("never-opened.db"), datetime(2030, 1, 2, 10, tzinfo=UTC)
    jobs.schedule("digest", ECHO, **options)
    for expected in ticks:
        with yatta.testing.jobs(jobs, now):
            [found] = (await queue_control_of(jobs).summary()).schedules
        now = found.next_tick
        assert now == datetime.fromisoformat(f"2030-{expected}Z")


def test_a_changed_schedule_is_not_held_up_by_a_job_of_the_old_one():
    old, new = schedule("0 * * * *"), schedule("30 * * * *")
    row, job = old.fire(old.declare(None, 0), None, HOUR)
    waiting = rules.enqueue(job, 1, HOUR)
    assert new.fire(new.declare(row, HOUR), waiting, 2 * HOUR)[1] is not None
    # During a deploy, a host with the old code may make one more after the change.
    row, job = old.fire(new.declare(row, HOUR), None, 2 * HOUR)
    assert new.fire(row, rules.enqueue(job, 2, 2 * HOUR), 3 * HOUR)[1] is not None
    # Format 1 did not record which definition had made the last job.
    stuck = new.declare(row._replace(job_definition=None), 2 * HOUR)
    assert new.fire(stuck, waiting._replace(handler="renamed"), 3 * HOUR)[1] is not None
    assert new.fire(stuck, waiting, 3 * HOUR)[1] is None


@pytest.mark.parametrize(
    ("subsystems", "began", "made"), [({"work"}, 1, 0), ({"other"}, 1, 1), ({"work"}, 200, 1)]
)
def test_a_tick_is_made_up_unless_it_passed_while_a_host_had_only_its_subsystem(
    database, subsystems, began, made
):
    def deploy(schedules, subsystems, *hours):
        upkeep = Upkeep(10**12, lambda: now / SECOND, None, None)
        upkeep.schedules, upkeep.subsystems = schedules, subsystems
        nonlocal now
        for hour in hours:
            now = at(2030, 1, 2) + hour * HOUR
            with store.transaction(writes=False):
                upkeep.poll(store, set(), now / SECOND)
            list(upkeep.write(store))

    now, weekly = 0, [schedule("0 0 * * 0")]
    with closing(store_maker(database)()) as store:
        store._clock = lambda: now
        deploy(weekly, {"work"}, 0)
        deploy([], subsystems, began, 201)
        deploy(weekly, {"work"}, 202)
        with store.transaction(writes=False):
            assert store.count(Filter(("waiting",))) == made
