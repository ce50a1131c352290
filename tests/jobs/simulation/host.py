"""Stands in for a host's event loop, its runtime and the threads of its lease."""

import json
from collections import namedtuple
from contextvars import copy_context
from dataclasses import dataclass
from math import inf

from jobs.simulation.flows import habit_and_label, run_workflow
from yatta import WorkerCrashError
from yatta._errors import WorkerTraceback
from yatta.jobs import GiveUp, JobCancelledError, JobFailedError, _attempts
from yatta.jobs._lease import _KILL_AT, Lease
from yatta.jobs._loop import DatabaseLoop, HostWork
from yatta.jobs._producer import Claim, Producer
from yatta.jobs._rows import SECOND
from yatta.jobs._upkeep import Upkeep

LEASE_S, KEEP_MS = 8, 60_000
Capacity = namedtuple("Capacity", "limits batch_size policy max_ahead linger_ms", defaults=[0])


@dataclass(eq=False)
class Run:
    """As much of a `JobRun` as a report is made from."""

    claim: Claim
    worker: object = None  # once it has begun
    began_at: float | None = None
    reply: object = None
    error: BaseException | None = None
    suspects: int | None = None
    progress = None
    was_shut_down = False

    @property
    def habit(self):
        return habit_and_label(self.claim.job.arguments)[0]

    def worker_id(self):
        return self.worker and "io-1"


class Host:
    def __init__(self, world, handlers, schedules):
        self.world, choice = world, world.random.choice
        limits = {"pool": choice([1, 2, 8])}
        self.handlers = {
            ("g", name): Capacity(limits, choice([1, 1, 3]), policy, 0 if policy.limit else 100)
            for name in handlers
            for policy in [world.policies[name]]
        }
        self.max_running = choice([None, None, 2])
        self.runs = []
        self.is_frozen = self.is_stopping = False
        self.store = world.database.new_store()
        self.take_lease()
        clock, jitter = world.monotonic, world.random.random
        self.producer = Producer(
            lambda: self.lease, lambda: not self.is_stopping, self.max_running, clock, jitter,
            self.on_claimed, self.on_unwanted,
        )  # fmt: skip
        self.producer.offer(self.handlers, inf)
        self.upkeep = Upkeep(KEEP_MS, clock, jitter, lambda rows: None)
        self.upkeep.schedules, self.upkeep.subsystems = schedules, {"g"}
        self.upkeep._recheck_parked_at = inf  # it would hide a job that a rule had stranded
        self.loop = DatabaseLoop(self.store, clock)
        self.loop.host = HostWork(self.producer, self.upkeep)

    def take_lease(self):
        self.lease = Lease(f"{self.world.random.getrandbits(64):016x}", LEASE_S, 0)
        self.renew()

    def renew(self):
        self.lease.renewed_at = self.world.monotonic()
        self.world.database.leases[self.lease.host] = self.store.now() + LEASE_S * SECOND

    def keep_lease(self):
        lease, now = self.lease, self.world.monotonic()
        if lease.is_valid(now):
            if not self.store.is_away:
                self.renew()
        elif now >= lease.time_at(_KILL_AT):
            self.stop_all(_attempts.LAPSED)
            if now > lease.time_at(1) and not self.store.is_away:
                self.take_lease()

    def on_claimed(self, claims):
        assert all(claim.name in self.handlers for claim in claims)
        for claim in claims:
            claim.run = Run(claim)
            self.runs.append(claim.run)
        assert len(self.runs) <= (self.max_running or len(self.runs))

    def on_unwanted(self, claims):
        for claim in claims:
            claim.stopped_for = claim.stopped_for or _attempts.CANCELLED

    def work(self, run):
        """Take one step of an attempt."""
        random, claim = self.world.random, run.claim
        if run.worker is None:
            if claim.stopped_for or claim.lease.is_at_risk(self.world.monotonic()):
                self.end(run)
            else:
                self.world.on_begin(run)
                run.worker, run.began_at = self._worker_for(claim), self.world.monotonic()
        elif random.random() < 0.3:
            self.producer.reports.extend(filter(None, [_attempts.news(claim)]))
        elif claim.stopped_for and random.random() < 0.5:
            self.kill_worker(run) if random.random() < 0.3 else self.end(run)
        elif run.habit == "workflow":
            try:
                run.reply = copy_context().run(run_workflow, claim.job)
                self.world.successes.add(claim.job[:2])
            except (JobFailedError, JobCancelledError) as error:
                run.error, error.__cause__ = error, WorkerTraceback("")
            self.end(run)
        elif run.habit == "poison":
            self.lose_worker(run.worker, is_known=False)
        elif run.habit == "flaky" and random.random() < 0.2:
            run.reply = random.choice([0.0, 1500.0])  # `Later`
            self.end(run)
        elif run.habit == "flaky" and random.random() < 0.6:
            run.error = GiveUp() if random.random() < 0.1 else KeyError()
            self.end(run)
        else:
            self.world.successes.add(claim.job[:2])
            run.reply = json.dumps(habit_and_label(claim.job.arguments)[1] or claim.job.claims)
            self.end(run)

    def kill_worker(self, run):
        """For an attempt that will not stop."""
        self.end(run)
        self.lose_worker(run.worker, is_known=True)

    def stop_all(self, why):
        for run in list(self.runs):
            run.claim.stopped_for = run.claim.stopped_for or why
            self.end(run)

    def end(self, run):
        self.runs.remove(run)
        report = _attempts.outcome(run.claim, run, self.world.monotonic())
        self.world.on_report(run, report)
        self.producer.reports.append(report)

    def _worker_for(self, claim):
        """Suspects share a worker only with a few like them, as the core sees to."""
        if not (most := claim.job.max_company):
            return "shared"
        workers = [each.worker for each in self.runs if each.claim.job.max_company == most]
        return next((each for each in workers if each and workers.count(each) < most), object())

    def lose_worker(self, worker, is_known):
        lost = [each for each in self.runs if each.worker == worker]
        for run in lost:
            run.suspects = 0 if is_known else len(lost)
            run.error = WorkerCrashError.__new__(WorkerCrashError, "It died.")
            self.end(run)
