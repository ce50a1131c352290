"""Hosts that share a queue. All that runs on the database thread is the code that ships."""

import json
from collections import Counter, namedtuple
from concurrent.futures import Future
from dataclasses import dataclass
from random import Random

from yatta.jobs._passes import Passes
from yatta.jobs._rounds import Claim, Rounds

from jobs.simulation.store import Database, MemoryStore
from yatta import ref
from yatta.jobs import _operations as operations
from yatta.jobs._lease import _KILL_AT, Lease
from yatta.jobs._options import JobOptions
from yatta.jobs._rows import SECOND, AttemptReport, Verdict, error_json
from yatta.jobs._schedules import Schedule

LEASE_S, KEEP_MS = 8, 60_000
HANDLERS = "a", "b", "c"
SCHEDULE = Schedule("s", "* * * * *", "UTC", JobOptions().new_job(ref("g", "a"), ["tick"], {}))
Capacity = namedtuple("Capacity", "limits batch_size max_ahead", defaults=[100])


@dataclass(eq=False)
class Attempt:
    claim: Claim
    began_at: int | None = None
    is_unwanted: bool = False


class Host:
    """Stands in for the runner, the runtime and the lease's threads."""

    def __init__(self, world, handlers):
        self.world, choice = world, world.random.choice
        limits = {"pool": choice([1, 2, 4])}
        self.handlers = {("g", name): Capacity(limits, choice([1, 1, 3])) for name in handlers}
        self.max_running = choice([None, None, 2])
        self.attempts = []
        self.is_frozen = self.is_stopping = False
        self.store = MemoryStore(world.database)
        self.passes = Passes(self.store, lambda: None)
        self.passes.rounds = self.rounds = Rounds(self, self.max_running, KEEP_MS)
        self.take_lease()

    def take_lease(self):
        self._lease = Lease(f"{self.world.random.getrandbits(64):016x}", LEASE_S, 0)
        self.renew()

    def renew(self):
        self._lease.renewed_at = self.world.monotonic()
        self.world.database.leases[self._lease.host] = self.store.now() + LEASE_S * SECOND

    def keep_lease(self):
        lease, now = self._lease, self.world.monotonic()
        if lease.is_valid():
            if not self.store.is_away:
                self.renew()
        elif now >= lease.time_at(_KILL_AT):
            for attempt in list(self.attempts):
                self.stop(attempt, Verdict.RAISED)
            if now > lease.time_at(1) and not self.store.is_away:
                self.take_lease()

    def begin(self, attempt):
        if not attempt.claim.lease.is_valid() or attempt.is_unwanted:
            self.stop(attempt, Verdict.NOT_BEGUN)
        else:
            self.world.on_begin(attempt)
            attempt.began_at = self.store.now()

    def stop(self, attempt, verdict):
        self.attempts.remove(attempt)
        row = attempt.claim.row
        report = AttemptReport(row.id, row.claims, Verdict.NOT_BEGUN)
        if attempt.began_at is not None:
            report = AttemptReport(row.id, row.claims, verdict, attempt.began_at, self.store.now())
            if verdict is Verdict.SUCCEEDED:
                self.world.successes.add((row.id, row.claims))
                report = report._replace(result=str(row.claims))
            else:
                report = report._replace(error=error_json(verdict.name, ""))
            self.world.refunds[row.id] += verdict is Verdict.CUT_SHORT and row.max_attempts > 1
        self.rounds.reports.append(report)

    def capacities(self):
        return {} if self.is_stopping else self.handlers

    def schedules(self):
        return () if self.is_stopping else (SCHEDULE,) * self.world.has_schedule

    def lease(self):
        return self._lease

    def leave_if_abandoned(self, store):
        pass

    def start_soon(self, claims):
        assert all((claim.row.graph_id, claim.row.handler) in self.handlers for claim in claims)
        self.attempts += map(Attempt, claims)
        assert len(self.attempts) <= (self.max_running or len(self.attempts))

    def cancel_soon(self, keys):
        for attempt in self.attempts:
            attempt.is_unwanted |= (attempt.claim.row.id, attempt.claim.row.claims) in keys


class World:
    def __init__(self, seed):
        self.random = Random(seed)
        self.database = Database(self.on_commit)
        self.hosts = []
        self.has_schedule = True
        self.promised, self.deleted, self.successes, self.ticks = set(), set(), set(), set()
        self.begun, self.refunds, self.retries, self.seen = (Counter() for _ in range(4))
        self.latest_begun = {}
        self.violation = None

    def monotonic(self):
        return self.database.now / SECOND

    def step(self):
        random = self.random
        if len(self.hosts) < 3 and (not self.hosts or random.random() < 0.05):
            self.hosts.append(Host(self, random.sample(HANDLERS, random.randint(1, 3))))
        host = random.choice(self.hosts)
        actions = {
            self.work: 40, self.make_pass: 25, self.pass_time: 10, self.enqueue: 6, self.cancel: 2,
            self.retry: 2, self.fail_next_write: 2, self.cut_off: 0.5, self.freeze: 0.5,
            self.crash: 0.5, self.shut_down: 0.4,
        }  # fmt: skip
        [action] = random.choices(list(actions), list(actions.values()))
        if not host.is_frozen or action in (self.pass_time, self.crash):
            action(host)
        if random.random() < 0.02:
            host.store.is_away = host.is_frozen = False

    def work(self, host):
        if host.attempts:
            attempt = self.random.choice(host.attempts)
            row = attempt.claim.row
            verdicts = Verdict.SUCCEEDED, Verdict.RAISED, Verdict.GAVE_UP, Verdict.STILL_RUNNING
            [verdict] = self.random.choices(verdicts, (5, 4, 0.5, 3))
            if attempt.began_at is None and verdict is not Verdict.GAVE_UP:
                host.begin(attempt)
            elif verdict is Verdict.STILL_RUNNING:
                host.rounds.reports.append(AttemptReport(row.id, row.claims, verdict))
            else:
                host.stop(attempt, verdict)

    def make_pass(self, host, *requests):
        host.passes.run(list(requests))
        if host.is_stopping and host.rounds.is_empty():
            self.crash(host)

    def pass_time(self, _, seconds=None):
        seconds = seconds or self.random.choice([0.001, 0.005, 0.03, 0.2, 0.6, 3])
        while seconds > 0:
            self.database.now += int(min(seconds, LEASE_S / 10) * SECOND)
            seconds -= LEASE_S / 10
            for host in self.hosts:
                if not host.is_frozen:
                    host.keep_lease()

    def ask(self, host, request):
        request.future = Future()
        self.make_pass(host, request)
        return request.future

    def enqueue(self, host):
        choice = self.random.choice
        options = JobOptions().overridden(
            delay_ms=choice([0, 0, 0, 2_000]),
            priority=choice([0, 0, 1]),
            max_attempts=choice([1, 2, 4]),
            backoff_ms=choice([0, 1_000]),
            unique=choice([None, None, "x", "y"]),
        )
        job = options.new_job(ref("g", choice(HANDLERS)), [], {})
        request = operations.enqueue([job] * (1 if job.unique_key else choice([1, 1, 4])))
        self.ask(host, request).add_done_callback(
            lambda made: made.exception() or self.promised.update(int(j.id) for j in made.result())
        )

    def cancel(self, host):
        if rows := [row for row in self.database.jobs.values() if row.host or row.id % 5 == 0]:
            self.ask(host, operations.cancel(str(self.random.choice(rows).id)))

    def retry(self, host):
        rows = [r for r in self.database.jobs.values() if r.state in ("failed", "cancelled")]
        if rows := [row for row in rows if row.host] or rows:
            self.ask(host, operations.retry(str(self.random.choice(rows).id)))

    def fail_next_write(self, host):
        host.store.fault = self.random.choice(["locked", "rolled back", "answer lost"])

    def cut_off(self, host):
        host.store.is_away = True

    def freeze(self, host):
        host.is_frozen = True

    def crash(self, host):
        self.hosts.remove(host)
        if self.random.random() < 0.5:  # on the same machine, so its death shows at once
            self.database.leases.pop(host.lease().host, None)

    def shut_down(self, host):
        host.is_stopping = True
        for attempt in list(host.attempts):
            host.stop(attempt, Verdict.CUT_SHORT)

    def settle(self):
        """With no more faults, and a host for each handler, every job must end."""
        self.has_schedule = False
        self.hosts.append(Host(self, HANDLERS))
        for host in self.hosts:
            host.store.is_away = host.is_frozen = False
        for _ in range(5_000):
            self.pass_time(None, 0.3)
            for host in list(self.hosts):
                while host.attempts:
                    self.work(host)
                self.make_pass(host)
            if all(row.ended_at and not row.host for row in self.database.jobs.values()):
                break
        assert [row for row in self.database.jobs.values() if row.host or not row.ended_at] == []

    # The invariants.

    def on_begin(self, attempt):
        row = attempt.claim.row
        assert row.run_at <= self.database.now
        assert self.latest_begun.get(row.id, 0) < row.claims
        self.latest_begun[row.id] = row.claims
        self.begun[row.id] += 1
        allowed = row.max_attempts * (1 + self.retries[row.id])
        assert self.begun[row.id] - self.refunds[row.id] <= allowed
        for other in (each for host in self.hosts for each in host.attempts if each.began_at):
            if other.claim.row.id == row.id:
                # Only a host that was frozen can have missed the time to kill its work.
                assert other.claim.lease.time_at(1) <= self.monotonic()
                self.seen["overlap after a freeze"] += 1

    def on_commit(self, before, after):
        try:
            self.check_commit(before, after)
        except AssertionError as error:
            self.violation = error  # the code under test would give it to a caller
            raise

    def check_commit(self, before, after):
        for job_id in before.keys() - after.keys():
            row = before[job_id]
            keep_ms = KEEP_MS * (4 if row.state == "failed" else 1)
            assert row.host is None
            assert row.ended_at + keep_ms * 1000 < self.database.now
            self.deleted.add(job_id)
            self.seen["deleted"] += 1
        for row in after.values():
            if (old := before.get(row.id)) is not row:
                self.check_change(old, row)

    def check_change(self, old, row):
        assert (row.ended_at is None) == (row.state in ("waiting", "running"))
        assert row.state != "running" or row.host
        assert row.state not in ("done", "failed") or not row.host
        assert 0 <= row.attempts_left <= row.max_attempts
        assert row.state != "waiting" or row.attempts_left
        assert 0 <= row.attempt <= row.claims
        if row.state == "done":
            assert (row.id, row.claims) in self.successes
            assert json.loads(row.result) == row.claims
        if old is None:
            if "tick" in row.arguments:
                assert row.run_at not in self.ticks
                assert row.run_at % (60 * SECOND) == 0
                self.ticks.add(row.run_at)
                self.seen["tick"] += 1
            return
        assert old.state != "done"
        assert row.claims - old.claims in (0, 1)
        # One commit can hold a retry, and then a claim or a late outcome.
        was_retried = old.state in ("failed", "cancelled") and row.run_at != old.run_at
        self.retries[row.id] += was_retried or (bool(old.ended_at) and not row.ended_at)
        self.seen[f"{old.state} to {row.state}"] += 1
        self.seen["host lost"] += "HostLost" in (row.error or "")

    def check(self):
        if self.violation:
            raise self.violation
        jobs = self.database.jobs
        assert self.promised <= jobs.keys() | self.deleted
        keys = [row.unique_key for row in jobs.values() if row.unique_key and not row.ended_at]
        assert len(keys) == len(set(keys))
        for attempt in (each for host in self.hosts for each in host.attempts):
            claimed, lease = attempt.claim.row, attempt.claim.lease
            if self.monotonic() < lease.time_at(1):  # nobody takes a job from a host that is alive
                assert (jobs[claimed.id].host, jobs[claimed.id].claims) == (
                    lease.host,
                    claimed.claims,
                )
