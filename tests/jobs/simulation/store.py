"""A store in memory, whose transactions fail when the simulation says so."""

from contextlib import contextmanager

from yatta.jobs._stores.base import StoreLockedError

from yatta.db import DatabaseError
from yatta.jobs import _rules as rules
from yatta.jobs._rows import head_of


class Database:
    def __init__(self, on_commit):
        self.now = 1_800_000_000 * 10**6
        self.jobs, self.schedules, self.leases = {}, {}, {}
        self.last_id = self.version = 0
        self.on_commit = on_commit


class MemoryStore:
    POLL_S = WAIT_POLL_S = 0.06

    def __init__(self, database):
        self.database = database
        self.is_away = False
        self.fault = None  # for the next write: "locked", "rolled back" or "answer lost"
        self.written = []
        self._version = None

    @contextmanager
    def transaction(self, *, writes):
        database, fault = self.database, None
        if writes:
            fault, self.fault = self.fault, None
        if self.is_away:
            raise DatabaseError("The database is away.")
        if fault == "locked":
            raise StoreLockedError("The database is locked.")
        self.written = []
        self.jobs, self.schedules = dict(database.jobs), dict(database.schedules)
        yield database.now
        if writes and fault != "rolled back":
            database.on_commit(database.jobs, self.jobs)
            database.jobs, database.schedules = self.jobs, self.schedules
            # As with SQLite's data_version, a connection is not told of its own commits.
            self._version = self._version + 1 if self._version == database.version else None
            database.version += 1
        if fault:
            raise DatabaseError("The connection was cut.")

    def now(self):
        return self.database.now

    def has_changed(self):
        previous, self._version = self._version, self.database.version
        return previous != self._version

    def live_hosts(self):
        leases = self.database.leases
        live = {host for host, until in leases.items() if until > self.now()}
        return live, leases.keys() - live

    def forget_hosts(self, hosts):
        for host in hosts:
            self.database.leases.pop(host, None)

    def insert(self, jobs, now):
        if jobs[0].unique_key and (holder := self.holder_of(jobs[0].unique_key)):
            return [holder], True
        rows = [rules.enqueue(job, n, now) for n, job in enumerate(jobs, self.database.last_id + 1)]
        self.database.last_id += len(rows)
        self.save(rows)
        return rows, False

    def holder_of(self, key):
        live = (row for row in self.jobs.values() if row.state in ("waiting", "running"))
        return next((row for row in live if row.unique_key == key), None)

    def _claimable(self):
        rows = filter(rules.is_claimable, self.jobs.values())
        return sorted(rows, key=lambda row: (row.run_at, row.id))

    def heads(self):
        return list({head[:3]: head for head in map(head_of, self._claimable()[::-1])}.values())

    def lock_due(self, head, now, limit):
        rows = (row for row in self._claimable() if head_of(row)[:3] == head[:3])
        return [r for r in rows if (r.run_at, r.id) >= head[3:5] and r.run_at <= now][:limit]

    def get(self, ids):
        return [self.jobs[job_id] for job_id in sorted(ids) if job_id in self.jobs]

    lock = get

    def save(self, rows):
        self.jobs |= {row.id: row for row in rows}
        self.written += rows

    def held_by(self, host):
        return [(row.id, row.claims, row.state) for row in self.jobs.values() if row.host == host]

    def holders(self):
        return {row.host for row in self.jobs.values()} - {None}

    def expired(self, state, ended_before, limit):
        rows = (row for row in self.jobs.values() if row.state == state and row.host is None)
        return [row.id for row in rows if row.ended_at < ended_before][:limit]

    def delete(self, ids, ended_before):
        for row in self.get(ids):
            if row.host is None and row.ended_at and row.ended_at < ended_before:
                del self.jobs[row.id]

    def lock_schedule(self, initial):
        return self.schedules.setdefault(initial.name, initial)

    def save_schedule(self, row):
        self.schedules[row.name] = row
