"""The stores that ship, with the simulation's clock and leases, and faults when it says so."""

from contextlib import contextmanager

from jobs.tools import is_postgres
from yatta.db import DatabaseError
from yatta.jobs._filter import Filter
from yatta.jobs._stores.sqlite import SqliteStore
from yatta.jobs._stores.table import StoreLockedError


class Database:
    def __init__(self, address, on_commit):
        self.address, self._on_commit = address, on_commit
        self.now = 1_800_000_000 * 10**6
        self.jobs, self.leases, self._stores = {}, {}, []
        self._observer = self._open()
        with self._observer.transaction(writes=True):
            for table in "s", "_schedules", "_hints", "_handlers", "_limits", "_events":
                self._observer._execute(f"DELETE FROM yatta_job{table}")

    def new_store(self):
        return self._open(Faulty)

    def note_commit(self):
        with self._observer.transaction(writes=False):
            jobs = {row.id: row for row in self._observer.newest(Filter(), 2**62, 10**6)}
        before, self.jobs = self.jobs, jobs
        self._on_commit(before, jobs)

    def events_of(self, job_id):
        rest = "FROM yatta_job_events WHERE job_id = :id AND name = 'news' ORDER BY number"
        with self._observer.transaction(writes=False):
            return [value for (value,) in self._observer._select(("value",), rest, id=job_id)]

    def close(self):
        for store in self._stores:
            store.close()

    def _open(self, *mixins):
        kind = SqliteStore
        if is_postgres(self.address):
            from yatta.jobs._stores.postgres import PostgresStore as kind  # noqa: N813
        store = type("Simulated", (*mixins, kind), {"database": self})(
            self.address, lambda: self.now
        )
        self._stores.append(store)
        return store


class Faulty:
    is_away = False
    fault = None  # for the next write: "locked", "rolled back" or "answer lost"

    @contextmanager
    def transaction(self, *, writes):
        fault = None
        if writes:
            fault, self.fault = self.fault, None
        if self.is_away:
            raise DatabaseError("The database is away.")
        if fault == "locked":
            raise StoreLockedError("The database is locked.")
        with super().transaction(writes=writes):
            yield
            if fault == "rolled back":
                raise DatabaseError("The connection was cut.")
        if writes:
            self.database.note_commit()
        if fault:
            raise DatabaseError("The connection was cut.")

    def hosts(self):
        leases = self.database.leases
        live = {host: {} for host, until in leases.items() if until > self.now()}
        return live, leases.keys() - live.keys()

    def _forget_hosts(self, hosts):
        for host in hosts:
            self.database.leases.pop(host, None)
