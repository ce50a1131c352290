"""A service whose members only make up reports, and whose clock is a variable."""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from typing import get_args

from yatta._admin.monitor import Monitor
from yatta._core.stats import BOUNDS_S, Outcome
from yatta.runtime._observe.report import MIDDLES_MS

BEGAN = 1_800_000_000.0


def task(handler, age_s, remaining_s=None):
    return {
        "id": "1",
        "subsystem": "shop",
        "handler": handler,
        "age_ms": age_s * 1000,
        "remaining_ms": remaining_s and remaining_s * 1000,
    }


def queue_reading(now, failures=(), oldest_wait_s=0, error=None, held=None, **counts):
    due = counts.get("waiting", 1 if oldest_wait_s else 0)
    backlog = {"name": "shop.old", "due": due, "scheduled": 0, "running": 0, "held": held}
    return {
        "name": "jobs",
        "read_at": now,
        "error": error,
        "counts": {"waiting": 0, "running": 0, "failed": len(failures)} | counts,
        "count_limit": 100_000,
        "oldest_wait_ms": oldest_wait_s * 1000,
        "due": due,
        "handlers": [backlog | {"oldest_wait_ms": oldest_wait_s * 1000}],
        "failures": [
            {"id": "7", "name": "shop.mail", "type": "OSError", "time": t} for t in failures
        ],
        "schedules": [],
    }


class Member:
    def __init__(self, pid):
        self.pid, self.state, self.silent_s, self.unready = pid, "serving", None, None
        self.tasks, self.idle_s, self.restarts = [[], []], None, 0  # two workers
        self.queued, self.waited_s, self.outage, self.limit = 0, 0, False, None
        self.incidents, self.jobs, self.cut_short = [], [], {}
        self._handlers = defaultdict(lambda: defaultdict(Counter))

    def end(self, handler, outcome="ok", times=1, *, run_s=0.01, raised=None, shed=False):
        counts = self._handlers[handler]
        counts["outcomes"][
            {"timeout": "expired", "refused": "full"}[outcome] if shed else outcome
        ] += times
        if not shed:
            counts["run_ms"][MIDDLES_MS[bisect_left(BOUNDS_S, run_s)]] += times
        if raised:
            counts["exceptions"][raised] += times

    def lose_a_worker(self, now, handler, kind="crash", **more):
        incident = {"time": now, "kind": kind, "worker_id": "cpu-0", "cause": "It died."}
        blame = {"subsystem": handler and "shop", "handler": handler, "stack": f"at {now}"}
        blame["is_over_memory"] = False
        self.incidents.append(incident | blame | more)
        self.restarts += 1
        if handler:
            self._handlers[handler]["numbers"]["workers_killed"] += 1

    def report(self):
        pool = {"name": "cpu-pool", "role": "cpu-pool", "subsystems": ["shop"], "places": 2}
        pool |= {"queued": self.queued, "oldest_queued_ms": self.waited_s * 1000}
        backlog = {"subsystem": "shop", "limit": self.limit, **pool}
        pool["backlogs"] = [backlog] if self.queued else []
        return {
            "active": 0,
            "stack": None,
            "queued": self.queued,
            "unready": self.unready,
            "handlers": [self._handler(*each) for each in self._handlers.items()],
            "workers": [self._worker(*each) for each in enumerate(self.tasks)],
            "pools": [pool | {"outage": self.outage}],
            "incidents": self.incidents[-50:],
            "incident_counts": Counter(each["kind"] for each in self.incidents),
            "jobs": self.jobs,
            "cut_short": self.cut_short,
        }

    def _handler(self, name, counts):
        return {
            "subsystem": "shop",
            "handler": name,
            "outcomes": {outcome: counts["outcomes"][outcome] for outcome in get_args(Outcome)},
            **{
                each: dict(counts[each])
                for each in ("exceptions", "batch_sizes", "queue_ms", "run_ms")
            },
            "queue_sum_ms": 0.0,
            "run_sum_ms": 0.0,
            "workers_killed": counts["numbers"]["workers_killed"],
            "last_timeout": None,
        }

    def _worker(self, index, tasks):
        return {
            "id": f"cpu-{index}",
            "pool": "cpu-pool",
            "role": "cpu-pool",
            "state": "ready",
            "pid": 1,
            "memory_bytes": 1,
            "cpu_ms": 1,
            "tasks": tasks,
            "running": len(tasks),
            "restarts": 0 if index else self.restarts,
            "idle_ms": self.idle_s and self.idle_s * 1000,
        }


class Service:
    def __init__(self):
        self.now, self.state = BEGAN, "serving"
        self.monitor = Monitor("main:app", "http://localhost", self.clock)
        self.member = Member(100)
        self.members = [self.member]

    def clock(self):
        return self.now

    def replace_member(self):
        self.monitor.ledger.close(self.member.pid)
        self.members[0] = self.member = Member(self.member.pid + 1)

    def after(self, seconds, step_s=1):
        """The status when that long has passed, with a sample at each step."""
        for _ in range(max(seconds // step_s, 1)):
            self.now += min(seconds, step_s)
            members = [self._describe(member) for member in self.members]
            status = self.monitor.sample(self.state, members, self.now, self.now - BEGAN)
        return json.loads(json.dumps(status))

    def _describe(self, member):
        self.monitor.ledger.record(member.pid, latest := member.report())
        silence = {"stale": bool(member.silent_s), "silent_ms": (member.silent_s or 0) * 1000}
        process = {"pid": member.pid, "slot": 0, "state": member.state, "uptime_ms": 1}
        return latest | silence | process


def findings(status):
    return [(f["level"], f["code"], f["subject"]) for f in status["verdict"]["findings"]]


def finding(status, code):
    return next((each for each in status["verdict"]["findings"] if each["code"] == code), None)


def entries(status, kind):
    return [each for each in status["timeline"] if each["kind"] == kind]


def named(status, part, name):
    return next(each for each in status[part] if each["name"] == name)
