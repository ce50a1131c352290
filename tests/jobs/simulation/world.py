"""Hosts that share a queue. The database loop, the store and the reports are the shipped code."""

import json
from collections import Counter
from concurrent.futures import Future
from random import Random

from jobs.simulation.flows import WORKFLOW, check_workflows, habit_and_label
from jobs.simulation.host import KEEP_MS, LEASE_S, Host
from jobs.simulation.limits import LimitChecker, policies_for
from jobs.simulation.store import Database
from yatta import ref
from yatta.jobs import _attempts
from yatta.jobs import _calls as calls
from yatta.jobs import _rules as rules
from yatta.jobs._options import JobOptions
from yatta.jobs._rows import SECOND, Verdict, attempts_of
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.store import Store

HANDLERS = "a", "b", "c", "w"
SCHEDULE = Schedule("* * * * *", "UTC", "s", JobOptions().new_job(ref("g", "a"), ["tick"], {}))


class World:
    def __init__(self, seed, address):
        self.random = Random(seed)
        self.database = Database(address, self.on_commit)
        self.hosts = []
        self.promised, self.deleted, self.successes, self.ticks = set(), set(), set(), set()
        self.begun, self.refunds, self.retries, self.seen = (Counter() for _ in range(4))
        self.free_reruns, self.latest_begun = Counter(), {}
        self.policies = policies_for(seed)
        self.limits = LimitChecker(self.policies, self.seen)
        self.violation = None

    def monotonic(self):
        return self.database.now / SECOND

    def step(self):
        random = self.random
        if len(self.hosts) < 3 and (not self.hosts or random.random() < 0.05):
            handlers = random.sample(HANDLERS, random.randint(2, 4))
            self.hosts.append(Host(self, handlers, [SCHEDULE] * (random.random() < 0.8)))
        host = random.choice(self.hosts)
        actions = {
            self.work: 40, self.step_loop: 25, self.pass_time: 10, self.enqueue: 4, self.cancel: 2,
            self.retry: 2, self.fail_next_write: 2, self.cut_off: 0.5, self.freeze: 0.5,
            self.crash: 0.5, self.shut_down: 0.4, self.kill_for_a_call: 0.5,
            self.enqueue_workflow: 1.5, self.send: 1,
        }  # fmt: skip
        [action] = random.choices(list(actions), list(actions.values()))
        if not host.is_frozen or action in (self.pass_time, self.crash):
            action(host)
        if random.random() < 0.02:
            host.store.is_away = host.is_frozen = False

    def work(self, host):
        if host.runs:
            host.work(self.random.choice(host.runs))

    def step_loop(self, host, *new_calls):
        host.loop.step(new_calls)
        if host.is_stopping and host.producer.is_empty():
            self.crash(host)

    def pass_time(self, _, seconds=None):
        seconds = seconds or self.random.choice([0.001, 0.005, 0.03, 0.2, 0.6, 3])
        while seconds > 0:
            self.database.now += int(min(seconds, LEASE_S / 10) * SECOND)
            seconds -= LEASE_S / 10
            for host in self.hosts:
                if not host.is_frozen:
                    host.keep_lease()

    def call(self, host, call, on_done=lambda _: None):
        call.future = Future()
        call.future.add_done_callback(lambda done: done.exception() or on_done(done.result()))
        self.step_loop(host, call)

    def enqueue(self, host):
        choice = self.random.choice
        options = JobOptions().overridden(
            delay_ms=choice([0, 0, 0, 2_000]),
            priority=choice([0, 0, 1]),
            max_attempts=choice([1, 2, 4, None]),
            backoff_ms=choice([0, 1_000]),
            unique=choice([None, None, "x", "y"]),
            on_duplicate=choice(["follow", "follow", "replace", "skip"]),
            group=choice([None, None, "p", "p", "q", "r"]),
            expires_ms=choice([None, None, None, 3_000]),
        )
        habit = choice(["innocent", "innocent", "innocent", "flaky", "flaky", "poison"])
        job = options.new_job(ref("g", choice(HANDLERS[:3])), [habit], {})
        jobs = [job] * (1 if job.unique_key else choice([1, 1, 4]))
        self.call(host, calls.enqueue(jobs), lambda made: self.on_enqueued(job, made))

    def enqueue_workflow(self, host):
        options = JobOptions().overridden(group=self.random.choice([None, "p"]))
        job = options.new_job(WORKFLOW, ["workflow", str(self.random.getrandbits(32))], {})
        self.call(host, calls.enqueue([job]), lambda made: self.on_enqueued(job, made))

    def send(self, host):
        if rows := [r for r in self.database.jobs.values() if r.handler == "w" and not r.ended_at]:
            job_id = str(self.random.choice(rows).id)
            self.call(host, calls.send(job_id, "news", self.random.random()))

    def cancel(self, host):
        rows = self.database.jobs.values()
        if rows := [row for row in rows if row.host or self.random.random() < 0.2]:
            self.call(host, calls.change(Store.cancel, str(self.random.choice(rows).id)))

    def retry(self, host):
        rows = [r for r in self.database.jobs.values() if r.state in ("failed", "cancelled")]
        flows = [row for row in rows if row.waits_for and self.random.random() < 0.5]
        if rows := [row for row in rows if row.host] or flows or rows:
            self.call(host, calls.change(Store.retry, str(self.random.choice(rows).id)))

    def fail_next_write(self, host):
        host.store.fault = self.random.choice(["locked", "rolled back", "answer lost"])

    def kill_for_a_call(self, host):
        host.lose_worker("shared", is_known=True)

    def cut_off(self, host):
        host.store.is_away = True

    def freeze(self, host):
        host.is_frozen = True

    def crash(self, host):
        self.hosts.remove(host)
        host.store.close()
        if self.random.random() < 0.5:  # on the same machine, so its death shows at once
            self.database.leases.pop(host.lease.host, None)

    def shut_down(self, host):
        host.is_stopping, host.upkeep.schedules = True, ()
        host.stop_all(_attempts.SHUT_DOWN)

    def settle(self):
        """With no more faults, and a host for each handler, every job must end."""
        self.hosts.append(Host(self, HANDLERS, ()))
        for host in self.hosts:
            host.store.is_away = host.is_frozen = False
            host.upkeep.schedules = ()
        for _ in range(5_000):
            self.pass_time(None, 0.3)
            for host in list(self.hosts):
                while host.runs:
                    self.work(host)
                self.step_loop(host)
            if all(row.ended_at and not row.host for row in self.database.jobs.values()):
                break
        assert [row for row in self.database.jobs.values() if row.host or not row.ended_at] == []

    # The invariants.

    def on_enqueued(self, new, made):
        self.promised.update(int(job.id) for job in made)
        if made[0].duplicate and new.on_duplicate != "skip":
            self.seen[f"duplicate under {new.on_duplicate}"] += 1
            row = made[0]._row
            self.require(
                not row.claims or row.hold == "unique", "a job that has begun stands for no other"
            )

    def on_begin(self, run):
        job, jobs = run.claim.job, self.database.jobs
        assert self.latest_begun.get(job.id, 0) < job.claims
        self.latest_begun[job.id] = job.claims
        self.begun[job.id] += 1
        allowed = job.max_attempts * (1 + self.retries[job.id])
        assert job.history or self.begun[job.id] - self.refunds[job.id] <= allowed
        run.key = key = jobs[job.id].unique_key
        for other in (each for host in self.hosts for each in host.runs if each.worker):
            if other.claim.job.id == job.id or (key and other.key == key):
                # Only a host that was frozen can have missed the time to kill its work.
                assert other.claim.lease.time_at(1) <= self.monotonic()
                self.seen["overlap after a freeze"] += 1

    def on_report(self, run, report):
        job = run.claim.job
        self.refunds[job.id] += report.verdict is Verdict.POSTPONED
        if report.verdict is Verdict.CUT_SHORT and rules.is_free(report.verdict, job.max_attempts):
            self.refunds[job.id] += 1
            self.free_reruns[job.id] += bool(report.suspects)
            assert self.free_reruns[job.id] <= 20 * job.attempt or job.history
            self.seen["suspect" if report.suspects else "bystander"] += run.suspects is not None

    def require(self, condition, promise):
        """For where the code under test would swallow an exception."""
        if not condition:
            self.violation = self.violation or AssertionError(promise)

    def on_commit(self, before, after):
        try:
            self.check_commit(before, after)
        except AssertionError as error:
            self.violation = error
            raise

    def check_commit(self, before, after):
        for job_id in before.keys() - after.keys():
            row = before[job_id]
            keep_ms = KEEP_MS * (4 if row.state == "failed" else 1)
            assert row.host is None
            assert row.parent_id not in after
            assert row.parent_id or row.ended_at + keep_ms * 1000 < self.database.now
            self.deleted.add(job_id)
            self.seen["deleted"] += 1
        for row in after.values():
            if (old := before.get(row.id)) != row:
                self.check_row(row)
                self.check_new(row) if old is None else self.check_change(old, row)
        keyed = [r for r in after.values() if r.unique_key and (r.host or not r.ended_at)]
        assert (
            max(Counter((r.unique_key, r.hold == "unique") for r in keyed).values(), default=1) == 1
        )
        self.limits.check_commit(before, after, self.database.now)
        check_workflows(before, after, self.database.events_of, self.seen)

    def check_row(self, row):
        assert (row.ended_at is None) == (row.state in ("waiting", "running"))
        assert row.state != "running" or (row.host and row.run_at <= self.database.now)
        assert row.state not in ("done", "failed") or row.host in (None, "steps")
        assert not row.hold or row.state == "waiting"
        assert row.turn_at is None or (row.group_key and row.state == "waiting" and not row.host)
        assert 0 <= row.attempts_left <= row.max_attempts
        assert row.state != "waiting" or row.attempts_left
        assert 0 <= row.attempt <= row.claims
        attempts = [a for a in attempts_of(row) if (a["error"] or {}).get("type_name") != "Expired"]
        assert len(attempts) == row.attempt
        if row.state == "done":
            assert (row.id, row.claims) in self.successes
            label = habit_and_label(row.arguments)[1]
            assert row.handler == "w" or json.loads(row.result) == (label or row.claims)
        charged = {each["error"]["type_name"] for each in attempts if each["error"]}
        if "innocent" in row.arguments and row.max_attempts > 1:
            assert charged <= {"HostLost", "JobCancelledError"}, "no innocent job is charged"
        self.seen["poison charged"] += "poison" in row.arguments and "WorkerCrashError" in charged

    def check_new(self, row):
        self.seen["held"] += row.hold == "unique"
        if "tick" in row.arguments:
            assert row.run_at not in self.ticks
            assert row.run_at % (60 * SECOND) == 0
            self.ticks.add(row.run_at)
            self.seen["tick"] += 1

    def check_change(self, old, row):
        assert old.state != "done"
        assert row.claims - old.claims in (0, 1)
        assert old.arguments == row.arguments or not old.claims or old.hold == "unique"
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
        for claim in (run.claim for host in self.hosts for run in host.runs):
            if self.monotonic() < claim.lease.time_at(1):  # nobody takes a job from a live host
                row = jobs[claim.job.id]
                assert (row.host, row.claims) == (claim.lease.host, claim.job.claims)
